"""CUDA graphs for decode steps."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def decode_buckets(most: int) -> list[int]:
    """The batch sizes that decode steps are padded to. Below the GEMMs' ridge, padding rows cost almost nothing."""
    sizes = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, most, 32 if most <= 256 else 64))
    return [size for size in sizes if size < most] + [most]


class Graphs:
    """Graphs that share their memory. Capture the largest first, and the others fit in what it took."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def capture(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """A function that replays `run`. Its result holds until a graph that was captured before it is replayed."""
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            run()  # compiles, and lets cuBLAS and NCCL set themselves up
            self._stream.synchronize()
            # Not torch.cuda.graph(): it collects garbage each time, which would be most of the start-up.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = run()
            finally:
                graph.capture_end()

        def replay() -> Result:
            graph.replay()
            return result

        return replay
