"""4-bit weights, dequantised straight into the registers that wgmma reads.

Four threads share a row, and wgmma wants each to hold two of every eight columns. int4 and NVFP4 are packed so. Of
MXFP4 a thread takes a whole block of 32 instead: a product does not care in which order its columns come, so
`sort_inputs` puts the activations into the order in which the threads produce the weights.

Tensors here are [rows, 4 threads]. Of each 128 columns, thread t loads the scales of block t. They do not pass through
the ring, since TMA cannot take their strides: they are prefetched to L2 with the weights, and loaded a step ahead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tokenloom.kernels.gpu.four_bits import e2m1_plane, int4_plane, nvfp4_factors
from tokenloom.kernels.gpu.hopper_gemm.work import Operands, Part, weight_rows
from tokenloom.kernels.gpu.launch import prefetch_sectors
from tokenloom.kernels.gpu.pairs import both_halves, halves

# An e2m1 value's bits, as a bfloat16's sign, low exponent bits and top mantissa bit, are 2^126 times too small. One
# product makes up for that and applies MXFP4's scale, all but 2^HEADROOM, which keeps the factor finite.
HEADROOM = gl.constexpr(32)
_SECTOR = gl.constexpr(32)  # bytes


@gluon.constexpr_function
def _layout(rows: int, columns: int, thread_stride: int) -> gl.DistributedLinearLayout:
    """A thread has the rows of its accumulators, and each column that agrees with its place among the four."""
    of_threads, powers = (thread_stride, 2 * thread_stride), [1 << bit for bit in range(9)]
    own_columns = [[0, column] for column in powers if column < columns and column not in of_threads]
    return gl.DistributedLinearLayout(
        reg_bases=[*own_columns, [8, 0], *([row, 0] for row in powers if 64 <= row < rows)],
        lane_bases=[*([0, column] for column in of_threads), [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[rows, columns],
    )


@gluon.jit
def _scale_index(
    operands: Operands, part: Part, places: gl.tensor, column: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """The index of the group's first scale, and from there of those of the column. NVFP4's two of a block are one."""
    COVERED: gl.constexpr = max(32, BLOCK_COLUMNS)
    rows, height = weight_rows(places, operands.width, GATED), operands.width * (2 if GATED else 1)
    across, block = gl.cdiv(operands.depth, COVERED), gl.minimum(column, operands.depth - 1).to(gl.uint32) // COVERED
    at = block.to(gl.int32) * height + rows if FORMAT == "int4" else rows * across + block.to(gl.int32)
    return part.group.to(gl.int64) * height * across, at


@gluon.jit
def prefetch_scales(
    operands: Operands, part: Part, step: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
) -> None:  # fmt: skip
    """For one warp."""
    if FORMAT == "int4":  # column-major, so eight rows' scales lie together
        LANES: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [1, 1], [0, 1])
        COVERED: gl.constexpr = BLOCK_COLUMNS & -BLOCK_COLUMNS if BLOCK_COLUMNS % COLUMNS else COLUMNS
        places = part.row_tile * ROWS + 8 * gl.arange(0, ROWS // 8, gl.SliceLayout(1, LANES))[:, None]
        columns = step * COLUMNS + COVERED * gl.arange(0, COLUMNS // COVERED, gl.SliceLayout(0, LANES))[None, :]
        first, at = _scale_index(operands, part, places, columns, FORMAT, BLOCK_COLUMNS, GATED)
        prefetch_sectors(operands.scales + first + at)
        if operands.zeros is not None:
            prefetch_sectors(operands.zeros + first + at)
    else:  # row-major, so a sector serves several steps, and the first step needs the next one too
        STEPS: gl.constexpr = _SECTOR * BLOCK_COLUMNS // COLUMNS
        done = step - part.first_step
        if done % STEPS == 0:
            places = part.row_tile * ROWS + gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [1], [0]))
            for ahead in range(gl.minimum(done, 1), 2):
                column = (step + ahead * STEPS) * COLUMNS
                first, at = _scale_index(operands, part, places, column, FORMAT, BLOCK_COLUMNS, GATED)
                prefetch_sectors(operands.scales + first + at)


@gluon.jit
def load_scales(
    operands: Operands, part: Part, place: gl.tensor, step: gl.tensor,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, GATED: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """For each 128 columns of the step, the scales and the zero points; without those, the scales again."""
    LAYOUT: gl.constexpr = _layout(ROWS, 4, 1)
    places = place + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    block = gl.arange(0, 4, gl.SliceLayout(0, LAYOUT))[None, :]
    loaded = ()  # type: tuple[tuple[gl.tensor, gl.tensor], ...]
    for start in gl.static_range(0, COLUMNS, 128):
        column = step * COLUMNS + start + (32 if BLOCK_COLUMNS % 128 else 0) * block
        first, at = _scale_index(operands, part, places, column, FORMAT, BLOCK_COLUMNS, GATED)
        scales = gl.load(operands.scales + first + at)
        loaded += ((scales, scales if operands.zeros is None else gl.load(operands.zeros + first + at)),)
    return loaded


@gluon.jit
def _unstack(words: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """[rows, 4, n] as n tensors."""
    if words.shape[2] == 1:
        return (gl.convert_layout(gl.reshape(words, (words.shape[0], 4)), LAYOUT, assert_trivial=True),)
    else:
        halved = gl.reshape(words, (words.shape[0], 4, 2, words.shape[2] // 2))
        first, second = gl.split(gl.permute(halved, (0, 1, 3, 2)))
        return _unstack(first, LAYOUT) + _unstack(second, LAYOUT)


@gluon.jit
def load_words(weights: gl.shared_memory_descriptor, FORMAT: gl.constexpr) -> gl.tuple:
    """For each 32 columns of wgmma's operand, the words that hold them."""
    ROWS: gl.constexpr = weights.shape[0]
    WORDS: gl.constexpr = weights.shape[1]
    words = gl.reshape(weights.load(_layout(ROWS, WORDS, 4 if FORMAT == "mxfp4" else 1)), (ROWS, WORDS // 16, 4, 4))
    by_thread = gl.permute(words, (0, 2, 1, 3) if FORMAT == "mxfp4" else (0, 3, 1, 2))
    return _unstack(gl.reshape(by_thread, (ROWS, 4, WORDS // 4)), _layout(ROWS, 4, 1))


@gluon.jit
def _of_thread(x: gl.tensor, THREAD: gl.constexpr) -> gl.tensor:
    """What that thread of each four holds."""
    CODE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    return gl.inline_asm_elementwise(CODE, "=r,r,r", [x, THREAD], gl.int32, False, 1)


@gluon.jit
def _dequantize_block(
    words: gl.tensor, scales: gl.tensor, zeros: gl.tensor, BLOCK: gl.constexpr,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, DTYPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """[rows, 4, 2, 2, 2]: a pair, and the low and the high bit of its plane."""
    if FORMAT == "mxfp4":
        factors = (gl.minimum(scales.to(gl.int32), 128 + HEADROOM) + (126 - HEADROOM)) * 0x00800080
    elif FORMAT == "nvfp4":
        factors = _of_thread(nvfp4_factors(scales, DTYPE), BLOCK)
    elif BLOCK_COLUMNS % 128:
        both = scales.to(gl.uint16, bitcast=True).to(gl.int32) | (0 if zeros is None else zeros.to(gl.int32) << 16)
        both = _of_thread(both, BLOCK)
        scales = both.to(gl.int16).to(DTYPE, bitcast=True)
        if zeros is not None:
            zeros = both >> 16
    planes = ()  # type: tuple[gl.tensor, ...]
    for plane in gl.static_range(4):
        if FORMAT == "int4":
            pairs = int4_plane(words, scales, zeros, plane)
        else:
            pairs = e2m1_plane(words, both_halves(factors, plane >= 2) if FORMAT == "nvfp4" else factors, plane, DTYPE)
        low, high = halves(pairs, DTYPE)
        planes += (gl.join(low, high),)
    return gl.join(gl.join(planes[0], planes[1]), gl.join(planes[2], planes[3]))


@gluon.jit
def dequantize(
    words: gl.tuple, scales: gl.tuple, START: gl.constexpr, HAS_ZEROS: gl.constexpr,
    FORMAT: gl.constexpr, BLOCK_COLUMNS: gl.constexpr, DTYPE: gl.constexpr, LAYOUT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """wgmma's operand [rows, 64], of a step's columns from START. It is too small by `gain_of`, or by the headroom."""
    scale, zero = scales[START // 128]
    blocks = ()  # type: tuple[gl.tensor, ...]
    for at in gl.static_range(START // 32, START // 32 + 2):
        blocks += (
            _dequantize_block(words[at], scale, zero if HAS_ZEROS else None, at % 4, FORMAT, BLOCK_COLUMNS, DTYPE),
        )
    tile = gl.permute(gl.join(blocks[0], blocks[1]), (0, 5, 4, 3, 1, 2))
    return gl.convert_layout(gl.reshape(tile, (tile.shape[0], 64)), LAYOUT, assert_trivial=True)
