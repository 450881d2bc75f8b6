"""DeepSeek-V3 and its relatives, Qwen3.5 and Qwen3-Next, against transformers in float32."""

import json
import random

import pytest

from tests.models.tiny import FAMILIES, save_family
from tests.oracle import TINY, assert_matches, assert_matches_in_every_regime, generate, load, random_prompts
from tests.text.test_template import FORGETFUL
from tests.text.toy_model import VOCAB_SIZE, write_toy_model
from tokenloom import SamplingParams
from tokenloom.core.errors import ModelError
from tokenloom.layers.latent_attention import LatentAttention

TOLERANCE = 3e-4
LAYOUTS = {"tp": {"tensor_parallel_size": 2}, "dp-ep": {"data_parallel_size": 2, "enable_expert_parallel": True}}
# Starting ranks is slow. Between them these take every cut of a weight, and both layouts with both kinds of cache.
USUAL = {
    ("deepseek_v3", "tp"),
    ("moonlight", "dp-ep"),
    ("qwen3_5", "tp"),
    ("qwen3_next", "tp"),
    ("qwen3_5_moe", "dp-ep"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_every_regime(tmp_path, family):
    assert_matches_in_every_regime(save_family(tmp_path, family), tmp_path, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=() if (family, layout) in USUAL else pytest.mark.opt_in)
        for family in FAMILIES
        for layout in LAYOUTS
        if (family, layout) != ("qwen3_5", "dp-ep")  # it has no experts
    ],
)
def test_two_ranks_match_transformers(tmp_path, family, layout):
    model = save_family(tmp_path, family)
    with load(tmp_path, block_size=4, max_num_batched_tokens=50, **LAYOUTS[layout]) as llm:
        assert_matches(model, generate(llm, random_prompts(70, 5, 21), prompt_logprobs=1), TOLERANCE)
        assert_matches(model, generate(llm, random_prompts(9, seed=1)), TOLERANCE)  # one group of two is idle


@pytest.mark.opt_in
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_more_ranks_than_key_heads_match_transformers(tmp_path, family):
    model = save_family(tmp_path, family)
    with load(tmp_path, tensor_parallel_size=4) as llm:
        assert_matches(model, generate(llm, random_prompts(30, 5)), TOLERANCE)


def test_one_step_takes_both_forms_of_latent_attention_each_where_it_is_cheaper(tmp_path, monkeypatch):
    real = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model = save_family(tmp_path, "moonlight", max_position_embeddings=1024, rope_interleave=False, **real)
    choose, forms = LatentAttention._choose_forms, []
    monkeypatch.setattr(LatentAttention, "_choose_forms", lambda *both: forms.append(choose(*both)) or forms[-1])
    shared, short, long = random_prompts(320, 23, 300)
    with load(tmp_path) as llm:
        generate(llm, [shared])
        results = generate(llm, [shared + short, shared + long])
    assert_matches(model, results, TOLERANCE)
    expanded, [(absorbed_rows, _)] = forms[-2]  # the last are those of the sampled tokens in the last block
    assert [(span.first_position, span.length) for span in expanded.spans] == [(320, 300)]
    assert set(absorbed_rows.tolist()) == set(range(23))


@pytest.mark.parametrize("taps", [1, 4, 6])
def test_a_state_carries_over_long_chunks_for_any_convolution(tmp_path, taps):
    model = save_family(tmp_path, "qwen3_5", linear_conv_kernel_dim=taps)
    with load(tmp_path, max_num_batched_tokens=150) as llm:
        assert_matches(model, generate(llm, random_prompts(2, 230), prompt_logprobs=1), TOLERANCE)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_verifying_drafts_leaves_the_output_as_it_is(tmp_path, family):
    model = save_family(tmp_path, family, vocab_size=5)  # so few tokens repeat often, and drafts are often right
    drafter = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "adaptive": False}
    with load(tmp_path, speculative_config=drafter) as llm:
        assert_matches(model, generate(llm, random_prompts(30, 11, vocab_size=5), max_tokens=40), TOLERANCE)
        assert 0 < llm.session.engine.stats.accepted_tokens < llm.session.engine.stats.drafted_tokens


def test_a_second_turn_resumes_a_hybrid_though_the_template_drops_reasoning(tmp_path):
    write_toy_model(tmp_path, FORGETFUL)
    model = save_family(tmp_path, "qwen3_5_moe", vocab_size=VOCAB_SIZE, max_position_embeddings=4096)
    draw = random.Random(0)
    messages = [
        {"role": "system", "content": "".join(draw.choices("0123456789", k=480))},
        {"role": "user", "content": "".join(draw.choices("0123456789", k=1500))},
    ]
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=3, ignore_eos=True)
    with load(tmp_path, skip_tokenizer_init=False) as llm:
        [first] = llm.chat(messages, params)
        reply = {"role": "assistant", "reasoning_content": first.outputs[0].text, "content": "sunny"}
        [second] = llm.chat([*messages, reply, {"role": "user", "content": "and in Paris"}], params)
    length = len(first.prompt_token_ids)
    assert 1990 <= length <= 2010
    assert second.prompt_token_ids[:length] != first.prompt_token_ids  # the opened <think> is gone
    assert second.num_cached_tokens >= 0.9 * (length + 24)
    assert_matches(model, [second], TOLERANCE)


def test_latents_cached_in_fp8_stay_close(tmp_path):
    save_family(tmp_path, "moonlight", first_k_dense_replace=3)  # a flipped choice of expert would swamp the rounding
    scores = []
    for kv_cache_dtype in ("auto", "fp8"):
        with load(tmp_path, kv_cache_dtype=kv_cache_dtype, max_num_batched_tokens=40) as llm:
            [result] = generate(llm, random_prompts(100), prompt_logprobs=0, max_tokens=1)
        scores.append([entry.logprob for entries in result.prompt_logprobs[1:] for entry in entries.values()])
    errors = [abs(exact - rounded) for exact, rounded in zip(*scores, strict=True)]
    assert 1e-3 < sum(errors) / len(errors) < 0.2


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ("deepseek_v3", {"kv_lora_rank": 0}, "rank is 0"),
        ("qwen3_5", {"head_dim": 6}, "rotates 3 channels|even rotary dimension"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "6 value heads cannot be shared out among 4 key heads"),
        ("qwen3_5", {"linear_conv_kernel_dim": 0}, "taps is 0"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "layer_types names 'sliding_attention'"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_cause(tmp_path, family, overrides, cause):
    model_type, settings = FAMILIES[family]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | TINY | settings | overrides))
    with pytest.raises(ModelError, match=cause):
        load(tmp_path, load_format="dummy")
