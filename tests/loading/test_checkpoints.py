"""Checkpoints as people save them, and as they break."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.oracle import assert_matches, generate, load, random_model, random_prompts, save_random_model
from tests.text.toy_model import write_toy_model
from tokenloom.core.errors import ContextLengthError, ModelError, NotEnoughMemoryError
from tokenloom.core.options import engine_options
from tokenloom.layers.caching import CachingLayer
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model


def assert_runs_as(model, folder, **settings):
    with load(folder, **settings) as llm:
        assert_matches(model, generate(llm, random_prompts(12, 3), prompt_logprobs=1))


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_tied_head_loads_with_and_without_its_copy(tmp_path):
    model = save_random_model(tmp_path, "llama", tie_word_embeddings=True)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert_runs_as(model, tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": model.lm_head.weight.data}))
    assert_runs_as(model, tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert_runs_as(model, tmp_path)


def test_a_missing_or_misshapen_tensor_is_a_load_error(tmp_path):
    save_random_model(tmp_path, "llama", tie_word_embeddings=False)
    edit_weights(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(ModelError, match=r"lacks the tensor lm_head\.weight"):
        load(tmp_path)
    with pytest.raises(ModelError, match=r"gate_proj\.weight has the shape \[72, 48\]"):
        load(tmp_path, hf_overrides={"intermediate_size": 80})


def test_rope_theta_means_the_same_in_both_places(tmp_path):
    model = save_random_model(tmp_path, "llama", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    assert_runs_as(model, tmp_path)
    edit_config(tmp_path, without=["rope_parameters"], rope_theta=77.0, rope_scaling=None)
    assert_runs_as(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sharded_16_bit_checkpoint_with_a_bom_loads(tmp_path, dtype):
    random_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + (tmp_path / "config.json").read_bytes())
    model = random_model("qwen2")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    assert_runs_as(model, tmp_path)
    sorted(tmp_path.glob("*.safetensors"))[1].unlink()
    with pytest.raises(ModelError, match=r"00002-of.* is missing"):
        load(tmp_path)


def test_nan_in_unused_cache_slots_has_no_effect(tmp_path):
    model = save_random_model(tmp_path, "mistral", sliding_window=4)
    with load(tmp_path, num_gpu_blocks_override=32) as llm:
        layers = [m for m in llm.session.engine.engine.runner.model.modules() if isinstance(m, CachingLayer)]
        for layer in layers:
            layer.cache.fill_(torch.nan)
        assert_matches(model, generate(llm, random_prompts(12, 1, 37)))


def test_the_context_shrinks_to_the_pool_and_says_so(tmp_path, caplog):
    model = save_random_model(tmp_path, "llama")
    with caplog.at_level(logging.WARNING, "tokenloom"), load(tmp_path, num_gpu_blocks_override=4) as llm:
        assert "shrinks from 256 to 64" in caplog.text
        with pytest.raises(ContextLengthError, match="64"):
            generate(llm, random_prompts(65))
        results = generate(llm, random_prompts(63, 60))
        assert [len(result.outputs[0].token_ids) for result in results] == [1, 4]
        assert_matches(model, results)
    with pytest.raises(NotEnoughMemoryError, match="num-gpu-blocks-override"):
        load(tmp_path, num_gpu_blocks_override=10**12)


def test_no_code_from_a_checkpoint_runs(tmp_path):
    model = save_random_model(tmp_path, "llama")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert_runs_as(model, tmp_path, trust_remote_code=True)
    edit_config(tmp_path, model_type="custom")
    with pytest.raises(ModelError, match="model_type 'custom'"):
        load(tmp_path, trust_remote_code=True)
    edit_config(tmp_path, model_type="llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="Pickled"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "billions"), [("Llama-3.2-1B", 1.24), ("Llama-3.1-8B", 8.03), ("Qwen3-8B", 8.19)])
def test_a_preset_has_its_models_size_and_needs_no_download(name, billions, monkeypatch):
    monkeypatch.delattr("tokenloom.loading.hub._download")
    options = engine_options(f"someone/{name}", load_format="dummy")
    model = MetaModel(describe_model(ConfigFiles(options)), options, "cuda").model
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 2) == billions


def truncate(folder):
    os.truncate(folder / "model.safetensors", 20_000)


FAULTS = {
    "a wrong name": (None, "nobody/no-such-model", "nobody/no-such-model"),
    "an unsupported architecture": (lambda f: edit_config(f, architectures=["T5Model"]), None, "T5Model is not supp"),
    "a truncated weight file": (truncate, None, "model.safetensors is truncated"),
    "too little memory": (lambda f: edit_config(f, intermediate_size=2**33), None, "GiB for its weights"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_one_clear_line_and_no_traceback(tmp_path, fault):
    damage, name, said = FAULTS[fault]
    save_random_model(write_toy_model(tmp_path), "llama", vocab_size=512)
    if damage:
        damage(tmp_path)
    command = [sys.executable, "-m", "tokenloom", "generate", name or str(tmp_path), "--prompt", "a", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: ")
    assert said in line
