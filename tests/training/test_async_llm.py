"""`AsyncLLM` in a training loop."""

import asyncio

import pytest

from tests.oracle import assert_matches
from tests.training.models import PROMPTS, trained
from tokenloom import AsyncLLM, SamplingParams
from tokenloom.core.errors import EngineUnavailableError


def test_requests_wait_for_a_pause_and_fail_with_an_update_that_stalls(tmp_path):
    models = trained(tmp_path, "llama")

    async def reply(llm):
        results = llm.generate(PROMPTS[0], SamplingParams(temperature=0, max_tokens=4, logprobs=1))
        return [result async for result in results][-1]

    async def loop(llm):
        await llm.pause_generation(mode="keep")
        await llm.sleep(level=2, mode="keep")
        await llm.wake_up()
        await llm.update_weights(models.new.named_parameters())
        assert await llm.is_paused() and not await llm.is_sleeping()
        waiting = asyncio.create_task(reply(llm))
        await llm.resume_generation()
        assert_matches(models.new, [await waiting])

        await llm.update_weights(list(models.old.named_parameters())[:5])
        assert "Nothing came for 5 s" in (await reply(llm)).outputs[0].error
        await llm.resume_generation()  # it waits for the call that gave the update up
        with pytest.raises(EngineUnavailableError, match="broke off"):
            await reply(llm)
        await llm.update_weights(models.old_folder)
        assert_matches(models.old, [await reply(llm)])

    with AsyncLLM(
        models.old_folder, device="cpu", skip_tokenizer_init=True, enable_sleep_mode=True, step_timeout=5
    ) as llm:
        asyncio.run(loop(llm))
