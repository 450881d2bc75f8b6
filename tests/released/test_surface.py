"""A program that was written against release 0.1.0 keeps working. Additions pass; removals and new demands fail."""

import json
import re
from itertools import zip_longest
from pathlib import Path

import pytest

import tokenloom
from tests import plugins
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tests.released import surface
from tests.released.surface import assert_kept, broken_promises, released
from tests.released.test_stored_files import run
from tests.text.toy_model import write_toy_model
from tokenloom import LLM, SamplingParams, StructuredOutputsParams, TokenloomError

PRESETS = "Llama-3.2-1B Llama-3.1-8B Qwen3-8B Qwen3-30B-A3B gpt-oss-20b Moonlight-16B-A3B DeepSeek-V3 Qwen3.5-35B-A3B"
TOOL_PARSERS = "hermes qwen3_coder llama3_json mistral granite glm45 deepseek_v3 kimi_k2 openai qwen3_xml glm47"
REASONING_PARSERS = "think mistral openai_gptoss none qwen3 deepseek_r1"
DUMMY = {"load_format": "dummy", "device": "cpu", "max_model_len": 64, "num_gpu_blocks_override": 8}


def test_additions_pass_and_removals_and_new_demands_fail():
    then = {"f": ["takes a at 0", "needs a"], "g": []}
    assert broken_promises(then, {"f": ["takes a at 0", "takes b"], "g": [], "h": ["needs x"]}) == []
    assert broken_promises(then, {"f": ["takes a at 1", "needs a", "needs b"]}) == [
        "f no longer takes a at 0",
        "f now needs b",
        "g is gone",
    ]


def test_imports_signatures_and_defaults():
    assert_kept(released("python_api"), surface.python_api())


def test_commands_and_flags():
    assert_kept(released("commands"), surface.commands())


def test_routes_their_fields_and_metrics(tmp_path):
    assert_kept(released("http_api"), surface.http_api(tmp_path))


def test_every_kernel_can_still_be_named():
    names = released("kernel_names")
    for kernels in zip_longest(*names.values(), fillvalue="torch"):
        run(
            "kernels",
            "list",
            "linear",
            "--device",
            "cpu",
            "--kernels",
            json.dumps(dict(zip(names, kernels, strict=True))),
        )


def test_presets():
    shipped = {config.parent.name for config in Path(tokenloom.__file__).parent.glob("**/presets/*/config.json")}
    assert set(PRESETS.split()) <= shipped


@pytest.mark.parametrize(
    ("keyword", "names"), [("tool_call_parser", TOOL_PARSERS), ("reasoning_parser", REASONING_PARSERS)]
)
def test_parsers_names(tmp_path, keyword, names):
    with pytest.raises(TokenloomError) as refused:  # which lists those that there are
        LLM(write_toy_model(tmp_path), **DUMMY, **{keyword: "unknown"})
    assert set(names.split()) <= set(re.findall(r"\w+", str(refused.value)))


def test_results_and_errors(tmp_path):
    with LLM(write_toy_model(tmp_path), reasoning_parser="none", **DUMMY) as llm:
        token_ids = llm.get_tokenizer().encode("the weather")
        prompts = [
            "the weather",
            token_ids,
            {"prompt": "the weather", "cache_salt": "a"},
            {"prompt_token_ids": token_ids},
        ]
        results = llm.generate(
            prompts, SamplingParams(n=2, max_tokens=3, ignore_eos=True, logprobs=1, prompt_logprobs=1)
        )
        constrained = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["sunny"]))
        [chat] = llm.chat([{"role": "user", "content": "Hello"}], constrained)
        with pytest.raises(TokenloomError) as refused:
            llm.generate([[1] * 100])
    assert isinstance(refused.value, ValueError)
    assert [result.prompt for result in results] == ["the weather", None, "the weather", None]
    assert (chat.outputs[0].text, chat.outputs[0].finish_reason) == ("sunny", "stop")
    for result in results:
        assert (result.prompt_token_ids, result.finished, result.num_cached_tokens) == (token_ids, True, 0)
        assert isinstance(result.request_id, str)
        assert [entry is None for entry in result.prompt_logprobs] == [True] + [False] * (len(token_ids) - 1)
        assert [output.index for output in result.outputs] == [0, 1]
        for output in result.outputs:
            assert (output.finish_reason, output.stop_reason, output.error) == ("length", None, None)
            assert isinstance(output.text, str)
            chosen = [entry[token] for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
            assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
            assert all(entry.rank >= 1 and isinstance(entry.decoded_token, str) for entry in chosen)


def test_kernel_plug_ins_are_called_with_the_arguments_that_they_got(tmp_path):
    then = released("kernel_plug_ins")
    assert_kept(then, surface.kernel_plug_ins(tmp_path, then))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_model_plug_in_of_the_released_docs_matches_transformers(tmp_path, monkeypatch, ranks):
    source = (surface.HERE / "plug_ins" / "squared_relu.py").read_text()
    source += """
def checked_family(site, config):
    assert type(config).__name__ == "ArceeConfig"
    return family(site, config)
"""
    entry_points = {"tokenloom.models": {"ArceeForCausalLM": "released_family:checked_family"}}
    plugins.install(tmp_path / "site", monkeypatch, "released_family", source, entry_points)
    model = save_random_model(tmp_path, "arcee", mlp_bias=True)
    with load(tmp_path, tensor_parallel_size=ranks) as llm:
        assert_matches(model, generate(llm, random_prompts(23, 1), prompt_logprobs=1))
