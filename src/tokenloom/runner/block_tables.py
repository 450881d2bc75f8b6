"""The block tables on the device, and the attention metadata that a step's kernels read them through."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata, PrefillMetadata, Span, query_tiles
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.transfer import Transfers
from tokenloom.scheduler.step_plan import BlockTableUpdate, PrefillChunk


class BlockTables:
    """One table for each cache group, [slots, pages]: which page holds each stretch of a request's tokens.

    The scheduler owns the pages (`SequenceState.block_tables`), and sends only the entries that are new.
    """

    def __init__(self, slots: int, max_length: int, layout: KVLayout, transfers: Transfers) -> None:
        self.paging = paging = layout.paging
        # A layer sees a plane that it shares as that many times the pages, of which it has every n-th.
        self._strides = [*(group.layers_per_plane for group in layout.groups), 1]
        self._transfers = transfers
        shape = len(paging.table_windows), slots, paging.pages_for(max_length)
        self._tables = torch.zeros(shape, dtype=torch.int32, device=transfers.device)
        # With multi-axis rotary, for each slot: a decoded token's rotary position less its position.
        self.rotary_offsets: Tensor | None = None

    def keep_rotary_offsets(self) -> None:
        """Before warm-up, since kernels are compiled either with rotary positions of their own or without."""
        self.rotary_offsets = self._tables.new_zeros(self._tables.shape[1])

    def update(self, updates: Sequence[BlockTableUpdate]) -> None:
        if not updates:
            return
        _, slots, columns = self._tables.shape
        entries: list[int] = []
        pages: list[int] = []
        for update in updates:
            first = (update.group * slots + update.slot) * columns + update.first
            entries += range(first, first + len(update.pages))
            pages += [page * self._strides[update.group] for page in update.pages]
        where, what = self._transfers.upload([entries, pages])
        self._tables.view(-1).index_copy_(0, where, what.int())

    def decode_metadata(self, slots: Tensor, positions: Tensor, query_len: int = 1) -> list[DecodeMetadata]:
        offsets = self.rotary_offsets
        rotary = None if offsets is None else offsets.index_select(0, slots).add_(positions)
        return [
            DecodeMetadata(positions, slots, table, self.paging.page_size, window, query_len, rotary_positions=rotary)
            for table, window in zip(self._tables, self.paging.table_windows, strict=True)
        ]

    def prefill_metadata(self, chunks: Sequence[PrefillChunk]) -> list[PrefillMetadata]:
        spans: list[Span] = []
        tokens = 0
        for chunk in chunks:
            spans.append(Span(chunk.slot, tokens, chunk.start, len(chunk.token_ids)))
            tokens += len(chunk.token_ids)
        upload = self._transfers.upload
        positions = upload(np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]), np.int32)
        slots = upload(np.repeat([span.slot for span in spans], [span.length for span in spans]))
        tiles = upload(query_tiles(spans), np.int32)
        rotary = None if self.rotary_offsets is None else positions  # `PictureSteps` knows better
        metadata = [
            PrefillMetadata(
                positions, slots, table, self.paging.page_size, window, spans, tiles, rotary_positions=rotary
            )
            for table, window in zip(self._tables, self.paging.table_windows, strict=True)
        ]
        if self.paging.state_interval:
            metadata[-1].bounds = upload([*(span.first_row for span in spans), tokens], np.int32)
        return metadata
