"""Adapters on several ranks. test_loading.py has the plain case, of a dense model under tensor parallelism."""

import pytest

from tests.lora.adapters import ATTENTION, ENDS, Tuned, assert_each_matches, save_adapter
from tests.lora.test_families import assert_two_match_beside_the_base
from tests.models.every_family import SAVERS
from tests.moe import quantized
from tests.moe.tiny import following_its_limit
from tests.oracle import load, random_prompts
from tokenloom.core.errors import InvalidRequestError

pytestmark = pytest.mark.opt_in

TWO = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tensor_parallel_size": 3}),
        ("llama", {"data_parallel_size": 2}),
        ("granite", TWO | {"data_parallel_size": 2}),
        ("glm4_moe", TWO),
        ("gpt_oss", TWO),
        ("deepseek_v3", TWO | {"enable_expert_parallel": True}),
        ("qwen3_next", TWO | {"enable_expert_parallel": True}),
        ("olmo2", TWO),
        ("phi3", TWO),
        ("granite4", TWO),
        ("nemotron_latent", TWO),
        ("gemma4_small", TWO),
        ("qwen4_exp", TWO),
    ],
    ids=str,
)
def test_each_rank_takes_its_slices(tmp_path, family, layout):
    base = following_its_limit(SAVERS[family](tmp_path / "base"))
    assert_two_match_beside_the_base(base, tmp_path, tmp_path / "base", **layout)


def test_ranks_cut_adapters_on_the_edges_of_quantised_blocks(tmp_path):
    base = quantized.save(tmp_path / "base", "fp8 in blocks")
    assert_two_match_beside_the_base(base, tmp_path, tmp_path / "base", ends=[], **TWO)


def test_experts_that_serve_several_groups_take_no_adapters_but_attention_does(tmp_path):
    base = SAVERS["qwen3_moe"](tmp_path / "base")
    tuned = [save_adapter(base, tmp_path / str(seed), ATTENTION + ENDS, seed) for seed in range(2)]
    experts = save_adapter(base, tmp_path / "experts", [], target_parameters=["experts.down_proj"])
    with load(tmp_path / "base", enable_lora=True, data_parallel_size=2, enable_expert_parallel=True) as llm:
        with pytest.raises(InvalidRequestError, match=r"experts.down_proj, .*--data-parallel-size"):
            llm.generate([1], lora_request=experts.request)
        assert_each_matches(llm, random_prompts(9, 30, 4, 1, 17, 6), [*tuned, Tuned(base, None)] * 2)
