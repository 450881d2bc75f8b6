from collections import Counter

import pytest
import torch
import transformers

from tests.oracle import assert_matches, generate, load, random_prompts, reference_logprobs, save_random_model
from tokenloom import SamplingParams

[PROMPT] = random_prompts(12)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_random_model(folder, "llama")
    with load(folder) as llm:
        yield model, llm


def tokens_of(llm, prompts=(PROMPT,), **settings):
    return [output.token_ids for result in generate(llm, prompts, **settings) for output in result.outputs]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"temperature": 1.5, "top_k": 6},
        {"temperature": 1.0, "top_p": 0.5},
        {"temperature": 1.2, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_filters_give(served, settings):
    model, llm = served
    scores = reference_logprobs(model, PROMPT[:1])
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in settings.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    expected = scores[0].softmax(-1) * 2000
    drawn = Counter(token for [token] in tokens_of(llm, [PROMPT[:1]], n=2000, seed=1, max_tokens=1, **settings))
    counts = torch.tensor([drawn[token] for token in range(len(expected))])
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_a_seeded_request_does_not_depend_on_its_neighbours(served):
    _, llm = served
    own = SamplingParams(temperature=1.0, top_p=0.95, seed=7, max_tokens=20)
    others = [SamplingParams(temperature=2.0, presence_penalty=1.0, max_tokens=length) for length in (3, 30)]
    [alone] = llm.generate([PROMPT], own)
    among = llm.generate([[1, 2], PROMPT, [3] * 40], [others[0], own, others[1]])
    assert among[1].outputs[0].token_ids == alone.outputs[0].token_ids
    replies = tokens_of(llm, temperature=1.0, top_p=0.95, seed=7, max_tokens=20, n=3)
    assert replies[0] == alone.outputs[0].token_ids
    assert len(set(map(tuple, replies + tokens_of(llm, temperature=1.0, max_tokens=20, n=2)))) == 5


def test_the_engines_seed_gives_the_same_replies_under_preemption(tmp_path):
    save_random_model(tmp_path, "llama")
    replies = []
    for pages in (100, 4):
        with load(tmp_path, seed=0, num_gpu_blocks_override=pages) as llm:
            replies.append(tokens_of(llm, random_prompts(*[3] * 4), temperature=1.0, max_tokens=40))
            assert (llm.session.engine.stats.preemptions > 0) == (pages == 4)
    assert replies[0] == replies[1]


def test_penalties_and_bias_match_a_plain_loop_and_logprobs_stay_raw(served):
    model, llm = served
    bias = {5: 2.0, 17: -3.0}
    settings = {"repetition_penalty": 1.2, "presence_penalty": -0.7, "frequency_penalty": 0.3, "logit_bias": bias}
    expected = []
    for _ in range(40):
        logits = model(torch.tensor([PROMPT + expected])).logits[:, -1].detach()
        logits[0, list(bias)] += torch.tensor(list(bias.values()))
        logits = transformers.RepetitionPenaltyLogitsProcessor(1.2)(torch.tensor([PROMPT + expected]), logits)[0]
        for token, count in Counter(expected).items():
            logits[token] -= 0.3 * count - 0.7
        expected.append(int(logits.argmax()))
    results = generate(llm, [PROMPT], max_tokens=40, **settings)
    assert results[0].outputs[0].token_ids == expected != tokens_of(llm, max_tokens=40)[0]
    assert_matches(model, results, greedy=False)


@pytest.mark.parametrize("least", [0, 1, 5])
def test_a_stop_token_waits_for_min_tokens(served, least):
    [result] = generate(served[1], [PROMPT], min_tokens=least, stop_token_ids=[9], logit_bias={9: 100})
    [output] = result.outputs
    assert (output.token_ids.index(9), output.finish_reason) == (least, "stop")


def test_a_tiny_temperature_gives_the_top_token(served):
    assert tokens_of(served[1], temperature=1e-40) == tokens_of(served[1], temperature=0)


def test_defaults_and_end_tokens_come_from_the_generation_config(tmp_path):
    save_random_model(tmp_path, "llama")
    with load(tmp_path) as llm:
        [greedy] = tokens_of(llm)
    config = transformers.GenerationConfig(do_sample=True, temperature=5.0, top_k=1, eos_token_id=[130, greedy[3]])
    config.save_pretrained(tmp_path)
    with load(tmp_path) as llm:
        assert tokens_of(llm, temperature=None) == [greedy[: greedy.index(greedy[3]) + 1]]
        assert tokens_of(llm, temperature=None, ignore_eos=True) == [greedy]
        assert tokens_of(llm, temperature=None, ignore_eos=True, top_k=0, seed=0) != [greedy]
