import pytest
import torch
import transformers

from tests.forked_ranks import run_ranks
from tests.moe.tiny import FAMILIES
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tokenloom import LLM, SamplingParams

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(4, marks=pytest.mark.opt_in)])
def test_both_dispatchers_match_a_plain_loop_in_every_layout(ranks):
    run_ranks("tests.moe.ranks", ranks)


def test_two_groups_with_experts_of_their_own_match_transformers_also_on_one_request(tmp_path):
    model = save_random_model(tmp_path, "glm4_moe", **FAMILIES["glm4_moe"])
    with load(tmp_path, data_parallel_size=2, enable_expert_parallel=True, moe_dispatcher="dynamic") as llm:
        assert_matches(model, generate(llm, random_prompts(11), prompt_logprobs=1))
        assert_matches(model, generate(llm, random_prompts(23, 1, 40, seed=1)))


@pytest.mark.opt_in  # 2.7 GB
def test_granite_gives_transformers_greedy_tokens_on_one_rank_and_with_experts_on_two():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    prompts = [tokenizer.encode(text) for text in ("The three primary colours are", "def fibonacci(n):")]
    expected = [
        model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    del model
    for layout in ({}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}):
        with LLM(GRANITE, device="cpu", dtype="float32", max_model_len=128, **layout) as llm:
            params = SamplingParams(temperature=0, max_tokens=24)
            results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
        assert [result.outputs[0].token_ids for result in results] == expected
