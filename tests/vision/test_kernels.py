"""The Triton kernels with rotary positions that differ from those in the cache. Without a card, in the interpreter."""

import copy

import pytest
import torch

from tokenloom.kernels.op import Random
from tokenloom.kernels.ops.attention import DECODE_ATTENTION, ROTATE_AND_CACHE, AttentionCase
from tokenloom.kernels.registry import Registry, detect_platform

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPE = {"heads": 4, "kv_heads": 2, "head_size": 32, "rotary_size": 16, "qk_norm": True, "dtype": torch.float32}


@pytest.mark.parametrize(("op", "tokens"), [(DECODE_ATTENTION, 2), (DECODE_ATTENTION, 6), (ROTATE_AND_CACHE, 10)])
def test_a_kernel_turns_by_the_rotary_positions_and_caches_by_the_others(op, tokens):
    case, registry = AttentionCase(tokens=tokens, requests=2, past=40, **SHAPE), Registry(detect_platform(DEVICE))
    inputs = op.inputs(case, Random(DEVICE))
    unlagged, metadata = copy.deepcopy(inputs), inputs["metadata"]
    lags = torch.tensor([7, 30], dtype=torch.int32, device=DEVICE).repeat_interleave(tokens // 2)
    metadata.rotary_positions = metadata.positions - lags
    ours = copy.deepcopy(inputs)
    [kernel] = [registry.fit(op, kernel, case) for kernel in op.kernels if kernel.name == "triton"]
    expected, got = op.reference(**inputs), kernel.function(**ours)
    assert not torch.allclose(expected, op.reference(**unlagged), atol=1e-2)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours["cache"], inputs["cache"], atol=1e-4, rtol=1e-4, equal_nan=True)
