"""Warm-up, padded decode steps and piecewise steps, on a CPU. Real graphs replay them in tests/engine/test_gpu.py."""

import msgspec
import pytest

from tests.engine.drafters import save_case
from tests.oracle import random_prompts, reference_logprobs
from tests.runner.replayed_rank import Job, Outcome, RunAgain, run_job
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import EngineRequest, Sampling
from tokenloom.parallel.launch import RankInfo, RankProcesses

SETTINGS = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 40, "max_num_seqs": 3}
PIECEWISE_SIZES = (16, 32, 40)


def job_for(folder, drafts, **settings):
    drafts = drafts and drafts | {"adaptive": False}
    options = engine_options(folder, speculative_config=drafts, num_gpu_blocks_override=64, **SETTINGS, **settings)
    asked = {"max_tokens": 20, "sampling": Sampling(temperature=0), "logprobs": 0, "prompt_logprobs": 0}
    prompts = random_prompts(23, 1, 90, 7, 16, vocab_size=6)
    return Job(options, [EngineRequest(id=str(at), prompt_token_ids=ids, **asked) for at, ids in enumerate(prompts)])


def assert_matches(model, job, events):
    for request in job.requests:
        own = [event for event in events if event.request_id == request.id]
        token_ids = request.prompt_token_ids + [token for event in own for token in event.token_ids]
        logprobs = own[0].prompt_logprobs + [entry for event in own for entry in event.logprobs]
        expected = reference_logprobs(model, token_ids)[range(len(token_ids) - 1), token_ids[1:]]
        assert len(token_ids) == len(request.prompt_token_ids) + request.max_tokens
        assert [entry.logprob for entry in logprobs] == pytest.approx(expected.tolist(), abs=3e-4)
        assert {entry.rank for entry in logprobs[-request.max_tokens :]} == {1}


def without_times(events):
    return [msgspec.structs.replace(event, queue_seconds=None, prefill_seconds=0.0) for event in events]


def assert_padded_pieces_ran_beside_decodes(outcome):
    assert any(decodes and tokens not in PIECEWISE_SIZES for tokens, decodes in outcome.piecewise_batches)


@pytest.mark.parametrize("name", ["ngram, windows", "eagle3, qwen3", "mtp, deepseek", "mtp, qwen3.5"])
def test_steps_under_graphs_match_transformers_and_draft_as_eager_ones_do(tmp_path, name):
    target, _, drafts = save_case(tmp_path, name)
    job = job_for(tmp_path, drafts)
    eager, replayed = (run_job(job, RankInfo(), graphs) for graphs in (None, RunAgain()))
    assert_matches(target, job, replayed.events)
    assert replayed.stats.accepted_tokens == eager.stats.accepted_tokens > 0
    assert replayed.full_replays > 20
    assert_padded_pieces_ran_beside_decodes(replayed)


@pytest.mark.parametrize(
    ("name", "drafting", "layout"),
    [
        ("ngram, windows", False, {"tensor_parallel_size": 2}),
        ("mtp, qwen3.5", True, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("mtp, deepseek", True, {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=str,
)
def test_two_ranks_warm_up_and_replay(tmp_path, name, drafting, layout):
    target, _, drafts = save_case(tmp_path, name)
    job = job_for(tmp_path, drafts if drafting else None, **layout)
    (tmp_path / "job").write_bytes(msgspec.json.encode(job))
    ranks = RankProcesses()
    ranks.start("tests.runner.replayed_rank", [str(tmp_path)], ranks.local_rank_infos(2))
    ranks.stop(grace_seconds=300)
    assert ranks.exit_codes() == {0: 0, 1: 0}
    first, second = (msgspec.json.decode((tmp_path / f"outcome-{r}").read_bytes(), type=Outcome) for r in range(2))
    assert first.full_replays == second.full_replays > 20
    if "tensor_parallel_size" in layout:
        assert without_times(first.events) == without_times(second.events)
        assert_matches(target, job, first.events)
        assert_padded_pieces_ran_beside_decodes(first)
    else:
        assert_matches(target, job, first.events + second.events)
        assert len(first.piecewise_batches) == len(second.piecewise_batches)
        assert first.piecewise_batches != second.piecewise_batches
        assert_padded_pieces_ran_beside_decodes(first)
