"""Binds a plan to one rank's modules and communicators, as a flat list of calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.parallel.layout import Layout, cut
from tokenloom.parallel.placement import Call
from tokenloom.parallel.plan import AddNorm, Begin, Capture, Collective, Move, Plan, Run, Step
from tokenloom.parallel.world import World


@dataclass
class _Values:
    batch: Batch
    layout: Layout
    hidden: Tensor
    residual: Tensor
    aux: list[Tensor] = field(default_factory=list)

    @cached_property
    def shards(self) -> list[int]:
        """The tokens in each rank's shard."""
        return [len(shard) for tokens in self.batch.group_tokens for shard in cut(tokens, self.layout.tensor_parallel)]


_Call = Callable[[_Values], None]


class Executor:
    def __init__(self, plan: Plan, model: nn.Module, world: World, hidden_size: int, dtype: torch.dtype) -> None:
        self.plan = plan
        self.model = model
        self._world = world
        self._idle_output = lambda like: like.new_empty(0, hidden_size, dtype=dtype)
        self._row_bytes = hidden_size * dtype.itemsize
        self._body = [self._bind(step) for step in plan.body]
        self._dynamic_body = [self._bind(step, dynamic=True) for step in plan.dynamic.body] if plan.dynamic else []
        self._head = [self._bind(step) for step in plan.head]
        self._head_reads_residual = isinstance(plan.head[0], Run) and plan.head[0].norm is not None

    def body(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """What `head` takes, for every token; and the hidden states that the specs capture."""
        shard_bytes = sum(batch.group_tokens) * self._row_bytes / self.plan.layout.world_size
        # A padded batch may be in a CUDA graph, where nothing can wait for the counts of an exchange.
        dynamic = batch.token_mask is None and self.plan.dispatches_dynamically(shard_bytes)
        values = self._run(self._dynamic_body if dynamic else self._body, batch, batch.token_ids)
        return values.residual if self._head_reads_residual else values.hidden, values.aux

    def head(self, rows: Tensor, batch: Batch) -> Tensor:
        """Logits for any rows of `body`'s result."""
        return self._run(self._head, batch, rows).hidden

    def _run(self, calls: Sequence[_Call], batch: Batch, start: Tensor) -> _Values:
        values = _Values(batch, self.plan.layout, start, start)
        for call in calls:
            call(values)
        return values

    def _bind(self, step: Step, dynamic: bool = False) -> _Call:
        match step:
            case Move():
                return self._bind_move(step)
            case Run():
                return self._bind_run(step, dynamic)
            case AddNorm():
                return self._bind_add_norm(step)
            case Begin():
                return lambda values: setattr(values, "residual", values.hidden)
            case Capture():
                return lambda values: values.aux.append(values.residual.clone())

    def _bind_run(self, step: Run, dynamic: bool) -> _Call:
        module: Any = self.model.get_submodule(step.module)
        norm = None if step.norm is None else self.model.get_submodule(step.norm)
        spec, layout = module.spec.exchanging() if dynamic else module.spec, self.plan.layout
        forward, adds, skips = module.forward, step.adds, spec.skip_on_idle
        if spec.call is Call.EXCHANGE:
            group = self._world.groups(layout.partition(layout.size(spec.input_placement.group)))
        call: Callable[[Tensor, _Values], Tensor] = {
            Call.HIDDEN: lambda x, values: forward(x),
            Call.WITH_BATCH: lambda x, values: forward(x, values.batch),
            Call.FUSED: lambda x, values: forward(x, values.batch, norm, values.residual if adds else None),
            Call.EXCHANGE: lambda x, values: module.exchange(x, values.batch, group),
        }[spec.call]

        def run(values: _Values) -> None:
            x = values.hidden if norm is None else values.residual
            values.hidden = self._idle_output(x) if skips and not x.shape[0] else call(x, values)

        return run

    def _bind_add_norm(self, step: AddNorm) -> _Call:
        norm: Any = self.model.get_submodule(step.norm)
        reduce = self._transfer(step.reduction) if step.reduction else lambda x, values: x
        adds, skips = step.adds, norm.spec.skip_on_idle

        def add_norm(values: _Values) -> None:
            x = reduce(values.hidden, values) if adds else values.residual
            values.hidden = x if skips and not x.shape[0] else norm.forward(x, values.residual if adds else None)

        return add_norm

    def _bind_move(self, step: Move) -> _Call:
        transfer, name = self._transfer(step), step.value
        if name == "aux":
            return lambda values: values.aux.append(transfer(values.aux.pop(), values))
        return lambda values: setattr(values, name, transfer(getattr(values, name), values))

    def _transfer(self, move: Move) -> Callable[[Tensor, _Values], Tensor]:
        rank = self._world.rank_info.rank
        first = rank - rank % move.ranks
        peers = slice(first, first + move.ranks)
        if move.collective is Collective.SLICE:
            kept = rank - rank % move.target.ranks
            return lambda x, values: x.narrow(
                0, sum(values.shards[first:kept]), sum(values.shards[kept : kept + move.target.ranks])
            )
        group = self._world.groups(self.plan.layout.partition(move.ranks))
        if move.collective is Collective.ALL_REDUCE:
            return lambda x, values: group.all_reduce(x)
        if move.collective is Collective.REDUCE_SCATTER:
            return lambda x, values: group.reduce_scatter(x, values.shards[peers])
        if move.source.cut_vocabulary:
            head = self.plan.head[0]
            assert isinstance(head, Run)
            widths: Any = self.model.get_submodule(head.module).vocabulary_widths
            return lambda x, values: group.all_gather_columns(x, widths)
        return lambda x, values: group.all_gather(x, values.shards[peers])
