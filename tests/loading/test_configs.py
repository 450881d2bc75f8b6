import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from tests import plugins
from tests.oracle import reference_logprobs, save_random_model
from tokenloom.core.errors import ModelError
from tokenloom.core.options import engine_options
from tokenloom.loading import hub
from tokenloom.loading.config_fields import ConfigReader
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.models.describe import describe_model

OLD_SPELLINGS = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "torch_dtype": "float16",
    "rope_theta": 500.0,
    "rope_scaling": {"type": "linear", "factor": 2.0},
    "_name_or_path": "模型\n",
    "notes": "x" * 200_000,  # more than a pipe holds
}


@pytest.fixture
def describe(monkeypatch, tmp_path):
    """As in a program that has not imported transformers."""

    def describe(model, **overrides):
        if isinstance(model, dict):
            (tmp_path / "config.json").write_text(json.dumps(model))
            model = tmp_path
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "transformers.configuration_utils", raising=False)
            files = ConfigFiles(engine_options(model, hf_overrides=overrides), config_only=True)
        return describe_model(files)

    return describe


@pytest.fixture
def never_here(monkeypatch):
    monkeypatch.delattr("tokenloom.loading.config_fields.transformers_config")


@pytest.mark.parametrize("model", [*hub.preset_names(), pytest.param(OLD_SPELLINGS, id="old spellings")])
def test_a_config_read_without_torch_has_the_attributes_of_transformers_own(describe, never_here, model):
    description = describe(model)
    expected = transformers.CONFIG_MAPPING[description.raw["model_type"]].from_dict(dict(description.raw))
    assert description.dtype("auto", "cuda") == (torch.float16 if model == OLD_SPELLINGS else torch.bfloat16)
    names = {*vars(expected), *expected.attribute_map} - {"dtype", "id2label", "ignore_keys_at_rope_validation"}
    for name in (name for name in names if not name.startswith("_") and hasattr(expected, name)):
        assert getattr(description.config, name) == getattr(expected, name), name


def test_transformers_warnings_about_a_config_are_passed_on_and_nothing_else(describe, never_here, caplog):
    describe("Qwen3-8B")
    assert caplog.messages == []
    describe("Qwen3-8B", rope_parameters={"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0, "fator": 4.0})
    [message] = caplog.messages
    assert "fator" in message


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"hidden_size": "wide"}, "config of Qwen3-8B is not valid: .*hidden_size"),
        ({"model_type": "custom"}, "model_type 'custom'"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
    ],
)
def test_a_fault_in_a_config_is_named(describe, never_here, overrides, said):
    with pytest.raises(ModelError, match=said):
        describe("Qwen3-8B", **overrides)


@pytest.mark.parametrize("layers", [{}, {"1": {"intermediate_size": 12288}}])
def test_per_layer_settings_that_change_nothing_are_accepted(describe, never_here, layers):
    assert describe("Qwen3-8B", per_layer_config=layers).config.intermediate_size == 12288


def test_a_setting_that_differs_by_layer_is_read_from_its_layer_only(describe, never_here):
    config = describe("Qwen3-8B", per_layer_config={"1": {"intermediate_size": 64}}, dtype=torch.float16).config
    assert [layer.intermediate_size for layer in config.per_layer_config[:3]] == [12288, 64, 12288]
    assert config.dtype == "float16"
    with pytest.raises(ModelError, match="intermediate_size in per_layer_config"):
        getattr(config, "intermediate_size", None)


def test_nested_configs_are_kept():
    expected = transformers.DbrxConfig(ffn_config={"moe_top_k": 3})
    config = ConfigReader(expected.to_dict(), "dbrx").result()
    assert (config.ffn_config.moe_top_k, config.attn_config.kv_n_heads) == (3, expected.attn_config.kv_n_heads)


def test_a_reader_that_cannot_run_is_named(describe, monkeypatch, tmp_path):
    for executable in (str(tmp_path / "missing"), shutil.which("false")):
        monkeypatch.setattr(sys, "executable", executable)
        with pytest.raises(ModelError, match="process that reads the config of Qwen3-8B failed"):
            describe("Qwen3-8B")


def test_a_plug_in_family_gets_transformers_config_object(describe, monkeypatch, tmp_path):
    entry_points = {"tokenloom.models": {"Qwen3ForCausalLM": "their_qwen:family"}}
    plugins.install(tmp_path / "site", monkeypatch, "their_qwen", "def family(site, config): ...", entry_points)
    description = describe("Qwen3-8B")
    assert description.family.__module__ == "their_qwen"
    assert isinstance(description.config, transformers.Qwen3Config)


FIRST_TOKEN = """
import json, sys
from tokenloom import LLM, SamplingParams
with LLM(sys.argv[1], device=sys.argv[2], dtype="float32", num_gpu_blocks_override=64) as llm:
    [result] = llm.generate([1, 2, 3], SamplingParams(temperature=0, max_tokens=1))
print(json.dumps([result.outputs[0].token_ids, list(sys.modules)]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_start_imports_neither_transformers_nor_torchs_compiler(tmp_path, device):
    model = save_random_model(tmp_path, "qwen3", head_dim=16)
    done = subprocess.run([sys.executable, "-c", FIRST_TOKEN, tmp_path, device], stdout=subprocess.PIPE, check=True)
    token_ids, modules = json.loads(done.stdout)
    assert token_ids == [reference_logprobs(model, [1, 2, 3])[-1].argmax()]
    assert not {"transformers", "torch._dynamo", "sympy"} & set(modules)
