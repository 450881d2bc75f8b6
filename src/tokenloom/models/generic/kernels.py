"""Puts our kernels behind a transformers model's linear layers and RMS norms. A norm there is eight launches."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.ops.norm import ADD_RMS_NORM, NormCase, rms_norm
from tokenloom.kernels.registry import Chosen
from tokenloom.layers.base import Site


@torch.inference_mode()
def use_our_kernels(model: Any, site: Site) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.dtype == site.dtype and module.weight.is_contiguous():
            rows, columns = module.weight.shape
            case = LinearCase(rows=rows, columns=columns, bias=module.bias is not None, dtype=site.dtype)
            _replace_forward(module, site.kernels.bind(LINEAR, case), site.dtype, module.weight, module.bias)
        elif (found := _as_rms_norm(module)) is not None:
            case_of_norm = NormCase(width=len(module.weight), dtype=site.dtype)
            offset, eps = found
            module.kernel_gain, module.kernel_gain_offset = module.weight.float() + offset, offset
            _replace_forward(module, site.kernels.bind(ADD_RMS_NORM, case_of_norm), site.dtype, module.kernel_gain, eps)


def refresh_norms(model: Any) -> None:
    """After their weights have changed."""
    for module in model.modules():
        if hasattr(module, "kernel_gain_offset"):
            module.kernel_gain.copy_(module.weight.float() + module.kernel_gain_offset)


def _replace_forward(module: nn.Module, kernel: Chosen, dtype: torch.dtype, *arguments: object) -> None:
    own_forward = module.forward

    def forward(x: Tensor) -> Tensor:
        if not x.numel() or x.dtype != dtype:
            return own_forward(x)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return kernel[len(rows)](rows, *arguments).view(*x.shape[:-1], -1)

    module.forward = forward


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """If the module computes an RMS norm: what it adds to its weight to have the gain, and its epsilon."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_named_so = type(module).__name__.endswith("RMSNorm") and len(inspect.signature(module.forward).parameters) == 1
    if not is_named_so or not isinstance(weight, Tensor) or weight.ndim != 1 or not isinstance(eps, float):
        return None
    x = torch.randn(4, len(weight), generator=torch.Generator().manual_seed(0)).add_(1).to(weight.device)
    x *= torch.tensor([[1.0], [30.0], [eps**0.5], [0.01]], device=x.device)  # the third row shows where epsilon goes
    theirs = module(x)
    for offset in (0.0, 1.0):
        gain = weight.float() + offset
        if theirs.dtype == x.dtype and torch.allclose(theirs, rms_norm(x, gain, eps), rtol=1e-4, atol=1e-6):
            return offset, eps
    return None
