"""On a GPU these run the real kernels; elsewhere, Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

from tokenloom.bench.kernel_check import check_kernel, check_op
from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import Kernel
from tokenloom.kernels.ops.activation import SILU, SILU_AND_MUL, silu_and_mul
from tokenloom.kernels.ops.experts import GROUPED_LINEAR, GroupedCase
from tokenloom.kernels.ops.routing import ROUTE, Held, Routing
from tokenloom.kernels.registry import REFERENCE, Registry, detect_platform

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def triton_kernels(op):
    return {kernel.name for kernel in op.kernels if kernel.needs_triton}


def in_alternating_dtypes(op, registry):
    """Each case once, which halves the interpreter's time."""
    for kernel in (kernel for kernel in registry.kernels(op) if kernel.name != REFERENCE):
        for index, check in enumerate(op.checks):
            cases = [replace(check, dtype=dtype) for dtype in (torch.float16, torch.float32)]
            if taken := [case for case in cases if registry.refusal(kernel, case) is None]:
                case = taken[index % len(taken)]
                yield check_kernel(op, registry.fit(op, kernel, case), case, DEVICE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on infinities
@pytest.mark.parametrize("name", OPS)
def test_every_kernel_matches_its_reference(name, request):
    op, registry = OPS[name], Registry(detect_platform(DEVICE))
    in_every_dtype = DEVICE.type == "cuda" or request.config.getoption("--opt-in")
    verdicts = list(check_op(op, registry, DEVICE) if in_every_dtype else in_alternating_dtypes(op, registry))
    hopper_only = set() if registry.platform.capability == (9, 0) else {"gluon"}  # Gluon has no interpreter
    assert {verdict.kernel for verdict in verdicts} >= triton_kernels(op) - hopper_only
    assert [verdict for verdict in verdicts if not verdict.passed] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_the_chosen_kernels_match_at_real_sizes(name):
    op, registry = OPS[name], Registry(detect_platform(DEVICE))
    verdicts = [check_kernel(op, registry.choose(op, case).kernel, case, DEVICE) for case in op.benchmarks]
    assert verdicts
    assert [verdict for verdict in verdicts if not verdict.passed] == []


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [None, SILU], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("format", "rounded"),
    [*product([Format("fp8"), Format("fp8", 128, 128), Format("int8")], [False, True]), (MXFP4, False)],
    ids=str,
)
def test_every_tile_of_a_quantised_product_matches_on_a_full_chip(format, rounded, gate):
    """Small cases get small tiles, and have too few steps for a race in the pipeline to show."""
    registry = Registry(detect_platform(DEVICE))
    shape = GroupedCase(experts=8, choices=2, rows=5760, columns=2880, format=format, gate=gate)
    for tokens in (32, 64, 128, 2048):
        case = replace(shape, tokens=tokens, quantized_inputs=rounded)
        verdict = check_kernel(GROUPED_LINEAR, registry.choose(GROUPED_LINEAR, case).kernel, case, DEVICE)
        assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("capability", "flags"),
    [(90, ["--once"]), *(pytest.param(capability, [], marks=pytest.mark.opt_in) for capability in (80, 90))],
    ids=["90, once", "80", "90"],
)
def test_every_kernel_compiles(capability, flags):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = [sys.executable, str(Path(__file__).with_name("compile_all.py")), str(capability), *flags]
    done = subprocess.run(script, env=environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = {(op, kernel): outcome for op, kernel, outcome in map(str.split, done.stdout.splitlines())}
    assert outcomes.keys() == {(op.name, kernel) for op in OPS.values() for kernel in triton_kernels(op)}
    # Only Hopper must take them all; an older card may be refused by name, as for fp8.
    assert set(outcomes.values()) <= ({"compiled"} if capability == 90 else {"compiled", "refused"})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernel", [ROUTE.reference, ROUTE.kernels[0]], ids=["torch", "triton"])
def test_a_token_of_nan_logits_still_gets_experts_that_exist(kernel):
    function = kernel.function if isinstance(kernel, Kernel) else kernel
    grouped = Routing(experts=30, top_k=5, scoring="sigmoid", group_count=6, k_group=2, group_select_mode=1)
    for routing in (Routing(experts=12, top_k=3, renormalize=True), grouped):
        logits = torch.tensor([[torch.nan], [-torch.nan]], device=DEVICE).repeat(1, routing.experts)
        _, ids = function(logits, routing, Held(range(routing.experts)))
        for row in ids.tolist():
            assert len(set(row) & set(range(routing.experts))) == routing.top_k


def leaves_an_element_unwritten(x):
    out = x.new_empty(x.shape[0], x.shape[1] // 2)
    out[:, 1:] = silu_and_mul(x)[:, 1:]
    return out


@pytest.mark.parametrize("wrong", [leaves_an_element_unwritten, lambda x: silu_and_mul(x) * 1.05, lambda x: x])
def test_the_check_fails_a_wrong_kernel(wrong):
    assert not check_kernel(SILU_AND_MUL, Kernel("wrong", wrong), SILU_AND_MUL.checks[0], DEVICE).passed
