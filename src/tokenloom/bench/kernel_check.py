"""Checks a kernel against its op's reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenloom.kernels.op import Case, Function, Inputs, Kernel, Op, Random
from tokenloom.kernels.registry import REFERENCE, Registry

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# An element may be off by this share of (its size + the tensor's RMS): four roundings for the 16-bit dtypes,
# sums taken in another order for float32, and the neighbouring value for fp8.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float8_e4m3fn: 2**-3}


@dataclass(frozen=True)
class Miss:
    result: str
    index: tuple[int, ...]
    got: float
    expected: float
    excess: float  # the error over what is allowed


@dataclass(frozen=True)
class Verdict:
    op: str
    kernel: str
    case: Case
    worst: list[Miss]  # the worst elements, right or not

    @property
    def passed(self) -> bool:
        return all(miss.excess <= 1 for miss in self.worst)


class _PoisonEmpty(TorchFunctionMode):
    """Fills every uninitialised tensor, so that an element which a kernel never writes shows."""

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else 123)
        return result


def check_op(op: Op[Any], registry: Registry, device: torch.device) -> Iterator[Verdict]:
    """Every kernel that can run here, on every awkward case that it takes, in every dtype."""
    for kernel in registry.kernels(op):
        for case in (replace(case, dtype=dtype) for case in op.checks for dtype in DTYPES):
            if kernel.name != REFERENCE and registry.refusal(kernel, case) is None:
                yield check_kernel(op, kernel, case, device)


def check_kernel(op: Op[Any], kernel: Kernel[Any], case: Case, device: torch.device) -> Verdict:
    """The reference gets the same values in float32."""
    inputs = op.inputs(case, Random(device))
    wide = tree_map_only(Tensor, lambda x: x.to(torch.float32 if x.dtype in DTYPES else x.dtype, copy=True), inputs)
    expected = _results(op, op.reference, wide)
    with _PoisonEmpty():
        got = _results(op, kernel.function, inputs)
    misses = [miss for name in expected for miss in _worst_elements(name, got[name], expected[name], case.dtype)]
    return Verdict(op.name, kernel.name, case, sorted(misses, key=lambda miss: -miss.excess)[:3])


def _results(op: Op[Any], function: Function, inputs: Inputs) -> dict[str, Tensor]:
    returned = {f"output {index}": x for index, x in enumerate(tree_leaves(function(**inputs)))}
    return {name: x for name, x in (returned | {name: inputs[name] for name in op.mutates}).items() if x is not None}


def _worst_elements(name: str, got: Tensor, expected: Tensor, dtype: torch.dtype) -> list[Miss]:
    if got.shape != expected.shape:
        return [Miss(f"{name} has shape {tuple(got.shape)}, not {tuple(expected.shape)}", (), 0, 0, torch.inf)]
    tolerance = max(_TOLERANCES[dtype], _TOLERANCES.get(got.dtype, 0)) if expected.is_floating_point() else 0.0
    got, expected = got.float().flatten(), (shaped := expected.float()).flatten()
    finite = expected.nan_to_num(0.0, 0.0, 0.0)
    rms = (finite.square().sum() / expected.isfinite().sum().clamp(min=1)).sqrt()
    excess = ((got - expected).abs() / (tolerance * (finite.abs() + rms))).nan_to_num(torch.inf, torch.inf)
    excess[(got == expected) | (got.isnan() & expected.isnan())] = 0
    return [
        Miss(
            name,
            tuple(map(int, torch.unravel_index(at, shaped.shape))),
            got[at].item(),
            expected[at].item(),
            excess[at].item(),
        )
        for at in excess.topk(min(3, len(excess))).indices
    ]
