"""Times kernels against the device's limit and against PyTorch's best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tokenloom.bench.ceilings import Ceilings
from tokenloom.bench.kernel_check import call_of, check_kernel
from tokenloom.bench.timing import copies_for, percentile, time_calls
from tokenloom.kernels.op import Case, Op, Random
from tokenloom.kernels.registry import REFERENCE, Registry

# What a case takes from the traffic, not from the model.
_WORKLOAD_FIELDS = ("tokens", "requests", "one_token_each", "past", "filters")
_MOST_CPU_FLOPS = 3e10


@dataclass(frozen=True)
class KernelTiming:
    """A wrong kernel gets no time."""

    op: str
    kernel: str
    case: str
    is_right: bool
    p50_seconds: float | None = None
    p90_seconds: float | None = None
    p99_seconds: float | None = None
    flops: float = 0.0
    bytes: float = 0.0
    share_of_limit: float | None = None
    speed_over_torch: float | None = None


def model_cases(op: Op[Any], bound: Registry) -> list[Case]:
    """The shapes that a model has bound, under the traffic of the op's own benchmarks."""
    traffic = [
        {name: getattr(case, name) for name in _WORKLOAD_FIELDS if hasattr(case, name)} for case in op.benchmarks
    ]
    shapes = [case for bound_op, case in bound.bound if bound_op is op]
    return list(dict.fromkeys(replace(shape, **fields) for shape in shapes for fields in traffic))


def bench_op(
    op: Op[Any], cases: Sequence[Case], registry: Registry, device: torch.device, ceilings: Ceilings
) -> Iterator[KernelTiming]:
    """Every kernel that takes each case; the reference only where it is what would run."""
    for case in cases:
        cost = op.cost(case)
        moved = cost.moved_bytes
        if device.type == "cpu" and (cost.flops > _MOST_CPU_FLOPS or moved > 2**29):
            continue
        randoms = [Random(device, seed) for seed in range(copies_for(cost) if device.type == "cuda" else 1)]
        chosen = registry.choose(op, case).kernel
        peer = _time_peer(op, case, randoms)
        for kernel in registry.kernels(op):
            if registry.refusal(kernel, case) or (kernel.name == REFERENCE and chosen.name != REFERENCE):
                continue
            if kernel.needs_triton and registry.platform.interprets_triton:
                continue
            kernel = registry.fit(op, kernel, case)
            if kernel.name != REFERENCE and not check_kernel(op, kernel, case, device).passed:
                yield KernelTiming(op.name, kernel.name, str(case), is_right=False)
            elif kernel.capturable or device.type == "cpu":
                samples = time_calls(
                    [call_of(op, kernel.function, op.inputs(case, random)) for random in randoms], device
                )
                p50, p90, p99 = (percentile(samples, share) for share in (0.5, 0.9, 0.99))
                share = ceilings.floor(cost, with_activations=True) / p50
                ratio = None if peer is None else peer / p50
                yield KernelTiming(
                    op.name, kernel.name, str(case), True, p50, p90, p99, cost.flops, moved, share, ratio
                )


def _time_peer(op: Op[Any], case: Case, randoms: Sequence[Random]) -> float | None:
    device = randoms[0].device
    if op.peer is not None:
        calls = [op.peer(case, random) for random in randoms]
    elif op.reference_is_capturable or device.type == "cpu":
        calls = [partial(op.reference, **op.inputs(case, random)) for random in randoms]
    else:
        return None
    return percentile(time_calls(calls, device), 0.5)
