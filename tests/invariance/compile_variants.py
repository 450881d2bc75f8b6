"""Compiles the mode's own kernels and tiles for a card that is not there: python -m ... CAPABILITY [--once]

Every launch of a shape must have been compiled without fused arithmetic, and with matrix instructions that each take
the same columns.
"""

import argparse
import re
from dataclasses import replace

import torch

from tests.kernels.compile_all import compile_instead_of_launching, registry_for
from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.invariant.catalog import VARIANTS
from tokenloom.kernels.matrix import INT4, MXFP4, NVFP4, Format
from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.activation import SILU
from tokenloom.kernels.ops.attention import AttentionCase
from tokenloom.kernels.ops.experts import ExpertsCase, GroupedCase
from tokenloom.kernels.ops.latent import LatentCase
from tokenloom.kernels.ops.linear import LinearCase
from tokenloom.kernels.ops.quantized import QuantizedCase
from tokenloom.kernels.paged import FP8
from tokenloom.kernels.registry import Registry

WITH_PRODUCTS = ("_gemm", "hopper_gemm", "_ordered_up", "_ordered_down", "_attend", "_hopper_prefill")
FORMATS = [Format("fp8"), Format("fp8", 128, 128), Format("int8"), INT4, NVFP4, MXFP4]
PRODUCTS = [
    ("linear", LinearCase(rows=4096, columns=4096)),
    ("quantized_linear", QuantizedCase(rows=4096, columns=4096, format=FORMATS[0])),
    ("grouped_linear", GroupedCase(experts=128, choices=8, rows=1536, columns=2048, gate=SILU)),
    ("grouped_linear", GroupedCase(experts=32, choices=4, rows=2880, columns=2880, format=MXFP4)),
    ("grouped_linear", GroupedCase(experts=128, choices=8, rows=2048, columns=768, format=FORMATS[1])),
    *(("quantized_linear", QuantizedCase(rows=4096, columns=4096, format=format)) for format in FORMATS[1:]),
]
HEADS = [
    AttentionCase(heads=32, kv_heads=8, head_size=128),
    AttentionCase(heads=32, kv_heads=8, head_size=128, cache_dtype=FP8),
    AttentionCase(heads=64, kv_heads=8, head_size=64, sinks=True, window=128),
    AttentionCase(heads=24, kv_heads=4, head_size=256),
    AttentionCase(heads=16, kv_heads=2, head_size=512),
    AttentionCase(heads=4, kv_heads=2, head_size=256, dtype=torch.float32),
]


def launch(registry, name, case, smaller=None):
    """With the tile of `case`, on the inputs of a smaller one."""
    op = OPS[name]
    kernel = registry.choose(op, case).kernel
    assert kernel.needs_triton, (name, case)
    kernel.function(**op.inputs(smaller or case, Random(torch.device("cpu"))))


def launch_product(registry, name, shape):
    smaller = replace(shape, rows=256, **({"experts": 8} if name == "grouped_linear" else {}))
    for tokens in (1, 32, 128, 512, 8192):
        launch(registry, name, replace(shape, tokens=tokens), smaller)


def launch_attention(registry, shape):
    """Each with its splits shared out, and whole."""
    for name, requests, length in (("decode_attention", 1, 1), ("decode_attention", 1, 5), ("prefill_attention", 1, 9)):
        for past in (0, 300) if name == "decode_attention" else (0,):
            launch(registry, name, replace(shape, tokens=requests * length, requests=requests, past=past))
    launch(registry, "prefill_attention", replace(shape, tokens=9, past=300))


def columns_of_a_thread(kernel):
    """With 2, an instruction takes 16 consecutive columns, as it does from shared memory. Above, they interleave."""
    widths = [int(width) for width in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])]
    return max([2, *widths])


def main(capability, once):
    compiled = []
    compile_instead_of_launching(capability, compiled, once)
    registry = Registry(registry_for(capability).platform, batch_invariant=True)

    def check(shape):
        products = [kernel for kernel in compiled if kernel.name in WITH_PRODUCTS]
        assert products
        assert not any(kernel.metadata.enable_fp_fusion for kernel in products), shape
        assert len({columns_of_a_thread(kernel) for kernel in products}) == 1, shape
        compiled.clear()

    for name, shape in PRODUCTS[: 1 if once else None]:
        launch_product(registry, name, shape)
        check(shape)
    for choices in (8, 1, 2, 11)[: 1 if once else None]:
        shape = ExpertsCase(experts=choices + 1, choices=choices, hidden_size=2048, width=768, adds=True)
        launch(registry, "token_experts", shape)
        launch_product(registry, "grouped_linear", shape.products()[0])
        check(shape)
    for shape in HEADS[: 1 if once else None]:
        if shape.cache_dtype is None or capability >= 89:
            launch_attention(registry, shape)
            check(shape)
    for tokens, past in ((1, 0), (2, 300)):
        launch(registry, "absorbed_attention", LatentCase(tokens=tokens, past=past, heads=16))
    check("latent")
    for name in (name for name, variant in VARIANTS.items() if variant.target and "attention" not in name):
        launch(registry, name, OPS[name].checks[0 if name in ("token_experts", "rotate_and_cache") else -1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("--once", action="store_true", help="one variant of each function")
    main(**vars(parser.parse_args()))
