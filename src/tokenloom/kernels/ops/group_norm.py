"""An RMS norm over groups of channels, in place: on a head's values, all heads' queries, or Mamba-2's output."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random


@dataclass(frozen=True, kw_only=True)
class GroupNormCase(Case):
    groups: int
    size: int
    gains: bool = True
    gated: bool = False
    is_part: bool = False  # other ranks hold the rest of each group, so the mean squares are given


def group_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, gate: Tensor | None = None, mean_squares: Tensor | None = None
) -> None:
    """x = norm(x * silu(gate)) * weight, for x [tokens, groups, size] whose rows may lie apart.

    `weight` is [groups, size], `gate` [tokens, groups * size], and `mean_squares` [tokens, groups] float32.
    """
    wide = x.float() if gate is None else x * F.silu(gate.float()).view(x.shape)
    if mean_squares is None:
        mean_squares = wide.square().mean(-1)
    normed = wide * (mean_squares + eps).rsqrt_()[..., None]
    x.copy_(normed if weight is None else normed.mul_(weight))


def _inputs(case: GroupNormCase, random: Random) -> Inputs:
    tokens, groups, size = case.tokens, case.groups, case.size
    mean_squares = random.normal(tokens, groups + 1, dtype=torch.float32).square_()[:, 1:]
    return {
        "x": random.normal(tokens, groups + 2, size, dtype=case.dtype, std=2.0)[:, 1:-1],
        "weight": random.normal(groups, size, dtype=case.dtype, mean=1.0, std=0.3) if case.gains else None,
        "eps": 1e-1,
        "gate": random.normal(tokens, groups * size + 8, dtype=case.dtype)[:, 8:] if case.gated else None,
        "mean_squares": mean_squares if case.is_part else None,
    }


def _cost(case: GroupNormCase) -> Cost:
    passes = 3 if case.gated else 2
    return Cost(activation_bytes=passes * case.tokens * case.groups * case.size * case.dtype.itemsize)


def _refuses(platform: Platform, case: GroupNormCase) -> str | None:
    return "takes groups of up to 16,384 channels" if case.size > 2**14 else None


GROUP_RMS_NORM = Op(
    name="group_rms_norm",
    reference=group_rms_norm,
    inputs=_inputs,
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.group_norm:group_rms_norm", refuses=_refuses)],
    checks=[
        GroupNormCase(tokens=3, groups=2, size=256, gains=False),
        GroupNormCase(tokens=2, groups=3, size=40, gated=True),
        GroupNormCase(tokens=3, groups=1, size=1536, is_part=True),
    ],
    benchmarks=[GroupNormCase(tokens=tokens, groups=8, size=512, gated=True) for tokens in (1, 8192)],
    mutates=["x"],
)
