"""Overrides in either of transformers' spellings, and values that people mistype."""

import json
import math

import pytest
import torch
import transformers

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import engine_options
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.loading.overrides import overridden
from tokenloom.models.describe import describe_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}
QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 4}
SAVED = {
    "by transformers 4": QWEN
    | {"rope_theta": 1e6, "rope_scaling": LINEAR, "torch_dtype": "bfloat16", "num_experts": 8},
    "by transformers 5": QWEN
    | {"rope_parameters": LINEAR | {"rope_theta": 1e6}, "dtype": "bfloat16", "num_local_experts": 8},
}


@pytest.fixture
def describe(tmp_path):
    assert transformers.PreTrainedConfig  # imported, so that no further process is needed

    def describe(config, generation=None, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation or {}))
        return describe_model(ConfigFiles(engine_options(tmp_path, hf_overrides=overrides)))

    return describe


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("overrides", "name", "meant"),
    [
        ({"rope_scaling": YARN}, "rope_parameters", YARN | {"rope_theta": 1e6}),
        ({"rope_parameters": YARN}, "rope_parameters", YARN | {"rope_theta": 1e6}),
        ({"rope_parameters": YARN | {"rope_theta": 5.0}}, "rope_parameters", YARN | {"rope_theta": 5.0}),
        ({"rope_theta": 500.0}, "rope_parameters", LINEAR | {"rope_theta": 500.0}),
        ({"rope_scaling": YARN, "rope_theta": 500.0}, "rope_parameters", YARN | {"rope_theta": 500.0}),
        ({"rope_scaling": None}, "rope_parameters", {"rope_type": "default", "rope_theta": 1e6}),
        ({"torch_dtype": "float16"}, "dtype", "float16"),
        ({"dtype": "float16"}, "dtype", "float16"),
        ({"num_experts": 16}, "num_experts", 16),
        ({"num_local_experts": 16}, "num_experts", 16),
    ],
)
def test_an_override_wins_in_either_spelling(describe, saved, overrides, name, meant):
    assert getattr(describe(SAVED[saved], **overrides).config, name) == meant


def test_layer_types_that_a_file_spells_out_follow_the_overrides_that_decide_them(describe):
    saved = transformers.Qwen3Config(num_hidden_layers=3, architectures=["Qwen3ForCausalLM"]).to_dict()
    windows = describe(saved, use_sliding_window=True, sliding_window=8, max_window_layers=2).config
    assert windows.layer_types == ["full_attention", "full_attention", "sliding_attention"]
    assert [len(describe(saved, num_hidden_layers=count).config.layer_types) for count in (2, 5)] == [2, 5]


def test_rope_parameters_by_layer_type_are_overridden_by_layer_type():
    saved = {"rope_parameters": {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}}
    assert overridden(saved, {"rope_parameters": {"full_attention": YARN}})["rope_parameters"] == {
        "full_attention": YARN | {"rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 1e4},
    }
    for overrides in ({"rope_scaling": YARN}, {"rope_theta": 5.0}):
        with pytest.raises(ConfigError, match="for each layer type"):
            overridden(saved, overrides)


@pytest.mark.parametrize(
    "edit",
    [
        {"rms_norm_eps": math.nan},
        {"rms_norm_eps": -1.0},
        {"rope_theta": 0},
        {"rope_theta": "10000"},
        {"rope_theta": None},
        {"rope_theta": math.inf},
        {"rope_scaling": LINEAR | {"factor": 0.0}},
        {"rope_scaling": YARN | {"attention_factor": math.nan}},
        {"rope_scaling": "yarn"},
        {"num_hidden_layers": 0},
        {"architectures": {"a": 1}},
        {"model_type": ["qwen3_moe"]},
    ],
    ids=str,
)
def test_a_value_that_cannot_work_is_one_error(describe, edit):
    with pytest.raises(ModelError, match=r"not valid|must be|does not know"):
        describe(SAVED["by transformers 4"] | edit)


def config_of(architecture, model_type, **settings):
    return {"architectures": [architecture], "model_type": model_type, "num_hidden_layers": 2} | settings


GEMMA_3, GEMMA_4 = config_of("Gemma3ForCausalLM", "gemma3_text"), config_of("Gemma4ForCausalLM", "gemma4_text")
GRANITE_4 = config_of("GraniteMoeHybridForCausalLM", "granitemoehybrid")
MUSE = config_of("MuseGlimmerForConditionalGeneration", "muse_glimmer")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (QWEN | {"head_dim": -1}, "head_dim is -1"),
        (QWEN | {"rope_scaling": YARN | {"beta_fast": -1}}, "beta_fast is -1"),
        (QWEN | {"rope_scaling": LINEAR | {"factor": None}}, "factor is None"),
        (QWEN | {"rope_scaling": LINEAR | {"partial_rotary_factor": None}}, "partial_rotary_factor is None"),
        (GEMMA_3 | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        (GEMMA_4 | {"enable_moe_block": True}, "lacks num_experts"),
        (GEMMA_4 | {"enable_moe_block": True, "num_experts": -1}, "num_experts is -1"),
        (MUSE | {"text_config": {"num_hidden_layers": 2, "head_dim": 0}}, "head_dim must be above 0"),
        (GEMMA_4 | {"num_kv_shared_layers": 1}, "layer types producing a cache|no earlier layer"),
        (GRANITE_4 | {"mamba_d_state": None}, "lacks mamba_d_state"),
        (config_of("GlmMoeDsaForCausalLM", "glm_moe_dsa", indexer_types=["full"]), "indexer_types .* each of the 2"),
        (config_of("Gemma4ForConditionalGeneration", "gemma4"), "lacks text_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_family_names_the_setting_that_it_cannot_be_built_with(describe, tmp_path, config, said):
    with pytest.raises(ModelError, match=said):
        MetaModel(describe(config), engine_options(tmp_path), "cpu")


def test_float16_in_a_config_is_not_followed_where_activations_overflow_it(describe):
    """Tools for GPTQ and AWQ write it, whatever the model was trained in."""
    gemma, qwen = (describe(config | {"dtype": "float16"}) for config in (GEMMA_3, QWEN))
    assert (gemma.dtype("auto", "cuda"), qwen.dtype("auto", "cuda")) == (torch.bfloat16, torch.float16)
    assert gemma.dtype("float16", "cuda") == torch.float16


@pytest.mark.parametrize(("given", "meant"), [(2.0, [2]), ("2", [2]), ([2.0, "7", 9], [2, 7, 9]), (None, [5])])
def test_end_tokens_are_read_as_integers(describe, given, meant):
    ends = describe(QWEN | {"eos_token_id": 5}, {"eos_token_id": given}).eos_token_ids
    assert ends == meant and all(type(token) is int for token in ends)


@pytest.mark.parametrize(
    "edit",
    [{"eos_token_id": "</s>"}, {"eos_token_id": [2.5]}, {"eos_token_id": True}, {"do_sample": "false"}, {"top_p": "1"}],
    ids=str,
)
def test_a_generation_config_that_is_unclear_is_one_error(describe, edit):
    with pytest.raises(ModelError, match=f"generation_config.json is not valid: .*{next(iter(edit))}"):
        describe(QWEN, edit)


def test_do_sample_may_be_a_number(describe):
    sampling = describe(QWEN, {"do_sample": 0, "temperature": 0.7, "top_k": 20.0}).default_sampling
    assert (sampling.temperature, repr(sampling.top_k)) == (0.0, "20")
