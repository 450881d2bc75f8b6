"""Allowed ids, bad words, thinking budgets, grammars and NaN, at the engine's own border."""

import logging
import re
import threading

import pytest
import torch

from tests.oracle import random_model, random_prompts, reference_logprobs, save_random_model
from tests.text.toy_model import END_OF_TURN, write_toy_model
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import NAN_LOGITS, Constraint, EngineRequest, Sampling, ThinkingBudget, Vocabulary
from tokenloom.engine.grammar import Grammars
from tokenloom.workers.start import start_engine

DRAFTING_OR_NOT = [None, {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}]
[PROMPT] = random_prompts(12, vocab_size=9)


def start(folder, separate_process=False, **settings):
    options = engine_options(folder, device="cpu", dtype="float32", **settings)
    return start_engine(options, separate_process=separate_process)


def request(name="a", prompt=PROMPT, **settings):
    usual = {"max_tokens": 60, "sampling": Sampling(temperature=0)}
    return EngineRequest(id=name, prompt_token_ids=prompt, **usual | settings)


def run(engine, *requests):
    """Each request's tokens, and its last event."""
    token_ids, last = {item.id: [] for item in requests}, {}
    for item in requests:
        engine.submit(item)
    while len(last) < len(requests):
        for event in engine.poll():
            token_ids[event.request_id] += event.token_ids
            if event.finish_reason:
                last[event.request_id] = event
    return [(token_ids[item.id], last[item.id]) for item in requests]


def greedy(model, allowed):
    """A plain loop. `allowed` gives the tokens that may follow a reply."""
    reply = []
    for _ in range(60):
        logprobs = reference_logprobs(model, PROMPT + reply)[-1]
        reply.append(max(allowed(reply), key=lambda token: logprobs[token]))
    return reply


@pytest.fixture(scope="module", params=DRAFTING_OR_NOT, ids=["plain", "drafting"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = save_random_model(folder, "llama", vocab_size=40)
    return model, start(folder, speculative_config=request.param)


def test_allowed_ids_and_bad_words_match_a_plain_loop_and_leave_a_neighbour_alone(served):
    model, engine = served
    allowed = [0, 5, 31, 32, 39]
    free, limited = greedy(model, lambda reply: range(40)), greedy(model, lambda reply: allowed)
    words = [limited[:1], limited[5:7], limited[10:13], [31, 31], [32, 32], [39, 39]]

    def unbarred(reply):
        return [t for t in allowed if not any([*reply, t][-len(word) :] == word for word in words)]

    requests = request("free"), request("ids", allowed_token_ids=allowed)
    results = run(engine, *requests, request("words", allowed_token_ids=allowed, bad_words=words))
    assert [token_ids for token_ids, _ in results] == [free, limited, greedy(model, unbarred)]
    assert results[2][0] != limited


@pytest.mark.parametrize(("budget", "is_open"), [(0, True), (1, True), (7, True), (45, True), (3, False)])
def test_reasoning_is_closed_when_its_budget_is_spent(served, budget, is_open):
    model, engine = served
    free = greedy(model, lambda reply: range(40))
    end = next([a, b] for a in range(40) for b in range(40) if a != b and a not in free)
    opened = 0 if is_open else free.index(free[4]) + 1
    limit = ThinkingBudget(max_tokens=budget, start_token_ids=[free[4]], end_token_ids=end, is_open=is_open)
    [(token_ids, _)] = run(engine, request(thinking_budget=limit))
    assert token_ids[: opened + budget + 2] == free[: opened + budget] + end


def test_reasoning_that_ends_in_time_is_left_alone(served):
    model, engine = served
    free = greedy(model, lambda reply: range(40))
    limit = ThinkingBudget(max_tokens=10, start_token_ids=[39, 39, 38], end_token_ids=free[8:10], is_open=True)
    assert run(engine, request(thinking_budget=limit))[0][0] == free


def test_rules_that_leave_no_token_end_only_their_request(served):
    dead_end = request("dead", allowed_token_ids=[3], bad_words=[[3, 3, 3]])
    stop_too_soon = request("early", allowed_token_ids=[3], stop_token_ids=[3], min_tokens=2)
    dead, early, other = run(served[1], dead_end, stop_too_soon, request())
    assert (dead[0], early[0], other[1].finish_reason) == ([3, 3], [], "length")
    assert all("No token can come next" in event.error for _, event in (dead, early))


@pytest.mark.parametrize("drafts", DRAFTING_OR_NOT, ids=["plain", "drafting"])
def test_nan_fails_the_request_that_meets_it_and_no_other(tmp_path, drafts, caplog):
    model = random_model("llama", vocab_size=40)
    free = greedy(model, lambda reply: range(40))
    poison = next(token for token in free[3:] if token not in PROMPT + free[:3])
    model.model.embed_tokens.weight.data[poison] = torch.nan
    model.save_pretrained(tmp_path)
    engine = start(tmp_path, speculative_config=drafts, max_num_batched_tokens=16)
    clean = [token for token in range(40) if token != poison]
    with caplog.at_level(logging.ERROR):
        *failed, (_, other) = run(
            engine,
            request("reply", logprobs=1),
            request("sampled", [1, poison], sampling=Sampling(top_p=0.9, presence_penalty=1.0)),
            request("masked", [1, poison], allowed_token_ids=[1]),
            request("scored", [1, poison, *PROMPT * 3], max_tokens=0, prompt_logprobs=0),
            request("clean", allowed_token_ids=clean),
        )
    assert [token_ids for token_ids, _ in failed] == [free[: free.index(poison) + 1], [], [], []]
    assert {(event.finish_reason, event.error) for _, event in failed} == {("error", NAN_LOGITS)}
    assert other.finish_reason == "length"
    assert "NaN" in caplog.text
    assert engine.stats.used_pages == 0


def constrained(name, pattern):
    return request(name, constraint=Constraint(f"start: /{pattern}/"), stop_token_ids=[END_OF_TURN])


def start_toy(folder, **settings):
    engine = start(write_toy_model(folder), load_format="dummy", **settings)
    vocabulary = Vocabulary((folder / "tokenizer.json").read_text(), [END_OF_TURN])
    engine.set_vocabulary(vocabulary)
    return engine, Grammars(vocabulary, engine.info.vocab_size).tokenizer.decode_str


def test_a_grammar_is_compiled_once_while_other_requests_run(tmp_path, monkeypatch):
    engine, decode = start_toy(tmp_path)
    may_compile, compiled, compile_grammar = threading.Event(), [], Grammars.matcher

    def slowly(grammars, constraint):
        assert may_compile.wait(60)
        compiled.append(constraint)
        return compile_grammar(grammars, constraint)

    monkeypatch.setattr(Grammars, "matcher", slowly)
    for name in range(20):
        engine.submit(constrained(f"cancelled {name}", "[ab]{5}"))
    assert run(engine, request())[0][1].finish_reason == "length"
    assert engine.stats.waiting == 20
    for name in range(20):
        engine.cancel(f"cancelled {name}")
    may_compile.set()
    results = run(engine, *(constrained(str(name), "[ab]{5}") for name in range(20)))
    assert all(re.fullmatch("[ab]{5}", decode(token_ids[:-1])) for token_ids, _ in results)
    assert len(compiled) == 1


def test_two_ranks_agree_on_grammars_that_travel_once(tmp_path):
    engine, decode = start_toy(tmp_path, separate_process=True, tensor_parallel_size=2)
    patterns = ["[ab]{5}", "[ab]{5}", "[cd]{7}", "[ab]{5}", "[ab]{5}"]
    try:
        requests = [constrained(str(at), pattern) for at, pattern in enumerate(patterns)]
        free, broken, *results = run(engine, request(), constrained("broken", "("), *requests)
    finally:
        engine.close()
    assert all(re.fullmatch(p, decode(token_ids[:-1])) for p, (token_ids, _) in zip(patterns, results, strict=True))
    assert free[1].finish_reason == "length"
    assert "The grammar failed" in broken[1].error
