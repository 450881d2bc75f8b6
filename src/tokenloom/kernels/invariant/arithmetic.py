"""Runs plain PyTorch code so that a token's bits do not depend on the other tokens, by replacing what would.

Adding, multiplying, dividing and square roots are rounded correctly, so they stay. Products and sums go in an order
that the shape decides. On a CPU, activations and fused multiply-adds have one formula for whole vectors and another
for a tensor's tail.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tokenloom.kernels.invariant.exact import exact_attention, exact_matmul
from tokenloom.kernels.invariant.tiled import tiled_linear
from tokenloom.kernels.op import Function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _sum(x: Tensor, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    if not x.is_floating_point() or not x.numel():
        return x.sum(dim, keepdim, dtype=dtype)
    total = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.is_cpu and dim in (-1, x.ndim - 1):  # a CPU's scan goes from left to right, and is one call
        total = total.cumsum(-1)[..., -1:]
    while (length := total.shape[dim]) > 1:
        half = 1 << (length - 1).bit_length() - 1
        total, rest = total.narrow(dim, 0, half).clone(), total.narrow(dim, half, length - half)
        total.narrow(dim, 0, length - half).add_(rest)
    return (total if keepdim else total.squeeze(dim)).to(dtype or x.dtype, copy=True)


def _mean(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return (_sum(x.float(), dim, keepdim) / x.shape[dim]).to(x.dtype)


def _length(x: Tensor, *, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _sum(x.float().square(), dim, keepdim).sqrt_().to(dtype or x.dtype)


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    masses = (x.double() - x.amax(dim, keepdim=True)).exp_().float()
    return (masses / _sum(masses, dim, keepdim=True)).to(dtype or x.dtype)


def _log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    shifted = x.double() - x.amax(dim, keepdim=True)
    total = _sum(shifted.exp().float(), dim, keepdim=True)
    return shifted.sub_(total.double().log_().float()).to(dtype or x.dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = tiled_linear(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1]) if x.is_cpu else exact_matmul(x, weight.T)
    return y if bias is None else y.add_(bias)


def _matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    return exact_matmul(a, b) if out is None else out.copy_(exact_matmul(a, b))


def _addmm(x: Tensor, a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    return _add(x, _linear(a, b.T), alpha=alpha)


def _attention(
    q: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None = None, *, scale: float, enable_gqa: bool = False
) -> Tensor:
    return exact_attention(q, keys, values, attn_mask, scale)


def _add(x: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    if alpha == 1:
        return x + other
    return (x + (other.float() if isinstance(other, Tensor) else other) * alpha).to(torch.result_type(x, other))


def _in_float64(formula: Function) -> Function:
    """PyTorch's exp, log and tanh take a tail as one more vector. Should a build not, the rounding hides it."""
    return lambda x, **options: formula(x.double(), **options).to(x.dtype if x.is_floating_point() else torch.float32)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    assert not inplace
    return x / (-x).exp_().add_(1)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    odd = ((x + 0.044715 * x * x * x) * (2 / torch.pi) ** 0.5).tanh_() if approximate == "tanh" else (x / 2**0.5).erf_()
    return odd.add_(1).mul_(x).mul_(0.5)


def _in_place(function: Function) -> Function:
    return lambda x, *arguments, **options: x.copy_(function(x, *arguments, **options))


def _with_in_place_forms(functions: dict[str, Function]) -> dict[str, Function]:
    return functions | {f"{name}_": _in_place(function) for name, function in functions.items()}


# By name, which a function shares with its method. A call with arguments that a stand-in lacks fails.
_ON_ANY_DEVICE: dict[str, Function] = _with_in_place_forms({"addmm": _addmm}) | {
    "sum": _sum,
    "mean": _mean,
    "linalg_vector_norm": _length,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
}
_ON_A_CPU = _with_in_place_forms(
    {
        "addcmul": lambda x, a, b: x + a * b,
        "add": _add,
        "sigmoid": _in_float64(lambda x: (-x).exp_().add_(1).reciprocal_()),
        "silu": _in_float64(_silu),
        "gelu": _in_float64(_gelu),
        "softplus": _in_float64(lambda x: F.relu(x) + x.abs().neg_().exp_().log1p_()),
        **{name: _in_float64(getattr(torch, name)) for name in ("exp", "log", "log1p", "tanh")},
    }
)


class _InvariantArithmetic(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in _ON_ANY_DEVICE:
            func = _ON_ANY_DEVICE[name]
        elif name in _ON_A_CPU and args[0].is_cpu and (kwargs or name not in ("add", "add_")):
            func = _ON_A_CPU[name]
        return func(*args, **(kwargs or {}))


def invariant(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The function, with batch-invariant arithmetic in place of PyTorch's."""

    @functools.wraps(function)
    def with_invariant_arithmetic(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with _InvariantArithmetic():
            return function(*arguments, **options)

    return with_invariant_arithmetic
