"""The planner: estimates layouts from a config alone, by the ops' costs on a card and the plan's collectives."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import msgspec

from tokenloom.bench.ceilings import Ceilings
from tokenloom.bench.link_times import GroupTimes
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.cache import PagedCache
from tokenloom.kernels.op import Cost
from tokenloom.layers.base import Layer, StepSize
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.meta_model import MetaModel
from tokenloom.moe.layer import MoE
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.equations import stages_of, with_specs
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Placement
from tokenloom.parallel.plan import (
    Add,
    AddNorm,
    Begin,
    Capture,
    End,
    Merge,
    Move,
    Read,
    Run,
    Save,
    Scale,
    Swap,
    layer_names,
)
from tokenloom.parallel.reader import equations_of
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.vision import TowerMemory

CONTEXT = 4096  # of every request, for the estimates
_MOST_REQUESTS = 256
_MOST_STEP_TOKENS = 2**20
_WORKING_BYTES = 3 * 2**30  # activations, graphs and the CUDA context
_COLLECTIVE_SECONDS = 12e-6
_STAGE_SECONDS = 3e-6  # a module's launches, which more ranks do not shorten
_STATISTIC_BYTES = 8  # a token, between the two stages of a module: about two float32 values
_HOST_RANKS = 8  # larger groups cross the network
_NETWORK_BYTES_PER_SECOND = 50e9
_STEP_WORDS = {
    Begin: "begin the residual",
    End: "end the residual",
    Read: "read the residual",
    Capture: "capture the residual",
    Add: "add",
    Save: "begin parallel branches",
    Swap: "next branch",
    Merge: "sum the branches",
}


@dataclass(frozen=True)
class GpuFigures:
    """A GPU's data-sheet figures."""

    memory_gib: float
    bandwidth_gbs: float
    tflops: float  # dense bf16
    link_gbs: float  # one way, to another card of the host


# The makers' figures, of which real kernels reach about nine tenths for memory and three quarters for arithmetic.
CARDS = {
    "a100": GpuFigures(80, 2039, 312, 300),
    "a100-40gb": GpuFigures(40, 1555, 312, 300),
    "h100": GpuFigures(80, 3350, 989, 450),
    "h200": GpuFigures(140, 4800, 989, 450),
    "b200": GpuFigures(179, 8000, 2250, 900),
    "l40s": GpuFigures(45, 864, 362, 25),
    "rtx4090": GpuFigures(24, 1008, 165, 25),
}


@dataclass(frozen=True)
class Estimate:
    """What one layout would hold, and how fast it would decode."""

    flags: str
    fits: bool
    weight_bytes: int  # on the fullest rank
    cache_tokens: int  # in each data-parallel group
    seconds_per_token: float  # of one request alone
    tokens_per_second: float  # in all, with as many requests as the cache holds
    requests: int


class StepDescription(NamedTuple):
    """One step of a plan, in words."""

    layer: str
    step: str
    placements: str
    bytes_sent_per_token: float


class _Cut:
    """The model as the fullest ranks of one group hold it. Cuts favour a group's first and last ranks."""

    def __init__(self, description: ModelDescription, options: EngineOptions) -> None:
        ranks = sorted({0, options.tensor_parallel_size - 1})
        self.meta_models = [MetaModel(description, options, "cuda", rank) for rank in ranks]
        self.equations = equations_of(self.meta_models[0].model)
        self.specs = dict(stages_of(self.equations))
        self._layers = {
            name: [
                [m for m in meta.model.get_submodule(name).modules() if isinstance(m, Layer)]
                for meta in self.meta_models
            ]
            for name in self.specs
        }
        self._costs: dict[tuple[str, StepSize], list[Cost]] = {}

    def weight_bytes(self, group: Group) -> int:
        """The bytes of the modules that are cut over the group. Attention's also has all that is not cut."""
        names = [name for name, spec in self.specs.items() if (_group_of(spec) is group) != (group is Group.ATTENTION)]
        sizes = [
            sum(p.nbytes for name in names for p in meta.model.get_submodule(name).parameters())
            for meta in self.meta_models
        ]
        if group is Group.ATTENTION:
            return max(
                meta_model.weight_bytes - others for meta_model, others in zip(self.meta_models, sizes, strict=True)
            )
        return max(sizes)

    def costs(self, stage: str, work: StepSize) -> list[Cost]:
        if (stage, work) not in self._costs:
            self._costs[stage, work] = [sum((_cost(m, work) for m in rank), Cost()) for rank in self._layers[stage]]
        return self._costs[stage, work]


def _group_of(spec: ModuleSpec) -> Group:
    return spec.input_placement.group if spec.input_placement else Group.ATTENTION


def _cost(layer: Layer, work: StepSize) -> Cost:
    """A layer's cost. For experts it is that of the rank chosen most, since a step waits for it."""
    return layer.cost(replace(work, share_hit=layer.busiest_share(work.rows)) if isinstance(layer, MoE) else work)


class LayoutStudy:
    """One layout of a model. A module depends only on its own group's cut, so studies can share their `cuts`."""

    def __init__(
        self, description: ModelDescription, options: EngineOptions, cuts: dict[Layout, _Cut] | None = None
    ) -> None:
        self._description = description
        self._options = options
        self.layout = layout = Layout.of(options)
        cuts = {} if cuts is None else cuts
        uncut = Layout(1, layout.world_size, 1)
        self._cuts = {}
        for group, alone in {
            Group.ATTENTION: replace(uncut, tensor_parallel=layout.tensor_parallel, data_parallel=layout.data_parallel),
            Group.DENSE: replace(uncut, dense_parallel=layout.size(Group.DENSE)),
            Group.MOE: replace(uncut, expert_parallel=layout.expert_parallel),
        }.items():
            if alone not in cuts:
                cuts[alone] = _Cut(description, _with_layout(options, alone))
            self._cuts[group] = cuts[alone]
        self._meta_model = self._cuts[Group.ATTENTION].meta_models[0]
        equations = with_specs(cuts[alone].equations, lambda stage: self._cuts[_group_of(stage.spec)].specs[stage.name])
        self.stages = list(stages_of(equations))
        self.plan = compile_plan(equations, layout)
        self._row_bytes = description.config.hidden_size * self._meta_model.site.dtype.itemsize

    def memory(self) -> Iterator[tuple[int, int, int]]:
        """For every rank: the bytes of its weights, of one token in its cache, and of one request's recurrent state."""
        for rank in range(self.layout.world_size):
            meta_model = MetaModel(self._description, self._options, "cuda", rank)
            token_bytes = sum(cache.token_bytes for cache in meta_model.caches if isinstance(cache, PagedCache))
            yield meta_model.weight_bytes, token_bytes, KVLayout(meta_model.caches, 1).state_bytes

    @property
    def dynamic_from(self) -> int | None:
        """The tokens, in the longest data-parallel group, from which an eager step is dispatched dynamically."""
        sizes = range(1, _MOST_STEP_TOKENS)
        at = bisect_left(sizes, True, key=lambda tokens: self.plan.dispatches_dynamically(tokens, self._row_bytes))
        return sizes[at] if at < len(sizes) else None

    def _bytes_sent(self, move: Move) -> float:
        """What one rank sends for each token of its attention group, when all groups hold equally many."""
        config = self._description.config
        if move.value == "statistic":
            return move.shards_sent * _STATISTIC_BYTES / self.layout.tensor_parallel
        width = config.vocab_size / config.hidden_size if move.source.cut_vocabulary else 1
        return move.shards_sent * width * self._row_bytes / self.layout.tensor_parallel

    def describe_steps(self, dynamic: bool = False) -> Iterator[StepDescription]:
        plan = self.plan.dynamic if dynamic and self.plan.dynamic else self.plan
        specs = {name: spec if plan is self.plan else spec.exchanging() for name, spec in self.stages}
        steps = plan.body + plan.head
        for layer, step in zip(layer_names(steps), steps, strict=True):
            move = step.reduction if isinstance(step, Run | AddNorm) else step if isinstance(step, Move) else None
            placements, sent = (f"{move.source} → {move.target}", self._bytes_sent(move)) if move else ("", 0.0)
            match step:
                case Run(module, norm, adds):
                    spec = specs[module]
                    text = " + ".join(filter(None, (norm, module, "add" if adds else "")))
                    placements = f"{_named(spec.input_placement)} → {_named(spec.output_placement)}"
                    if move is not None:
                        text += " (all-reduce of a statistic)"
                    if spec.call is Call.EXCHANGE and spec.exchanged_rows:
                        text += " (all-to-all)"
                        sent = spec.exchanged_rows * self._row_bytes / self.layout.tensor_parallel
                case AddNorm(norm, adds):
                    text = " + ".join(
                        filter(None, (move.collective.value if move else "", "add" if adds else "", norm))
                    )
                case Move(value, collective):
                    text = f"{collective.value} {value}"
                case Scale(factor):
                    text = f"scale by {factor:g}"
                case _:
                    text = _STEP_WORDS[type(step)]
            yield StepDescription(layer, text, placements, sent)

    def estimate(self, card: GpuFigures, measured: Mapping[int, GroupTimes], tower: TowerMemory | None) -> Estimate:
        tower_bytes, encoding_bytes, _ = tower or (0, 0, 0)
        weight_bytes = tower_bytes + sum(cut.weight_bytes(group) for group, cut in self._cuts.items())
        cache = KVLayout(self._meta_model.caches, self._options.block_size)
        room = card.memory_gib * 2**30 * self._options.gpu_memory_utilization - weight_bytes - _WORKING_BYTES
        room -= encoding_bytes
        context = min(CONTEXT, self._description.max_context)
        requests = max(0, int(room // (cache.paging.most_held(context, 1) * cache.page_bytes + 2 * cache.state_bytes)))
        batch = max(1, min(requests, _MOST_REQUESTS))
        total = batch * self.layout.data_parallel
        return Estimate(
            flags=self.layout.flags(),
            fits=requests > 0,
            weight_bytes=weight_bytes,
            cache_tokens=requests * context,
            seconds_per_token=self._step_seconds(StepSize(1, 1, context), 1, card, measured),
            tokens_per_second=total / self._step_seconds(StepSize(batch, 1, context), total, card, measured),
            requests=total,
        )

    def _step_seconds(
        self, work: StepSize, all_requests: int, card: GpuFigures, measured: Mapping[int, GroupTimes]
    ) -> float:
        """The estimated time of a step. `work` is that of one attention group."""
        ceilings = Ceilings(0.9 * card.bandwidth_gbs * 1e9, 0.75 * card.tflops * 1e12)
        seconds = 0.0
        for name, spec in self.stages:
            group = _group_of(spec)
            # A module whose group is not attention's sees the tokens of more or fewer requests.
            seen = min(all_requests, -(-work.requests * self.layout.size(group) // self.layout.tensor_parallel))
            costs = self._cuts[group].costs(name, StepSize(seen, work.tokens, work.past))
            seconds += _STAGE_SECONDS + max(map(ceilings.floor, costs))
        for move in self.plan.moves():
            if move.shards_sent:
                link = measured.get(move.ranks) or _guessed_times(move.ranks, card)
                seconds += link.latency_seconds + work.rows * self._bytes_sent(move) / link.bytes_per_second
        return seconds


def _guessed_times(ranks: int, card: GpuFigures) -> GroupTimes:
    if ranks <= _HOST_RANKS:
        return GroupTimes(ranks=ranks, latency_seconds=_COLLECTIVE_SECONDS, bytes_per_second=card.link_gbs * 1e9)
    return GroupTimes(ranks=ranks, latency_seconds=3 * _COLLECTIVE_SECONDS, bytes_per_second=_NETWORK_BYTES_PER_SECOND)


def _with_layout(options: EngineOptions, layout: Layout) -> EngineOptions:
    return msgspec.structs.replace(
        options,
        tensor_parallel_size=layout.tensor_parallel,
        data_parallel_size=layout.data_parallel,
        dense_tp_size=layout.dense_parallel,
        expert_parallel_size=layout.expert_parallel,
        moe_dispatcher="static",  # as in the CUDA graphs that decode
    )


def _named(placement: Placement | None) -> str:
    return f"{type(placement).__name__}({placement.group.value})" if placement else "any"


def rank_layouts(
    description: ModelDescription,
    options: EngineOptions,
    gpus: int,
    card: GpuFigures,
    measured: Mapping[int, GroupTimes],
    tower: TowerMemory | None,
) -> list[Estimate]:
    """Every valid layout: those that fit first, by throughput over latency, so that either can win.

    `measured` has the times of collectives for some sizes of group; those of the others are guessed.
    """
    estimates = [study.estimate(card, measured, tower) for study in _valid_layouts(description, options, gpus)]
    return sorted(
        estimates, key=lambda e: (not e.fits, -e.tokens_per_second / e.seconds_per_token if e.fits else e.weight_bytes)
    )


def _valid_layouts(description: ModelDescription, options: EngineOptions, gpus: int) -> Iterator[LayoutStudy]:
    cuts: dict[Layout, _Cut] = {}
    groups = {
        _group_of(spec) for _, spec in LayoutStudy(description, _with_layout(options, Layout(1, gpus)), cuts).stages
    }
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    dense_sizes: list[int | None] = [*divisors] if Group.DENSE in groups else [None]
    for tensor_parallel, dense, sets in product(divisors, dense_sizes, divisors if Group.MOE in groups else [1]):
        layout = Layout(tensor_parallel, gpus // tensor_parallel, dense, sets)
        with suppress(ConfigError):  # more ranks than heads
            yield LayoutStudy(description, _with_layout(options, layout), cuts)
