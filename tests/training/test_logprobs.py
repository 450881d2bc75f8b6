"""Processed logprobs are those of the distribution that transformers' own processors make."""

import math

import pytest
import torch
import transformers as hf

from tests.oracle import assert_matches, generate, load, random_prompts, reference_logprobs, save_random_model
from tokenloom import SamplingParams

CASES = [
    ({"temperature": 0.7}, [hf.TemperatureLogitsWarper(0.7)]),
    ({"temperature": 1.3, "top_k": 7}, [hf.TemperatureLogitsWarper(1.3), hf.TopKLogitsWarper(7)]),
    ({"temperature": 0.8, "top_p": 0.6}, [hf.TemperatureLogitsWarper(0.8), hf.TopPLogitsWarper(0.6)]),
    ({"top_k": 20, "top_p": 0.9}, [hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(0.9)]),
    ({"temperature": 2.0, "min_p": 0.3}, [hf.TemperatureLogitsWarper(2.0), hf.MinPLogitsWarper(0.3)]),
    ({"temperature": 0.7, "top_k": 1}, [hf.TopKLogitsWarper(1)]),
    ({"temperature": 0, "top_k": 5}, []),
    (
        {"temperature": 0.5, "repetition_penalty": 1.4},
        [hf.RepetitionPenaltyLogitsProcessor(1.4), hf.TemperatureLogitsWarper(0.5)],
    ),
    ({"logit_bias": {5: 3.0}}, [hf.SequenceBiasLogitsProcessor([[[5], 3.0]])]),
    ({"allowed_token_ids": [1, 2, 3]}, [hf.SuppressTokensLogitsProcessor([0, *range(4, 131)])]),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_random_model(folder, "llama")


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}], ids=str)
def test_each_row_of_a_batch_has_its_own_distribution(saved, drafts):
    folder, model = saved
    prompts = random_prompts(*[14] * len(CASES), vocab_size=6)
    asked = {"max_tokens": 12, "logprobs": 30, "prompt_logprobs": 0, "seed": 3}
    with load(folder, logprobs_mode="processed_logprobs", max_logprobs=30, speculative_config=drafts) as llm:
        results = llm.generate(prompts, [SamplingParams(**own, **asked) for own, _ in CASES])
    for prompt, result, (_, processors) in zip(prompts, results, CASES, strict=True):
        token_ids = prompt + result.outputs[0].token_ids
        with torch.no_grad():
            logits = model(torch.tensor([token_ids])).logits[0]
        for at, entry in enumerate(result.outputs[0].logprobs, len(prompt)):
            expected = hf.LogitsProcessorList(processors)(torch.tensor([token_ids[:at]]), logits[None, at - 1])[0]
            got = {token_id: own.logprob for token_id, own in entry.items()}
            assert got == pytest.approx({id_: float(expected.log_softmax(0)[id_]) for id_ in entry}, abs=1e-4)
            assert got[token_ids[at]] > -math.inf
        scored = [entry[id_].logprob for id_, entry in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
        assert scored == pytest.approx(reference_logprobs(model, prompt)[range(13), prompt[1:]].tolist(), abs=1e-4)


def test_by_default_logprobs_are_raw(saved):
    folder, model = saved
    with load(folder) as llm:
        assert_matches(model, generate(llm, random_prompts(9), temperature=0.5, top_k=4, seed=0), greedy=False)
