"""What a start on a GPU does to be short."""

import pytest
import torch

from tokenloom.parallel.launch import RankInfo
from tokenloom.runner.devices import start_hashing_triton
from tokenloom.runner.warm_up import warm_up_plans


def test_only_a_start_on_a_gpu_takes_the_hash_that_triton_will_ask_for(monkeypatch):
    triton_key = pytest.importorskip("triton.runtime.cache").triton_key
    triton_key.cache_clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert start_hashing_triton("cpu", RankInfo()) is None
    start_hashing_triton("auto", RankInfo()).join()
    assert triton_key.cache_info().currsize == 1


@pytest.mark.parametrize(("max_tokens", "max_num_seqs"), [(8192, 512), (40, 3), (64, 256), (2048, 1)])
def test_the_most_rows_are_penalised_twice_but_the_most_tokens_run_once(max_tokens, max_num_seqs):
    masked, unmasked, *_ = warm_up_plans(max_tokens, max_num_seqs, 4096, set())
    rows = min(max_tokens, max_num_seqs)
    assert (masked.num_tokens, unmasked.num_tokens) == (max_tokens, rows)
    for plan in (masked, unmasked):
        assert len(plan.sample_rows) == rows
        assert plan.admitted[0].request.sampling.presence_penalty
