import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.drafters import CASES, draft_logits, save_case
from tests.oracle import assert_matches, generate, load, random_prompts, reference_logprobs, save_random_model
from tests.text.toy_model import write_toy_model
from tokenloom import LLM, SamplingParams, StructuredOutputsParams
from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.runner.speculation import verifier

ALWAYS = {"adaptive": False}


def prompts_of(*lengths, seed=0):
    return random_prompts(*lengths, seed=seed, vocab_size=6)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def assert_some_drafts_held_and_some_did_not(llm):
    stats = llm.session.engine.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.used_pages == 0


@pytest.mark.parametrize("name", CASES)
def test_output_is_the_same_with_and_without_drafts(tmp_path, name):
    target, _, config = save_case(tmp_path, name)
    prompts = prompts_of(23, 1, 40, 9)
    settings = [
        {"max_tokens": 40},
        {"max_tokens": 20, "temperature": 1.5, "top_p": 0.9, "seed": 3},
        {"max_tokens": 20, "repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.2},
        {"max_tokens": 30, "min_tokens": 11, "stop_token_ids": [1, 2, 3], "logit_bias": {2: 1.0}},
    ]
    with load(tmp_path) as llm:
        expected = [tokens_of(generate(llm, prompts, **each)) for each in settings]
    tight = {"block_size": 4, "max_num_batched_tokens": 21, "num_gpu_blocks_override": 30}
    with load(tmp_path, speculative_config=config | ALWAYS | {"num_speculative_tokens": 3}, **tight) as llm:
        results = [generate(llm, prompts, **each) for each in settings]
        assert list(map(tokens_of, results)) == expected
        assert_matches(target, results[0], 3e-4)
        assert_matches(target, results[2], 3e-4, greedy=False)
        assert_some_drafts_held_and_some_did_not(llm)
        assert llm.session.engine.stats.preemptions > 0
        for _ in range(2):
            [again] = generate(llm, prompts[2:3], max_tokens=3)
            assert tokens_of([again]) == [expected[0][2][:3]]
        assert again.num_cached_tokens == 36


def record_drafts(llm):
    """For every draft: the request's token list, how many were confirmed, the earlier drafts, its logits, its id."""
    engine, records = llm.session.engine.engine, []
    drafter, slots = engine.runner.drafter, engine.runner.slots
    draft, choose, logits = drafter.draft, drafter.model.choose, []
    drafter.model.choose = lambda rows: logits.append(rows) or choose(rows)

    def draft_and_record(batch, rows, own, column):
        draft(batch, rows, own, column)
        running = {sequence.slot: sequence for sequence in engine.scheduler.sequences.values()}
        for row, slot in enumerate(own.tolist()):
            _, *earlier, token = slots.token_ids[slot, : column + 1].tolist()
            records.append((running[slot].token_ids, int(slots.positions[slot]) + 1, earlier, logits[-1][row], token))

    drafter.draft = draft_and_record
    return records


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("ngram")])
def test_a_drafters_logits_match_its_reference(tmp_path, name):
    _, reference, config = save_case(tmp_path, name)
    config |= ALWAYS | {"num_speculative_tokens": 3}
    with load(tmp_path, speculative_config=config, block_size=4, max_num_batched_tokens=16) as llm:
        records = record_drafts(llm)
        [prompt, other] = prompts_of(22, 3)
        # Sampled, since a random model's greedy reply may never meet a draft.
        generate(llm, [prompt, other], max_tokens=12, ignore_eos=True, temperature=5.0, seed=0)
        # The same pages with another token after them, which the drafter's last key of them depends on.
        branch = [*prompt[:20], (prompt[20] + 1) % 6, 0]
        results = generate(llm, [[*prompt, 1], branch], max_tokens=4)
        assert results[0].num_cached_tokens == 20 > results[1].num_cached_tokens
        assert_some_drafts_held_and_some_did_not(llm)
    checked = Counter()
    for tokens, confirmed, earlier, logits, token in records:
        if confirmed <= len(tokens):
            expected = draft_logits(reference, tokens[:confirmed], earlier)
            torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
            assert token == reference.target_ids[expected.argmax()]
            checked[len(earlier)] += 1
    assert min(checked[depth] for depth in range(3)) > 8


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("eagle3, version 3.1 and narrower", {"tensor_parallel_size": 2}),
        ("mtp, qwen3.5", {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
)
def test_two_ranks_draft_and_keep_what_one_does(tmp_path, name, layout):
    target, _, config = save_case(tmp_path, name)
    accepted = []
    for ranks in ({}, layout):
        with load(tmp_path, speculative_config=config | ALWAYS, max_num_batched_tokens=16, **ranks) as llm:
            assert_matches(target, generate(llm, prompts_of(30), max_tokens=30), 3e-4)  # a group idles
            accepted.append(llm.session.engine.stats.accepted_tokens)
            assert_matches(target, generate(llm, prompts_of(23, 1, 9, seed=1), max_tokens=20), 3e-4)
    assert accepted[0] == accepted[1] > 0


def test_a_state_left_behind_between_drafts_resumes_the_next_turn(tmp_path):
    target, _, config = save_case(tmp_path, "ngram, states")
    with load(tmp_path, speculative_config=config | ALWAYS | {"num_speculative_tokens": 2}, block_size=4) as llm:
        for prompt in prompts_of(3, 4, 5):
            [first] = generate(llm, [prompt], max_tokens=80, logit_bias={4: 100})  # every draft holds
            [second] = generate(llm, [prompt + first.outputs[0].token_ids + [1]])
            assert second.num_cached_tokens == 64
            assert_matches(target, [second], 3e-4)


def chi_square(model, folder):
    """Of the first three tokens of many seeded replies, against the model's own probabilities."""
    prompt, replies = [0, 1, 2, 0, 1, 2, 0, 1], 1500
    with load(folder, speculative_config={"method": "ngram", "prompt_lookup_min": 1} | ALWAYS, max_num_seqs=32) as llm:
        [result] = generate(llm, [prompt], n=replies, temperature=2.0, seed=0, max_tokens=3, logprobs=None)
        assert llm.session.engine.stats.accepted_tokens > 100
    counts = Counter(tuple(output.token_ids) for output in result.outputs)
    total = 0.0
    for reply in torch.cartesian_prod(*[torch.arange(3)] * 3).tolist():
        logprobs = (reference_logprobs(model, prompt + reply)[-4:-1] / 2.0).log_softmax(-1)
        expected = replies * logprobs[range(3), reply].sum().exp().item()
        total += (counts[tuple(reply)] - expected) ** 2 / expected
    return total


def test_sampling_keeps_the_targets_distribution_and_a_biased_verifier_does_not(tmp_path, monkeypatch):
    model = save_random_model(tmp_path, "llama", vocab_size=3)
    one_in_a_thousand = 54.05  # at 26 degrees of freedom
    assert chi_square(model, tmp_path) < one_in_a_thousand
    honest = verifier.count_matches

    def lenient(sampled, drafts):
        sampled[::4] = drafts[::4]
        return honest(sampled, drafts)

    monkeypatch.setattr(verifier, "count_matches", lenient)
    assert chi_square(model, tmp_path) > one_in_a_thousand


def script(llm, reply, prompt_length):
    """The model says this, whatever its logits."""
    tokens = torch.tensor([0] * (prompt_length - 1) + reply + [0] * 16, dtype=torch.int32)
    sampler = llm.session.engine.engine.runner.sampler
    sampler.sample = lambda rows, logits, slots, positions, allowed: (tokens[positions], logits)


def test_the_draft_length_follows_acceptance_down_to_none_and_up_again(tmp_path):
    save_random_model(tmp_path, "llama", hidden_size=192, intermediate_size=512)
    with load(tmp_path, speculative_config={"method": "ngram"}) as llm:
        generate(llm, random_prompts(5), max_tokens=100, temperature=50.0, seed=0)
        assert llm.session.engine.stats.draft_steps < 10
        assert llm.session.engine.stats.generated_tokens == 100
        script(llm, [*range(60), *[7] * 140], prompt_length=1)
        generate(llm, [[50]], max_tokens=200, logprobs=None)
        assert llm.session.engine.stats.accepted_tokens > 95
        assert llm.session.engine.stats.draft_steps < 45


def test_ngram_copies_a_passage_past_an_edit(tmp_path):
    save_random_model(tmp_path, "llama")
    passage = list(range(10, 70))
    edited = [*passage[:30], 99, *passage[31:]]
    with load(tmp_path, speculative_config={"method": "ngram"} | ALWAYS) as llm:
        script(llm, edited, len(passage))
        assert tokens_of(generate(llm, [passage], max_tokens=60, logprobs=None)) == [edited]
        assert llm.session.engine.stats.draft_steps <= 60 / 5 + 4


def test_grammars_and_stop_strings_hold_among_drafts(tmp_path):
    grammar = StructuredOutputsParams(regex=r"(the weather [a-c] ){12}done")
    params = [
        SamplingParams(temperature=1, seed=1, max_tokens=200, structured_outputs=grammar),
        SamplingParams(temperature=0, max_tokens=200, structured_outputs=grammar, stop="done", logprobs=1),
    ]
    outputs = []
    for config in (None, {"method": "ngram"} | ALWAYS):
        with LLM(write_toy_model(tmp_path), load_format="dummy", device="cpu", speculative_config=config) as llm:
            results = llm.generate(["the weather a the weather b "] * 2, params)
            outputs.append([(r.outputs[0].text, r.outputs[0].token_ids, r.outputs[0].finish_reason) for r in results])
            assert (llm.session.engine.stats.accepted_tokens > 20) == bool(config)
    assert outputs[0] == outputs[1]
    assert [text[-4:] == "done" for text, _, _ in outputs[1]] == [True, False]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_wrong_drafter_is_refused_by_its_cause(tmp_path):
    _, _, config = save_case(tmp_path, "eagle3, qwen3")
    drafter = tmp_path / "drafter"
    weights, description = drafter / "model.safetensors", drafter / "config.json"

    def refused(error, match, asked=config):
        with pytest.raises(error, match=match):
            load(tmp_path, speculative_config=asked)

    refused(ConfigError, "speculative_config.*medusa", {"method": "medusa"})
    refused(ConfigError, 'eagle3 needs "model"', {"method": "eagle3"})
    refused(ConfigError, "draft_temperature", config | {"draft_temperature": 1})
    refused(ModelError, "no MTP layer", {"method": "mtp"})
    refused(ModelError, "has 4 layers", config | {"model": str(tmp_path)})
    save_file({name: t.clone() for name, t in load_file(weights).items()} | {"extra.weight": torch.ones(1)}, weights)
    refused(ModelError, "extra.weight")
    weights.unlink()
    refused(ModelError, "neither model.safetensors nor pytorch_model.bin")
    torch.save({"fc.weight": RunsCode(tmp_path / "ran")}, drafter / "pytorch_model.bin")
    refused(ModelError, "code never runs")
    assert not (tmp_path / "ran").exists()
    raw = json.loads(description.read_text())
    raw["transformer_layer_config"]["hidden_size"] = 64
    description.write_text(json.dumps(raw))
    refused(ModelError, "another model: its hidden_size is 64, not 48")
