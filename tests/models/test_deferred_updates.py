"""Decoding that leaves a delta-net's updates waiting beside its state."""

import pytest
import torch

from tests.models.tiny import save_family
from tests.oracle import assert_matches, assert_matches_in_every_regime, generate, load, random_prompts
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.kernels.op import Platform
from tokenloom.kernels.ops.delta_deferred import PERIOD
from tokenloom.kernels.registry import Registry
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model

TOLERANCE = 3e-4
NAMED = {"kernels": {"delta_deferred": "torch"}}  # a CPU gains nothing by it, and so does without
SMALL_PAGES = {"block_size": PERIOD // 2}
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
WHERE = [pytest.param(NAMED, id="cpu"), pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu)]


def save_hybrid(folder):
    return save_family(folder, "qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128)


def waiting_updates(llm):
    """Each delta-net's, if it defers any."""
    store = llm.session.engine.engine.runner.kv_store
    return [part for index in store.layout.stateful for part in store._layers[index].states[2:]]


@pytest.mark.parametrize("settings", WHERE)
def test_a_hybrid_matches_transformers_in_every_regime(tmp_path, settings):
    assert_matches_in_every_regime(save_hybrid(tmp_path), tmp_path, TOLERANCE, max_num_seqs=8, **settings)


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("settings", WHERE)
def test_replies_begin_and_end_anywhere_in_a_period_on_states_that_others_used(tmp_path, settings, caching):
    model = save_hybrid(tmp_path)
    with load(tmp_path, max_num_seqs=3, enable_prefix_caching=caching, **settings) as llm:
        assert waiting_updates(llm)
        for updates in waiting_updates(llm):
            updates.fill_(torch.nan)
        first = generate(llm, random_prompts(1, 2, 15, 16, 17, 70, 71), max_tokens=37)
        assert_matches(model, first, TOLERANCE)
        second = generate(llm, [[*turn.prompt_token_ids, *turn.outputs[0].token_ids, 5] for turn in first])
        assert_matches(model, second, TOLERANCE)
        assert [turn.num_cached_tokens for turn in second] == ([32, 32, 48, 48, 48, 96, 96] if caching else [0] * 7)


@pytest.mark.parametrize(("settings", "cause"), [(SMALL_PAGES, "--block-size 2"), (DRAFTS, "drafts")])
def test_the_op_cannot_be_named_where_another_could_meet_the_state(tmp_path, settings, cause):
    save_hybrid(tmp_path)
    with pytest.raises(ConfigError, match=f"delta_deferred does not run with {cause}"):
        load(tmp_path, **NAMED, **settings)


@pytest.mark.parametrize(
    ("head_size", "settings", "choices", "defers"),
    [
        (128, {}, {}, True),
        (64, {}, {}, False),
        (128, SMALL_PAGES, {}, False),
        (128, DRAFTS, {}, False),
        (128, {}, {"overrides": {"delta_decode": "triton"}}, False),
        (128, {}, {"batch_invariant": True}, False),
    ],
)
def test_a_gpu_defers_where_it_can_and_keeps_its_graphs_where_it_cannot(head_size, settings, choices, defers):
    options = engine_options("Qwen3.5-35B-A3B", hf_overrides={"linear_key_head_dim": head_size}, **settings)
    kernels = Registry(Platform("cuda", (8, 9), has_triton=True), **choices)
    model = MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cuda", kernels=kernels)
    assert {len(cache.parts) for cache in model.caches if hasattr(cache, "parts")} == {3 if defers else 2}
    assert kernels.uncapturable(512) == []
