"""vLLM's launch lines and keywords. Run as a module, this rewrites the tables of docs/from-vllm.md."""

# ruff: noqa: F401, F811  (fixtures are imported)
import json
import logging
import shlex
from pathlib import Path

import pytest
import typer

from tests.text.conftest import engine, toy_folder
from tokenloom import LLM, SamplingParams, TokenloomError, __version__
from tokenloom.cli.main import app
from tokenloom.core.options import engine_options
from tokenloom.core.vllm_options import NO_EFFECT, REFUSED

PAGE = Path(__file__).parents[2] / "docs" / "from-vllm.md"
MARK = "<!-- Made from core/vllm_options.py by: python -m tests.cli.test_vllm_options -->\n"
SERVE = typer.main.get_command(app).commands["serve"]


def parse(line):
    given = SERVE.make_context("serve", shlex.split(line)).params
    defaults = SERVE.make_context("serve", [given["model"]]).params
    return {name: value for name, value in given.items() if value != defaults[name] or name == "model"}


def tables():
    own = {parameter.name for parameter in SERVE.params}
    text = MARK
    for title, header, groups in [("No effect", "Because", NO_EFFECT), ("Refused", "Because, or instead", REFUSED)]:
        text += f"\n## {title}\n\n| {header} | Flags |\n|---|---|\n"
        for group in groups:
            flags = [
                f"`--{name.replace('_', '-')}`" + (f" (unless {' or '.join(values)})" if values else "")
                for name, values in group.accepted_values.items()
                if name not in own
            ]
            text += f"| {group.reason} | {', '.join(flags)} |\n" if flags else ""
    return text


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenloom"), "propagate", True)
    return caplog


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m --tensor_parallel_size=2 -ep", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("m --max-model-len 32k --max-num-batched-tokens 2K", {"max_model_len": 32000, "max_num_batched_tokens": 2048}),
        ("m --max-model-len -1 --no-enforce-eager -q fp8", {"quantization": "fp8"}),
        ("m --max-model-len auto --no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ("m --served-model-name a b --api-key c --api-key d", {"served_model_name": ["a", "b"], "api_key": ["c", "d"]}),
        (
            "--served-model-name a m --chat-template '-x{{ 1 }}'",
            {"served_model_name": ["a"], "chat_template": "-x{{ 1 }}"},
        ),
        ("m -pp 1 --tokenizer-mode auto --no-enable-lora --cpu-offload-gb 0 -O3", {}),
        ("m --max-logprobs 5", {"max_logprobs": 5}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("""m --rope-scaling '{"factor": 2}'""", {"hf_overrides": '{"rope_scaling": {"factor": 2}}'}),
        (
            """m -sc '{"method": "qwen3_5_mtp", "enforce_eager": true}' -sc.num_speculative_tokens 2""",
            {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 2}'},
        ),
    ],
)
def test_vllms_spellings_give_our_options(line, expected):
    assert parse(line) == {"model": "m", **expected}


def test_a_config_file_gives_options_and_the_command_line_comes_first(tmp_path):
    text = "model: m\r\nport: 1\r\nno-enable-prefix-caching: true\r\nserved_model_name: [a, b]\r\nswap-space: 4\r\n"
    (tmp_path / "c.yaml").write_bytes((text + "hf-overrides:\r\n  vocab_size: 9\r\n").encode("utf-8-sig"))
    assert parse(f"--config {tmp_path}/c.yaml --port 2") == {
        "model": "m",
        "port": 2,
        "enable_prefix_caching": False,
        "served_model_name": ["a", "b"],
        "hf_overrides": '{"vocab_size": 9}',
    }
    with pytest.raises(TokenloomError, match=r"none\.yaml cannot be read"):
        parse(f"m --config {tmp_path}/none.yaml")


def test_tuning_options_get_one_notice_and_all_refusals_come_at_once(notices, engine, toy_folder):
    flags = "--async-scheduling -cc.pass_config.fuse=True --cudagraph-capture-sizes 1 2 --load-format safetensors"
    app(["generate", str(toy_folder), *flags.split(), "--prompt", "Hi", "--max-tokens", "1"], standalone_mode=False)
    [notice] = notices.messages
    assert all(flag in notice for flag in ("--async-scheduling", "--compilation-config", "--load-format safetensors"))
    with pytest.raises(TokenloomError) as raised:
        parse("m -pp 2 --tool-server demo --max-modle-len 9 --swap-space 4")
    first_words = [line.split()[0] for line in str(raised.value).splitlines()]
    assert first_words == ["--pipeline-parallel-size", "--tool-server", "--max-modle-len"]
    assert str(raised.value).endswith("Did you mean --max-model-len?")


def test_keywords_follow_the_same_tables(notices):
    neutral = {"pipeline_parallel_size": 1, "tokenizer_revision": None, "cpu_offload_gb": 0, "swap_space": 4}
    assert engine_options("m", max_model_len="1k", **neutral) == engine_options("m", max_model_len=1000)
    assert "swap_space" in notices.text
    with pytest.raises(TokenloomError, match="cpu_offload_gb is not supported"):
        engine_options("m", cpu_offload_gb=4)


def test_the_generation_config_and_its_override_fill_what_a_request_leaves_out(engine, toy_folder, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 7}))
    override = {"top_k": 3, "max_new_tokens": 2}
    with LLM(toy_folder, generation_config=tmp_path, override_generation_config=override) as llm:
        llm.generate(["a", "b"], [SamplingParams(), SamplingParams(temperature=0.25, top_k=9, max_tokens=1)])
    got = [(request.sampling.temperature, request.sampling.top_k, request.max_tokens) for request in engine.requests]
    assert got == [(0.5, 3, 2), (0.25, 9, 1)]
    for bad, named in [({"num_beams": 2}, "num_beams"), ({"top_p": 2}, "top_p")]:
        with pytest.raises(TokenloomError, match=named):
            LLM(toy_folder, override_generation_config=bad)


def test_default_template_kwargs_yield_to_a_requests_own(engine, toy_folder):
    hello, params = [{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=1)
    with LLM(toy_folder, default_chat_template_kwargs={"open_thinking": True}) as llm:
        llm.chat(hello, params)
        llm.chat(hello, params, chat_template_kwargs={"open_thinking": False})
    assert [engine.prompt(index).endswith("<think>\n") for index in (0, 1)] == [True, False]


def test_the_version_is_printed(capsys):
    app(["--version"], standalone_mode=False)
    assert capsys.readouterr().out == f"{__version__}\n"


def test_the_migration_page_holds_the_tables():
    assert PAGE.read_text().endswith(tables())


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + tables())
