"""What every matrix kernel does with its float32 products: the gate, the multiplier, the residual add and the store."""

from typing import Any

import triton
import triton.language as tl

from tokenloom.kernels.ops.activation import SILU, Gate


def gate_constants(gate: Gate | None) -> dict[str, Any]:
    """Launch keywords for a kernel that calls `apply_gate` if it is `GATED`."""
    used = gate or SILU
    return {"GATED": gate is not None, "ALPHA": used.alpha, "LIMIT": used.limit, "SHIFT": used.shift}


@triton.jit
def apply_gate(
    gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """What `Gate` computes, on float32."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    if SHIFT != 0:
        up += SHIFT
    return gate * tl.sigmoid(gate * ALPHA) * up


@triton.jit
def store_result(pointers: tl.tensor, y: tl.tensor, mask: tl.tensor, multiplier: tl.tensor, adds: tl.tensor) -> None:
    """Stores multiplier * y, on top of what is there if it `adds`."""
    y *= multiplier
    if adds:
        y += tl.load(pointers, mask).to(tl.float32)
    tl.store(pointers, y, mask)
