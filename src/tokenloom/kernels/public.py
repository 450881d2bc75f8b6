"""Ops for callers who bring their own model. Each runs the kernel that the engine would choose on that device."""

import functools

import torch
from torch import Tensor

from tokenloom.kernels.op import Function, Op
from tokenloom.kernels.ops.activation import SILU_AND_MUL, SWIGLU, GateCase
from tokenloom.kernels.registry import Registry, detect_platform


@functools.cache
def registry_for(device: torch.device) -> Registry:
    return Registry(detect_platform(device))


def on_device_of(x: Tensor) -> torch.cuda.device:
    """Triton launches on the current device, whichever its arguments are on."""
    return torch.cuda.device(x.device.index if x.is_cuda else -1)


def _rows_and_kernel(op: Op[GateCase], x: Tensor, fp8_out: bool = False) -> tuple[Tensor, Function]:
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"x must be float32, float16 or bfloat16, not {x.dtype}.")
    if not x.ndim or x.shape[-1] % 2 or not x.shape[-1]:
        raise ValueError(f"x must end in an even dimension, for the gate and up, but its shape is {list(x.shape)}.")
    rows = x.reshape(-1, x.shape[-1])
    case = GateCase(width=x.shape[-1] // 2, dtype=x.dtype, fp8_out=fp8_out)
    return rows, registry_for(x.device).bind(op, case)[len(rows)] if len(rows) else op.reference


def silu_and_mul(x: Tensor, fp8_out: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """[..., 2D] to [..., D]: SiLU of the first half, times the second.

    With `fp8_out`: e4m3 values, and float32 scales [..., ceil(D / 128)], each max(absmax, 1e-10) / 448 of 128 channels.
    Over the flattened tokens the scales are column-major, with the rows padded to a multiple of 4.
    """
    rows, kernel = _rows_and_kernel(SILU_AND_MUL, x, fp8_out)
    with on_device_of(x):
        result = kernel(rows, fp8_out)
    if fp8_out:
        return _like(x, result[0]), _like(x, result[1])
    return _like(x, result)


def swiglu(x: Tensor, alpha: float = 1.702, limit: float | None = 7.0) -> Tensor:
    """[..., 2D] to [..., D], with gate and up interleaved: g * sigmoid(alpha * g) * (u + 1), where
    g = min(gate, limit) and u = clamp(up, -limit, limit). `limit=None` does not clamp."""
    if limit is not None and not limit >= 0:
        raise ValueError(f"limit must be None or at least 0, not {limit}.")
    rows, kernel = _rows_and_kernel(SWIGLU, x)
    with on_device_of(x):
        return _like(x, kernel(rows, float(alpha), None if limit is None else float(limit)))


def _like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], rows.shape[1])
