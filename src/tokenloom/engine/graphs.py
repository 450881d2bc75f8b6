"""CUDA graphs for decode steps."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


def decode_buckets(most: int) -> list[int]:
    """The batch sizes that decode steps are padded to. Below the GEMMs' ridge, padding rows cost almost nothing."""
    sizes = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, most, 32 if most <= 256 else 64))
    return [size for size in sizes if size < most] + [most]


class Graphs(Generic[Result]):
    """`run(key)`, captured for each key. A replay's result is valid until the next replay of any of them."""

    def __init__(self, run: Callable[[int], Result], keys: Iterable[int]) -> None:
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Result]] = {}
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for key in sorted(keys, reverse=True):  # the smaller ones then fit in the largest one's memory
                run(key)  # compiles, and lets cuBLAS and NCCL set themselves up
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                # Not torch.cuda.graph(): it collects garbage each time, which would be most of the start-up.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._graphs[key] = graph, run(key)
                finally:
                    graph.capture_end()
        torch.cuda.synchronize()

    def replay(self, key: int) -> Result:
        graph, result = self._graphs[key]
        graph.replay()
        return result
