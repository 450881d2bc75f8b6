"""Graph capture: full CUDA graphs for decode steps, and piecewise ones for short steps with prompts."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, SplitPoint

Result = TypeVar("Result")


class GraphCapture(Protocol):
    """Records launches for replay. `CudaGraphs` does it on a GPU; the tests bring one that works on a CPU."""

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """A full graph of `run`, which may read only tensors that stay where they are."""

    def capture_piecewise(self, run: Callable[[SplitPoint], Result]) -> Callable[[Batch], Result]:
        """A graph between each two split points. Each replay makes the split points' calls anew, with its batch."""


class CudaGraphs:
    """CUDA graphs that share one memory pool. Capture the largest first, and the others fit in what it took.

    A replay's result holds until a graph that was captured before it is replayed.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        [graph], _, result = self._capture(lambda split_point: run())

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def capture_piecewise(self, run: Callable[[SplitPoint], Result]) -> Callable[[Batch], Result]:
        (first, *graphs), eager_calls, result = self._capture(run)

        def replay(batch: Batch) -> Result:
            first.replay()
            for (call, tensors), graph in zip(eager_calls, graphs, strict=True):
                call(batch, *tensors)
                graph.replay()
            return result

        return replay

    def _capture(self, run: Callable[[SplitPoint], Result]) -> tuple[list[torch.cuda.CUDAGraph], list[Any], Result]:
        graphs, eager_calls = [], []

        def begin() -> None:
            # Not torch.cuda.graph(): it collects garbage each time, which would be most of the start-up.
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def split_point(call: Callable[..., None], tensors: Sequence[Tensor]) -> None:
            graphs[-1].capture_end()
            eager_calls.append((call, [_weak_ref_tensor(tensor) for tensor in tensors]))
            begin()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run(lambda call, tensors: None)  # compiles, and lets cuBLAS and NCCL set themselves up
            self._stream.synchronize()
            begin()
            try:
                result = run(split_point)
            finally:
                graphs[-1].capture_end()
        return graphs, eager_calls, result


def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A view of the tensor's memory that does not own it, so that later layers of the capture can reuse that memory.

    The graphs' pool keeps the address valid for as long as they live. The content is the tensor's only at the point of
    a replay at which the tensor was alive in the capture: at its split point.
    """
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
