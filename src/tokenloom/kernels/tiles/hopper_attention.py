"""Tiles of the prefill kernel in gpu/hopper_attention.py, and how it cuts a step into work items."""

from math import ceil
from typing import Any, NamedTuple

from tokenloom.kernels.batch import QUERY_TILE, PrefillMetadata
from tokenloom.kernels.op import Tiling

_LEAST_SPLIT = 1024  # cached tokens
_MOST_SPLITS = 64
_MOST_SPLIT_ELEMENTS = 2**24  # float32 results, which must stay small beside the memory that warm-up has seen
# Costs, in the time that one multiprocessor takes for a tile of keys.
_ITEM_COST = 2
_MERGE_COST = 3
_MERGED_ELEMENTS_A_COST = 600_000


class HopperTile(NamedTuple):
    rows: int  # 128, or 64 where the consumers share rows and halve the head
    keys: int
    stages: int
    query_stages: int  # with two, the next item loads during this one, which short prompts need


class WorkPlan(NamedTuple):
    """A step's work items: one for each KV head, query tile, piece of that tile's rows, and split of its context."""

    items: int
    pieces: int
    splits: int
    heads_together: int  # KV heads whose items run side by side


def plan_work(
    metadata: PrefillMetadata, tile: HopperTile, heads: int, kv_heads: int, size: int, programs: int, may_split: bool
) -> WorkPlan:
    """Splits contexts where too few queries would leave multiprocessors idle, and keeps the keys in use within L2."""
    group, spans = heads // kv_heads, metadata.spans
    reach = metadata.window or 2**31
    longest = max(min(span.first_position + span.length, reach) for span in spans) / tile.keys
    one_head = sum(
        ceil(span.length * group / tile.rows) * min(span.first_position + span.length / 2, reach) / tile.keys
        for span in spans
    )
    elements = sum(span.length for span in spans) * heads * size

    def cost(splits: int) -> float:
        rounds = ceil(one_head * kv_heads / longest * splits / programs)
        merging = _MERGE_COST + splits * elements / _MERGED_ELEMENTS_A_COST if splits > 1 else 0
        return rounds * (longest / splits + _ITEM_COST) + merging

    cached = 0 if metadata.window or not may_split else max(span.first_position for span in spans)
    most = min(cached // _LEAST_SPLIT, _MOST_SPLITS, _MOST_SPLIT_ELEMENTS // elements)
    splits = min(range(1, most + 1), key=cost, default=1)
    # The fewer heads run together, the more often a key is found in L2. But the last of them must have work enough
    # to keep the chip busy while their longest item runs.
    enough = (n for n in range(1, kv_heads) if kv_heads % n == 0 and n * one_head >= 0.9 * programs * longest / splits)
    pieces = ceil(min(QUERY_TILE, max(span.length for span in spans)) * group / tile.rows)
    return WorkPlan(kv_heads * len(metadata.tiles) * pieces * splits, pieces, splits, next(enough, kv_heads))


TILES = {
    64: HopperTile(rows=128, keys=128, stages=3, query_stages=2),
    128: HopperTile(rows=128, keys=128, stages=2, query_stages=2),
    256: HopperTile(rows=128, keys=64, stages=2, query_stages=1),
    512: HopperTile(rows=64, keys=32, stages=2, query_stages=1),
}


def _rule(case: Any) -> HopperTile:
    tile = TILES[case.head_size]
    is_narrow = case.window is not None and case.window <= 256  # most of a wide tile would be masked
    return tile._replace(keys=min(tile.keys, 64)) if is_narrow else tile


# Registers and shared memory leave no other tile worth a try.
HOPPER_TILING: Tiling[Any] = Tiling(rule=lambda platform, case: _rule(case), candidates=lambda platform, case: ())
