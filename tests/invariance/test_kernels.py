"""The mode's own kernels: on a GPU the real ones, elsewhere in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.marks import opt_in_unless
from tokenloom.bench.kernel_check import check_kernel
from tokenloom.kernels.batch import DecodeMetadata, PrefillMetadata, Span, query_tiles
from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.invariant.catalog import VARIANTS
from tokenloom.kernels.matrix import INT4
from tokenloom.kernels.op import Platform, Random
from tokenloom.kernels.ops.activation import GELU_TANH, Gate
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, PREFILL_ATTENTION, AttentionCase
from tokenloom.kernels.ops.experts import TOKEN_EXPERTS, ExpertsCase
from tokenloom.kernels.paged import FP8
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.moe.pipeline import Pipeline, Routed

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OWN = [name for name, variant in VARIANTS.items() if variant.target or variant.tiling]
QUICK = OWN if DEVICE.type == "cuda" else {"linear", "delta_decode", "absorbed_attention"}


@pytest.mark.parametrize("name", opt_in_unless(OWN, QUICK))
def test_a_variant_matches_the_ops_reference(name):
    op, registry = OPS[name], Registry(detect_platform(DEVICE), batch_invariant=True)
    [kernel] = [kernel for kernel in registry.kernels(op) if kernel.name == VARIANTS[name].name]
    cases = [replace(case, dtype=torch.float16) for case in op.checks]
    # The mode has its sets of ranks take no turns at the shared experts, unlike the plain reference.
    cases = [case for case in cases if not (name == "route" and case.held)]
    cases = [case for case in cases if registry.refusal(kernel, case) is None]
    verdicts = [check_kernel(op, registry.fit(op, kernel, case), case, DEVICE) for case in cases]
    assert verdicts
    assert [verdict for verdict in verdicts if not verdict.passed] == []


@pytest.fixture
def rows_sum_alike(monkeypatch):
    """As in a card's matrix instruction. The interpreter's BLAS rounds a row by its place in the tile."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, sums, *precision):
        products = a.data.astype(np.float64) @ b.data.astype(np.float64)
        return TensorHandle((products + sums.data).astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.mark.usefixtures("rows_sum_alike")
@pytest.mark.parametrize("window", [None, 300])
def test_a_querys_attention_has_the_same_bits_in_any_chunk_and_in_decoding(window, monkeypatch):
    from tokenloom.kernels.invariant import gpu_attention

    case = AttentionCase(tokens=12, past=505, heads=2, kv_heads=1, head_size=32, window=window, sinks=True)
    inputs = PREFILL_ATTENTION.inputs(replace(case, dtype=torch.float16), Random(DEVICE))
    q, whole = inputs.pop("q"), inputs.pop("metadata")

    def attend(first, end, decodes=False):
        rows = whole.positions[first:end], whole.slots[first:end], whole.block_table, whole.page_size, window
        spans = [Span(0, 0, case.past + first, end - first)]
        tiles = torch.tensor(query_tiles(spans), dtype=torch.int32, device=DEVICE)
        metadata = DecodeMetadata(*rows, query_len=end - first) if decodes else PrefillMetadata(*rows, spans, tiles)
        return gpu_attention.prefill_attention(q[first:end], metadata=metadata, **inputs)

    expected = attend(0, 12)
    for programs_an_sm in (0, 1000):  # contexts whole, and their splits shared out
        monkeypatch.setattr(gpu_attention, "_PROGRAMS_AN_SM", programs_an_sm)
        assert torch.equal(torch.cat([attend(*chunk) for chunk in pairwise([0, 5, 12])]), expected)
        assert torch.equal(torch.cat([attend(*chunk, decodes=True) for chunk in pairwise([6, 7, 10])]), expected[6:10])


DECODING = AttentionCase(tokens=2, requests=2, past=200, heads=2, kv_heads=1, head_size=32, dtype=torch.float16)
REAL_HEADS = [
    AttentionCase(tokens=3, requests=3, past=700, heads=32, kv_heads=4, head_size=128, qk_norm=True),
    AttentionCase(tokens=3, requests=3, past=700, heads=32, kv_heads=8, head_size=128, qk_norm=True, cache_dtype=FP8),
    AttentionCase(tokens=3, requests=3, past=700, heads=64, kv_heads=8, head_size=64, sinks=True, window=128),
    AttentionCase(tokens=3, requests=3, past=700, heads=16, kv_heads=2, head_size=512, qk_norm=True, rotary_size=128),
]


@pytest.mark.usefixtures("rows_sum_alike")
@pytest.mark.parametrize(
    "case",
    [
        replace(DECODING, qk_norm=True),
        replace(DECODING, past=128, window=100, head_size=24, rotary_size=8),
        *(pytest.param(case, marks=pytest.mark.gpu) for case in REAL_HEADS),
    ],
    ids=lambda case: f"heads of {case.head_size}",
)
def test_decoding_rotates_and_caches_a_token_as_prefill_does(case):
    from tokenloom.kernels.invariant import gpu_attention

    fused, apart = (DECODE_ATTENTION.inputs(case, Random(DEVICE)) for _ in range(2))
    q = gpu_attention.rotate_and_cache(apart.pop("qkv"), apart["cache"], apart["metadata"], apart.pop("rotation"))
    assert torch.equal(gpu_attention.decode_attention(**fused), gpu_attention.prefill_attention(q, **apart))
    assert torch.equal(fused["cache"].view(torch.uint8), apart["cache"].view(torch.uint8))


ONE_TOKEN = ExpertsCase(experts=5, choices=3, hidden_size=80, width=24, local_share=0.7, dtype=torch.float16)
REAL_EXPERTS = [
    ExpertsCase(experts=128, choices=8, hidden_size=2048, width=768, adds=True),
    ExpertsCase(experts=16, choices=11, hidden_size=2048, width=512, local_share=0.25, dtype=torch.float16),
    ExpertsCase(experts=8, choices=2, hidden_size=4096, width=14336, adds=True),
    ExpertsCase(experts=8, choices=4, hidden_size=2880, width=2880, bias=True, gate=Gate(1.702, 7.0, 1.0), adds=True),
    ExpertsCase(experts=4, choices=1, hidden_size=2816, width=704, gate=GELU_TANH),
]


@pytest.mark.usefixtures("rows_sum_alike")
@pytest.mark.parametrize(
    "case",
    [
        ONE_TOKEN,
        replace(ONE_TOKEN, choices=2, bias=True, adds=True),
        *(pytest.param(case, marks=pytest.mark.gpu) for case in REAL_EXPERTS),
    ],
    ids=lambda case: f"{case.choices} of {case.experts}",
)
def test_one_tokens_experts_have_the_bits_that_it_gets_among_many(case):
    platform = replace(detect_platform(DEVICE), interprets_triton=False, device_type="cuda")
    if DEVICE.type == "cpu":
        platform = replace(platform, capability=(8, 0))
    registry = Registry(platform, batch_invariant=True)
    assert not registry.choose(TOKEN_EXPERTS, case).is_reference
    pipeline = Pipeline(registry, case, quantizes=lambda tokens: False)
    x, experts, weights, ids, residual = TOKEN_EXPERTS.inputs(replace(case, tokens=6), Random(DEVICE)).values()

    def run(rows):
        own = None if residual is None else residual[rows].clone()
        return pipeline.run(pipeline.prepare(x[rows]), Routed(weights[rows], ids[rows]), experts, own)

    assert torch.equal(torch.cat([run([row]) for row in range(len(x))]), run(slice(None)))


@pytest.mark.parametrize(
    ("changes", "overrides", "is_taken"),
    [
        ({}, {}, True),
        ({"tokens": 2}, {}, False),
        ({"dtype": torch.float32}, {}, False),
        ({"format": INT4}, {}, False),
        ({}, {"grouped_linear": "torch"}, False),
        ({}, {"combine": "torch"}, False),
    ],
)
def test_one_token_gets_its_own_kernels_only_where_they_repeat_those_of_many(changes, overrides, is_taken):
    registry = Registry(Platform("cuda", (9, 0), has_triton=True), overrides, batch_invariant=True)
    assert registry.choose(TOKEN_EXPERTS, replace(REAL_EXPERTS[0], **changes)).is_reference != is_taken


@pytest.mark.parametrize(
    ("capability", "flags"),
    [(90, ["--once"]), *(pytest.param(capability, [], marks=pytest.mark.opt_in) for capability in (80, 89, 90))],
    ids=["90, once", "80", "89", "90"],
)
def test_the_variants_compile_so_that_every_tile_sums_alike(capability, flags):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = [sys.executable, "-m", "tests.invariance.compile_variants", str(capability), *flags]
    done = subprocess.run(script, env=environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
