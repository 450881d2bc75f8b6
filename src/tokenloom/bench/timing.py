"""Times short pieces of work on a device."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenloom.runner.cuda_graphs import CudaGraphs

_SAMPLES = 100


def time_calls(calls: Sequence[Callable[[], Any]], device: torch.device, seconds: float = 0.1) -> list[float]:
    """Sorted samples of the seconds that one call takes. The calls do the same work on different memory.

    On a GPU a sample is one replay of a CUDA graph that holds them all, after L2 was filled with something else.
    """

    def run() -> None:
        for call in calls:
            call()

    timed = _graph_timer(run, device) if device.type == "cuda" else _host_timer(run)
    timed()
    deadline = time.perf_counter() + seconds
    samples: list[float] = []
    while len(samples) < 5 or (len(samples) < _SAMPLES and time.perf_counter() < deadline):
        samples.append(timed() / len(calls))
    return sorted(samples)


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[min(len(ordered) - 1, int(share * len(ordered)))]


def _host_timer(run: Callable[[], None]) -> Callable[[], float]:
    def timed() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return timed


def _graph_timer(run: Callable[[], None], device: torch.device) -> Callable[[], float]:
    replay = CudaGraphs().capture(run)
    # Read, not written: dirty lines would be written back during the timed work.
    other = torch.ones(2 * torch.cuda.get_device_properties(device).L2_cache_size, device=device)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed() -> float:
        other.sum()
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return timed
