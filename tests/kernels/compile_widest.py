"""Compiles the largest tiles for a card that is not there: python compile_widest.py CAPABILITY

It fails if one needs more shared memory than the card has. Attention's tiles depend on heads and drafts, not on tokens.
The matrices have real sizes, and no storage.
"""

import sys
from dataclasses import replace

import torch
from compile_all import compile_instead_of_launching, registry_for

from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.activation import SILU
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, PREFILL_ATTENTION, AttentionCase
from tokenloom.kernels.ops.experts import GROUPED_GATE_UP, GROUPED_LINEAR, GroupedCase
from tokenloom.kernels.ops.latent import ABSORBED_ATTENTION, EXPANDED_ATTENTION, LatentCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.ops.quantized import QUANTIZED_LINEAR, SCALED_LINEAR, QuantizedCase, ScaledCase

VERIFYING = (DECODE_ATTENTION, AttentionCase(tokens=16, heads=16, kv_heads=1, head_size=256, rotary_size=64))
PREFILLING = (PREFILL_ATTENTION, AttentionCase(heads=1, kv_heads=1, head_size=256))
CASES = {
    89: [
        VERIFYING,
        PREFILLING,
        (ABSORBED_ATTENTION, LatentCase(heads=128)),
        (EXPANDED_ATTENTION, LatentCase(heads=1, qk_nope_head_dim=192, v_head_dim=256)),
    ],
    120: [VERIFYING, (PREFILL_ATTENTION, AttentionCase(heads=1, kv_heads=1, head_size=512))],
}

BLOCKS = Format("fp8", 128, 128)
EXPERTS = GroupedCase(tokens=8192, experts=32, choices=4, rows=5760, columns=2880, gate=SILU)
DENSE = {"rows": 5120, "columns": 17408}
MATRICES = {
    89: [
        (LINEAR, LinearCase(tokens=16, **DENSE)),
        (QUANTIZED_LINEAR, QuantizedCase(tokens=64, format=BLOCKS, **DENSE)),
        (SCALED_LINEAR, ScaledCase(tokens=8192, format=Format("int8"), **DENSE)),
        (GROUPED_LINEAR, replace(EXPERTS, format=MXFP4)),
    ],
    120: [
        (LINEAR, LinearCase(tokens=64, gated=True, **DENSE)),
        (SCALED_LINEAR, ScaledCase(tokens=128, format=Format("fp8"), **DENSE)),
        (GROUPED_LINEAR, EXPERTS),
        (GROUPED_GATE_UP, replace(EXPERTS, format=BLOCKS, quantized_inputs=True)),
    ],
}


class NoStorage:
    """In the place of `Random`."""

    device = torch.device("meta")

    def normal(self, *shape, dtype, **_):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def integers(self, low, high, *shape, dtype=torch.int32):
        return self.normal(*shape, dtype=dtype)


def main(capability):
    compiled = []
    compile_instead_of_launching(capability, compiled)
    registry = registry_for(capability)
    for cases, random in ((CASES, Random(torch.device("cpu"))), (MATRICES, NoStorage())):
        for op, case in cases[capability]:
            compiled.clear()
            registry.choose(op, case).kernel.function(**op.inputs(case, random))
            assert compiled, f"{op.name} launched nothing for {case}"


if __name__ == "__main__":
    main(int(sys.argv[1]))
