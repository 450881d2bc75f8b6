"""Adapters under graphs and beside drafts, on a CPU."""

import msgspec
import pytest

from tests.engine.drafters import save_case
from tests.lora.adapters import ENDS, Tuned, save_wide_adapter
from tests.runner.replayed_rank import Job, RunAgain
from tests.runner.test_graphs import assert_matches, assert_padded_pieces_ran_beside_decodes, job_for
from tokenloom.core.control import LoadAdapter
from tokenloom.engine.build import build_engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo


@pytest.mark.parametrize(
    "name",
    [
        "eagle3, the target's head",
        *(pytest.param(name, marks=pytest.mark.opt_in) for name in ("ngram, windows", "mtp, deepseek", "mtp, qwen3.5")),
    ],
)
def test_adapters_that_come_after_the_capture_match_peft(tmp_path, name):
    """Three adapters share two slots. A drafter may share the embedding and the head, and gets no adapter in them."""
    base, _, drafts = save_case(tmp_path, name)
    tuned = {key: save_wide_adapter(base, tmp_path / key, ENDS, seed=ord(key)) for key in "abc"}
    loads = [LoadAdapter(key, f"{own.request.path}/adapter_model.safetensors") for key, own in tuned.items()]
    tuned[""] = Tuned(base, None)
    plain = job_for(tmp_path, drafts, enable_lora=True, max_loras=2)
    keys = ["a", "", "b", "c", "a"]
    requests = [msgspec.structs.replace(own, adapter=key) for own, key in zip(plain.requests, keys, strict=True)]
    graphs, events = RunAgain(), []
    engine = build_engine(plain.options, ConfigFiles(plain.options), RankInfo(), graphs)
    for command in loads:
        engine.control(command)
    for request in requests:
        engine.add(request)
    while engine.is_busy:
        events += engine.step()
    for request in requests:
        assert_matches(tuned[request.adapter].model, Job(plain.options, [request]), events)
    assert graphs.full_replays > 20 and engine.stats().accepted_tokens > 0
    assert_padded_pieces_ran_beside_decodes(graphs)
