import pytest

from tests.models.catalog import save_tiny
from tests.models.tiny import save_family
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tokenloom.core.errors import ConfigError, NotEnoughMemoryError
from tokenloom.runner import host_cache

MODELS = {
    "dense": (lambda folder: save_random_model(folder, "qwen3", head_dim=8), 1),
    "windowed": (lambda folder: save_tiny(folder, "olmo3"), 2),
    "hybrid": (lambda folder: save_family(folder, "qwen3_5"), 1),
}
ON_CARD = {"device": "cuda"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in MODELS),
        ("hybrid", {"tensor_parallel_size": 2}),
        pytest.param("dense", {"tensor_parallel_size": 2}, marks=pytest.mark.opt_in),
        pytest.param("windowed", {"tensor_parallel_size": 2}, marks=pytest.mark.opt_in),
        *(pytest.param(kind, ON_CARD, marks=pytest.mark.gpu) for kind in MODELS),
    ],
)
def test_eight_conversations_on_a_pool_for_two_reuse_their_prompts(tmp_path, kind, settings):
    save, groups = MODELS[kind]
    model, conversations = save(tmp_path), random_prompts(*[160] * 8)
    pool = {"block_size": 4, "num_gpu_blocks_override": 100 * groups, "max_model_len": 200, "max_num_seqs": 2}
    with load(tmp_path, kv_offloading_size=0.01, **pool, **settings) as llm:
        prompt_tokens = reused = 0
        for turn in range(3):
            results = generate(llm, conversations, max_tokens=6)
            assert_matches(model, results, 3e-4)
            if turn:
                prompt_tokens += sum(map(len, conversations))
                reused += sum(result.num_cached_tokens for result in results)
            conversations = [[*r.prompt_token_ids, *r.outputs[0].token_ids, 7, 8, turn] for r in results]
        assert reused > 0.9 * prompt_tokens
        assert llm.session.engine.stats.host_cached_tokens > 0.6 * prompt_tokens
        [salted] = llm.generate({"prompt_token_ids": conversations[0], "cache_salt": "other"})
        assert salted.num_cached_tokens == 0
        llm.reset_prefix_cache()
        assert [result.num_cached_tokens for result in generate(llm, conversations, max_tokens=1)] == [0] * 8


@pytest.mark.parametrize("settings", [{}, pytest.param(ON_CARD, marks=pytest.mark.gpu)])
def test_pages_come_back_in_several_batches_from_several_blocks_of_host_memory(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(host_cache, "_STAGED_BYTES", 10000)
    monkeypatch.setattr(host_cache, "_BLOCK_BYTES", 7000)  # a few pages, so that runs of them cross its ends
    model, prompts = save_random_model(tmp_path, "qwen3", head_dim=8), random_prompts(*[100] * 6)
    pool = {"block_size": 4, "num_gpu_blocks_override": 40, "max_num_seqs": 1}
    with load(tmp_path, kv_offloading_size=0.001, **pool, **settings) as llm:
        generate(llm, prompts, max_tokens=1)
        assert_matches(model, generate(llm, prompts), 3e-4)
        assert llm.session.engine.stats.host_cached_tokens > 400


def test_a_load_waits_for_the_stores_that_read_its_page_or_write_its_source():
    stores = [{1: 11, 2: 12}, {3: 13}, {4: 14}]
    loads = {5: 20, 6: 12, 3: 21, 1: 14, 7: 11}
    assert host_cache.loads_behind(loads, stores) == [{5: 20}, {6: 12, 7: 11}, {3: 21}, {1: 14}]


def test_recurrent_states_come_back_from_the_host(tmp_path):
    model, prompts = save_family(tmp_path, "qwen3_5"), random_prompts(*[20] * 300)
    with load(tmp_path, kv_offloading_size=0.02, block_size=4, max_num_seqs=8) as llm:
        generate(llm, prompts, max_tokens=1)  # more than the device keeps snapshots for
        results = generate(llm, prompts[:4])
        assert llm.session.engine.stats.host_cached_tokens == 4 * 16
        assert_matches(model, results, 3e-4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, ConfigError, "extends the prefix cache"),
        ({"kv_offloading_size": 1e6}, NotEnoughMemoryError, "GiB are free"),
        ({"kv_offloading_size": 1e-9}, ConfigError, "too small"),
    ],
)
def test_a_tier_that_cannot_work_is_refused(tmp_path, settings, error, message):
    save_random_model(tmp_path, "llama")
    with pytest.raises(error, match=message):
        load(tmp_path, **settings)
