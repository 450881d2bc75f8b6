"""Launches a step's forward pass. What a request carries from step to step stays on the device, in its slot."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.core.batch import Batch, DecodeRows, PrefillRows, Span, query_tiles
from tokenloom.engine.graphs import Graphs, decode_buckets
from tokenloom.engine.logprobs import pack_logprobs
from tokenloom.engine.scheduler import Chunk, StepPlan
from tokenloom.engine.sequence import PageUpdate, Paging
from tokenloom.engine.transfer import Download, Transfers
from tokenloom.parallel.executor import Executor

_SCORED_AT_ONCE = 128  # prompt positions; the logits of a whole chunk would take gigabytes


class StepShape(NamedTuple):
    """What the data-parallel groups agree on before a step."""

    group_tokens: Sequence[int]
    prefills: bool  # in any group


class Forward(NamedTuple):
    """One row for each of the plan's draws, and the packed logprobs of prompts that asked for them."""

    logits: Tensor
    slots: Tensor
    positions: Tensor
    prompt_scores: Sequence[tuple[Chunk, Download]] = ()


class Runner:
    def __init__(self, executor: Executor, paging: Paging, slots: int, max_length: int, transfers: Transfers) -> None:
        device = transfers.device
        self._executor = executor
        self._paging = paging
        self._transfers = transfers
        self._groups = executor.plan.layout.data_parallel
        self.buckets = decode_buckets(slots)
        self._graphs: Graphs[tuple[Tensor, Tensor]] | None = None

        # Padding rows use one more slot, which stays at position 0 of the null page.
        self._null_slot = slots
        width = paging.pages_for(max_length)
        self._page_tables = torch.zeros(len(paging.windows), slots + 1, width, dtype=torch.int32, device=device)
        self._next_tokens = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        self._next_positions = torch.zeros(slots + 1, dtype=torch.int32, device=device)

        # A padded step's only inputs, and what they hold now. Most steps change neither.
        self._decode_slots = torch.full((slots,), self._null_slot, device=device)
        self._live = torch.ones(self._groups * slots, dtype=torch.bool, device=device)
        self._staged: tuple[list[int], Sequence[int]] = ([], ())

    def capture_graphs(self) -> None:
        self._stage([], [0] * self._groups, self.buckets[-1])
        self._graphs = Graphs(self._decode_padded, self.buckets)

    def forward(self, plan: StepPlan, shape: StepShape) -> Forward:
        self._update_page_tables(plan.page_updates)
        slots = [draw.slot for draw in plan.decodes]
        if shape.prefills or (self._graphs is None and self._groups == 1):
            return self._forward_eagerly(plan, slots, shape)
        bucket = self.buckets[bisect_left(self.buckets, max(shape.group_tokens))]
        self._stage(slots, shape.group_tokens, bucket)
        logits, positions = self._graphs.replay(bucket) if self._graphs else self._decode_padded(bucket)
        return Forward(logits[: len(slots)], self._decode_slots[: len(slots)], positions[: len(slots)])

    def advance(self, forward: Forward, token_ids: Tensor) -> None:
        """The sampled tokens become their slots' next inputs, without a trip to the host."""
        self._next_tokens.index_copy_(0, forward.slots, token_ids)
        self._next_positions.index_copy_(0, forward.slots, forward.positions + 1)

    def _update_page_tables(self, updates: Sequence[PageUpdate]) -> None:
        if updates:
            _, slots, width = self._page_tables.shape
            entries: list[int] = []
            pages: list[int] = []
            for update in updates:
                first = (update.group * slots + update.slot) * width + update.first
                entries += range(first, first + len(update.pages))
                pages += update.pages
            where, what = self._transfers.upload([entries, pages])
            self._page_tables.view(-1).index_copy_(0, where, what.int())

    def _stage(self, slots: list[int], group_tokens: Sequence[int], bucket: int) -> None:
        if (slots, group_tokens) != self._staged:
            self._staged = slots, group_tokens
            self._decode_slots[:bucket] = self._transfers.upload(slots + [self._null_slot] * (bucket - len(slots)))
            live = np.arange(bucket) < np.array(group_tokens)[:, None]
            self._live[: live.size] = self._transfers.upload(live.ravel(), np.bool_)

    def _decode_padded(self, bucket: int) -> tuple[Tensor, Tensor]:
        token_ids, rows = self._decode_inputs(self._decode_slots[:bucket])
        batch = Batch(token_ids, rows, (), [bucket] * self._groups, self._live[: self._groups * bucket])
        hidden, _ = self._executor.body(batch)
        return self._executor.head(hidden, batch), rows[0].positions

    def _decode_inputs(self, slots: Tensor) -> tuple[Tensor, list[DecodeRows]]:
        positions = self._next_positions.index_select(0, slots)
        tables = zip(self._page_tables, self._paging.windows, strict=True)
        rows = [DecodeRows(positions, slots, table, self._paging.page_size, window) for table, window in tables]
        return self._next_tokens.index_select(0, slots), rows

    def _prefill_inputs(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[PrefillRows]]:
        spans: list[Span] = []
        token_ids: list[int] = []
        for chunk in chunks:
            spans.append(Span(chunk.slot, len(token_ids), chunk.start, chunk.end - chunk.start))
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
        upload = self._transfers.upload
        positions = upload(np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]), np.int32)
        slots = upload(np.repeat([span.slot for span in spans], [span.length for span in spans]))
        tiles = upload(query_tiles(spans), np.int32)
        return upload(token_ids, np.int32), [
            PrefillRows(positions, slots, table, self._paging.page_size, window, spans, tiles)
            for table, window in zip(self._page_tables, self._paging.windows, strict=True)
        ]

    def _forward_eagerly(self, plan: StepPlan, decode_slots: list[int], shape: StepShape) -> Forward:
        upload = self._transfers.upload
        slots = upload([draw.slot for draw in plan.draws])
        token_ids, decode = self._decode_inputs(slots[: len(decode_slots)])
        positions = decode[0].positions
        batch = Batch(token_ids, decode if decode_slots else (), (), shape.group_tokens)
        if plan.chunks:
            prompt_ids, batch.prefill = self._prefill_inputs(plan.chunks)
            batch.token_ids = torch.cat([token_ids, prompt_ids])
        hidden, _ = self._executor.body(batch)
        if not plan.chunks:
            return Forward(self._head(hidden, batch), slots, positions)

        drawn_rows, scores = list(range(len(decode_slots))), []
        for chunk, span in zip(plan.chunks, batch.prefill[0].spans, strict=True):
            first = len(decode_slots) + span.first_row
            drawn_rows += [first + span.length - 1] * chunk.samples
            if chunk.sequence.request.prompt_logprobs is not None and not chunk.sequence.generated:
                scores += self._score_prompt(chunk, hidden[first : first + span.length], batch)
        rows = upload(drawn_rows)
        positions = torch.cat([positions, batch.prefill[0].positions]).index_select(0, rows)
        return Forward(self._head(hidden.index_select(0, rows), batch), slots, positions, scores)

    def _head(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._executor.head(hidden, batch) if len(hidden) else hidden

    def _score_prompt(self, chunk: Chunk, hidden: Tensor, batch: Batch) -> list[tuple[Chunk, Download]]:
        request = chunk.sequence.request
        following = request.prompt_token_ids[chunk.start + 1 : chunk.end + 1]
        if not following:
            return []
        targets = self._transfers.upload(following).split(_SCORED_AT_ONCE)
        packed = [
            pack_logprobs(self._executor.head(rows, batch), target, request.prompt_logprobs or 0)
            for rows, target in zip(hidden[: len(following)].split(_SCORED_AT_ONCE), targets, strict=True)
        ]
        return [(chunk, self._transfers.download(torch.cat(packed)))]
