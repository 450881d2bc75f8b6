import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.moe.quantized import save_quantized
from tests.oracle import assert_matches, generate, load, random_model, random_prompts
from tests.quant.integer_writers import HEAD_TOO, MATRICES, SIZES, awq, by_name, gptq

pytestmark = pytest.mark.gpu

GPTQ = {"quant_method": "gptq", "group_size": 32}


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
