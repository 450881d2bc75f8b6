"""Checkpoints and configs of the latent and hybrid families, in the form in which they are published."""

import json
import logging

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.models.tiny import FAMILIES, save_family
from tests.oracle import TINY, assert_matches, generate, load, random_model, random_prompts
from tokenloom.cli.main import app
from tokenloom.core.options import engine_options
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model

TOLERANCE = 3e-4
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
BLOCK = 16  # of fp8 weights; heads then begin inside blocks


def edit_checkpoint(folder, tensors=None, **config):
    weights, described = folder / "model.safetensors", folder / "config.json"
    save_file(load_file(weights) | (tensors or {}), weights, {"format": "pt"})
    described.write_text(json.dumps(json.loads(described.read_text()) | config))


def save_with_vision(folder, family, **options):
    """Returns the text model alone."""
    model_type, settings = FAMILIES[family]
    text = random_model(model_type, **settings)
    config = transformers.AutoConfig.for_model(
        model_type.removesuffix("_text"),
        text_config=TINY | settings,
        vision_config=VISION | {"out_hidden_size": TINY["hidden_size"]},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder, **options)
    return text


def assert_loads_quietly_and_matches(model, folder, caplog, **settings):
    with caplog.at_level(logging.WARNING, "tokenloom"), load(folder, **settings) as llm:
        assert_matches(model, generate(llm, random_prompts(40, 3), prompt_logprobs=1), TOLERANCE)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_checkpoint_with_a_vision_tower_loads_as_its_text_model(tmp_path, caplog, family):
    model = save_with_vision(tmp_path, family, save_original_format=False)  # which stacks the experts, as Qwen does
    edit_checkpoint(tmp_path, {"mtp.fc.weight": torch.ones(2)})
    prefixes = {name.split(".")[1] for name in load_file(tmp_path / "model.safetensors") if name.startswith("model.")}
    assert prefixes == {"language_model", "visual"}
    assert_loads_quietly_and_matches(model, tmp_path, caplog)


def test_overrides_reach_into_the_text_config():
    yarn = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 262144}
    for overrides in ({"rope_parameters": yarn}, {"text_config": {"rope_parameters": yarn}}):
        description = describe_model(
            ConfigFiles(engine_options("Qwen3.5-35B-A3B", hf_overrides=overrides), config_only=True)
        )
        assert (description.max_context, description.config.num_experts) == (4 * 262144, 256)
        assert description.eos_token_ids == [248044]


def test_kimi_k2_loads_and_only_the_prediction_layer_is_passed_over_in_silence(tmp_path, caplog):
    model = save_family(tmp_path, "deepseek_v3")
    edit_checkpoint(tmp_path, {"model.layers.3.enorm.weight": torch.ones(2)}, model_type="kimi_k2")
    assert_loads_quietly_and_matches(model, tmp_path, caplog)
    with load(tmp_path, hf_overrides={"num_nextn_predict_layers": 0}):
        assert "no use for 1 of" in caplog.text


def quantize_in_blocks(folder, unconverted):
    """Rewrites the folder in block fp8, and returns its tensors as they then read."""
    stored, rounded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored[name] = rounded[name] = tensor
        if "_proj" in name and name.endswith("weight") and not name.startswith(("model.visual", *unconverted)):
            padded = F.pad(tensor, (0, -tensor.shape[1] % BLOCK, 0, -tensor.shape[0] % BLOCK))
            scales = F.max_pool2d(padded.abs()[None], BLOCK)[0] / 448
            spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[: tensor.shape[0], : tensor.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            rounded[name] = stored[name].float() * spread
    config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": unconverted}
    return stored, rounded, config


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5", "qwen3_next"])
def test_block_fp8_matches_transformers_on_the_rounded_weights(tmp_path, caplog, family):
    prefix = "model.language_model" if family == "qwen3_5" else "model"
    (save_with_vision if family == "qwen3_5" else save_family)(tmp_path, family)
    gates = [f"{prefix}.layers.{layer}.linear_attn.in_proj_{part}" for layer in (0, 2) for part in ("a", "b", "ba")]
    stored, rounded, config = quantize_in_blocks(tmp_path, gates)
    edit_checkpoint(tmp_path, rounded)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    edit_checkpoint(tmp_path, stored, quantization_config=config)
    assert_loads_quietly_and_matches(model, tmp_path, caplog)

    options = engine_options(str(tmp_path))
    meta_model = MetaModel(describe_model(ConfigFiles(options)), options, "cpu")
    layers = [layer for layer in meta_model.model.modules() if hasattr(layer, "in_proj") or hasattr(layer, "qkv_proj")]
    assert len(layers) == model.config.get_text_config().num_hidden_layers
    for layer in layers:
        assert (getattr(layer, "in_proj", None) or layer.qkv_proj).matrix.format is not None
        assert getattr(layer, "gates_proj", None) is None or layer.gates_proj.matrix.format is None


@pytest.mark.parametrize(
    ("preset", "billions"), [("Moonlight-16B-A3B", 16), ("Qwen3.5-35B-A3B", 35), ("DeepSeek-V3", 671)]
)
def test_a_preset_has_its_published_size(preset, billions):
    options = engine_options(preset, hf_overrides={"quantization_config": None})
    model = MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cuda").model
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9) == billions


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("gpus", "gpu", "fits"),
    [
        pytest.param(8, "h100", False, marks=pytest.mark.opt_in),
        (8, "h200", True),
        pytest.param(16, "h100", True, marks=pytest.mark.opt_in),
    ],
)
def test_plan_ranks_the_layouts_of_deepseek_v3(gpus, gpu, fits):
    report = plan("DeepSeek-V3", "--gpus", str(gpus), "--gpu", gpu)
    assert (report["launch"] is not None) == fits
    # A byte a weight, shared out; then what the ranks cannot cut.
    assert 671e9 / gpus < min(estimate["weight_bytes"] for estimate in report["estimates"]) < 671e9 / gpus + 4e9


def test_plan_counts_a_hybrids_tokens_in_its_full_attention_layers_and_its_states_by_request():
    token_bytes = 10 * 2 * 2 * 256 * 2  # layers, keys and values, heads, head size, bytes
    ranks = plan("Qwen3.5-35B-A3B", "-tp", "2")["ranks"]
    assert [rank["cache_bytes_per_token"] for rank in ranks] == [token_bytes // 2] * 2
    [estimate] = plan("Qwen3.5-35B-A3B", "--gpus", "1", "--gpu", "h200")["estimates"]
    state_bytes = 30 * 32 * 128 * 128 * 4
    taken = estimate["weight_bytes"] + estimate["cache_tokens"] * token_bytes + estimate["requests"] * 2 * state_bytes
    assert 0.8 < taken / (140 * 2**30) < 0.95
