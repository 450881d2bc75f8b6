"""What each running request carries from step to step. It stays on the device, which is what lets steps overlap."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata, PrefillMetadata, Span, query_tiles
from tokenloom.runner.transfer import Transfers
from tokenloom.scheduler.paging import PageUpdate, Paging
from tokenloom.scheduler.scheduler import Chunk


class Slots:
    """Padding rows use one more slot, `null`, which stays at position 0 of the null page."""

    def __init__(self, count: int, max_length: int, drafts: int, paging: Paging, transfers: Transfers) -> None:
        self.count = self.null = count
        self.max_length = max_length
        self.paging = paging
        self.transfers = transfers
        zeros = torch.zeros(count + 1, dtype=torch.int32, device=transfers.device)
        self.tokens = zeros.new_zeros(count + 1, 1 + drafts)  # the next input, then the drafts that follow it
        self.positions = zeros  # of the next input
        self._block_tables = zeros.new_zeros(len(paging.table_windows), count + 1, paging.pages_for(max_length))
        self._offsets = torch.arange(1 + drafts, dtype=torch.int32, device=transfers.device)

    def update_block_tables(self, updates: Sequence[PageUpdate]) -> None:
        if updates:
            _, slots, width = self._block_tables.shape
            entries: list[int] = []
            pages: list[int] = []
            for update in updates:
                first = (update.group * slots + update.slot) * width + update.first
                entries += range(first, first + len(update.pages))
                pages += update.pages
            where, what = self.transfers.upload([entries, pages])
            self._block_tables.view(-1).index_copy_(0, where, what.int())

    def advance(self, slots: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        """Sampled tokens become their slots' next inputs, without a trip to the host."""
        self.tokens[:, 0].index_copy_(0, slots, token_ids)
        self.positions.index_copy_(0, slots, positions)

    def decode_inputs(self, slots: Tensor, width: int = 1) -> tuple[Tensor, list[DecodeMetadata]]:
        token_ids = self.tokens[:, :width].index_select(0, slots).view(-1)
        positions = self.positions.index_select(0, slots)
        if width > 1:
            positions = (positions[:, None] + self._offsets[:width]).view(-1)
            slots = slots[:, None].expand(-1, width).contiguous().view(-1)
        rows = self.decode_rows(slots, positions, width)
        if self.paging.state_interval:
            _ = rows[-1].state_indices  # made now, since a kernel reads it while those before it still run
        return token_ids, rows

    def decode_rows(self, slots: Tensor, positions: Tensor, width: int = 1) -> list[DecodeMetadata]:
        tables = zip(self._block_tables, self.paging.table_windows, strict=True)
        return [
            DecodeMetadata(positions, slots, table, self.paging.page_size, window, width) for table, window in tables
        ]

    def prefill_inputs(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[PrefillMetadata]]:
        spans: list[Span] = []
        token_ids: list[int] = []
        for chunk in chunks:
            spans.append(Span(chunk.slot, len(token_ids), chunk.start, chunk.end - chunk.start))
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
        upload = self.transfers.upload
        positions = upload(np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]), np.int32)
        slots = upload(np.repeat([span.slot for span in spans], [span.length for span in spans]))
        tiles = upload(query_tiles(spans), np.int32)
        rows = [
            PrefillMetadata(positions, slots, table, self.paging.page_size, window, spans, tiles)
            for table, window in zip(self._block_tables, self.paging.table_windows, strict=True)
        ]
        if self.paging.state_interval:
            rows[-1].bounds = upload([*(span.first_row for span in spans), len(token_ids)], np.int32)
        return upload(token_ids, np.int32), rows
