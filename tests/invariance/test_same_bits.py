"""The promise of --batch-invariant, on a CPU."""

import pytest

from tests.engine.drafters import save_case
from tests.invariance.regimes import regimes_that_differ
from tests.lora.adapters import save_wide_adapter
from tests.marks import opt_in_unless
from tests.models.every_family import SAVERS
from tests.moe import quantized
from tests.moe.tiny import following_its_limit
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tests.quant.writers import SCHEMES, save_scheme
from tokenloom.core.errors import ConfigError

REFUSED = {"deepseek_v32": "sparse attention", "glm5": "sparse attention"}
REFUSED |= dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), "sparse attention")
FAMILIES = [name for name in SAVERS if name not in REFUSED]
# Dense layers; windows, sinks and experts; latent attention; the delta rule; Mamba.
ONE_OF_EACH_KIND = {"qwen3", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "nemotron_h"}
TWO = {"tensor_parallel_size": 2}


def assert_same_bits(folder, **settings):
    assert regimes_that_differ(folder, batch_invariant=True, **settings) == set()


@pytest.mark.parametrize("family", opt_in_unless(FAMILIES, ONE_OF_EACH_KIND))
def test_a_request_has_the_same_bits_however_it_is_run_and_they_are_right(tmp_path, family):
    model = following_its_limit(SAVERS[family](tmp_path))
    assert_same_bits(tmp_path, seed=FAMILIES.index(family))
    with load(tmp_path, batch_invariant=True) as llm:
        assert_matches(model, generate(llm, random_prompts(40, 3), prompt_logprobs=1, max_tokens=3), 3e-4)


def test_the_property_fails_with_the_mode_off(tmp_path):
    SAVERS["qwen3"](tmp_path)
    assert regimes_that_differ(tmp_path) >= {"in a batch", "in chunks", "scored as a prompt", "with drafts"}


@pytest.mark.opt_in
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(3))
def test_wider_layers_and_longer_prompts_keep_their_bits(tmp_path, seed, dtype):
    sizes = {"hidden_size": 520, "intermediate_size": 1100, "head_dim": 64, "max_position_embeddings": 1024}
    save_random_model(tmp_path, "qwen3", vocab_size=1000, **sizes)
    assert_same_bits(tmp_path, seed=seed, lengths=(700, 1, 130, 65, 33, 17), vocab_size=1000, dtype=dtype)


SETTINGS = {
    "bf16 and an fp8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "float16": {"dtype": "float16"},
    "fp8 at load": {"quantization": "fp8"},
}


@pytest.mark.parametrize("name", opt_in_unless(SETTINGS, {"bf16 and an fp8 cache"}))
def test_other_number_formats_keep_their_bits(tmp_path, name):
    SAVERS["qwen3_moe"](tmp_path)
    assert_same_bits(tmp_path, **SETTINGS[name])


def test_processed_logprobs_keep_their_bits_and_a_prompts_stay_raw(tmp_path):
    SAVERS["qwen3_moe"](tmp_path)
    differ = regimes_that_differ(tmp_path, batch_invariant=True, logprobs_mode="processed_logprobs")
    assert differ == {"scored as a prompt", "scored in chunks"}


@pytest.mark.parametrize("name", opt_in_unless([*SCHEMES, *quantized.CHECKPOINTS], {"compressed, mixed"}))
def test_quantised_weights_keep_their_bits(tmp_path, name):
    (save_scheme if name in SCHEMES else quantized.save)(tmp_path, name)
    assert_same_bits(tmp_path)


@pytest.mark.parametrize("name", opt_in_unless(["eagle3, qwen3", "mtp, deepseek", "mtp, qwen3.5"], ()))
def test_a_draft_model_changes_no_bit(tmp_path, name):
    target, _, drafts = save_case(tmp_path, name)
    assert_same_bits(tmp_path, vocab_size=target.config.vocab_size, drafts=drafts | {"adaptive": False})


@pytest.mark.opt_in
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_adapters_keep_their_bits_in_any_slot(tmp_path, family):
    base = SAVERS[family](tmp_path / "base")
    a, b, c = (save_wide_adapter(base, tmp_path / str(rank), seed=rank, r=rank).request for rank in (2, 3, 8))
    assert_same_bits(tmp_path / "base", enable_lora=True, max_loras=2, adapters=[a, None, b, c, a])


@pytest.mark.opt_in
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tensor_parallel_size": 3}),
        ("llama", {"data_parallel_size": 2}),
        ("olmo2", TWO),
        ("qwen3_next", TWO),
        ("deepseek_v3", TWO | {"enable_expert_parallel": True}),
        ("glm4_moe", {"data_parallel_size": 3, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_several_ranks_keep_their_bits(tmp_path, family, layout):
    SAVERS[family](tmp_path)
    assert_same_bits(tmp_path, **layout)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("glm5", {}, "sparse attention"),
        ("llama", {"model_impl": "transformers"}, "transformers' own modules"),
        ("qwen3_moe", {"moe_dispatcher": "dynamic"}, "--moe-dispatcher dynamic"),
        ("llama", {"kernels": {"token_experts": "torch"}}, "token_experts follows grouped_linear, so --kernels cannot"),
        ("llama", {"kernels": {"scaled_linear": "torch"}}, "does without the op scaled_linear"),
        ("llama", {"kernels": {"decode_attention": "triton"}}, "one kernel for all of"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused_by_name(tmp_path, family, settings, cause):
    SAVERS[family](tmp_path)
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, batch_invariant=True, **settings)


def test_vllms_variable_turns_the_mode_on(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    SAVERS["llama"](tmp_path)
    with pytest.raises(ConfigError, match="--batch-invariant cannot keep its promise"):
        load(tmp_path, model_impl="transformers")
