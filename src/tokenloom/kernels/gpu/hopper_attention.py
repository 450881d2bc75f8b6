"""Prefill attention on Hopper, in Gluon, by the method of FlashAttention 3.

One program stays on each multiprocessor, with three warp groups. The producer draws work items from a counter, and
copies their queries, keys and values into shared memory. Two consumers each take half of an item. They take turns at
the matrix units, and each runs one tile's softmax while the product of the tile before is still under way.

A work item is some rows of one KV head's queries, against one split of their context. A row is one query head of one
token, so that even a few tokens fill a tile. Keys go from the newest to the oldest.

With a `SPLIT_WIDTH`, an item takes its whole context, by the arithmetic of fixed_splits.py.
"""

from typing import TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tokenloom.kernels.batch import PrefillMetadata
from tokenloom.kernels.gpu import fixed_splits
from tokenloom.kernels.gpu.gluon_compat import async_load
from tokenloom.kernels.gpu.hopper_ring import Ring, new_ring, publish, release, wait_empty, wait_full
from tokenloom.kernels.gpu.launch import card_of
from tokenloom.kernels.gpu.prefill_attention import merge_rows
from tokenloom.kernels.gpu.softmax import INITIAL_MAX, LOG2_E
from tokenloom.kernels.tiles.hopper_attention import HopperTile, plan_work

_Work: TypeAlias = gl.tuple  # the query tiles, then `WorkPlan`'s fields

_CONSUMER_ROWS = gl.constexpr(64)  # of one wgmma
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCALAR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _find_rows(
    item: gl.tensor, work: _Work, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, ROWS: gl.constexpr
) -> tuple[gl.tensor, ...]:
    """An item's query tile, KV head and split, and its first and last row in the tile. It may have no rows."""
    tiles, items, pieces, splits, heads_together = work
    section = items // KV_HEADS * heads_together
    kv_head = item // section * heads_together + item % heads_together
    index = item % section // heads_together
    split, piece = index % splits, index // splits
    tile = tiles + piece // pieces * 4
    first_row = (pieces - 1 - piece % pieces) * ROWS
    return tile, kv_head, split, first_row, gl.minimum(first_row + ROWS, gl.load(tile + 3) * GROUP) - 1


@gluon.jit
def _find_keys(
    first: gl.tensor, newest: gl.tensor, split: gl.tensor, splits: gl.tensor, WINDOW: gl.constexpr, KEYS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """For queries from position `first` to `newest`: their oldest key, the split's newest tile, and its tile count.

    A split that has no keys gets one tile past the newest, which the mask hides.
    """
    oldest = gl.maximum(first + 1 - WINDOW, 0) if WINDOW else 0
    total = newest // KEYS + 1 - oldest // KEYS
    share = gl.cdiv(total, splits)
    count = gl.minimum(share, total - split * share)
    return oldest, (newest // KEYS + gl.where(count > 0, -split * share, 1)) * KEYS, gl.maximum(count, 1)


@gluon.jit
def _head_index(
    tile: gl.tensor, kv_head: gl.tensor, row: gl.tensor, GROUP: gl.constexpr, KV_HEADS: gl.constexpr
) -> gl.tensor:
    """Where a tile's rows lie in [tokens * heads]."""
    return ((gl.load(tile + 1) + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP


@gluon.jit
def _load_tile(
    ring: Ring, turn: gl.tensor, head: gl.tensor, pages: gl.tensor, start: gl.tensor, oldest: gl.tensor,
    newest: gl.tensor, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """Copies a tile of a head's keys or values. At a context's ends it repeats written ones: others may be NaN."""
    KEYS: gl.constexpr = ring[0].shape[1]
    SIZE: gl.constexpr = ring[0].shape[2]
    position = start + gl.arange(0, KEYS, gl.SliceLayout(1, _COPY_LAYOUT))
    position = gl.minimum(gl.maximum(position, oldest), newest).to(gl.uint32)
    location = gl.load(pages + position // PAGE).to(gl.uint32) * PAGE + position % PAGE
    buffer, full = wait_empty(ring, turn)
    entries = head + location.to(gl.int64) * (2 * KV_HEADS * SIZE)
    async_load(buffer, entries[:, None] + gl.arange(0, SIZE, gl.SliceLayout(0, _COPY_LAYOUT))[None, :])
    publish(full)


@gluon.jit
def _send(
    item: gl.tensor, q_turn: gl.tensor, mailbox: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor
) -> None:
    """An item's number reaches the consumers with its queries. A number past the last item ends them."""
    mailbox.index((q_turn % mailbox.shape[0]).to(gl.int32)).store(gl.full([1], item, gl.int32, _SCALAR_LAYOUT))
    publish(full)


@gluon.jit
def _receive(q_ring: Ring, q_turn: gl.tensor, mailbox: gl.shared_memory_descriptor) -> gl.tensor:
    wait_full(q_ring, q_turn)
    return gl.max(mailbox.index((q_turn % mailbox.shape[0]).to(gl.int32)).load(_SCALAR_LAYOUT), 0)


@gluon.jit
def _produce(
    queries: gl.tensor, cache: gl.tensor, block_table: gl.tensor, table_width: gl.tensor,
    counter: gl.tensor, work: _Work, mailbox: gl.shared_memory_descriptor, q_ring: Ring, k_ring: Ring, v_ring: Ring,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, WINDOW: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """Draws work items until there are none, and loads their queries, keys and values."""
    ROWS: gl.constexpr = q_ring[0].shape[1]
    KEYS: gl.constexpr = k_ring[0].shape[1]
    SIZE: gl.constexpr = k_ring[0].shape[2]
    items, splits = work[1], work[3]
    item = gl.program_id(0)
    q_turn, turn = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(0).to(gl.uint32)
    while item < items:
        tile, kv_head, split, first_row, last_row = _find_rows(item, work, GROUP, KV_HEADS, ROWS)
        if first_row <= last_row:
            first, newest = gl.load(tile + 2) + first_row // GROUP, gl.load(tile + 2) + last_row // GROUP
            oldest, start, count = _find_keys(first, newest, split, splits, WINDOW, KEYS)
            pages = block_table + gl.load(tile) * table_width
            row = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY_LAYOUT)), last_row)
            head = _head_index(tile, kv_head, row, GROUP, KV_HEADS)
            buffer, full = wait_empty(q_ring, q_turn)
            d = gl.arange(0, SIZE, gl.SliceLayout(0, _COPY_LAYOUT))
            async_load(buffer, (queries + head.to(gl.int64) * SIZE)[:, None] + d[None, :])
            _send(item, q_turn, mailbox, full)
            q_turn += 1
            keys, values = cache + kv_head * SIZE, cache + (KV_HEADS + kv_head) * SIZE
            for step in range(count + 1):  # the keys run one tile ahead of the values, as the consumers do
                at = start - step * KEYS
                if step < count:
                    _load_tile(k_ring, turn + step, keys, pages, at, oldest, newest, KV_HEADS, PAGE)
                if step > 0:
                    _load_tile(v_ring, turn + step - 1, values, pages, at + KEYS, oldest, newest, KV_HEADS, PAGE)
            turn += count
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, drawn == items - 1)  # every item ends in one draw, so this is the launch's last
        item = gl.num_programs(0) + drawn
    _, last = wait_empty(q_ring, q_turn)
    _send(item, q_turn, mailbox, last)


@gluon.jit
def _take_turn(HALF: gl.constexpr) -> None:
    """Waits until the other consumer has issued its products. Triton's own barriers have lower numbers."""
    text: gl.constexpr = "bar.sync 9, 256; // $0" if HALF else "bar.sync 8, 256; // $0"
    gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def _pass_turn(HALF: gl.constexpr) -> None:
    text: gl.constexpr = "bar.arrive 8, 256; // $0" if HALF else "bar.arrive 9, 256; // $0"
    gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def _masked(scores: gl.tensor, positions: gl.tensor, WINDOW: gl.constexpr) -> gl.tensor:
    """The causal mask, for queries whose `positions` count from the tile's first key."""
    key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    mask = key <= positions[:, None]
    if WINDOW:
        mask &= key > positions[:, None] - WINDOW
    return gl.where(mask, scores, -float("inf"))


@gluon.jit
def _online_softmax(
    scores: gl.tensor, scale: gl.tensor, m_i: gl.tensor, l_i: gl.tensor, SPLIT_WIDTH: gl.constexpr
) -> tuple[gl.tensor, ...]:
    if SPLIT_WIDTH:
        return fixed_splits.softmax_step(scores, scale, m_i, l_i)
    else:
        m_new = gl.maximum(m_i, gl.max(scores, 1) * scale)
        p, alpha = gl.exp2(scores * scale - m_new[:, None]), gl.exp2(m_i - m_new)
        return p, alpha, m_new, l_i * alpha + gl.sum(p, 1)


@gluon.jit
def _for_rows_of(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)


@gluon.jit
def _scaled(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * _for_rows_of(acc, factors)[:, None]


@gluon.jit
def _fold(folded: gl.tuple, m_i: gl.tensor, l_i: gl.tensor, acc: gl.tensor) -> gl.tuple:
    m_all, l_all, alpha, beta = fixed_splits.fold_factors(folded[0], folded[1], m_i, l_i)
    return m_all, l_all, fixed_splits.fold_outputs(folded[2], _for_rows_of(acc, alpha), acc, _for_rows_of(acc, beta))


@gluon.jit
def _consume(
    out: gl.tensor, split_lse: gl.tensor, sinks: gl.tensor, scale: gl.tensor,
    work: _Work, mailbox: gl.shared_memory_descriptor, q_ring: Ring, k_ring: Ring, v_ring: Ring,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, WINDOW: gl.constexpr, SPLIT_WIDTH: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    """Takes half of an item's rows; or, where one warp group cannot hold whole heads, half of its output columns."""
    ROWS: gl.constexpr = q_ring[0].shape[1]
    KEYS: gl.constexpr = k_ring[0].shape[1]
    SIZE: gl.constexpr = k_ring[0].shape[2]
    COLUMNS: gl.constexpr = SIZE * ROWS // (2 * _CONSUMER_ROWS)
    ROW: gl.constexpr = HALF * (ROWS - _CONSUMER_ROWS)
    COLUMN: gl.constexpr = HALF * (SIZE - COLUMNS)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    OUTPUTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, OUTPUTS, 2)
    items, splits = work[1], work[3]
    unused = gl.zeros([_CONSUMER_ROWS, KEYS], gl.float32, SCORES)
    scale *= LOG2_E
    q_turn, turn = gl.to_tensor(0).to(gl.uint32), gl.to_tensor(0).to(gl.uint32)
    if HALF:
        _pass_turn(HALF)
    item = _receive(q_ring, q_turn, mailbox)
    while item < items:
        q = wait_full(q_ring, q_turn).slice(ROW, _CONSUMER_ROWS)
        qk = warpgroup_mma(q, wait_full(k_ring, turn).permute((1, 0)), unused, use_acc=False, is_async=True)
        tile, kv_head, split, first_row, last_row = _find_rows(item, work, GROUP, KV_HEADS, ROWS)
        first, newest = gl.load(tile + 2) + first_row // GROUP, gl.load(tile + 2) + last_row // GROUP
        _oldest, start, count = _find_keys(first, newest, split, splits, WINDOW, KEYS)
        # Rows past the end repeat the last one.
        row = gl.minimum(first_row + ROW + gl.arange(0, _CONSUMER_ROWS, gl.SliceLayout(1, SCORES)), last_row)
        positions = gl.load(tile + 2) + row // GROUP
        m_i = gl.full([_CONSUMER_ROWS], INITIAL_MAX, gl.float32, gl.SliceLayout(1, SCORES))
        l_i = gl.zeros_like(m_i)
        if sinks is not None and split == 0:
            m_i = gl.load(sinks + kv_head * GROUP + row % GROUP).to(gl.float32) * LOG2_E
            l_i += 1.0
        acc = gl.zeros([_CONSUMER_ROWS, COLUMNS], gl.float32, OUTPUTS)
        if SPLIT_WIDTH:
            folded, m_i, l_i = (m_i, l_i, acc), gl.full_like(m_i, INITIAL_MAX), gl.zeros_like(l_i)
        scores = warpgroup_mma_wait(0, deps=[qk])
        release(k_ring, turn)
        scores = _masked(scores, positions - start, WINDOW)
        scores, alpha, m_i, l_i = _online_softmax(scores, scale, m_i, l_i, SPLIT_WIDTH)
        p = gl.convert_layout(scores.to(q.dtype), OPERAND, assert_trivial=True)

        for _ in range(count - 1):
            start -= KEYS
            keys = wait_full(k_ring, turn + 1)
            _take_turn(HALF)
            next_qk = warpgroup_mma(q, keys.permute((1, 0)), unused, use_acc=False, is_async=True)
            acc = _scaled(acc, alpha)
            pv = warpgroup_mma(p, wait_full(v_ring, turn).slice(COLUMN, COLUMNS, dim=1), acc, is_async=True)
            _pass_turn(HALF)
            scores = warpgroup_mma_wait(1, deps=[next_qk])
            release(k_ring, turn + 1)
            needs_mask = start + KEYS - 1 > first
            if WINDOW:
                needs_mask |= start <= newest - WINDOW
            if needs_mask:
                scores = _masked(scores, positions - start, WINDOW)
            if SPLIT_WIDTH:  # the split before is folded once its last product has come
                is_new_split = fixed_splits.starts_split(start + KEYS, SPLIT_WIDTH, WINDOW)
                m_before, l_before = m_i, l_i
                m_i, l_i = gl.where(is_new_split, INITIAL_MAX, m_i), gl.where(is_new_split, 0.0, l_i)
            scores, alpha, m_i, l_i = _online_softmax(scores, scale, m_i, l_i, SPLIT_WIDTH)
            # The compilers would wait for the product first, and lose the overlap. An opaque use of the softmax's last
            # result holds LLVM back, and the branch of a wait that is already over holds back ptxas.
            l_i = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [l_i], dtype=gl.float32, is_pure=False, pack=1)
            wait_full(v_ring, turn)
            acc = warpgroup_mma_wait(0, deps=[pv])
            release(v_ring, turn)
            p = gl.convert_layout(scores.to(q.dtype), OPERAND, assert_trivial=True)
            if SPLIT_WIDTH and is_new_split:
                folded, alpha = _fold(folded, m_before, l_before, acc), gl.zeros_like(alpha)
            turn += 1

        release(q_ring, q_turn)
        values = wait_full(v_ring, turn).slice(COLUMN, COLUMNS, dim=1)
        acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(p, values, _scaled(acc, alpha), is_async=True)])
        release(v_ring, turn)
        turn += 1
        q_turn += 1

        if SPLIT_WIDTH:
            m_i, l_i, acc = _fold(folded, m_i, l_i, acc)
        l_i = gl.maximum(l_i, 1e-30)
        result = _scaled(acc, fixed_splits.reciprocal(l_i) if SPLIT_WIDTH else 1 / l_i).to(out.dtype.element_ty)
        if split_lse is not None:
            gl.store(split_lse + _head_index(tile, kv_head, row, GROUP, KV_HEADS) * splits + split, m_i + gl.log2(l_i))
        else:
            result = gl.convert_layout(result, _COPY_LAYOUT)  # wgmma's layout would store half sectors of 16 bits
        out_row = first_row + ROW + gl.arange(0, _CONSUMER_ROWS, gl.SliceLayout(1, result.type.layout))
        at = (_head_index(tile, kv_head, out_row, GROUP, KV_HEADS) * splits + split).to(gl.int64) * SIZE + COLUMN
        d = gl.arange(0, COLUMNS, gl.SliceLayout(0, result.type.layout))
        gl.store((out + at)[:, None] + d[None, :], result, (out_row <= last_row)[:, None])
        item = _receive(q_ring, q_turn, mailbox)


@gluon.jit(do_not_specialize=["tiles", "block_table", "table_width", "items", "pieces", "splits", "heads_together"])
def _hopper_prefill(
    queries: gl.tensor, cache: gl.tensor, out: gl.tensor, split_lse: gl.tensor,
    tiles: gl.tensor, block_table: gl.tensor, sinks: gl.tensor, counter: gl.tensor, scale: gl.tensor,
    table_width: gl.tensor, items: gl.tensor, pieces: gl.tensor, splits: gl.tensor, heads_together: gl.tensor,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr, WINDOW: gl.constexpr,
    ROWS: gl.constexpr, KEYS: gl.constexpr, STAGES: gl.constexpr, QUERY_STAGES: gl.constexpr,
    SPLIT_WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """With `split_lse`, `out` is [tokens, heads, splits, size]."""
    q_ring = new_ring(queries.dtype.element_ty, QUERY_STAGES, ROWS, SIZE)
    k_ring = new_ring(queries.dtype.element_ty, STAGES, KEYS, SIZE)
    v_ring = new_ring(queries.dtype.element_ty, STAGES, KEYS, SIZE)
    mailbox = gl.allocate_shared_memory(gl.int32, [QUERY_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    work = (tiles, items, pieces, 1 if split_lse is None else splits, heads_together)
    gl.warp_specialize(
        [
            (_consume, (out, split_lse, sinks, scale, work, mailbox, q_ring, k_ring, v_ring,
                        GROUP, KV_HEADS, WINDOW, SPLIT_WIDTH, 0)),
            (_consume, (out, split_lse, sinks, scale, work, mailbox, q_ring, k_ring, v_ring,
                        GROUP, KV_HEADS, WINDOW, SPLIT_WIDTH, 1)),
            (_produce, (queries, cache, block_table, table_width, counter,
                        work, mailbox, q_ring, k_ring, v_ring, GROUP, KV_HEADS, WINDOW, PAGE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],  # the first consumer gets the rest of 3 * 168
    )  # fmt: skip


def prefill_attention(
    q: Tensor, cache: Tensor, metadata: PrefillMetadata, scale: float, sinks: Tensor | None = None,
    *, tile: HopperTile, split_width: int = 0,
) -> Tensor:  # fmt: skip
    """Warp-specialised flash attention over the paged cache, for 16-bit heads of 64, 128, 256 or 512."""
    (tokens, heads, size), kv_heads = q.shape, cache.shape[2]
    programs = card_of(q.device).multiprocessors
    if (key := (tile, heads, kv_heads, size)) not in metadata.derived:
        counter = torch.zeros(1, dtype=torch.int32, device=q.device)  # each launch leaves it at zero
        metadata.derived[key] = counter, plan_work(metadata, tile, heads, kv_heads, size, programs, not split_width)
    counter, work = metadata.derived[key]
    out = q.new_empty(q.shape)
    split_out = out if work.splits == 1 else q.new_empty(tokens, heads, work.splits, size, dtype=torch.float32)
    split_lse = None if work.splits == 1 else split_out.new_empty(tokens, heads, work.splits)
    _hopper_prefill[(min(programs, work.items),)](
        q.contiguous(), cache, split_out, split_lse, metadata.tiles, metadata.block_table, sinks, counter,
        scale, metadata.block_table.stride(0), *work,
        GROUP=heads // kv_heads, KV_HEADS=kv_heads, SIZE=size, PAGE=metadata.page_size, WINDOW=metadata.window or 0,
        ROWS=tile.rows, KEYS=tile.keys, STAGES=tile.stages, QUERY_STAGES=tile.query_stages, SPLIT_WIDTH=split_width,
        num_warps=4, maxnreg=168, enable_fp_fusion=not split_width,
    )  # fmt: skip
    if split_lse is not None:
        merge_rows(split_out, split_lse, out)
    return out
