import pytest

from tests.oracle import (
    assert_matches,
    assert_matches_in_every_regime,
    generate,
    load,
    random_prompts,
    save_random_model,
)

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 11, "head_dim": 16},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "num_hidden_layers": 3},
    "qwen3": {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True},
    "granite": {
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.5,
    },
}
ORIGINAL = {"original_max_position_embeddings": 32}
ROPES = [
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "attention_factor": 0.8, **ORIGINAL},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_every_regime(tmp_path, family):
    model = save_random_model(tmp_path, family, **FAMILIES[family])
    assert_matches_in_every_regime(model, tmp_path)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: "-".join(rope)[10:] or "plain")
def test_rope_scaling_matches_transformers(tmp_path, rope):
    model = save_random_model(tmp_path, "llama", head_dim=32, rope_parameters=rope | {"rope_theta": 500.0})
    with load(tmp_path) as llm:
        assert_matches(model, generate(llm, random_prompts(90), prompt_logprobs=1))


@pytest.mark.parametrize("block_size", [1, 4, 16])
def test_a_window_of_four_sees_itself_and_three_more(tmp_path, block_size):
    model = save_random_model(tmp_path, "mistral", sliding_window=4, num_hidden_layers=1)
    [prompt] = random_prompts(12)
    outside, inside = ([*prompt[:at], prompt[at] ^ 1, *prompt[at + 1 :]] for at in (7, 8))
    with load(tmp_path, block_size=block_size) as llm:
        results = generate(llm, [prompt, outside, inside], prompt_logprobs=1, max_tokens=12)
    assert_matches(model, results)
    first, same, different = (result.outputs[0].cumulative_logprob for result in results)
    assert first == pytest.approx(same, abs=1e-4)
    assert first != pytest.approx(different, abs=1e-2)


def test_mistral_with_layer_types_alternates_its_windows(tmp_path):
    layer_types = ["sliding_attention", "full_attention"]
    model = save_random_model(tmp_path, "ministral", sliding_window=5, layer_types=layer_types, head_dim=8)
    with load(tmp_path, hf_overrides={"model_type": "mistral", "architectures": ["MistralForCausalLM"]}) as llm:
        assert_matches(model, generate(llm, random_prompts(20)))
