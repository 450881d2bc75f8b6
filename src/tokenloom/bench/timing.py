"""Times short pieces of work on a device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenloom.kernels.op import Cost

_SAMPLES = 100


def time_calls(calls: Sequence[Callable[[], Any]], device: torch.device, seconds: float = 0.1) -> list[float]:
    """Sorted samples of the seconds that one call takes. The calls do the same work on different memory.

    On a GPU a sample is one replay of a CUDA graph that holds them all, after L2 was filled with something else.
    """

    def run() -> None:
        for call in calls:
            call()

    if device.type == "cuda":
        run()
        timed = GraphTimer(device).capture(calls)
    else:
        timed = _host_timer(run)
    timed()
    deadline = time.perf_counter() + seconds
    samples: list[float] = []
    while len(samples) < 5 or (len(samples) < _SAMPLES and time.perf_counter() < deadline):
        samples.append(timed() / len(calls))
    return sorted(samples)


def copies_for(cost: Cost) -> int:
    """How many copies of its inputs a call is timed on: they spread a graph's launch time, and do not fit in L2."""
    return min(16, int(2**29 // cost.moved_bytes) + 1)


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def _host_timer(run: Callable[[], None]) -> Callable[[], float]:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return timed


class GraphTimer:
    """Times calls as a CUDA graph, from a cold L2. Its graphs share memory, so only the latest may be replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool lives only while a graph uses it
        # Read, not written: dirty lines would be written back during the timed work.
        self._other = torch.ones(torch.cuda.get_device_properties(device).L2_cache_size, device=device)

    def capture(self, calls: Sequence[Callable[[], Any]]) -> Callable[[], float]:
        """A function that gives the seconds of one replay. The calls' kernels must have run before."""
        graph, start, end = torch.cuda.CUDAGraph(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
        self._latest = graph

        def timed() -> float:
            self._other.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return timed
