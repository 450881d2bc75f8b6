"""Compiles the attention kernels' largest tiles for a card that is not there: python compile_widest.py CAPABILITY

It fails if one needs more shared memory than the card has. Tiles depend on heads and drafts, not on tokens.
"""

import sys

import torch
from compile_all import CARDS, compile_instead_of_launching

from tokenloom.kernels.op import Platform, Random
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, PREFILL_ATTENTION, AttentionCase
from tokenloom.kernels.ops.latent import ABSORBED_ATTENTION, EXPANDED_ATTENTION, LatentCase
from tokenloom.kernels.registry import Registry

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


def main(capability):
    compiled = []
    compile_instead_of_launching(capability, compiled)
    shared_memory = CARDS[capability].shared_memory
    registry = Registry(Platform("cuda", divmod(capability, 10), has_triton=True, shared_memory=shared_memory))
    for op, case in CASES[capability]:
        compiled.clear()
        registry.choose(op, case).kernel.function(**op.inputs(case, Random(torch.device("cpu"))))
        assert compiled, f"{op.name} launched nothing for {case}"


if __name__ == "__main__":
    main(int(sys.argv[1]))
