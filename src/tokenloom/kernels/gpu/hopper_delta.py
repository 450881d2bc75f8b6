"""The delta rule's scan over chunks on Hopper, in Gluon.

The scan is a chain of small products, so its speed is its latency. Here each product runs while the next one's operands
are prepared, and later chunks are loaded meanwhile. The arithmetic is that of `delta_prefill._scan`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from tokenloom.kernels.batch import Span, StateIndices
from tokenloom.kernels.gpu.delta_decode import NULL_PAGE, head_constants
from tokenloom.kernels.gpu.delta_prefill import solve_chunks
from tokenloom.kernels.gpu.gluon_compat import async_load
from tokenloom.kernels.ops.delta_net import CHUNK, DeltaWeights

_VALUES = 64  # the rows of one wgmma
_STAGES = 3


@gluon.jit
def _copy_rows(
    buffer: gl.shared_memory_descriptor, first_row: gl.tensor, STRIDE: gl.constexpr, rows: gl.tensor
) -> None:
    """Starts to copy `rows` rows. The rest of the buffer gets zeros."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    async_load(buffer, first_row + (row * STRIDE + column), row < rows)


@gluon.jit
def _load_chunk(
    buffers: gl.tuple, stage: gl.tensor, solved: gl.tuple, start: gl.tensor, end: gl.tensor,
    HEADS: gl.constexpr, KEY_HEADS: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
) -> None:  # fmt: skip
    """Starts to copy a chunk's queries, keys, values, solvers, scores and decays into their buffers."""
    qkv, solvers, scores, decays = solved
    CHUNK: gl.constexpr = buffers[0].shape[1]
    WIDTH: gl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    head, tokens = gl.program_id(1), end - start
    row, qkv = start.to(gl.int64) * HEADS + head, qkv + start.to(gl.int64) * WIDTH
    queries = qkv + head // (HEADS // KEY_HEADS) * K
    values = qkv + 2 * KEY_HEADS * K + head * V + gl.program_id(0) * buffers[2].shape[2]
    _copy_rows(buffers[0].index(stage), queries, WIDTH, tokens)
    _copy_rows(buffers[1].index(stage), queries + KEY_HEADS * K, WIDTH, tokens)
    _copy_rows(buffers[2].index(stage), values, WIDTH, tokens)
    _copy_rows(buffers[3].index(stage), solvers + row * CHUNK, HEADS * CHUNK, tokens)
    _copy_rows(buffers[4].index(stage), scores + row * CHUNK, HEADS * CHUNK, tokens)
    at = gl.arange(0, 2 * CHUNK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    async_load(buffers[5].index(stage), decays + 2 * row + (at % CHUNK * 2 * HEADS + at // CHUNK), at % CHUNK < tokens)
    async_copy.commit_group()


@gluon.jit
def _operand(x: gl.tensor, RESULT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(gl.float16), gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@gluon.jit(do_not_specialize=["bounds", "sources", "targets"])
def _hopper_scan(
    memory: gl.tensor, sources: gl.tensor, targets: gl.tensor, bounds: gl.tensor,
    qkv: gl.tensor, solvers: gl.tensor, scores: gl.tensor, decays: gl.tensor, out: gl.tensor, memory_stride: gl.tensor,
    HEADS: gl.constexpr, KEY_HEADS: gl.constexpr, K: gl.constexpr, V: gl.constexpr,
    VALUES: gl.constexpr, CHUNK: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    """Carries VALUES of a state's value channels through a span's chunks, a value channel to a row."""
    STATE: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, K, 16])
    TOKENS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, CHUNK, 16])
    STORED: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, gl.num_warps()], [0, 1])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    q_buffers = gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, K], SHARED)
    k_buffers = gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, K], SHARED)
    v_buffers = gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, VALUES], SHARED)
    solver_buffers = gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, CHUNK], SHARED)
    score_buffers = gl.allocate_shared_memory(gl.float16, [STAGES, CHUNK, CHUNK], SHARED)
    decay_buffers = gl.allocate_shared_memory(gl.float32, [STAGES, 2 * CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    out_buffer = gl.allocate_shared_memory(out.dtype.element_ty, [CHUNK, VALUES], SHARED).permute((1, 0))
    buffers = (q_buffers, k_buffers, v_buffers, solver_buffers, score_buffers, decay_buffers)
    solved = (qkv, solvers, scores, decays)

    head, span, first_value = gl.program_id(1), gl.program_id(2), gl.program_id(0) * VALUES
    first, end = gl.load(bounds + span), gl.load(bounds + span + 1)
    source, target = gl.load(sources + span).to(gl.int64), gl.load(targets + span).to(gl.int64)
    for ahead in gl.static_range(STAGES - 1):
        _load_chunk(buffers, ahead, solved, first + ahead * CHUNK, end, HEADS, KEY_HEADS, K, V)
    memory += head * K * V + first_value
    cells = gl.arange(0, K, gl.SliceLayout(0, STATE))[None, :] * V
    cells += gl.arange(0, VALUES, gl.SliceLayout(1, STATE))[:, None]
    state = gl.load(memory + source * memory_stride + cells, source != NULL_PAGE, 0.0)
    unused = gl.zeros([VALUES, CHUNK], gl.float32, TOKENS)
    token = gl.arange(0, CHUNK, gl.SliceLayout(0, STORED))[None, :]
    channels = token * (HEADS * V) + gl.arange(0, VALUES, gl.SliceLayout(1, STORED))[:, None]

    for chunk in range(gl.cdiv(end - first, CHUNK)):
        start, stage = first + chunk * CHUNK, chunk % STAGES
        row = start.to(gl.int64) * HEADS + head
        rounded = _operand(state, TOKENS)
        async_copy.wait_group(STAGES - 2)
        k = k_buffers.index(stage)
        recalling = warpgroup_mma(rounded, k.permute((1, 0)), unused, use_acc=False, is_async=True)
        reading = warpgroup_mma(rounded, q_buffers.index(stage).permute((1, 0)), unused, use_acc=False, is_async=True)
        later = (chunk + STAGES - 1) % STAGES
        _load_chunk(buffers, later, solved, start + (STAGES - 1) * CHUNK, end, HEADS, KEY_HEADS, K, V)
        since_start = decay_buffers.index(stage).slice(0, CHUNK).load(gl.SliceLayout(0, TOKENS))[None, :]
        values = v_buffers.index(stage).permute((1, 0)).load(TOKENS)

        errors = _operand(values.to(gl.float32) - warpgroup_mma_wait(1, deps=[recalling]) * since_start, TOKENS)
        solver = solver_buffers.index(stage).permute((1, 0))
        solving = warpgroup_mma(errors, solver, unused, use_acc=False, is_async=True)
        read_out = warpgroup_mma_wait(1, deps=[reading]) * since_start
        until_end = decay_buffers.index(stage).slice(CHUNK, CHUNK).load(gl.SliceLayout(0, TOKENS))[None, :]
        to_first = decay_buffers.index(stage).slice(0, 1).load(gl.SliceLayout(0, STATE))
        # The whole chunk's decay is that up to its first token, times that from there on.
        state *= (to_first * decay_buffers.index(stage).slice(CHUNK, 1).load(gl.SliceLayout(0, STATE)))[None, :]

        writes = warpgroup_mma_wait(0, deps=[solving])
        score = score_buffers.index(stage).permute((1, 0))
        finishing = warpgroup_mma(_operand(writes, TOKENS), score, read_out, is_async=True)
        writing = warpgroup_mma(_operand(writes * until_end, STATE), k, state, is_async=True)
        out_buffer.store((warpgroup_mma_wait(1, deps=[finishing]) * K**-0.5).to(out.dtype.element_ty))
        gl.store(out + row * V + first_value + channels, out_buffer.load(STORED), token < end - start)
        state = warpgroup_mma_wait(0, deps=[writing])
    async_copy.wait_group(0)
    gl.store(memory + target * memory_stride + cells, state)


def delta_prefill(
    mixed: Tensor, gates: Tensor, weights: DeltaWeights, history: Tensor, memory: Tensor, state_indices: StateIndices,
    spans: list[Span], bounds: Tensor,
) -> Tensor:  # fmt: skip
    """The chunked form, for heads of 128 in bfloat16."""
    sizes = head_constants(mixed, memory)
    _, heads, _, value_size = memory.shape
    solved = solve_chunks(mixed, gates, weights, history, state_indices, spans, bounds, sizes)
    out = mixed.new_empty(len(mixed), heads * value_size)
    _hopper_scan[(value_size // _VALUES, heads, len(spans))](
        memory, *state_indices, bounds, *solved, out, memory.stride(0),
        **sizes, VALUES=_VALUES, CHUNK=CHUNK, STAGES=_STAGES, num_warps=4,
    )  # fmt: skip
    return out
