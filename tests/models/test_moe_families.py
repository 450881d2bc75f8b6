import pytest

from tests.moe.tiny import FAMILIES, following_its_limit
from tests.oracle import (
    assert_matches,
    assert_matches_in_every_regime,
    generate,
    load,
    random_model,
    random_prompts,
    save_random_model,
)
from tokenloom.core.errors import ModelError


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_every_regime(tmp_path, family):
    model = save_random_model(tmp_path, family, **FAMILIES[family])
    assert_matches_in_every_regime(following_its_limit(model), tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 3}),
        ("glm4_moe", {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}),
    ],
)
def test_stacked_experts_load_too_and_routing_follows_the_config(tmp_path, family, settings):
    model = random_model(family, **FAMILIES[family] | settings)
    model.save_pretrained(tmp_path, save_original_format=False)
    with load(tmp_path) as llm:
        assert_matches(model, generate(llm, random_prompts(20), prompt_logprobs=1))


def test_a_config_that_cannot_route_is_refused(tmp_path):
    save_random_model(tmp_path, "glm4_moe", **FAMILIES["glm4_moe"])
    with pytest.raises(ModelError, match="group_count must divide the 15 experts"):
        load(tmp_path, hf_overrides={"n_group": 4})
