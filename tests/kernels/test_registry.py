import pytest
import torch

from tests import plugins
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tokenloom.core.errors import ConfigError
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.registry import Platform, Registry

HOPPER = Platform("cuda", (9, 0), has_triton=True)
PLUG_IN = """
from tokenloom.kernels import Kernel
from tokenloom.kernels.ops.norm import ADD_RMS_NORM

calls = []

def norm(x, *arguments):
    calls.append(len(x))
    return ADD_RMS_NORM.reference(x, *arguments)

def refuses(platform, case):
    return "takes many tokens" if case.tokens < 4 else None

KERNEL = Kernel("theirs", norm, priority=50, refuses=refuses, needs_triton=False)
"""


def choose(platform, tokens, overrides=None):
    return Registry(platform, overrides).choose(LINEAR, LinearCase(tokens=tokens, rows=4096, columns=4096))


def test_the_choice_goes_by_device_and_shape_and_explains_itself():
    assert [choose(HOPPER, tokens).kernel.name for tokens in (1, 8, 512)] == ["triton_gemv", "gluon", "torch"]
    assert choose(Platform("cuda", (8, 9), True), 8).kernel.name == "triton_skinny"
    assert choose(HOPPER, 8).passed_over["triton_gemv"] == "takes one token"
    assert choose(HOPPER, 8).passed_over["torch"] == "gluon has priority"
    assert choose(Platform("cpu"), 1).passed_over["triton_gemv"] == "needs a CUDA device"
    assert choose(Platform("cuda", (7, 5), True), 1).passed_over["triton_gemv"] == "needs compute capability 8.0"


def test_an_override_wins_or_is_refused_by_its_cause(tmp_path):
    assert choose(HOPPER, 1, {"linear": "torch"}).passed_over["triton_gemv"] == "torch was named"
    with pytest.raises(ConfigError, match="no op 'liner'"):
        Registry(HOPPER, {"liner": "torch"})
    with pytest.raises(ConfigError, match="no kernel 'fast'"):
        Registry(HOPPER, {"linear": "fast"})
    save_random_model(tmp_path, "llama")
    with pytest.raises(ConfigError, match="onednn cannot run here"):
        load(tmp_path, dtype="bfloat16", kernels={"linear": "onednn"})


def test_the_engine_uses_another_packages_kernel(tmp_path, monkeypatch):
    entry_points = {"tokenloom.kernels": {"add_rms_norm": "their_norm:KERNEL"}}
    plugins.install(tmp_path / "site", monkeypatch, "their_norm", PLUG_IN, entry_points)
    model = save_random_model(tmp_path, "llama")
    with load(tmp_path) as llm:
        assert_matches(model, generate(llm, random_prompts(12)))
    assert __import__("their_norm").calls == [12] * 3  # the last block's MLP gets only the token that is sampled


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the same kernels for real")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "adaptive": False, "num_speculative_tokens": 2}])
def test_a_whole_model_matches_on_interpreted_triton_kernels(tmp_path, drafts):
    pytest.importorskip("triton")
    model = save_random_model(tmp_path, "qwen3", head_dim=16, num_hidden_layers=1)
    ops = ("add_rms_norm", "rotate_and_cache", "prefill_attention", "decode_attention", "sample", "penalize")
    kernels = dict.fromkeys(ops, "triton") | {"linear": "triton_skinny" if drafts else "triton_gemv"}
    with load(tmp_path, kernels=kernels, speculative_config=drafts, max_num_batched_tokens=16) as llm:
        assert_matches(model, generate(llm, random_prompts(20, 2), max_tokens=4, min_tokens=1))
        assert_matches(model, generate(llm, random_prompts(3), max_tokens=3))
