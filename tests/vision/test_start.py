"""Checkpoints as they are published, and those that can serve only text."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.marks import opt_in_unless
from tests.oracle import save_random_model
from tests.quant.integer_writers import awq, gptq
from tests.quant.writers import compressed, compressed_config, modelopt_fp8
from tests.vision.checkpoints import FAMILIES, Reference, noise
from tests.vision.engines import SMALL, generate, mixed_prompts, start
from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.models.tower import Tower
from tokenloom.runner import devices


def copy_of(reference, folder):
    shutil.copytree(reference.folder, folder, dirs_exist_ok=True)
    return Reference(folder, reference.family, reference.model, reference.processor)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({name: tensor.contiguous() for name, tensor in change(tensors).items()}, folder / "model.safetensors")


def without_tensors(part):
    return lambda folder: edit_tensors(folder, lambda saved: {k: x for k, x in saved.items() if part not in k})


def with_tower(**changes):
    return lambda folder: edit_json(
        folder / "config.json", lambda config: config | {"vision_config": config["vision_config"] | changes}
    )


TEXT_ONLY = {
    "--language-model-only is set": (None, {"language_model_only": True}),
    "--limit-mm-per-prompt allows none": (None, {"limit_mm_per_prompt": {"image": 0}}),
    "has no preprocessor_config.json": (lambda folder: (folder / "preprocessor_config.json").unlink(), {}),
    "preprocessor_config.json": (lambda folder: (folder / "preprocessor_config.json").write_text("{"), {}),
    "no weights for its vision tower": (without_tensors("visual."), {}),
    "lacks the tensor model.visual.merger": (without_tensors("visual.merger"), {}),
    "its vision tower cannot be loaded": (with_tower(hidden_act="none such"), {}),
    "its vision tower does not fit": (with_tower(intermediate_size=2**40), {}),
}


@pytest.mark.parametrize("cause", TEXT_ONLY)
def test_whatever_keeps_pictures_out_text_is_served_and_the_cause_is_named(qwen, tmp_path, cause):
    reference, (damage, settings) = copy_of(qwen, tmp_path), TEXT_ONLY[cause]
    if damage is not None:
        damage(tmp_path)
    with start(reference, max_model_len=64, **settings) as llm:
        prompts = [reference.prompt("Hello")]
        reference.assert_matches(prompts, generate(llm, prompts, max_tokens=2))
        with pytest.raises(InvalidRequestError, match=cause):
            generate(llm, [reference.prompt("{}", SMALL)])


def test_a_processor_that_lacks_a_package_is_found_out_at_start(qwen, monkeypatch):
    def unavailable(*_, **__):
        raise ImportError("It requires the Torchvision library.")

    monkeypatch.setattr(type(qwen.processor.image_processor), "__init__", unavailable)
    with start(qwen) as llm, pytest.raises(InvalidRequestError, match="requires the Torchvision library"):
        generate(llm, [qwen.prompt("{}", SMALL)])


def test_where_memory_is_short_the_largest_picture_shrinks_and_the_context_stays(qwen, monkeypatch, caplog):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 2**30)
    monkeypatch.setattr(Tower, "working_bytes", lambda tower, tokens: tokens * 3 * 2**17)
    longer = {"hf_overrides": {"max_position_embeddings": 8192}, "max_model_len": 8192}
    with start(qwen, **longer) as llm:
        assert (llm.session.engine.info.pictures.max_tokens, llm.session.engine.info.max_model_len) == (2048, 8192)
        assert "only up to 2048 tokens" in caplog.text
        with pytest.raises(InvalidRequestError, match="room for 2048"):
            generate(llm, [qwen.prompt("{}", noise(400, 400), max_pixels=10**6)])


def test_bad_processor_flags_stop_the_start(qwen):
    with pytest.raises(ConfigError, match=r"--mm-processor-kwargs.*'crops' cannot be set"):
        start(qwen, mm_processor_kwargs={"crops": 3})


@pytest.mark.opt_in
@pytest.mark.parametrize("sees", [False, True])
def test_a_start_without_a_tower_imports_none_of_transformers_models(qwen, tmp_path, sees):
    save_random_model(tmp_path, "llama")
    script = (
        "import sys, tokenloom; tokenloom.LLM(sys.argv[1], device='cpu', skip_tokenizer_init=True, "
        f"language_model_only={sees}); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, qwen.folder if sees else tmp_path], capture_output=True)
    modules = set(done.stdout.decode().split())
    assert "tokenloom.runner.vision" in modules, done.stderr
    assert not modules & {"transformers.modeling_utils", "torch._dynamo"}


@pytest.mark.parametrize(
    ("family", "own", "published"),
    [
        ("gemma3", "vision_tower.", "vision_tower.vision_model."),
        pytest.param("gemma3", "vision_tower.", "model.vision_tower.vision_model.", marks=pytest.mark.opt_in),
        pytest.param("qwen2_5_vl", "visual.", "visual.", marks=pytest.mark.opt_in),
        pytest.param("mistral3", "vision_tower.", "vision_tower.", marks=pytest.mark.opt_in),
    ],
)
def test_a_tower_loads_under_its_published_names(tmp_path, caplog, family, own, published):
    reference = Reference.saved(tmp_path, family, save_original_format=False)
    assert any(name.startswith(f"model.{own}") for name in load_file(tmp_path / "model.safetensors"))
    edit_tensors(tmp_path, lambda saved: {name.replace(f"model.{own}", published): x for name, x in saved.items()})
    with start(reference) as llm:
        prompts = mixed_prompts(reference)[:1]
        reference.assert_matches(prompts, generate(llm, prompts))
    assert "no use for" not in caplog.text


def _compressed(packing, weights):
    write, group = compressed(packing, weights)
    return write, compressed_config(packing, group)


QUANTIZED = {
    "fp8": _compressed("float-quantized", "FP8_DYNAMIC"),
    "nvfp4": _compressed("nvfp4-pack-quantized", "NVFP4A16"),
    "int4": _compressed("pack-quantized", {"num_bits": 4, "group_size": 32}),
    "modelopt": (modelopt_fp8, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}),
    "awq": (awq(32), {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "gptq": (gptq(4, 32, True), {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}),
}


@pytest.mark.parametrize("tower_too", [True, pytest.param(False, marks=pytest.mark.opt_in)])
@pytest.mark.parametrize("scheme", opt_in_unless(QUANTIZED, {"int4"}))
def test_a_quantised_checkpoint_sees_whether_or_not_its_tower_is_quantised(tmp_path, scheme, tower_too):
    """The config does not say that a tower is left out, as many published ones do not."""
    usual, (write, config) = FAMILIES["qwen3_vl"], QUANTIZED[scheme]
    text = usual.text | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    vision = usual.vision | {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64}
    reference = Reference.saved(tmp_path, replace(usual, text=text, vision=vision))
    stored = reference.model.state_dict()
    for name, module in reference.model.model.named_modules(prefix="model"):
        if isinstance(module, torch.nn.Linear) and (tower_too or "visual" not in name):
            tensors, module.weight.data = write(name, stored.pop(f"{name}.weight"))
            stored |= tensors
    edit_tensors(tmp_path, lambda _: stored)
    edit_json(tmp_path / "config.json", lambda saved: saved | {"quantization_config": config})
    with start(reference) as llm:
        prompts = mixed_prompts(reference)[:2]
        reference.assert_matches(prompts, generate(llm, prompts))
