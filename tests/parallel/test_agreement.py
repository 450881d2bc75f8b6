"""Replicas, and the choices that ranks make together."""

from types import SimpleNamespace

import msgspec
import pytest
import torch

from tests.moe.ranks import build
from tests.parallel.stages import DENSE, decoder, experts
from tokenloom.core.options import engine_options
from tokenloom.parallel.launch import RankInfo
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.replicas import replica_options
from tokenloom.runner import agreement, devices, memory
from tokenloom.runner.graph_shapes import GraphShapes


def beside(other):
    """A world whose second rank gives that value."""
    control = SimpleNamespace(gather_values=lambda own: msgspec.msgpack.decode(msgspec.msgpack.encode([own, other])))
    return SimpleNamespace(control=control, rank_info=RankInfo(0, 2))


@pytest.mark.parametrize(("tp", "dp", "dense", "ranks"), [(1, 8, None, 1), (2, 4, 1, 2), (2, 4, 4, 4), (2, 6, 3, 6)])
def test_a_replica_is_the_shortest_run_of_ranks_that_shares_collectives(tp, dp, dense, ranks):
    layout = {"tensor_parallel_size": tp, "data_parallel_size": dp, "dense_tp_size": dense}
    options = engine_options("model", expert_parallel_size=dp, kv_offloading_size=tp * dp, **layout)
    replica = replica_options(options, decoder(DENSE))
    assert (Layout.of(replica).world_size, replica.tensor_parallel_size, replica.kv_offloading_size) == (
        ranks,
        tp,
        ranks,
    )
    assert replica_options(options, decoder(experts(1.0))) is options


def test_ranks_keep_only_the_graphs_that_all_have():
    shapes = GraphShapes([(1, 1), (2, 1)], [16])
    assert shapes.agreed(beside([shapes.decode, [16]]).control) == shapes
    assert shapes.agreed(beside([shapes.decode, []]).control) == GraphShapes(shapes.decode, [])
    assert shapes.agreed(beside([[], []]).control) == GraphShapes([], [])


def test_ranks_warm_up_where_any_changes_its_kernel():
    site = SimpleNamespace(kernels=SimpleNamespace(turning_points=lambda: {2, 256}))
    assert agreement.turning_points(site, beside({2, 512})) == {2, 256, 512}


def test_rows_travel_unquantised_where_ranks_would_quantise_at_other_sizes():
    model = build(Layout(1, 2, None, 2), 0, {}, 0.0)
    own = model[4].quantized_sizes()
    for other, alike in [(own, True), ([*own[:-1], not own[-1]], False)]:
        agreement.agree_on_exchanges([model, None], beside([other]))
        assert model[4].sends_quantized is alike


def test_what_nccl_allocates_by_itself_is_taken_from_the_budget(monkeypatch):
    card = SimpleNamespace(outside=memory.GIB, reserved=0)
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "set_device": lambda device: None,
        "mem_get_info": lambda device: (80 * memory.GIB - card.outside - card.reserved, 80 * memory.GIB),
        "memory_reserved": lambda device: card.reserved,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(devices, "missing_build_tool", lambda: None)
    options, share = engine_options("model"), devices.claim_device("cuda", RankInfo(1, 2, 1, 2))
    before = memory.gpu_budget(options, share)
    card.outside += 2 * memory.GIB
    card.reserved += 16 * memory.GIB
    assert before - memory.gpu_budget(options, share) == 18 * memory.GIB
