"""Tiles of the attention kernels in plain Triton."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from tokenloom.kernels.op import Platform, Tiling
from tokenloom.kernels.paged import FP8

_SCRATCH_BYTES = 2048  # of shared memory, for reductions and page numbers
_MOST_TUNED_REQUESTS = 256


class PrefillTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class DecodeTile(NamedTuple):
    rows: int  # the most queries of one program: one for each query head of a KV head, for each new token
    keys: int
    warps: int
    stages: int
    residents: int  # programs that should run at once on a multiprocessor
    least_split: int  # keys


def padded(size: int) -> int:
    """The width of a tile that holds `size` columns, and that a matrix instruction can take."""
    return max(16, 1 << (size - 1).bit_length())


def _head_bytes(case: Any) -> int:
    return padded(case.head_size) * case.dtype.itemsize


def _shape_key(case: Any) -> str:
    cached = case.cache_dtype or case.dtype
    window = f" window {case.window}" if case.window else ""
    return f"{case.heads}:{case.kv_heads}x{case.head_size} {8 * case.dtype.itemsize}:{8 * cached.itemsize}-bit{window}"


def _fitting_tiles(platform: Platform, key_bytes: int, value_bytes: int, itemsize: int) -> list[PrefillTile]:
    """The tiles that fit the card's shared memory and registers, the most promising first."""
    tiles = [PrefillTile(32, 16, 4, 2), PrefillTile(16, 16, 4, 1)]
    if itemsize == 2 and value_bytes <= 512:
        tiles = [PrefillTile(128, 64, 8, 3), PrefillTile(128, 64, 8, 2), PrefillTile(64, 32, 4, 2), *tiles]
    if key_bytes <= 256:
        tiles = [PrefillTile(128, 64, 4, 3), *tiles]
    room = platform.shared_memory - _SCRATCH_BYTES
    return [t for t in tiles if t.rows * key_bytes + t.stages * t.keys * (key_bytes + value_bytes) <= room]


def _prefill_tiles(platform: Platform, case: Any) -> list[PrefillTile]:
    return _fitting_tiles(platform, _head_bytes(case), _head_bytes(case), case.dtype.itemsize)


def _expanded_tiles(platform: Platform, case: Any) -> list[PrefillTile]:
    if case.dtype.itemsize > 2:  # each product is three, with their own copies of the operands
        return [PrefillTile(16, 16, 4, 1)]
    key_size = padded(case.qk_nope_head_dim) + padded(case.qk_rope_head_dim)
    return _fitting_tiles(platform, 2 * key_size, 2 * padded(case.v_head_dim), itemsize=2)


def _decode_rule(platform: Platform, case: Any) -> DecodeTile:
    head_bytes = _head_bytes(case)
    is_roomy = platform.shared_memory > 128 * 1024
    rows = min(128, max(16, (32768 if is_roomy else 16384) // head_bytes))
    keys, warps, residents = min(128, max(16, 16384 // head_bytes)), 4, 4 if head_bytes <= 256 else 3
    if not is_roomy or case.dtype.itemsize > 2:
        keys, residents = min(keys, 64), 2
    elif head_bytes > 512 or (head_bytes == 512 and case.tokens > 32):
        keys, residents = 2 * keys, 2
    elif head_bytes <= 128 and case.tokens > 64:
        keys, warps, residents = 64, 2, 8
    elif head_bytes == 256 and case.cache_dtype == FP8:  # widening the keys takes twice the registers
        warps = 2
    elif head_bytes == 256 and case.heads > 8 * case.kv_heads:
        residents = 3
    # Splitting costs a merge, which pays less the more requests there are to fill the chip.
    least_split = keys if case.tokens <= 8 else 128 if case.tokens <= 16 else 256
    return DecodeTile(rows, keys, warps, 3 if is_roomy else 2, residents, least_split)


def _decode_candidates(platform: Platform, case: Any) -> Iterator[DecodeTile]:
    """None is larger than the rule's, so all fit. `least_split` stays, being for contexts unlike the tuned one."""
    tile = _decode_rule(platform, case)
    for (keys, warps), residents in product([(tile.keys, tile.warps), (max(16, tile.keys // 2), 2)], (2, 3, 4, 8)):
        yield tile._replace(keys=keys, warps=warps, residents=residents)


def decode_key(case: Any) -> str:
    return f"{_shape_key(case)}, {case.tokens} tokens"


def decode_workloads(case: Any) -> Iterator[Any]:
    for power in range(_MOST_TUNED_REQUESTS.bit_length()):
        yield replace(case, tokens=2**power, requests=2**power, past=2000)


PREFILL_TILING: Tiling[Any] = Tiling(
    rule=lambda platform, case: _prefill_tiles(platform, case)[0],
    candidates=_prefill_tiles,
    key=_shape_key,
    workloads=lambda case: [replace(case, tokens=4096, requests=2)],
)
EXPANDED_TILING: Tiling[Any] = Tiling(
    rule=lambda platform, case: _expanded_tiles(platform, case)[0],
    candidates=_expanded_tiles,
    key=lambda case: f"{case.qk_nope_head_dim}+{case.qk_rope_head_dim}:{case.v_head_dim} {8 * case.dtype.itemsize}-bit",
    workloads=lambda case: [replace(case, tokens=4096, requests=2)],
)
DECODE_TILING: Tiling[Any] = Tiling(
    rule=_decode_rule,
    candidates=_decode_candidates,
    key=decode_key,
    workloads=decode_workloads,
)
