"""The executor: binds a plan to one rank's modules and communicators, as a flat list of calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.parallel.equations import stages_of
from tokenloom.parallel.layout import Layout, cut
from tokenloom.parallel.placement import Call, Fusion
from tokenloom.parallel.plan import (
    Add,
    AddNorm,
    Begin,
    Capture,
    Collective,
    End,
    Merge,
    Move,
    Plan,
    Read,
    Run,
    Save,
    Scale,
    Step,
    Swap,
    layer_names,
)
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.world import World


@dataclass
class Values:
    """What the steps of one forward pass work on."""

    batch: Batch
    layout: Layout
    hidden: Tensor
    residual: Tensor
    saved: list[Tensor] = field(default_factory=list)
    aux: list[Tensor] = field(default_factory=list)

    @cached_property
    def shards(self) -> list[int]:
        """The tokens in each rank's shard."""
        return [len(shard) for tokens in self.batch.group_tokens for shard in cut(tokens, self.layout.tensor_parallel)]

    def swap(self) -> None:
        self.hidden, self.saved[-1] = self.saved[-1], self.hidden


_Call = Callable[[Values], object]


def _add_normed(norm: Any, values: Values) -> None:
    if values.hidden.shape[0]:
        norm.add_normed(values.hidden, values.residual)


class _Program:
    """Bound steps. Under torch's profiler, or its NVTX mode, each layer's steps run in a range of the layer's name."""

    def __init__(self, steps: Sequence[Step], calls: Sequence[_Call]) -> None:
        self._steps, self._calls = steps, calls
        layers = groupby(zip(layer_names(steps), calls, strict=True), key=lambda named: named[0])
        self._layers = [(name or "residual", [call for _, call in named]) for name, named in layers]

    def split(self, index: int) -> tuple["_Program", "_Program"]:
        steps, calls = self._steps, self._calls
        return _Program(steps[:index], calls[:index]), _Program(steps[index:], calls[index:])

    def run(self, values: Values) -> Values:
        if not torch.autograd._profiler_enabled():
            for call in self._calls:
                call(values)
            return values
        for name, calls in self._layers:
            with torch.profiler.record_function(name):
                for call in calls:
                    call(values)
        return values


class Executor:
    """Runs a model on one rank: the plan's modules, and the collectives between them."""

    def __init__(self, plan: Plan, model: nn.Module, world: World, hidden_size: int, dtype: torch.dtype) -> None:
        self.plan = plan
        self.model = model
        self.group = world.rank // plan.layout.tensor_parallel  # the data-parallel one, within the replica
        self._world = world
        self._specs = dict(stages_of(equations_of(model)))
        self._idle_output = lambda like: like.new_empty(0, hidden_size, dtype=dtype)
        self._row_bytes = hidden_size * dtype.itemsize
        self._body = self._bind_all(plan.body)
        self._last_block = plan.last_block(self._specs)
        if self._last_block is not None:
            self._before_last_block, self._from_last_block = self._body.split(self._last_block)
        self._dynamic_body = self._bind_all(plan.dynamic.body if plan.dynamic else (), dynamic=True)
        self._head = self._bind_all(plan.head)

    @property
    def is_capturable(self) -> bool:
        return all(spec.capturable for spec in self._specs.values())

    @property
    def runs_in_piecewise_graphs(self) -> bool:
        """Whether every module can be captured with a batch that has no attention metadata."""
        return all(spec.runs_in_piecewise_graphs for spec in self._specs.values())

    @property
    def defers_last_block(self) -> bool:
        """Whether `write_caches` and `last_block` can stand in for `body`."""
        return self._last_block is not None

    def body(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """The hidden states before the final norm, and those that the plan captures.

        On any layout each is [tokens, hidden size], with all tokens of this rank's attention group.
        """
        longest = max(batch.group_tokens)
        # A padded batch may be in a CUDA graph, where nothing can wait for the counts of an exchange.
        dynamic = batch.token_mask is None and self.plan.dispatches_dynamically(longest, self._row_bytes)
        program = self._dynamic_body if dynamic else self._body
        values = program.run(Values(batch, self.plan.layout, batch.token_ids, batch.token_ids))
        return values.residual, values.aux

    def write_caches(self, batch: Batch) -> Values:
        """`body` up to the last attention, which only writes the prompt chunks into its cache."""
        assert self._last_block is not None
        values = self._before_last_block.run(Values(batch, self.plan.layout, batch.token_ids, batch.token_ids))
        step = self.plan.body[self._last_block]
        assert isinstance(step, Run)
        attention: Any = self.model.get_submodule(step.module)
        if step.norm is None:
            attention.write_cache(values.hidden, batch, None)
        else:
            attention.write_cache(values.residual, batch, self.model.get_submodule(step.norm))
        return values

    def last_block(self, values: Values, rows: Tensor, batch: Batch) -> Tensor:
        """The rest of `body`, for some rows of what `write_caches` gave. `batch` has the tokens of those alone."""
        hidden, residual, *saved = (x.index_select(0, rows) for x in (values.hidden, values.residual, *values.saved))
        return self._from_last_block.run(Values(batch, self.plan.layout, hidden, residual, saved)).residual

    def head(self, rows: Tensor, batch: Batch) -> Tensor:
        """The final norm and the logits, for any rows of `body`'s hidden states."""
        return self._head.run(Values(batch, self.plan.layout, rows, rows)).hidden

    def final_norm(self, rows: Tensor) -> Tensor:
        """What the LM head would get for any rows of `body`'s hidden states."""
        *_, (name, spec), _ = self._specs.items()
        return self.model.get_submodule(name).forward(rows) if spec.call is Call.NORM else rows

    def _bind_all(self, steps: Sequence[Step], dynamic: bool = False) -> _Program:
        calls: list[_Call] = []
        is_shared = False  # whether hidden's memory is also the residual's or a saved value's
        for before, step in zip([None, *steps], steps, strict=False):
            if isinstance(step, Add) and (norm := self._norm_that_can_add(before)):
                calls[-1:] = [partial(_add_normed, norm), lambda values: None]  # each step keeps a call
            elif isinstance(step, Run):
                calls.append(self._bind_run(step, dynamic, is_shared))
                is_shared = False
            else:
                calls.append(self._bind(step))
                is_shared |= isinstance(step, Read | Save | Swap)
        return _Program(steps, calls)

    def _norm_that_can_add(self, step: Step | None) -> nn.Module | None:
        if not isinstance(step, Run) or self._specs[step.module].fusion is not Fusion.RMS_NORM:
            return None
        norm = self.model.get_submodule(step.module)
        return norm if hasattr(norm, "add_normed") else None

    def _bind(self, step: Step) -> _Call:
        match step:
            case Move():
                return self._bind_move(step)
            case AddNorm():
                return self._bind_add_norm(step)
            case Begin():
                return lambda values: setattr(values, "residual", values.hidden)
            case End() | Read():
                return lambda values: setattr(values, "hidden", values.residual)
            case Add():
                return lambda values: values.residual.add_(values.hidden)
            case Scale(factor):
                return lambda values: setattr(values, "hidden", values.hidden * factor)
            case Save():
                return lambda values: values.saved.append(values.hidden)
            case Swap():
                return Values.swap
            case Merge():
                return lambda values: setattr(values, "hidden", values.saved.pop() + values.hidden)
        assert isinstance(step, Capture)
        return lambda values: values.aux.append(values.residual.clone())

    def _bind_run(self, step: Run, dynamic: bool, input_is_shared: bool) -> _Call:
        module: Any = self.model.get_submodule(step.module)
        norm = None if step.norm is None else self.model.get_submodule(step.norm)
        spec, layout = self._specs[step.module], self.plan.layout
        spec = spec.exchanging() if dynamic else spec
        assert spec.call is not None
        forward, adds, skips = module.forward, step.adds, spec.skip_on_idle
        copies = input_is_shared and spec.call in (Call.HIDDEN, Call.WITH_BATCH)  # these may work in place
        if spec.call is Call.EXCHANGE:
            assert spec.input_placement is not None
            group = self._world.groups(layout.partition(layout.size(spec.input_placement.group)))
        call: Callable[[Tensor, Values], Tensor] = {
            Call.HIDDEN: lambda x, values: forward(x),
            Call.WITH_BATCH: lambda x, values: forward(x, values.batch),
            Call.FUSED: lambda x, values: forward(x, values.batch, norm, values.residual if adds else None),
            Call.NORM: lambda x, values: forward(x, None),
            Call.EXCHANGE: lambda x, values: module.exchange(x, values.batch, group),
        }[spec.call]
        if step.reduction is not None:
            reduce = self._transfer(step.reduction)

            def call(x: Tensor, values: Values) -> Tensor:
                carried, statistic = module.first_stage(x, values.batch, norm)
                residual = values.residual if adds else None
                return module.second_stage(carried, reduce(statistic, values), values.batch, residual)

        def run(values: Values) -> None:
            x = values.hidden if norm is None else values.residual
            if skips and not x.shape[0]:
                values.hidden = self._idle_output(x)
            else:
                values.hidden = call(x.clone() if copies else x, values)

        return run

    def _bind_add_norm(self, step: AddNorm) -> _Call:
        norm: Any = self.model.get_submodule(step.norm)
        reduce = self._transfer(step.reduction) if step.reduction else lambda x, values: x
        adds, skips = step.adds, norm.spec.skip_on_idle

        def add_norm(values: Values) -> None:
            x = reduce(values.hidden, values) if adds else values.residual
            values.hidden = x if skips and not x.shape[0] else norm.forward(x, values.residual if adds else None)

        if not (ranks := step.fusable_ranks(self._specs[step.norm])):
            return add_norm
        group = self._world.groups(self.plan.layout.partition(ranks))
        if (fused := group.fused) is None:
            return add_norm

        def in_one_launch(values: Values) -> None:
            if not fused.takes(values.hidden):
                return add_norm(values)
            arguments = values.hidden, norm.weight, norm.eps, values.residual
            values.hidden = fused.kernel(*arguments, group.all_reduce, fused.peers)

        return in_one_launch

    def _bind_move(self, step: Move) -> _Call:
        transfer, name = self._transfer(step), step.value
        if name in ("saved", "aux"):
            return lambda values: getattr(values, name).append(transfer(getattr(values, name).pop(), values))
        return lambda values: setattr(values, name, transfer(getattr(values, name), values))

    def _transfer(self, move: Move) -> Callable[[Tensor, Values], Tensor]:
        rank = self._world.rank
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
            head: Any = next(part for part in self.model.modules() if hasattr(part, "vocabulary_widths"))
            return lambda x, values: group.all_gather_columns(x, head.vocabulary_widths)
        return lambda x, values: group.all_gather(x, values.shards[peers])
