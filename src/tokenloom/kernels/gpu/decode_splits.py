"""Split-KV decoding: how a step's contexts are split, and how the splits' results are merged.

The splits are worked out on the device, which keeps the grids fixed for CUDA graphs, and once for all layers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.gpu.launch import blocks, card_of, pdl_kwargs, power_of_two, wait_for_inputs
from tokenloom.kernels.gpu.softmax import merged_splits
from tokenloom.kernels.tiles.attention import DecodeTile
from tokenloom.kernels.tiles.token_attention import TokenTile

SPLIT_FIELDS = tl.constexpr(8)
_MERGE_FIELDS = tl.constexpr(4)
_WRITTEN_AT_ONCE = tl.constexpr(128)


class SplitPlan(NamedTuple):
    """Tables of int32. Rows that are not needed hold zeros."""

    # The longest first: the request's split count, the request, slot, past, first key, end of keys, its first split
    splits: Tensor
    merges: Tensor  # for each request with several splits: their count, the request, its first split
    arrivals: Tensor  # a counter for each split and KV head, which a kernel leaves at zero

    def new_results(self, outputs: int, size: int) -> tuple[Tensor, Tensor]:
        """Room for each split's outputs, and for their log-sum-exps."""
        split_out = self.splits.new_empty(len(self.splits), outputs, size, dtype=torch.float32)
        return split_out, split_out.new_empty(len(self.splits), outputs)


@triton.jit
def _count_splits(seen: tl.tensor, requests: tl.tensor, wave: tl.tensor, least_split: tl.tensor) -> tl.tensor:
    """Splits for contexts of `seen` keys, of which the chip runs `wave` at once. At most `requests + wave` in all."""
    request = tl.arange(0, seen.shape[0])
    is_request, most = request < requests, tl.cdiv(seen, least_split)
    halves = (seen.to(tl.int64) * (2 * wave) // tl.maximum(tl.sum(seen), 1)).to(tl.int32)  # of an even share
    counts = tl.where(is_request, tl.maximum(tl.minimum((halves + 1) // 2, most), 1), 0)
    # A few splits that miss the wave would run alone afterwards, far below the memory's speed.
    if requests <= wave and tl.sum(counts) > wave:
        counts = tl.where(is_request, tl.maximum(tl.minimum(halves // 2, most), 1), 0)
    left_over = requests % wave
    if requests > wave and left_over > 0 and tl.max(counts) == 1:
        finer = tl.maximum(tl.minimum(wave // left_over, most), 1)
        counts = tl.where(is_request & (request >= requests - left_over), finer, counts)
    return counts


@triton.jit(do_not_specialize=["positions", "slots", "merges", "requests", "wave", "least_split", "query_len", "reach"])
def _plan_splits(
    positions: tl.tensor, slots: tl.tensor, splits: tl.tensor, merges: tl.tensor, requests: tl.tensor, wave: tl.tensor,
    least_split: tl.tensor, query_len: tl.tensor, reach: tl.tensor,
    KEYS: tl.constexpr, REQUESTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one request's rows of the plan. `reach` is the most cached keys that a query sees."""
    request, others = tl.program_id(0), tl.arange(0, REQUESTS)
    seen = tl.minimum(tl.load(positions + others * query_len, others < requests, 0), reach)
    counts = _count_splits(seen, requests, wave, least_split)
    sizes = tl.maximum(tl.cdiv(seen, tl.maximum(counts, 1) * KEYS), 1) * KEYS
    counts = tl.minimum(counts, tl.maximum(tl.cdiv(seen, sizes), 1))
    count, size = tl.sum(tl.where(others == request, counts, 0)), tl.sum(tl.where(others == request, sizes, 0))
    first = tl.sum(tl.where((sizes > size) | ((sizes == size) & (others < request)), counts, 0))
    past, slot = tl.load(positions + request * query_len), tl.load(slots + request * query_len)
    for start in range(0, count, _WRITTEN_AT_ONCE):
        split = start + tl.arange(0, _WRITTEN_AT_ONCE)
        row, begin = splits + (first + split) * SPLIT_FIELDS, past - tl.minimum(past, reach) + split * size
        fields = (count, request, slot.to(tl.int32), past, begin, tl.minimum(begin + size, past), first)
        for field in tl.static_range(len(fields)):
            tl.store(row + field, fields[field], split < count)
    if count > 1:
        merges += tl.sum(((counts > 1) & (others < request)).to(tl.int32)) * _MERGE_FIELDS
        tl.store(merges, count)
        tl.store(merges + 1, request)
        tl.store(merges + 2, first)
    if PDL:  # the next kernel starts once this one has ended, but reads the plan ahead of its `wait_for_inputs`
        tl.inline_asm_elementwise("membar.gl; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


def plan_splits(metadata: DecodeMetadata, kv_heads: int, tile: DecodeTile | TokenTile) -> SplitPlan:
    """Splits of about equal length, so that one long request among short ones still fills the chip."""
    if (key := (tile, kv_heads)) not in metadata.derived:
        positions, card = metadata.positions, card_of(metadata.positions.device)
        requests = len(positions) // metadata.query_len
        residents = tile.residents if metadata.query_len == 1 else min(tile.residents, 2)  # drafts take registers
        wave = max(1, residents * card.multiprocessors // kv_heads)
        most = requests + wave
        sizes = [most * SPLIT_FIELDS.value, min(requests, wave) * _MERGE_FIELDS.value, most * kv_heads]
        splits, merges, arrivals = positions.new_zeros(sum(sizes), dtype=torch.int32).split(sizes)
        _plan_splits[(requests,)](
            positions, metadata.slots, splits, merges, requests, wave, tile.least_split, metadata.query_len,
            (metadata.window or 2**31) - 1,
            KEYS=tile.keys, REQUESTS=max(256, power_of_two(requests)), PDL=pdl_kwargs(positions.device)["PDL"],
        )  # fmt: skip
        metadata.derived[key] = SplitPlan(splits.view(most, -1), merges.view(-1, _MERGE_FIELDS.value), arrivals)
    return metadata.derived[key]


@triton.jit(do_not_specialize=["merges"])
def _merge_splits(
    split_out: tl.tensor, split_lse: tl.tensor, out: tl.tensor, merges: tl.tensor,
    OUTPUTS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Some of one request's OUTPUTS rows. Rows past the end repeat the last, and store the same values again."""
    merge = merges + tl.program_id(1) * _MERGE_FIELDS
    count, request, first = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    wait_for_inputs(PDL)
    if count > 0:
        merged = merged_splits(split_out, split_lse, first * OUTPUTS + row, OUTPUTS, count, SIZE, SPLITS, BLOCK)
        d = tl.arange(0, BLOCK)[None, :]
        tl.store(out + (request * OUTPUTS + row)[:, None] * SIZE + d, merged, d < SIZE)


def merge_splits(plan: SplitPlan, split_out: Tensor, split_lse: Tensor, out: Tensor) -> None:
    """Writes the results of the requests that have several splits, from `split_out` [splits, outputs, size]."""
    _, outputs, size = split_out.shape
    block = power_of_two(size)
    # A few requests have many splits each, and many requests have few.
    rows, splits = (1, min(64, 8192 // block)) if len(plan.merges) <= 8 else (max(1, 1024 // block), 4)
    _merge_splits[(blocks(outputs, rows), len(plan.merges))](
        split_out, split_lse, out, plan.merges, OUTPUTS=outputs, SIZE=size, ROWS=rows, SPLITS=splits, BLOCK=block,
        num_warps=4, num_stages=1, **pdl_kwargs(out.device),
    )  # fmt: skip
