"""Sleep frees the weights and the cache, and waking brings back the same engine."""

import pytest

from tests.engine.drafters import save_case
from tests.oracle import load
from tests.runner.replayed_rank import RunAgain
from tests.training.models import PROMPTS, bits, fresh_bits, trained
from tokenloom.core.control import CloseUpdate, OpenUpdate, Sleep, WakeUp, WriteTensors
from tokenloom.core.errors import ConfigError, EngineUnavailableError, InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.core.protocol import EngineRequest, Sampling
from tokenloom.engine.build import build_engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo


def held_bytes(llm):
    runner = llm.session.engine.engine.runner
    tensors = [*runner.model.parameters(), *runner.kv_store.page_parts, *runner.kv_store.state_parts]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("family", ["tied", "nemotron_h", "gemma4_small", "gpt2"])
def test_both_levels_free_the_memory_and_wake_to_the_same_bits(tmp_path, family):
    models = trained(tmp_path, family)
    with load(models.old_folder, enable_sleep_mode=True) as llm:
        before, awake = bits(llm), held_bytes(llm)
        llm.sleep()
        llm.sleep()
        assert llm.is_sleeping() and held_bytes(llm) < awake / 10
        with pytest.raises(EngineUnavailableError, match="sleeps"):
            bits(llm)
        llm.wake_up()
        assert not llm.is_sleeping() and held_bytes(llm) == awake
        assert bits(llm) == before

        llm.sleep(level=2)
        with pytest.raises(InvalidRequestError, match="wake_up"):
            llm.update_weights(models.new_folder)
        llm.wake_up(tags=["weights"])
        llm.update_weights(models.new.named_parameters())
        with pytest.raises(EngineUnavailableError, match="kv_cache"):
            bits(llm)
        llm.wake_up(tags=["kv_cache"])
        assert bits(llm) == fresh_bits(models.new_folder)

        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(EngineUnavailableError, match="level 2"):
            bits(llm)


def test_bad_calls_are_refused(tmp_path):
    folder = trained(tmp_path, "llama").old_folder
    with load(folder) as llm, pytest.raises(ConfigError, match="enable_sleep_mode"):
        llm.sleep()
    with load(folder, enable_sleep_mode=True) as llm:
        with pytest.raises(InvalidRequestError, match="level must be 1 or 2"):
            llm.sleep(3)
        with pytest.raises(InvalidRequestError, match="'cache'"):
            llm.wake_up(["cache"])
        assert bits(llm) == fresh_bits(folder)


class Counted(RunAgain):
    captures = 0

    def capture(self, run):
        self.captures += 1
        return super().capture(run)


@pytest.mark.parametrize("name", ["eagle3, qwen3", pytest.param("mtp, qwen3.5", marks=pytest.mark.opt_in)])
def test_an_update_needs_no_new_graphs_and_a_request_outlasts_a_sleep(tmp_path, name):
    target, _, drafts = save_case(tmp_path, name)
    options = engine_options(
        tmp_path, device="cpu", max_num_seqs=2, max_num_batched_tokens=40, speculative_config=drafts
    )
    engine = build_engine(options, ConfigFiles(options), RankInfo(), graphs := Counted())
    at_start, prompt = graphs.captures, [token % 6 for token in PROMPTS[0]]

    def reply(*commands):
        engine.add(EngineRequest(id="0", prompt_token_ids=prompt, max_tokens=30, sampling=Sampling(temperature=0)))
        events = [event for _ in range(4) for event in engine.step()]
        for command in commands:
            engine.control(command)
            events += engine.step()
        while engine.is_busy:
            events += engine.step()
        return [token_id for event in events for token_id in event.token_ids]

    expected = reply()
    assert reply(OpenUpdate("whole"), WriteTensors(target.state_dict()), CloseUpdate()) == expected
    assert graphs.captures == at_start > 0
    assert reply(Sleep(1), WakeUp(["kv_cache"]), WakeUp(["weights"])) == expected
    assert graphs.captures == 2 * at_start
