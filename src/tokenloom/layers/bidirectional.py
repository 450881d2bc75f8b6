"""Attention that looks both ways inside a picture. It is dense, and replaces those rows of the causal result."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tokenloom.kernels.batch import PrefillMetadata, Span

# Not cuDNN, which builds a plan for each new length.
ANY_LENGTH_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_GATHERED_BYTES = 2**27  # a long context is copied out of the cache a few KV heads at a time


def attend_both_ways(out: Tensor, q: Tensor, cache: Tensor, metadata: PrefillMetadata, scale: float) -> None:
    """Writes the rows of `metadata.bidirectional` in `out`. The cache already holds their keys and values."""
    _, _, kv_heads, size = cache.shape
    group = q.shape[1] // kv_heads
    for span in metadata.bidirectional:
        if span not in metadata.derived:
            metadata.derived[span] = _locations_and_mask(span, metadata)
        locations, mask = metadata.derived[span]
        rows = slice(span.first_row, span.first_row + span.length)
        at_once = max(1, _GATHERED_BYTES // (len(locations) * 2 * size * q.itemsize))
        for first in range(0, kv_heads, at_once):
            keys, values = cache[:, :, first : first + at_once].index_select(0, locations).to(q.dtype).unbind(1)
            heads = slice(first * group, (first + at_once) * group)
            # A KV head's queries stand in for a batch, so every back end takes them with no copy of the keys.
            queries = q[rows, heads].unflatten(1, (-1, group)).permute(2, 1, 0, 3)
            keys, values = (x.transpose(0, 1).expand(group, -1, -1, -1) for x in (keys, values))
            with sdpa_kernel(ANY_LENGTH_BACKENDS):
                result = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
            out[rows, heads] = result.permute(2, 1, 0, 3).flatten(1, 2)


def _locations_and_mask(span: Span, metadata: PrefillMetadata) -> tuple[Tensor, Tensor | None]:
    window, end, device = metadata.window, span.first_position + span.length, metadata.positions.device
    keys = torch.arange(max(0, span.first_position + 1 - window) if window else 0, end, device=device)
    locations = metadata.locate(metadata.slots[span.first_row : span.first_row + 1], keys)
    if not window or end <= window:
        return locations, None
    mask = keys > torch.arange(span.first_position - window, end - window, device=device)[:, None]
    if not metadata.bidirectional_in_window:
        mask |= keys >= span.first_position
    return locations, mask[None, None]
