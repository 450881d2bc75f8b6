"""What every matrix kernel does with its float32 products: the gate, the multiplier, the residual add and the store."""

from typing import Any

import triton
import triton.language as tl

from tokenloom.kernels.ops.activation import SILU, Gate


def gate_constants(gate: Gate | None) -> dict[str, Any]:
    """Launch keywords for a kernel that calls `apply_gate`, unless `GATE` is None."""
    used = gate or SILU
    return {"GATE": gate and gate.function, "ALPHA": used.alpha, "LIMIT": used.limit, "SHIFT": used.shift}


@triton.jit
def silu_gate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def apply_gate(
    gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """What `Gate` computes, on float32."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if SHIFT != 0:
        up += SHIFT
    # (1 + tanh(z)) / 2 is sigmoid(2z).
    logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GATE == "gelu_tanh" else gate * ALPHA
    return gate * tl.sigmoid(logit) * up


@triton.jit
def gate_bands(
    y: tl.tensor, GATE: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """`apply_gate` on y [rows, tokens], in which eight rows of the gate alternate with their eight of up."""
    gate, up = tl.split(tl.permute(tl.reshape(y, (y.shape[0] // 16, 2, 8, y.shape[1])), (0, 2, 3, 1)))
    return tl.reshape(apply_gate(gate, up, GATE, ALPHA, LIMIT, SHIFT), (y.shape[0] // 2, y.shape[1]))


@triton.jit
def store_result(pointers: tl.tensor, y: tl.tensor, mask: tl.tensor, multiplier: tl.tensor, adds: tl.tensor) -> None:
    """Stores multiplier * y, on top of what is there if it `adds`."""
    y *= multiplier
    if adds:
        y += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, y, mask)
