# ruff: noqa: F401, F811  (fixtures are imported)
import argparse
import dataclasses
import os
import re
import signal
from collections import deque
from pathlib import Path

import numpy as np
import pytest

import tokenloom
from tests.text.conftest import engine, toy_folder
from tests.text.toy_model import BOS, END_OF_TURN
from tokenloom import LLM, EngineArgs, SamplingParams, StructuredOutputsParams, TokenloomError
from tokenloom.distributed import cleanup_dist_env_and_memory

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llm(engine, toy_folder):
    with LLM(toy_folder) as llm:
        yield llm


def test_results_keep_the_order_of_prompts_in_every_form(llm, engine):
    engine.will_say("one one one", "two", "three", "four", "five")
    prompts = ["a", {"prompt": "b", "cache_salt": "s"}, {"prompt_token_ids": np.array([5, 6])}, [7]]
    results = llm.generate(prompts, [SamplingParams(n=2, max_tokens=50), *[SamplingParams()] * 3])
    assert [[output.text for output in result.outputs] for result in results] == [
        ["one one one", "two"],
        ["three"],
        ["four"],
        ["five"],
    ]
    assert [result.prompt for result in results] == ["a", "b", None, None]
    assert [result.prompt_token_ids for result in results[1:]] == [[BOS, *engine.encode("b")], [5, 6], [7]]
    assert engine.requests[2].cache_salt == "s"
    assert llm.get_tokenizer().encode("a") == results[0].prompt_token_ids
    assert llm.generate([]) == []


@pytest.mark.parametrize("container", [tuple, deque, iter])
def test_each_prompts_params_may_come_in_any_iterable(llm, engine, container):
    engine.will_say("one", "two")
    llm.generate(["a", "b"], container([SamplingParams(max_tokens=3), SamplingParams(max_tokens=5)]))
    assert [request.max_tokens for request in engine.requests] == [3, 5]


def test_generate_gives_sixteen_tokens_and_chat_runs_until_the_model_stops(llm, engine):
    assert llm.generate("Hello")[0].outputs[0].text == " sunny" * 16
    engine.will_say("<think>Hm.</think>" + " sunny" * 40)
    [output] = llm.chat(HELLO)[0].outputs
    assert (output.text, output.finish_reason) == ("<think>Hm.</think>" + " sunny" * 40, "stop")
    assert output.token_ids[-1] == END_OF_TURN
    assert len(llm.chat([HELLO, HELLO], SamplingParams(max_tokens=1))) == 2


def test_logprobs_are_shaped_as_in_vllm(llm, engine):
    [result] = llm.generate([5, 6], SamplingParams(max_tokens=2, logprobs=2, prompt_logprobs=0))
    [sunny], [output] = engine.encode(" sunny"), result.outputs
    assert [(id_, entry.rank) for id_, entry in output.logprobs[0].items()] == [(sunny, 1), (100, 2)]
    assert (output.logprobs[0][sunny].logprob, output.logprobs[0][sunny].decoded_token) == (-sunny / 1000, " sunny")
    assert output.cumulative_logprob == -2 * sunny / 1000
    assert (result.prompt_logprobs[0], result.prompt_logprobs[1][6].logprob) == (None, -0.006)
    plain = dataclasses.asdict(output)["logprobs"]
    assert (len(plain), plain[0][sunny]) == (2, {"logprob": -sunny / 1000, "rank": 1, "decoded_token": " sunny"})


@pytest.mark.parametrize("bad", ["", [9999], {"text": "a"}, HELLO[0], None, "." * 5000])
def test_one_bad_prompt_means_that_none_runs(llm, engine, bad):
    with pytest.raises(ValueError, match="prompt"):
        llm.generate(["fine", bad])
    assert engine.requests == []


def test_a_failed_grammar_costs_only_its_own_reply(llm, engine):
    engine.will_say("no", "yes")
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
    failed, fine = (result.outputs[0] for result in llm.generate(["a", "b"], params))
    assert (failed.finish_reason, "grammar" in failed.error, fine.text) == ("error", True, "yes")


def test_ctrl_c_lets_the_step_end_then_cancels_and_leaves_the_llm_usable(llm, engine, monkeypatch):
    poll, steps = engine.poll, []

    def interrupted_poll():
        os.kill(os.getpid(), signal.SIGINT)
        steps.append(poll())
        return steps[-1]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine, "poll", interrupted_poll)
            llm.generate(["a", "b"])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (len(steps), len(engine.cancelled), engine.running) == (1, 2, {})
    assert llm.generate("c")[0].outputs[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda llm: llm.generate("a", {"temperature": 0}), "SamplingParams"),
        (lambda llm: llm.generate("a", [None]), "SamplingParams"),
        (lambda llm: llm.generate(None), "prompt"),
        (lambda llm: llm.generate(5), "prompt"),
        (lambda llm: llm.generate(b"abc"), "prompt"),
        (lambda llm: llm.generate({"prompt_token_ids": "123"}), "prompt_token_ids"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda llm: llm.chat(HELLO[0]), "messages"),
        (lambda llm: LLM(None), "name or a folder"),
        (lambda llm: SamplingParams(n=None), "n must"),
        (lambda llm: llm.generate({"prompt": "a", "prompt_embeds": [0.5]}), "prompt_embeds"),
        (lambda llm: SamplingParams(bad_words="cat"), "bad_words"),
        (lambda llm: llm.generate("a", lora_request=object()), "lora_request"),
        (lambda llm: llm.generate("a", sampling_param=None), "sampling_param"),
        (lambda llm: llm.chat(HELLO, tokenization_kwargs={"padding": True}), "padding"),
        (lambda llm: SamplingParams(logits_processors=[print]), "logits_processors"),
        (lambda llm: SamplingParams(best_of=2), "best_of"),
        (lambda llm: SamplingParams(stop=5), "stop must"),
        (lambda llm: SamplingParams(logit_bias=[1]), "logit_bias"),
        (lambda llm: SamplingParams(logit_bias={1: None}), "logit_bias"),
        (lambda llm: StructuredOutputsParams(choice="ab"), "choice"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(llm, call, named):
    with pytest.raises(TokenloomError, match=named):
        call(llm)


def test_a_closed_llm_has_closed_its_engine_and_says_so(llm, engine):
    llm.close()
    assert engine.is_closed
    with pytest.raises(TokenloomError, match="closed"):
        llm.generate("a")


def test_a_real_engine_without_a_tokeniser_works_on_ids_and_refuses_text(toy_folder, tmp_path):
    (tmp_path / "config.json").write_bytes((toy_folder / "config.json").read_bytes())
    with LLM(tmp_path, load_format="dummy", device="cpu") as llm:
        [output] = llm.generate([5, 6], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0))[0].outputs
        assert (len(output.token_ids), len(output.logprobs), output.text) == (3, 3, "")
        with pytest.raises(ValueError, match="without a tokeniser"):
            llm.generate("text")


def test_the_api_page_covers_the_public_names_and_all_their_members():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    assert set(re.findall(r"^## `(\w+)`", page, re.MULTILINE)) <= set(tokenloom.__all__)
    assert [name for name in tokenloom.__all__ if name not in page or not getattr(tokenloom, name)] == []
    methods = [name for name in [*vars(LLM), *vars(tokenloom.AsyncLLM)] if not name.startswith("_")]
    members = {*methods, *SamplingParams.__struct_fields__, *StructuredOutputsParams.__struct_fields__}
    assert members <= set(re.findall(r"`(?:await |AsyncLLM\.)?(\w+)", page))


def test_the_fields_that_shape_a_prompt_or_bar_tokens_reach_the_engine(llm, engine):
    fields = {"bad_words": ["weather"], "allowed_token_ids": np.array([9, 7]), "thinking_token_budget": 3, "seed": -1}
    results = llm.generate([[5, 6, 7], [8]], SamplingParams(n=2, max_tokens=1, truncate_prompt_tokens=2, **fields))
    assert [result.prompt_token_ids for result in results] == [[6, 7], [8]]
    assert [[output.index for output in result.outputs] for result in results] == [[0, 1], [0, 1]]
    request = engine.requests[-1]
    assert (request.allowed_token_ids, request.thinking_budget.max_tokens, request.sampling.seed) == ([7, 9], 3, None)
    assert engine.encode("weather") in request.bad_words
    llm.chat(HELLO, SamplingParams(max_tokens=1), documents=[{"text": "The code is 5521."}])
    assert "5521" in engine.prompt()


def test_vllms_neutral_arguments_are_taken_and_its_truncation_works(llm, engine):
    params = llm.get_default_sampling_params().clone()
    assert (params.temperature, params.top_k, params.max_tokens) == (1, 0, 16)
    prompt = tokenloom.TokensPrompt(prompt_token_ids=[5, 6, 7])
    [result] = llm.generate(prompt, params, lora_request=None, tokenization_kwargs={"truncate_prompt_tokens": 2})
    assert isinstance(result, tokenloom.RequestOutput) and result.prompt_token_ids == [6, 7]
    llm.chat(HELLO, SamplingParams(best_of=1, logits_processors=[]), chat_template=None)


def test_a_scripts_flag_for_a_list_takes_whole_words():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parsed = parser.parse_args(["--lora-target-modules", "q_proj", "v_proj", "--allowed-media-domains", "a.example"])
    assert (parsed.lora_target_modules, parsed.allowed_media_domains) == (["q_proj", "v_proj"], ["a.example"])


def test_a_script_parses_the_engines_flags_and_frees_its_model(toy_folder):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model=toy_folder)
    flags = "--load-format dummy --device cpu --num-gpu-blocks-override 64 --no-enable-prefix-caching"
    llm = LLM(**vars(parser.parse_args([*flags.split(), "--hf-overrides", '{"num_hidden_layers": 1}'])))
    assert [llm.generate([[5] * 100])[0].num_cached_tokens for _ in range(2)] == [0, 0]
    llm.cycle, finalizer = llm, llm._finalizer
    del llm
    cleanup_dist_env_and_memory()
    assert not finalizer.alive
