"""Replicas, the steps' headers, commands and the watchdog, on real processes."""

import signal
import threading

import psutil
import pytest

from tests.oracle import assert_matches, generate, load, random_prompts, save_random_model
from tests.server.harness import wait_until
from tests.server.served_process import is_gone
from tests.workers.fault_plugin import install_fault
from tokenloom.core.control import ResetPrefixCache
from tokenloom.core.errors import ConfigError, EngineDeadError
from tokenloom.core.protocol import EngineRequest
from tokenloom.parallel.launch import RankProcesses


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_random_model(folder, "llama"), folder


@pytest.fixture
def start(saved, tmp_path, monkeypatch):
    """Starts an engine, with a fault of faults.py. `start.ranks` then has its processes."""
    start_ranks = RankProcesses.start

    def noting_them(processes, *arguments):
        start_ranks(processes, *arguments)
        started.ranks = [psutil.Process(pid) for pid in processes.pids().values()]

    def started(fault="none:0", tp=1, dp=1, **settings):
        install_fault(tmp_path, monkeypatch, fault)
        return load(saved[1], tensor_parallel_size=tp, data_parallel_size=dp, **settings)

    monkeypatch.setattr(RankProcesses, "start", noting_them)
    return started


def poll_until(engine, is_done):
    events = []
    wait_until(lambda: events.extend(engine.poll()) or is_done(events))
    return events


def ended(events):
    return [event.request_id for event in events if event.finish_reason]


@pytest.mark.parametrize(("tp", "held_rank"), [(1, 0), (2, 1)])
def test_a_replica_decodes_and_drafts_while_another_is_inside_a_prompts_step(start, tmp_path, tp, held_rank):
    gate, drafts = tmp_path / "gate", {"method": "ngram", "adaptive": False}
    with start(f"gate:{held_rank}:{gate}", tp, 2, speculative_config=drafts) as llm:
        engine = llm.session.engine
        gate.touch()
        engine.submit(EngineRequest(id="held", prompt_token_ids=random_prompts(200)[0], max_tokens=1))
        engine.submit(EngineRequest(id="free", prompt_token_ids=[1, 2] * 4, max_tokens=40))
        events = poll_until(engine, ended)
        assert {event.request_id for event in events} == {"free"}
        assert sum(len(event.token_ids) for event in events) == 40
        assert engine.stats.drafted_tokens > 0
        gate.unlink()
        assert ended(poll_until(engine, ended)) == ["held"]
        assert (engine.stats.prompt_tokens, engine.stats.generated_tokens) == (208, 41)


@pytest.mark.parametrize(
    ("fault", "dp", "message"),
    [
        ("plan:1", 1, "Ranks 0 and 1 serve the same requests, but made different plans for a step, of 5 and 4 tokens"),
        ("tokens:3", 2, "Ranks 2 and 3 serve the same requests, but drew different tokens"),
    ],
    ids=["plans", "tokens"],
)
def test_ranks_that_differ_stop_and_say_so(start, fault, dp, message):
    with start(fault, 2, dp) as llm:
        with pytest.raises(EngineDeadError, match=message):
            generate(llm, random_prompts(*[5] * dp))
        assert all(map(is_gone, start.ranks))


def test_a_rank_that_hangs_at_start_up_is_named_with_every_ranks_stack(start, caplog):
    with pytest.raises(EngineDeadError, match=r"\(rank 0: weights, rank 1: weights\): nothing has moved for 4 s"):
        start("start-up:1", tp=2, startup_timeout=4)
    first, second = (record.getMessage() for record in caplog.records if record.levelname == "ERROR")
    assert first.startswith("Rank 0 is at") and "in gather_values" in first
    assert second.startswith("Rank 1 is at") and "in wait_for_ever" in second
    assert all(map(is_gone, start.ranks))


def test_a_hung_replica_is_found_although_the_other_reports(start, caplog):
    with start(dp=2, step_timeout=3) as llm:
        start.ranks[1].send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="no step has ended in data-parallel group 1 for 3 s"):
            generate(llm, random_prompts(5, 6))
        assert "Rank 0 is at" in caplog.text and "Rank 1 was stopped by a signal, and is at" in caplog.text
        assert all(map(is_gone, start.ranks))


def test_a_dead_replica_is_found_although_the_other_reports(start):
    with start(dp=2) as llm:
        start.ranks[1].kill()
        with pytest.raises(EngineDeadError, match="Rank 1 was killed by SIGKILL"):
            generate(llm, random_prompts(5, 6))


def test_every_replica_obeys_a_command_that_outlasts_the_step_timeout(saved, start):
    prompts = random_prompts(40, 40)
    with start("slow command:1:4", dp=2, step_timeout=3) as llm:
        generate(llm, prompts)
        assert [result.num_cached_tokens for result in generate(llm, prompts)] == [32, 32]
        engine = llm.session.engine
        command = threading.Thread(target=engine.control, args=[ResetPrefixCache()])
        command.start()
        poll_until(engine, lambda events: not command.is_alive())
        results = generate(llm, prompts)
        assert [result.num_cached_tokens for result in results] == [0, 0]
        assert_matches(saved[0], results)


def test_a_refusal_on_any_rank_reaches_the_caller_and_a_hung_rank_ends_its_wait(saved, start):
    with start("refusal:3", 2, 2, step_timeout=2) as llm:
        with pytest.raises(ConfigError, match="Not on this rank"):
            llm.reset_prefix_cache()
        start.ranks[1].send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="has not taken up a command for 4 s"):
            llm.reset_prefix_cache()
