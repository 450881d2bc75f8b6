"""The promise of --batch-invariant at real widths, in bf16, under graphs."""

import pytest

from tests.invariance.regimes import regimes_that_differ
from tests.oracle import random_model

pytestmark = pytest.mark.gpu

WIDE = {"vocab_size": 4099, "max_position_embeddings": 4096, "hidden_size": 2048, "intermediate_size": 6144}
WIDE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "qwen3": {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128},
    "gpt_oss": {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 8},
    "deepseek_v3": {"num_key_value_heads": 32, "n_routed_experts": 16, "first_k_dense_replace": 1},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}
ON_THE_CARD = {"device": "cuda", "dtype": "bfloat16", "block_size": 16, "vocab_size": WIDE["vocab_size"]}
ON_THE_CARD |= {"lengths": (2500, 1, 700, 255, *range(5, 41)), "max_num_seqs": 48, "reply_length": 48}


def save(folder, model_type):
    random_model(model_type, device="cuda", **WIDE | MODELS[model_type]).bfloat16().save_pretrained(folder)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((model_type, {}) for model_type in MODELS),
        ("qwen3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("qwen3_moe", {"quantization": "int4"}),
        ("qwen3_moe", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_a_request_has_the_same_bits_however_it_is_run(tmp_path, model_type, settings):
    save(tmp_path, model_type)
    assert regimes_that_differ(tmp_path, batch_invariant=True, **ON_THE_CARD, **settings) == set()


def test_the_property_fails_with_the_mode_off(tmp_path):
    save(tmp_path, "qwen3")
    assert "in a batch" in regimes_that_differ(tmp_path, **ON_THE_CARD)
