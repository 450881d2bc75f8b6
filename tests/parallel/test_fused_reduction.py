"""The kernel that reduces, adds and norms, with several ranks."""

import pytest
import torch

from tests.forked_ranks import run_ranks
from tests.parallel.fused_streams import buffers_on_one_card
from tokenloom.kernels.ops.reduce_norm import ALL_REDUCE_ADD_NORM, MAX_TOKENS, ReduceNormCase

pytest.importorskip("triton")


@pytest.mark.parametrize("ranks", [3, *(pytest.param(ranks, marks=pytest.mark.opt_in) for ranks in (2, 4, 8))])
def test_processes_that_share_memory_take_the_kernel_only_where_it_is_right_and_faster(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run_ranks("tests.parallel.fused_ranks", ranks, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "width", "sizes"), [(2, 576, (MAX_TOKENS, 1, 5)), (4, 2880, (3, 1, 8)), (8, 4096, (2, 1, 3))]
)
def test_streams_that_stand_in_for_ranks_get_the_same_right_bits_in_10_000_replays(ranks, width, sizes, monkeypatch):
    """All ranks' programs must fit the card at once, hence the sizes."""
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # streams that shared a queue would wait for each other
    run_ranks("tests.parallel.fused_streams", 1, ranks, width, *sizes)


@pytest.mark.gpu
def test_a_rank_whose_peer_never_comes_gets_nan_and_goes_on():
    case = ReduceNormCase(ranks=2, width=576)
    x, weight, residual = torch.ones(3, 1, 576, dtype=case.dtype, device="cuda")
    peers = buffers_on_one_card(case, patience=2**16)[0]
    assert ALL_REDUCE_ADD_NORM.kernels[0].function(x, weight[0], 1e-5, residual, None, peers).isnan().all()
