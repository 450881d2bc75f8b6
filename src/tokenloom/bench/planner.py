"""Estimates for layouts, from a config alone: the ops' costs on a card's figures, plus the plan's collectives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from tokenloom.bench.ceilings import Ceilings
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.engine.cache_layout import CacheLayout
from tokenloom.kernels.op import Cost
from tokenloom.layers.base import Layer, Work
from tokenloom.models.config import ModelDescription
from tokenloom.models.outline import Outline
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import ModuleKind, Placement
from tokenloom.parallel.plan import AddNorm, Move, Run, Spread, stages_of

CONTEXT = 4096  # of every request, for the estimates
_MOST_REQUESTS = 256
_WORKING_BYTES = 3 * 2**30  # activations, graphs and the CUDA context
_COLLECTIVE_SECONDS = 12e-6
_STAGE_SECONDS = 3e-6  # a module's launches, which more ranks do not shorten
_HOST_RANKS = 8  # larger groups cross the network
_NETWORK_BYTES_PER_SECOND = 50e9


@dataclass(frozen=True)
class Card:
    memory_gib: float
    bandwidth_gbs: float
    tflops: float  # dense bf16
    link_gbs: float  # one way, to another card of the host


# The makers' figures, of which real kernels reach about nine tenths for memory and three quarters for arithmetic.
CARDS = {
    "a100": Card(80, 2039, 312, 300),
    "a100-40gb": Card(40, 1555, 312, 300),
    "h100": Card(80, 3350, 989, 450),
    "h200": Card(140, 4800, 989, 450),
    "b200": Card(179, 8000, 2250, 900),
    "l40s": Card(45, 864, 362, 25),
    "rtx4090": Card(24, 1008, 165, 25),
}


@dataclass(frozen=True)
class Estimate:
    flags: str
    fits: bool
    weight_bytes: int  # on the fullest rank
    cache_tokens: int  # in each data-parallel group
    seconds_per_token: float  # of one request alone
    tokens_per_second: float  # in all, with as many requests as the cache holds
    requests: int


class LayoutStudy:
    """One layout of a model. Cuts favour the first and the last ranks of a group, so only those are built."""

    def __init__(self, description: ModelDescription, options: EngineOptions) -> None:
        self._description = description
        self._options = options
        self.layout = Layout.of(options)
        ranks = sorted({0, self.layout.tensor_parallel - 1})
        self._outlines = [Outline(description, options, "cuda", rank) for rank in ranks]
        self.plan = self._outlines[0].plan()
        self.stages = list(stages_of(self._outlines[0].model))

    def memory(self) -> list[tuple[int, int]]:
        """For every rank: the bytes of its weights, and of one token in its cache."""
        outlines = (Outline(self._description, self._options, "cuda", rank) for rank in range(self.layout.world_size))
        return [(outline.weight_bytes, CacheLayout(outline.caches, 1).page_bytes) for outline in outlines]

    def bytes_sent(self, move: Move) -> float:
        """By one rank, for each token of its attention group, when all groups hold equally many."""
        config = self._description.config
        width = config.vocab_size if move.source.cut_vocabulary else config.hidden_size
        return move.shards_sent * width * self._outlines[0].site.dtype.itemsize / self.layout.tensor_parallel

    def describe_steps(self) -> Iterator[tuple[str, str, float]]:
        """Each step in words, its placements, and the bytes that it sends."""
        specs = dict(self.stages)
        for step in self.plan.body + self.plan.head:
            move = step.reduction if isinstance(step, AddNorm) else step if isinstance(step, Move) else None
            placements = f"{move.source} → {move.target}" if move else ""
            match step:
                case Run(module, norm, adds):
                    text = " + ".join(filter(None, (norm, module, "add" * adds)))
                    placements = f"{_named(specs[module].input_placement)} → {_named(specs[module].output_placement)}"
                case AddNorm(norm, adds):
                    text = " + ".join(filter(None, (move.collective.value if move else "", "add" * adds, norm)))
                case Move(value, collective):
                    text = f"{collective.value} {value}"
                case _:
                    text = f"{type(step).__name__.lower()} the residual"
            yield text, placements, self.bytes_sent(move) if move else 0.0

    def estimate(self, card: Card) -> Estimate:
        weight_bytes = max(outline.weight_bytes for outline in self._outlines)
        cache = CacheLayout(self._outlines[0].caches, self._options.block_size)
        room = card.memory_gib * 2**30 * self._options.gpu_memory_utilization - weight_bytes - _WORKING_BYTES
        context = min(CONTEXT, self._description.max_context)
        requests = max(0, int(room // (cache.paging.most_held(context, 1) * cache.page_bytes + 2 * cache.state_bytes)))
        batch = max(1, min(requests, _MOST_REQUESTS))
        total = batch * self.layout.data_parallel
        return Estimate(
            flags=self.layout.flags(),
            fits=requests > 0,
            weight_bytes=weight_bytes,
            cache_tokens=requests * context,
            seconds_per_token=self._step_seconds(Work(1, 1, context), card),
            tokens_per_second=total / self._step_seconds(Work(batch, 1, context), card),
            requests=total,
        )

    def _step_seconds(self, work: Work, card: Card) -> float:
        ceilings = Ceilings(0.9 * card.bandwidth_gbs * 1e9, 0.75 * card.tflops * 1e12)
        seconds = 0.0
        for name, spec in self.stages:
            ranks = Spread.of(spec.input_placement, self.layout).ranks if spec.input_placement else 0
            # A module whose group is not attention's sees the tokens of more or fewer requests.
            seen = replace(work, requests=-(-work.requests * ranks // self.layout.tensor_parallel) or work.requests)
            modules = (outline.model.get_submodule(name).modules() for outline in self._outlines)
            costs = [sum((m.cost(seen) for m in rank if isinstance(m, Layer)), Cost()) for rank in modules]
            seconds += _STAGE_SECONDS + max(map(ceilings.floor, costs))
        for move in self.plan.moves():
            if move.shards_sent:
                on_one_host = move.ranks <= _HOST_RANKS
                speed = card.link_gbs * 1e9 if on_one_host else _NETWORK_BYTES_PER_SECOND
                seconds += _COLLECTIVE_SECONDS * (1 if on_one_host else 3) + work.rows * self.bytes_sent(move) / speed
        return seconds


def _named(placement: Placement | None) -> str:
    return f"{type(placement).__name__}({placement.group.value})" if placement else "any"


def rank_layouts(description: ModelDescription, options: EngineOptions, gpus: int, card: Card) -> list[Estimate]:
    """Every valid layout: those that fit first, by throughput over latency, so that either can win."""
    estimates = [study.estimate(card) for study in _valid_layouts(description, options, gpus)]
    return sorted(
        estimates, key=lambda e: (not e.fits, -e.tokens_per_second / e.seconds_per_token if e.fits else e.weight_bytes)
    )


def _valid_layouts(description: ModelDescription, options: EngineOptions, gpus: int) -> Iterator[LayoutStudy]:
    kinds = {stage.spec.kind for stage in LayoutStudy(description, options).stages}
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    for tensor_parallel in divisors:
        for dense in divisors if ModuleKind.DENSE_MLP in kinds else [None]:
            for experts in divisors if ModuleKind.MOE in kinds else [None]:
                layout = msgspec.structs.replace(
                    options,
                    tensor_parallel_size=tensor_parallel,
                    data_parallel_size=gpus // tensor_parallel,
                    dense_tp_size=dense,
                    expert_parallel_size=experts,
                    enable_expert_parallel=False,
                )
                try:
                    yield LayoutStudy(description, layout)
                except ConfigError:
                    continue
