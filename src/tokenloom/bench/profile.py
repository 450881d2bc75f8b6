"""Where one step's time goes."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from tokenloom.bench.targets import sampling_for
from tokenloom.bench.workloads import Workload, random_prompts
from tokenloom.core.errors import ConfigError
from tokenloom.session.admission import RequestBuilder
from tokenloom.session.session import Session
from tokenloom.workers.local import LocalEngine

_STEPS = 8


@dataclass(frozen=True)
class KernelShare:
    name: str
    calls: float  # a step
    seconds: float  # a step


def profile_steps(session: Session, workload: Workload, trace: Path) -> list[KernelShare]:
    """The mean of a few decode steps; for a workload with one output token, its whole prefill as one step."""
    engine = session.engine
    if not isinstance(engine, LocalEngine):
        raise ConfigError("--profile needs the engine in this process, so it works with one rank only.")
    on_gpu = engine.engine.runner.device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else time.perf_counter
    decodes = workload.output_tokens > 1
    if decodes:
        workload = replace(workload, output_tokens=max(workload.output_tokens, 2 * _STEPS))
    prompts = random_prompts(workload.users, workload.turns[0], engine.info.vocab_size)
    builder = RequestBuilder(sampling_for(workload), engine.info)
    requests = [builder.build(f"profile{at}", ids)[0] for at, ids in enumerate(prompts)]
    for request in requests:
        engine.submit(request)
    prefilling = {request.id for request in requests if decodes}
    while prefilling:
        prefilling -= {event.request_id for event in engine.poll()}
    wait()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        polls = 0
        while engine.engine.is_busy and not (decodes and polls == _STEPS):
            engine.poll()
            polls += 1
        wait()
    for request in requests:
        engine.cancel(request.id)
    profiler.export_chrome_trace(str(trace))
    calls, microseconds = _device_times(profiler) if on_gpu else _host_times(profiler)
    steps = max(1, polls) if decodes else 1
    return [KernelShare(name, calls[name] / steps, total / steps / 1e6) for name, total in microseconds.most_common()]


def _host_times(profiler: profile) -> tuple[Counter[str], Counter[str]]:
    ops = [op for op in profiler.key_averages() if not op.is_user_annotation]  # not the layers' ranges
    return Counter({op.key: op.count for op in ops}), Counter({op.key: op.self_cpu_time_total for op in ops})


def _device_times(profiler: profile) -> tuple[Counter[str], Counter[str]]:
    """Kernels overlap under dependent launch, so each is charged from the end of the one before to its own end."""
    on_device = (e for e in profiler.events() if e.device_type == DeviceType.CUDA and not e.is_user_annotation)
    kernels = sorted(on_device, key=lambda e: e.time_range.end)
    calls: Counter[str] = Counter()
    times: Counter[str] = Counter()
    now = kernels[0].time_range.start
    for kernel in kernels:
        calls[kernel.name] += 1
        times["(idle)"] += max(0, kernel.time_range.start - now)
        times[kernel.name] += kernel.time_range.end - max(now, kernel.time_range.start)
        now = kernel.time_range.end
    return calls, times
