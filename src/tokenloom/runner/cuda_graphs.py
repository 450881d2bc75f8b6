"""CUDA graphs: whole ones for decode steps, and ones with gaps for short steps with prompts."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenloom.kernels.batch import Batch, Gap

Result = TypeVar("Result")


def decode_buckets(most: int) -> list[int]:
    """The batch sizes that decode steps are padded to. Below the GEMMs' ridge, padding rows cost almost nothing."""
    sizes = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, most, 32 if most <= 256 else 64))
    return [size for size in sizes if size < most] + [most]


class Graphs:
    """Graphs that share their memory. Capture the largest first, and the others fit in what it took.

    A replay's result holds until a graph that was captured before it is replayed.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        [graph], _, result = self._capture(lambda gap: run())

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def capture_with_gaps(self, run: Callable[[Gap], Result]) -> Callable[[Batch], Result]:
        """The calls that `run` hands to its argument are left out, and made anew in each replay, with its batch."""
        (first, *graphs), gaps, result = self._capture(run)

        def replay(batch: Batch) -> Result:
            first.replay()
            for (call, tensors), graph in zip(gaps, graphs, strict=True):
                call(batch, *tensors)
                graph.replay()
            return result

        return replay

    def _capture(self, run: Callable[[Gap], Result]) -> tuple[list[torch.cuda.CUDAGraph], list[Any], Result]:
        graphs, gaps = [], []

        def begin() -> None:
            # Not torch.cuda.graph(): it collects garbage each time, which would be most of the start-up.
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def leave_gap(call: Callable[..., None], tensors: Sequence[Tensor]) -> None:
            graphs[-1].capture_end()
            gaps.append((call, [_borrow(tensor) for tensor in tensors]))
            begin()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run(lambda call, tensors: None)  # compiles, and lets cuBLAS and NCCL set themselves up
            self._stream.synchronize()
            begin()
            try:
                result = run(leave_gap)
            finally:
                graphs[-1].capture_end()
        return graphs, gaps, result


def _borrow(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it from later layers. The pool holds it for as long as the graphs live."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
