"""Of a prompt, the last block writes the cache, and computes only the token that is sampled."""

from pathlib import Path

import pytest

from tests import plugins
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tests.parallel import mixed_blocks
from tokenloom.layers.mlp import GatedMLP

PLUG_IN = """
def parallel(site, config):
    return tl.Decoder(site, config, [ParallelBlock(site, config) for _ in range(config.num_hidden_layers)])
"""


@pytest.mark.parametrize(
    ("asked", "rows"),
    [({}, [[16], [16], [8, 1], [1, 1]]), ({"prompt_logprobs": 0}, [[16, 16], [16, 16], [8, 8], [1, 1]])],
    ids=["generating", "scoring"],
)
def test_the_last_mlp_gets_only_the_rows_that_are_read(tmp_path, monkeypatch, asked, rows):
    """`rows` has each step's, in the first MLP and in the last."""
    model, forward, seen = save_random_model(tmp_path, "llama"), GatedMLP.forward, []
    monkeypatch.setattr(GatedMLP, "forward", lambda mlp, x, *rest: seen.append(len(x)) or forward(mlp, x, *rest))
    with load(tmp_path, max_num_batched_tokens=16) as llm:
        assert_matches(model, generate(llm, random_prompts(40), max_tokens=2, **asked))
    assert seen == [count for step in rows for count in step]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_branch_that_ran_beside_the_last_attention_keeps_its_rows(tmp_path, monkeypatch, ranks):
    source, families = Path(mixed_blocks.__file__).read_text() + PLUG_IN, {"LlamaForCausalLM": "beside:parallel"}
    plugins.install(tmp_path / "site", monkeypatch, "beside", source, {"tokenloom.models": families})
    model = mixed_blocks.save(tmp_path, [mixed_blocks.PARALLEL] * 2)
    with load(tmp_path, max_num_batched_tokens=16, tensor_parallel_size=ranks) as llm:
        assert_matches(model, generate(llm, random_prompts(3, 30, 9)))


def test_a_prompt_may_read_the_last_token_of_another_in_the_same_step(tmp_path):
    model, [prompt] = save_random_model(tmp_path, "llama"), random_prompts(21)
    with load(tmp_path, block_size=4) as llm:
        results = generate(llm, [prompt[:16], prompt])
    assert [result.num_cached_tokens for result in results] == [0, 16]
    assert_matches(model, results)
