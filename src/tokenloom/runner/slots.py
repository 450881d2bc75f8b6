"""What each running request carries from step to step. It stays on the device, which is what lets steps overlap."""

import torch
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.runner.block_tables import BlockTables
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.transfer import Transfers


class Slots:
    """The persistent batch: a running request has one slot, which is its row in every per-request tensor.

    Padding uses one more slot, `null`, which stays at position 0 of the null page.
    """

    def __init__(
        self, count: int, max_length: int, num_speculative_tokens: int, layout: KVLayout, transfers: Transfers
    ) -> None:
        self.count = self.null = count
        self.max_length = max_length
        self.transfers = transfers
        self.block_tables = BlockTables(count + 1, max_length, layout, transfers)
        # The next input, then the drafts that follow it.
        self.token_ids = torch.zeros(count + 1, 1 + num_speculative_tokens, dtype=torch.int32, device=transfers.device)
        self.positions = self.token_ids.new_zeros(count + 1)  # of the next input
        self._offsets = torch.arange(1 + num_speculative_tokens, dtype=torch.int32, device=transfers.device)

    def advance(self, slots: Tensor, token_ids: Tensor, positions: Tensor) -> None:
        """Sampled tokens become their slots' next inputs, without a trip to the host."""
        self.token_ids[:, 0].index_copy_(0, slots, token_ids)
        self.positions.index_copy_(0, slots, positions)

    def decode_inputs(self, slots: Tensor, query_len: int = 1) -> tuple[Tensor, list[DecodeMetadata]]:
        """The token ids of these slots' next step, and its metadata for each cache group."""
        token_ids = self.token_ids[:, :query_len].index_select(0, slots).view(-1)
        positions = self.positions.index_select(0, slots)
        if query_len > 1:
            positions = (positions[:, None] + self._offsets[:query_len]).view(-1)
            slots = slots[:, None].expand(-1, query_len).contiguous().view(-1)
        metadata = self.block_tables.decode_metadata(slots, positions, query_len)
        if self.block_tables.paging.state_interval:
            # Computed now: under dependent launch a kernel reads its metadata while the one before still runs.
            _ = metadata[-1].state_indices
        return token_ids, metadata
