"""What each rank of test_ranks.py runs: many cases in one process group. It fails at the first mismatch."""

from dataclasses import replace
from itertools import accumulate, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.moe.plain import EXPERTS, HIDDEN, ROUTINGS, TOP_K, WIDTH, arguments, plain_moe
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.op import Platform
from tokenloom.kernels.registry import Registry
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.loading.checkpoint import RandomWeights
from tokenloom.loading.weight_map import load_weights
from tokenloom.moe import fused_moe
from tokenloom.moe.layer import MoE
from tokenloom.moe.pipeline import Pipeline
from tokenloom.moe.shape import MoEShape, Routing
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import enter_rank
from tokenloom.parallel.layout import Layout, cut
from tokenloom.parallel.placement import Group, ModuleKind, ModuleSpec, Partial, Replicate
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.world import World

CPU, VOCABULARY, SHARED_WIDTH = torch.device("cpu"), 50, 27
KERNELS = Registry(Platform())
WEIGHTS = RandomWeights(CPU, torch.float32)


def divisors(size):
    return [divisor for divisor in range(1, size + 1) if size % divisor == 0]


def as_slice(own):
    return slice(own.start, own.stop)


def check(got, expected, case):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, msg=lambda problem: f"{case}: {problem}")


def share_of(given, experts, channels):
    """One rank's weights."""
    own = {name: value[experts] for name, value in given.items() if name.startswith(("w13", "w2"))}
    for name in own.keys() & {"w13_weight", "w13_bias", "w13_weight_scale"}:
        own[name] = torch.cat([half[..., channels] for half in own[name].chunk(2, -1)], -1)
    return given | own | {"w2_weight": own["w2_weight"][:, channels]}


def check_function(rank, size):
    for tp in divisors(size):
        tp_group, _ = dist.new_subgroups(tp)
        ep_group, _ = dist.new_subgroups_by_enumeration([list(range(first, size, tp)) for first in range(tp)])
        slices = [as_slice(part) for part in cut(WIDTH, tp)]
        experts = as_slice(cut(EXPERTS, size // tp)[rank // tp])
        ends = list(accumulate([0, 5, 0, 1, 7][: size + 1]))  # the second rank has no tokens
        cases = [arguments(ends[-1], **routing) for routing in (*ROUTINGS, {"int8": True}, {})]
        cases[-1]["router_logits"][:, :TOP_K] += 30  # every token goes to the first rank's experts
        for index, whole in enumerate(cases):
            expected = plain_moe(**whole, slices=slices)
            given = share_of(whole, experts, slices[rank % tp]) | {"tp_group": tp_group, "ep_group": ep_group}
            own = slice(ends[rank], ends[rank + 1])
            own_tokens = {name: whole[name][own] for name in ("hidden_states", "router_logits")}
            for dispatcher in ("static", "dynamic", None):
                case = f"fused_moe case {index}, tp {tp}, {dispatcher}"
                check(fused_moe(**given, dispatcher_type=dispatcher), expected, case)
                got = fused_moe(**given | own_tokens, dispatcher_type=dispatcher, tokens_full=False)
                check(got, expected[own], f"{case}, own tokens")
            term = fused_moe(**given, reduce_results=False)
            dist.all_reduce(term)
            check(term, expected, f"fused_moe case {index}, tp {tp}, unreduced")


def check_fp8_rows_travel(rank, size):
    whole = arguments(size, 3, int8=True)
    whole |= {name: whole[name].to(torch.float8_e4m3fn) for name in ("w13_weight", "w2_weight")}
    given = share_of(whole, as_slice(cut(EXPERTS, size)[rank]), slice(None))
    given |= {name: whole[name][rank] for name in ("hidden_states", "router_logits")}
    for dispatcher in ("static", "dynamic"):
        got = fused_moe(**given, ep_group=dist.group.WORLD, dispatcher_type=dispatcher, tokens_full=False)
        check(got, fused_moe(**whole)[rank], f"fp8, {dispatcher}")


def check_uneven_exchanges_send_no_padding(world):
    """One long shard, one empty, and short ones."""
    group, counts = world.groups([range(world.replica_size)]), [50, 0, 1, 2][: world.replica_size]
    first, own = sum(counts[: group.rank]), counts[group.rank]
    whole = torch.arange(sum(counts) * 3).view(-1, 3) % 5
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent:
        for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.int64):
            assert torch.equal(group.all_gather(whole[first : first + own].to(dtype), counts), whole.to(dtype))
            assert sent.call_args.args[0].nbytes == whole.numel() * dtype.itemsize
        terms = torch.stack([(whole + rank) % 5 for rank in range(group.size)]).float()
        for name, reduce in {"sum": torch.sum, "prod": torch.prod, "min": torch.amin, "max": torch.amax}.items():
            got = group.reduce_scatter(terms[group.rank], counts, name)
            assert torch.equal(got, reduce(terms, 0)[first : first + own])
            assert sent.call_args.args[1].numel() == whole.numel()


def check_tiles_fit_the_pairs_that_arrive(rank, size):
    """Under either dispatch, the kernel is the one for about as many pairs as the rank computes."""
    whole, compute, ratios = arguments(600), Pipeline._compute, []

    def noting_the_load(pipeline, x, order, counts, experts, load):
        ratios.append(replace(pipeline.case, tokens=load).products()[0].gemm_shape.tokens / counts.sum().item())
        return compute(pipeline, x, order, counts, experts, load)

    given = share_of(whole, as_slice(cut(EXPERTS, size)[rank]), slice(None))
    with mock.patch.object(Pipeline, "_compute", noting_the_load):
        for dispatcher in ("static", "dynamic"):
            fused_moe(**given, ep_group=dist.group.WORLD, dispatcher_type=dispatcher)
    assert ratios == pytest.approx([1, 1], abs=0.1), ratios


class Mixer(Layer):
    """Stands where attention does, and is cut as it is."""

    spec = ModuleSpec(
        kind=ModuleKind.GENERIC, input_placement=Replicate(Group.ATTENTION), output_placement=Partial(Group.ATTENTION)
    )

    def __init__(self, site):
        super().__init__()
        channels = site.channels(64, Group.ATTENTION)
        self.first, self.second = Linear(site, HIDDEN, channels), Linear(site, channels, HIDDEN)

    def forward(self, x):
        return self.second.forward(self.first.forward(x))


def build(layout, rank, routing, favoured):
    site = Site(layout, rank, CPU, torch.float32, torch.float32, KERNELS, max_positions=1)
    scoring = routing.get("routing_method", "softmax")
    shape = MoEShape(
        hidden_size=HIDDEN,
        width=WIDTH,
        routing=Routing(
            experts=EXPERTS,
            top_k=TOP_K,
            scoring=scoring,
            renormalize=routing.get("renormalize", scoring == "sigmoid"),
            scale=routing.get("routed_scaling_factor", 1.0),
            **{name: value for name, value in routing.items() if "group" in name},
        ),
        shared_width=SHARED_WIDTH,
        shared_gate=True,
        corrected=True,
    )
    embedding = Embedding(site, VOCABULARY, HIDDEN)
    norms = [RMSNorm(site, HIDDEN, 1e-6) for _ in range(3)]
    head = Head(site, embedding, tied=True)
    model = nn.Sequential(embedding, norms[0], Mixer(site), norms[1], MoE(site, shape), norms[2], head)
    load_weights(list(model.named_modules()), None, WEIGHTS)
    model[4].correction += favoured
    return model


def plain_logits(token_ids, routing, favoured):
    def matrix(name, *shape):
        return WEIGHTS.read(name, *shape, std=shape[-1] ** -0.5)

    def normed(x, index):
        return F.rms_norm(x, [HIDDEN], WEIGHTS.read(f"{index}.weight", HIDDEN, mean=1.0, std=0.1), 1e-6)

    embedding = matrix("0.weight", VOCABULARY, HIDDEN)
    residual = embedding[token_ids]
    residual += normed(residual, 1) @ matrix("2.first.weight", 64, HIDDEN).T @ matrix("2.second.weight", HIDDEN, 64).T
    x = normed(residual, 3)
    up = matrix("4.experts.gate_up_proj", EXPERTS, 2 * WIDTH, HIDDEN)
    down = matrix("4.experts.down_proj", EXPERTS, HIDDEN, WIDTH)
    bias = WEIGHTS.read("4.gate.e_score_correction_bias", EXPERTS) + favoured
    logits = x @ matrix("4.gate.weight", EXPERTS, HIDDEN).T
    residual += plain_moe(x, logits, EXPERTS, TOP_K, up.mT, down.mT, e_score_correction_bias=bias, **routing)
    gate, up = (x @ matrix(f"4.shared_experts.{part}_proj.weight", SHARED_WIDTH, HIDDEN).T for part in ("gate", "up"))
    shared = (F.silu(gate) * up) @ matrix("4.shared_experts.down_proj.weight", HIDDEN, SHARED_WIDTH).T
    residual += shared * (x @ matrix("4.shared_expert_gate.weight", 1, HIDDEN).T).sigmoid()
    return normed(residual, 5) @ embedding.T


def check_layer(world):
    rank, size = world.rank_info.rank, world.rank_info.world_size
    to_first_rank = 30.0 * (torch.arange(EXPERTS) < TOP_K)
    cases = [*((routing, 0.0) for routing in ROUTINGS[:6]), ({}, to_first_rank)]
    for tp, sets, dispatcher in product(divisors(size), divisors(size), ("static", "dynamic")):
        layout, counts = Layout(tp, size // tp, None, sets, dispatcher), [5, 0, 1, 7][: size // tp]
        token_ids = (torch.arange(counts[rank // tp]) * 7 + rank // tp) % VOCABULARY
        for routing, favoured in cases:
            case = f"{layout}, {routing}"
            model = build(layout, rank, routing, favoured)
            executor = Executor(compile_plan(equations_of(model), layout), model, world, HIDDEN, torch.float32)
            exchanges, exchange = [], model[4].exchange
            model[4].exchange = lambda *given, seen=exchanges, exchange=exchange: seen.append(1) or exchange(*given)
            token_mask = (torch.arange(8) < torch.tensor(counts)[:, None]).flatten()
            padded = Batch(F.pad(token_ids, (0, 8 - len(token_ids))), (), (), [8] * len(counts), token_mask)
            expected = plain_logits(token_ids, routing, favoured)
            for batch in (Batch(token_ids, (), (), counts), padded):
                hidden, _ = executor.body(batch)
                if len(token_ids):
                    logits = executor.head(hidden, batch)[: len(token_ids)]
                    check(logits, expected, case)
            assert len(exchanges) == (dispatcher == "dynamic"), f"{case}: a padded batch must be dispatched statically"


if __name__ == "__main__":
    joined = World(enter_rank())
    with torch.no_grad():
        check_function(joined.rank_info.rank, joined.rank_info.world_size)
        check_fp8_rows_travel(joined.rank_info.rank, joined.rank_info.world_size)
        check_uneven_exchanges_send_no_padding(joined)
        check_tiles_fit_the_pairs_that_arrive(joined.rank_info.rank, joined.rank_info.world_size)
        check_layer(joined)
    joined.leave()
