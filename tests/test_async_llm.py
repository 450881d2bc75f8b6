# ruff: noqa: F401, F811  (fixtures are imported)
import asyncio
import contextlib

import pytest

from tests.server.harness import wait_until
from tests.text.conftest import engine, toy_folder
from tokenloom import LLM, AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, TokenloomError
from tokenloom.sampling_params import RequestOutputKind, SamplingParams

LONG = SamplingParams(max_tokens=4000)


@pytest.fixture
def llm(engine, toy_folder):
    with AsyncLLM(toy_folder) as llm:
        yield llm


async def collect(results):
    return [result async for result in results]


def test_each_kind_of_output_adds_up_to_what_llm_gives(toy_folder):
    settings = {"load_format": "dummy", "device": "cpu", "seed": 0, "num_gpu_blocks_override": 64}
    fields = {"n": 2, "seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0}
    with LLM(toy_folder, **settings) as plain:
        [expected] = plain.generate("Hello", SamplingParams(**fields))

    async def all_kinds():
        streams = [
            llm.generate("Hello", SamplingParams(output_kind=kind, **fields), kind.name) for kind in RequestOutputKind
        ]
        return await asyncio.gather(*map(collect, streams))

    with AsyncLLMEngine.from_engine_args(AsyncEngineArgs(toy_folder, **settings)) as llm:
        cumulative, deltas, [final] = asyncio.run(all_kinds())
    assert [result.finished for result in deltas] == [False] * (len(deltas) - 1) + [True] and len(deltas) > 1
    assert len(cumulative[0].outputs[0].token_ids) < 20
    assert (final.request_id, len(final.prompt_logprobs)) == ("FINAL_ONLY", len(expected.prompt_token_ids))
    for want in expected.outputs:
        for got in (cumulative[-1].outputs[want.index], final.outputs[want.index]):
            assert (got.text, got.token_ids, got.finish_reason) == (want.text, want.token_ids, "length")
            assert (len(got.logprobs), got.cumulative_logprob) == (20, pytest.approx(want.cumulative_logprob, abs=1e-3))
        parts = [output for result in deltas for output in result.outputs if output.index == want.index]
        assert "".join(part.text for part in parts) == want.text
        assert [id_ for part in parts for id_ in part.token_ids] == want.token_ids


def test_aborting_or_leaving_the_loop_cancels_the_request(llm, engine):
    engine.step_seconds = 0.01

    async def abort_and_leave():
        results = llm.generate("a", LONG, "mine")
        await anext(results)
        with pytest.raises(TokenloomError, match="mine is already in use"):
            await anext(llm.generate("b", LONG, "mine"))
        await llm.abort("mine")
        last = (await collect(results))[-1]
        assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")
        async with contextlib.aclosing(llm.generate("c", LONG, "mine")) as results:
            await anext(results)

    asyncio.run(abort_and_leave())
    assert engine.cancelled == [request.id for request in engine.requests] and len(engine.requests) == 2


def test_a_bad_prompt_fails_alone_and_a_dead_engine_fails_all(llm, engine):
    engine.step_seconds = 0.01

    async def fail():
        results = llm.generate("a", LONG)
        await anext(results)
        with pytest.raises(ValueError, match="empty"):
            await anext(llm.generate(""))
        await anext(results)
        engine.death = "Rank 0 died."
        for failing in (results, llm.generate("b")):
            with pytest.raises(TokenloomError, match="Rank 0 died"):
                await collect(failing)

    asyncio.run(fail())
    wait_until(lambda: engine.is_closed)
