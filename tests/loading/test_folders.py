"""Folders that were edited, or saved again by another tool. What transformers loads, loads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.moe.quantized import FP8, compressed_tensors, in_8_bits
from tests.moe.tiny import FAMILIES, following_its_limit
from tests.oracle import assert_matches, generate, load, random_model, random_prompts, save_random_model
from tokenloom.core.errors import ModelError

INDEX, NAME = "model.safetensors.index.json", "model.layers.0.mlp.down_proj.weight"


def assert_runs_as(model, folder, **settings):
    with load(folder, **settings) as llm:
        assert_matches(model, generate(llm, random_prompts(12), prompt_logprobs=1, max_tokens=1))


@pytest.mark.parametrize("patch", ["edited.safetensors", "patch.safetensors"])  # before and after the shards
def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path, patch):
    model = random_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    save_file({NAME: model.state_dict()[NAME].neg_()}, tmp_path / patch)
    index = json.loads((tmp_path / INDEX).read_text())
    index["weight_map"][NAME] = patch
    (tmp_path / INDEX).write_text(json.dumps(index))
    assert_runs_as(model, tmp_path)

    (tmp_path / INDEX).unlink()
    with pytest.raises(ModelError, match=f"both hold {NAME}, and no index"):
        load(tmp_path)
    (tmp_path / INDEX).write_text('{"weight_map": ["model.safetensors"]}')
    with pytest.raises(ModelError, match="weight_map must name a file"):
        load(tmp_path)


def test_a_single_file_comes_before_the_index_of_another_save(tmp_path, caplog):
    random_model("llama", seed=1).save_pretrained(tmp_path, max_shard_size="50KB")
    single = save_random_model(tmp_path, "llama")
    assert (tmp_path / INDEX).exists()
    assert_runs_as(single, tmp_path)
    assert "two saves" not in caplog.text
    random_model("llama", seed=2).save_pretrained(tmp_path, max_shard_size="50KB")
    assert_runs_as(single, tmp_path)
    assert "two saves. model.safetensors is loaded" in caplog.text


def test_a_tied_model_that_was_saved_without_its_head_loads(tmp_path):
    model = random_model("llama", tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path)
    assert "embed_tokens.weight" in load_file(tmp_path / "model.safetensors")
    assert_runs_as(model, tmp_path, hf_overrides={"architectures": "LlamaForCausalLM"})


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "glm4_moe", "gpt_oss"])
def test_experts_load_under_the_names_of_transformers_modules(tmp_path, family, caplog):
    model = following_its_limit(random_model(family, **FAMILIES[family]))
    model.save_pretrained(tmp_path)
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert_runs_as(model, tmp_path)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    ("family", "block", "ranks"),
    [("mixtral", "block_sparse_moe", 1), ("granitemoe", "block_sparse_moe", 1), ("gpt_oss", "mlp", 2)],
)
def test_experts_load_as_llmcompressor_writes_them(tmp_path, family, block, ranks, caplog):
    """One by one, as gate_proj, up_proj and down_proj, whatever the family's own layout."""
    model = following_its_limit(random_model(family, **FAMILIES[family]))
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    tensors = {name: x for name, x in saved.items() if "experts." not in name and "put_linear" not in name}
    for index, layer in enumerate(model.model.layers):
        experts = (getattr(layer, "mlp", None) or layer.block_sparse_moe).experts
        up, down = experts.gate_up_proj.data, experts.down_proj.data
        matrices, biases = (*up.chunk(2, 1), down), ()
        if family == "gpt_oss":
            matrices = up.mT[:, ::2], up.mT[:, 1::2], down.mT
            biases = experts.gate_up_proj_bias[:, ::2], experts.gate_up_proj_bias[:, 1::2], experts.down_proj_bias
        for expert in range(len(up)):
            names = [f"model.layers.{index}.{block}.experts.{expert}.{part}_proj" for part in ("gate", "up", "down")]
            for name, stack in zip(names, matrices, strict=True):
                stored, stack[expert] = in_8_bits(FP8, 1, None)(f"{name}.weight", stack[expert])
                tensors |= stored
            tensors |= {f"{name}.bias": stack[expert] for name, stack in zip(names, biases, strict=False)}
    save_file(
        {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()},
        tmp_path / "model.safetensors",
    )
    config = {"quantization_config": compressed_tensors("float", "channel")}
    assert_runs_as(model, tmp_path, hf_overrides=config, tensor_parallel_size=ranks)
    assert "no use for" not in caplog.text
