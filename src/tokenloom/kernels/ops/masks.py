"""The attention references' view of the paged cache: which locations each request reads, and its causal mask."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata, DecodeMetadata, PrefillMetadata


class DenseBatch(NamedTuple):
    """Requests with equally many query rows, and the cache locations that they attend to, padded to one length."""

    rows: slice | Tensor
    locations: Tensor  # [requests, context]; padding repeats a written location, since others may hold NaN
    mask: Tensor | None  # [requests, 1, rows of one request, context]; None where all is visible


def dense_batches(metadata: PrefillMetadata | DecodeMetadata) -> list[DenseBatch]:
    """The step's requests in batches that dense attention can take. Built once for all layers of a cache group."""
    if DenseBatch not in metadata.derived:
        batches = _by_length(metadata) if isinstance(metadata, DecodeMetadata) else _by_span(metadata)
        metadata.derived[DenseBatch] = batches
    return metadata.derived[DenseBatch]


def _by_span(metadata: PrefillMetadata) -> list[DenseBatch]:
    return [_dense_batch(metadata, slice(span.first_row, span.first_row + span.length), 1) for span in metadata.spans]


def _by_length(metadata: DecodeMetadata) -> list[DenseBatch]:
    """Requests are batched with those of similar length, so that one long context pads no others."""
    query_len, positions = metadata.query_len, metadata.positions
    by_length = defaultdict(list)
    for row, position in enumerate(positions[::query_len].repeat_interleave(query_len).tolist()):
        by_length[max(position, 127).bit_length()].append(row)
    if len(by_length) == 1:
        return [_dense_batch(metadata, slice(None), len(positions) // query_len)]
    return [
        _dense_batch(metadata, torch.tensor(rows, device=positions.device), len(rows) // query_len)
        for rows in by_length.values()
    ]


def _dense_batch(metadata: AttentionMetadata, rows: slice | Tensor, requests: int) -> DenseBatch:
    positions, window = metadata.positions[rows].view(requests, -1), metadata.window
    first = (positions[:, :1] + 1 - window).clamp(min=0) if window else 0
    last = positions[:, -1:]
    keys = first + torch.arange(int((last - first).max()) + 1, device=positions.device)
    distance = positions[:, None, :, None] - keys.expand(requests, -1)[:, None, None, :]
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    locations = metadata.locate(metadata.slots[rows].view(requests, -1)[:, :1], torch.minimum(keys, last))
    return DenseBatch(rows, locations, None if mask.all() else mask)
