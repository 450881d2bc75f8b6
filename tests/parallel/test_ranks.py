"""Real processes over Gloo, against transformers on one."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from tests import plugins
from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tests.parallel import mixed_blocks
from tests.server.harness import wait_until
from tests.server.served_process import is_gone
from tokenloom import modeling
from tokenloom.core.errors import ConfigError, EngineDeadError

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """6 query heads, 2 KV heads, 72 channels and 131 tokens: hardly any cut is even."""
    folder = tmp_path_factory.mktemp("model")
    return save_random_model(folder, "llama", attention_bias=True, mlp_bias=True), folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The same sizes, with a layer of each block form."""
    folder = tmp_path_factory.mktemp("mixed")
    return mixed_blocks.save(folder), folder


def ranks(tp=1, dp=1, dense=None):
    return {"tensor_parallel_size": tp, "data_parallel_size": dp, "dense_tp_size": dense}


def assert_matches_in_layout(model, folder, layout):
    with load(folder, block_size=4, max_num_batched_tokens=19, num_gpu_blocks_override=16, **ranks(*layout)) as llm:
        assert_matches(model, generate(llm, random_prompts(1)))  # fewer tokens than ranks, and idle groups
        assert_matches(model, generate(llm, random_prompts(23, 1, 40, 9, 5), prompt_logprobs=2))
        sampled = generate(llm, random_prompts(*[3] * 7, seed=1), max_tokens=30, temperature=1.0)
        assert_matches(model, sampled, greedy=False)
        assert llm.session.engine.stats.preemptions > 0


@pytest.mark.parametrize("layout", [(2, 1, None), (4, 1, None), (2, 2, None), (2, 2, 4), (1, 3, 3)], ids=str)
def test_every_layout_matches_transformers(saved, layout):
    assert_matches_in_layout(*saved, layout)


@pytest.mark.parametrize("layout", [(1, 1, None), (2, 1, 1), (3, 1, None), (1, 2, None)], ids=str)
def test_every_block_form_matches_transformers(mixed, layout, tmp_path, monkeypatch):
    source, families = Path(mixed_blocks.__file__).read_text(), {"LlamaForCausalLM": "mixed_blocks:family"}
    plugins.install(tmp_path, monkeypatch, "mixed_blocks", source, {"tokenloom.models": families})
    assert_matches_in_layout(*mixed, layout)


def test_a_layout_that_cannot_work_is_refused_by_its_cause(saved):
    with pytest.raises(ConfigError, match="above the model's 1 query heads"):
        load(saved[1], hf_overrides={"num_attention_heads": 1, "num_key_value_heads": 1}, **ranks(2))
    with pytest.raises(ConfigError, match="must divide the number of ranks"):
        load(saved[1], **ranks(2, 2, 3))


def test_the_block_in_the_docs_runs_on_two_ranks(tmp_path, monkeypatch):
    page = (DOCS / "adding-a-model.md").read_text()
    source, registration, *_ = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    entry_points = tomllib.loads(registration)["project"]["entry-points"]
    plugins.install(tmp_path / "site", monkeypatch, "squared_relu", source, entry_points)
    model = save_random_model(tmp_path, "arcee", mlp_bias=True)
    with load(tmp_path, **ranks(2)) as llm:
        assert_matches(model, generate(llm, random_prompts(23, 1), prompt_logprobs=1))


def test_all_that_plug_ins_are_offered_is_documented():
    documented = (DOCS / "adding-a-model.md").read_text() + (DOCS / "parallel.md").read_text()
    assert [name for name in modeling.__all__ if f"`{name}" not in documented] == []


def test_ranks_listen_on_loopback_only_and_a_hung_one_fails_the_call(saved, fresh_processes):
    before = set(psutil.Process().children())
    with load(saved[1], step_timeout=5, **ranks(2)) as llm:
        workers = sorted(set(psutil.Process().children()) - before, key=psutil.Process.create_time)
        listening = [c.laddr.ip for w in workers for c in w.net_connections("inet") if c.status == psutil.CONN_LISTEN]
        assert listening
        assert set(listening) <= {"127.0.0.1", "::1"}
        workers[-1].send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="no step has ended for 5 s"):
            generate(llm, random_prompts(5))
        assert all(map(is_gone, workers))


def test_a_script_needs_no_main_guard_and_leaves_nothing_when_killed(saved, tmp_path):
    script, scratch = tmp_path / "script.py", tmp_path / "tmp"
    scratch.mkdir()
    script.write_text(
        "from tokenloom import LLM\n"
        f"llm = LLM({str(saved[1])!r}, device='cpu', skip_tokenizer_init=True, tensor_parallel_size=2)\n"
        "print(len(llm.generate([[1, 2]])[0].outputs[0].token_ids), flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=os.environ | {"TMPDIR": str(scratch)}, **pipes) as parent:
        assert parent.stdout.readline() == b"16\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
        assert (len(workers), len(list(scratch.glob("tokenloom-*")))) == (2, 1)
        parent.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    assert not list(scratch.glob("tokenloom-*"))
