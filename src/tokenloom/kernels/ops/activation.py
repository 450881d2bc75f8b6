"""Gated activations."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.matrix import Format, needs_e4m3, quantize
from tokenloom.kernels.op import Case, Cost, Inputs, Kernel, Op, Platform, Random

FP8_GROUP = 128  # channels that share a scale


@dataclass(frozen=True)
class Gate:
    """An MLP's activation: f(g) * (u + shift), where g = min(gate, limit) and u = clamp(up, -limit, limit).

    `swish` is g * sigmoid(alpha * g). `relu2` is the square of ReLU, and has no gate: it takes the up half alone.
    """

    alpha: float = 1.0
    limit: float | None = None
    shift: float = 0.0
    function: Literal["swish", "gelu_tanh", "relu2"] = "swish"

    @property
    def halves(self) -> int:
        """The rows of the up projection, for each channel."""
        return 1 if self.function == "relu2" else 2

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.function == "gelu_tanh":
            opened = F.gelu(gate, approximate="tanh")
        else:
            opened = F.silu(gate) if self.alpha == 1.0 else gate * (gate * self.alpha).sigmoid()
        return opened * (up + self.shift if self.shift else up)


SILU = Gate()
GELU_TANH = Gate(function="gelu_tanh")
RELU2 = Gate(function="relu2")


@dataclass(frozen=True, kw_only=True)
class GateCase(Case):
    width: int  # of the output
    fp8_out: bool = False


def silu_and_mul(x: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: SiLU of the first half, times the second."""
    width = x.shape[-1] // 2
    return F.silu(x[..., :width]).mul_(x[..., width:])


def column_major_scales(values: Tensor) -> Tensor:
    """Room for the scales of values [tokens, width], with each column aligned to 16 bytes, as TMA wants."""
    tokens, width = values.shape
    return values.new_empty(-(-width // FP8_GROUP), -(-tokens // 4) * 4, dtype=torch.float32).T[:tokens]


def silu_and_mul_or_fp8(x: Tensor, fp8_out: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    if not fp8_out:
        return silu_and_mul(x)
    values, scales, *_ = quantize(silu_and_mul(x.float()), Format("fp8", 1, FP8_GROUP))
    assert scales is not None
    return values, column_major_scales(values).copy_(scales)


def swiglu(x: Tensor, alpha: float, limit: float | None) -> Tensor:
    """[tokens, 2 * width] to [tokens, width], with gate and up interleaved."""
    wide = x.float()
    return Gate(alpha, limit, 1.0)(wide[..., ::2], wide[..., 1::2]).to(x.dtype)


def _inputs(case: GateCase, random: Random) -> Inputs:
    return {"x": random.normal(case.tokens, 2 * case.width, dtype=case.dtype, std=3.0)}


def _cost(case: GateCase) -> Cost:
    written = 1 + 4 / FP8_GROUP if case.fp8_out else case.dtype.itemsize
    return Cost(activation_bytes=case.tokens * case.width * (2 * case.dtype.itemsize + written))


def _refuses(platform: Platform, case: GateCase) -> str | None:
    return needs_e4m3(platform) if case.fp8_out else None


SILU_AND_MUL = Op(
    name="silu_and_mul",
    reference=silu_and_mul_or_fp8,
    inputs=lambda case, random: _inputs(case, random) | ({"fp8_out": True} if case.fp8_out else {}),
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.activation:silu_and_mul", refuses=_refuses)],
    checks=[GateCase(tokens=3, width=2880), GateCase(width=5), GateCase(tokens=5, width=2880, fp8_out=True)],
    benchmarks=[GateCase(tokens=tokens, width=12288) for tokens in (128, 8192)]
    + [GateCase(tokens=8192, width=12288, fp8_out=True)],
)

SWIGLU = Op(
    name="swiglu",
    reference=swiglu,
    inputs=lambda case, random: _inputs(case, random) | {"alpha": 1.702, "limit": 7.0 if case.tokens > 1 else None},
    cost=_cost,
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.activation:swiglu")],
    checks=[GateCase(tokens=3, width=2880), GateCase(width=5)],
    benchmarks=[GateCase(tokens=tokens, width=12288) for tokens in (128, 8192)],
)


@dataclass(frozen=True, kw_only=True)
class ActivationCase(Case):
    width: int  # of the output
    gate: Gate


def activate(x: Tensor, gate: Gate) -> Tensor:
    """[tokens, halves * width] to [tokens, width]: any activation, where no matrix kernel has it fused."""
    wide = x.float()
    return (wide.relu().square() if gate.function == "relu2" else gate(*wide.chunk(2, -1))).to(x.dtype)


def _activation_inputs(case: ActivationCase, random: Random) -> Inputs:
    x = random.normal(case.tokens, case.gate.halves * case.width, dtype=case.dtype, std=3.0)
    return {"x": x, "gate": case.gate}


ACTIVATE = Op(
    name="activate",
    reference=activate,
    inputs=_activation_inputs,
    cost=lambda case: Cost(activation_bytes=case.tokens * case.width * (case.gate.halves + 1) * case.dtype.itemsize),
    kernels=[Kernel("triton", "tokenloom.kernels.gpu.activation:activate")],
    checks=[ActivationCase(tokens=3, width=2880, gate=GELU_TANH), ActivationCase(tokens=2, width=37, gate=RELU2)],
    benchmarks=[ActivationCase(tokens=tokens, width=12288, gate=GELU_TANH) for tokens in (128, 8192)],
)
