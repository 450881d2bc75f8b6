"""A real checkpoint, against transformers."""

import pytest
import torch
import transformers

from tests.oracle import SMOLLM2
from tokenloom import LLM, SamplingParams

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a village by the sea, there lived a"]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    rows = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)[:, -12:].tolist()
    return [(row, tokenizer.decode(row, skip_special_tokens=True)) for row in rows]


def replies(llm, prompts=PROMPTS):
    return [(result.outputs[0].token_ids, result.outputs[0].text) for result in llm.generate(prompts, GREEDY)]


def test_greedy_tokens_are_those_of_transformers_in_every_regime(expected):
    with LLM(SMOLLM2, device="cpu", block_size=2, max_num_batched_tokens=8, num_gpu_blocks_override=20) as llm:
        assert replies(llm, PROMPTS[2:]) == expected[2:]
        assert replies(llm) == expected
        assert llm.session.engine.stats.cached_tokens > 0
        assert llm.session.engine.stats.preemptions > 0


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.opt_in)])
def test_nine_heads_give_the_same_text_on_any_number_of_ranks(expected, ranks):
    with LLM(SMOLLM2, device="cpu", tensor_parallel_size=ranks) as llm:
        assert replies(llm) == expected
