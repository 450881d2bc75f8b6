import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gpu_oracle import assert_as_close_as_peer, rounded_copy
from tests.moe.quantized import save_quantized
from tests.oracle import assert_matches, generate, load, random_model, random_prompts
from tests.quant.integer_writers import HEAD_TOO, MATRICES, SIZES, awq, by_name, gptq
from tests.quant.writers import SCHEMES

pytestmark = pytest.mark.gpu

GPTQ = {"quant_method": "gptq", "group_size": 32}
# Qwen3-30B-A3B's, with a dense layer first. Every token takes every expert, so that no rounding changes a route.
REAL_WIDTHS = {"vocab_size": 4096, "max_position_embeddings": 2048, "hidden_size": 2048, "intermediate_size": 6144}
REAL_WIDTHS |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "mlp_only_layers": [0]}
REAL_WIDTHS |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        ("compressed int4", torch.bfloat16),
        ("compressed int4 with zero points", torch.bfloat16),
        ("compressed int4 by channel", torch.bfloat16),
        ("awq", torch.float16),
        ("compressed int8", torch.bfloat16),
        ("compressed int8 with zero points", torch.bfloat16),
        ("compressed nvfp4", torch.bfloat16),
        ("modelopt nvfp4", torch.float16),
        ("compressed mxfp4", torch.bfloat16),
        ("compressed mxfp8", torch.bfloat16),
    ],
    ids=str,
)
def test_a_device_format_matches_at_real_widths_in_every_bucket(tmp_path, scheme, dtype):
    meant = save_quantized(random_model("qwen3_moe", **REAL_WIDTHS), tmp_path, *SCHEMES[scheme]).cuda()
    assert_as_close_as_peer(meant, rounded_copy(meant, dtype), tmp_path, dtype=dtype, max_num_seqs=128)


@pytest.mark.parametrize(
    ("convert", "config"),
    [
        (by_name((MATRICES, awq(128))), {"quant_method": "awq"}),
        (by_name((HEAD_TOO, gptq(8, 32, True))), GPTQ | {"bits": 8, "lm_head": True}),
    ],
    ids=["awq", "gptq in 8 bits"],
)
def test_packed_integers_match_on_the_card(tmp_path, convert, config):
    meant = save_quantized(random_model("glm4_moe", **SIZES), tmp_path, convert, config)
    with load(tmp_path, device="cuda", max_num_seqs=2, max_num_batched_tokens=128, num_gpu_blocks_override=64) as llm:
        assert_matches(meant, generate(llm, random_prompts(70, 5), prompt_logprobs=1, max_tokens=3), 3e-3)


def test_int4_at_load_and_cache_scales_give_on_the_card_what_they_give_on_the_cpu(tmp_path):
    random_model("qwen3", hidden_size=128, head_dim=64, num_hidden_layers=1).save_pretrained(tmp_path)
    scales = {f"model.layers.0.self_attn.{part}_scale": torch.tensor(0.003) for part in "kv"}  # so small that they clip
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors | scales, tmp_path / "model.safetensors")
    [prompt], scores = random_prompts(40), []
    settings = {"quantization": "int4", "kv_cache_dtype": "fp8", "max_num_seqs": 2, "num_gpu_blocks_override": 64}
    for device in ("cpu", "cuda"):
        with load(tmp_path, device=device, max_num_batched_tokens=64, **settings) as llm:
            [result] = generate(llm, [prompt], prompt_logprobs=0, max_tokens=1)
        entries = zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
        scores.append(torch.tensor([entry[token].logprob for entry, token in entries]))
    assert (scores[0] - scores[1]).abs().median() < 5e-3  # a value on the edge between two steps may round either way
