"""Checks a kernel against its op's reference."""

import inspect
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.op import Case, Function, Inputs, Kernel, Op, Random
from tokenloom.kernels.registry import REFERENCE, Registry

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_QUANTIZED_VALUES, _SCALES = "quantised values", "quantised scales"

# An element may be off by this share of (its size + its row's RMS): four roundings for the 16-bit dtypes,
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


def interpret_without_gpu(device: str) -> None:
    """Triton reads this when a kernel's module is imported, so it must come before that."""
    if device == "cpu" or not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # its numpy, on infinities


def check_op(op: Op[Any], registry: Registry, device: torch.device) -> Iterator[Verdict]:
    """Every kernel that can run here, on every awkward case that it takes, in every dtype."""
    for kernel in registry.kernels(op):
        for case in (replace(case, dtype=dtype) for case in op.checks for dtype in DTYPES):
            if kernel.name != REFERENCE and registry.refusal(kernel, case) is None:
                yield check_kernel(op, registry.fit(op, kernel, case), case, device)


def check_kernel(op: Op[Any], kernel: Kernel[Any], case: Case, device: torch.device) -> Verdict:
    return Expectation(op, case, device).verdict(kernel)


class Expectation:
    """A case's inputs, and what any kernel must make of them.

    The truth is the reference on the same values in float32. Where the op itself must round a value on the way,
    as attention does its queries, a kernel may be twice as far off as the reference is in the case's own dtype.
    """

    def __init__(self, op: Op[Any], case: Case, device: torch.device) -> None:
        self._op, self._case = op, case
        self.inputs = op.inputs(case, Random(device))
        wide = tree_map_only(
            Tensor, lambda x: x.to(torch.float32 if x.dtype in DTYPES else x.dtype, copy=True), self.inputs
        )
        self._truths = _results(op, op.reference, wide)
        rounded = _results(op, op.reference, tree_map_only(Tensor, Tensor.clone, self.inputs))
        self._rounding = {name: _errors(rounded[name], truth).max().item() for name, truth in self._truths.items()}

    def verdict(self, kernel: Kernel[Any]) -> Verdict:
        misses = []
        for name, got in self._run(kernel).items():
            truth = self._truths[name]
            if got.shape != truth.shape:
                misses.append(Miss(f"{name}, of shape {list(got.shape)} for {list(truth.shape)},", (), 0, 0, inf))
                continue
            excess = self._excess(name, got)
            for at in excess.flatten().topk(min(3, excess.numel())).indices:
                index = tuple(map(int, torch.unravel_index(at, truth.shape)))
                misses.append(Miss(name, index, got[index].item(), truth[index].item(), excess[index].item()))
        return Verdict(self._op.name, kernel.name, self._case, sorted(misses, key=lambda miss: -miss.excess)[:3])

    def is_met_by(self, kernel: Kernel[Any]) -> bool:
        """What `verdict` would find, more quickly."""
        return all(
            got.shape == self._truths[name].shape and self._excess(name, got).max().item() <= 1
            for name, got in self._run(kernel).items()
        )

    def _run(self, kernel: Kernel[Any]) -> dict[str, Tensor]:
        mutated = tree_map_only(Tensor, Tensor.clone, {name: self.inputs[name] for name in self._op.mutates})
        with _PoisonEmpty():
            results = _results(self._op, kernel.function, self.inputs | mutated)
        if _QUANTIZED_VALUES in results:  # rows that the reference leaves undefined may hold anything
            undefined = self._truths[_SCALES].isnan().any(-1, keepdim=True)
            for name in (_QUANTIZED_VALUES, _SCALES):
                got, truth = results[name], self._truths[name]
                if got.shape == truth.shape:
                    results[name] = torch.where(undefined, truth.float(), got.float()).to(got.dtype)
        return {name: results[name] for name in self._truths}

    def _excess(self, name: str, got: Tensor) -> Tensor:
        """Each element's error over what is allowed."""
        truth = self._truths[name]
        errors = _errors(got, truth)
        if name == _QUANTIZED_VALUES and got.dtype == torch.int8:  # of a computed result: the neighbouring value
            return (got.float() - truth.float()).abs()
        if not truth.is_floating_point():
            return errors.masked_fill_(errors > 0, inf)
        tolerance = max(_TOLERANCES[self._case.dtype], _TOLERANCES.get(got.dtype, 0))
        return errors / min(max(tolerance, 2 * self._rounding[name]), 4 * tolerance)


def arguments_of(op: Op[Any], inputs: Inputs) -> tuple[Any, ...]:
    """The inputs by position, as the engine passes them: a plug-in's parameters may have other names."""
    signature = inspect.signature(op.reference)
    bound = signature.bind(**inputs)
    last = max(list(signature.parameters).index(name) for name in inputs)
    bound.apply_defaults()
    return bound.args[: last + 1]


def call_of(op: Op[Any], function: Function, inputs: Inputs) -> Function:
    """The function on these inputs: by position, unless it takes only keywords."""
    kinds = {parameter.kind for parameter in inspect.signature(function).parameters.values()}
    if kinds <= {inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD}:
        return partial(function, **inputs)
    return partial(function, *arguments_of(op, inputs))


def _results(op: Op[Any], function: Function, inputs: Inputs) -> dict[str, Tensor]:
    result = call_of(op, function, inputs)()
    if isinstance(result, Matrix) and result.scales is not None:
        returned = {_QUANTIZED_VALUES: result.values, _SCALES: result.scales}
    else:
        returned = {f"output {index}": x for index, x in enumerate(tree_leaves(result))}
    return {name: x for name, x in (returned | {name: inputs[name] for name in op.mutates}).items() if x is not None}


def _errors(got: Tensor, truth: Tensor) -> Tensor:
    """Relative to each element's size and its row's. NaN and infinities must agree exactly."""
    got, truth = got.float(), truth.float()
    finite = truth.nan_to_num(0.0, 0.0, 0.0)
    errors = ((got - truth).abs() / (finite.abs() + finite.square().mean(-1, keepdim=True).sqrt())).nan_to_num(inf, inf)
    return errors.masked_fill_((got == truth) | (got.isnan() & truth.isnan()), 0)
