"""A rank's part of a checkpoint's matrix, read and repacked into the device format that the rank keeps it in."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Format, Matrix, dequantize, quantize
from tokenloom.quant.scheme import Scheme
from tokenloom.quant.source import TensorSource

_MATRICES_AT_ONCE = 8  # of a stack; quantising takes float32 copies


def fit_format(
    format: Format | None, row_edges: Sequence[int], column_edges: Sequence[int], column_ends: Sequence[int]
) -> Format | None:
    """The format for parts that begin at those rows and columns of their matrices, or of the one they are joined in.

    Where an edge falls inside a block, as a cut between heads may, smaller blocks repeat its scale. Packed values
    cannot be cut just anywhere: if such a part begins or ends amiss, the result is None, and it is kept dequantised.
    """
    if format is None:
        return None
    if any(edge % format.column_step for edge in (*column_edges, *column_ends)):
        return None
    columns = format.block_columns and math.gcd(format.block_columns, *column_edges)
    return replace(format, block_rows=math.gcd(format.block_rows, *row_edges), block_columns=columns)


def row_range(matrix: Matrix, first: int, count: int) -> Matrix:
    """A view of some rows, the first of which is on a block edge."""
    values = matrix.values.narrow(-2, first, count)
    if matrix.format is None:
        return Matrix(values)
    blocks = Slice(matrix.values.shape[-2], range(first, first + count)).blocks(matrix.format.block_rows)
    return matrix.map(lambda part: values if part is matrix.values else part[..., blocks.index, :])


def copy_matrix(target: Matrix, part: Matrix) -> None:
    """Into the target's first rows and columns. Both have the same format."""
    for into, source in zip(target.tensors.values(), part.tensors.values(), strict=True):
        (into if into.shape == source.shape else into[..., : source.shape[-2], : source.shape[-1]]).copy_(source)


def read_matrix(
    source: TensorSource,
    scheme: Scheme | None,
    name: str,
    dimensions: Sequence[Slice],
    format: Format | None,
    dtype: torch.dtype,
    *,
    transposed: bool = False,
) -> Matrix:
    """A slice of a matrix or of a stack of them, in `format` or else in `dtype`, however the source stores it.

    With `transposed`, the unquantised tensor is [..., columns, rows].
    """
    *stack, rows, columns = dimensions
    encoding = None if scheme is None else scheme.stored(name, source)
    if encoding is not None:
        outer = _on_block_edges(rows, columns, encoding.format)
        read = encoding.read_transposed if transposed else encoding.read
        return _crop(read(source, name, *stack, *outer), outer, rows, columns, format, dtype)

    def read_plain(rows: Slice, columns: Slice) -> Tensor:
        plain = source.read(
            name, *stack, *((columns, rows) if transposed else (rows, columns)), std=columns.total**-0.5
        )
        return plain.mT if transposed else plain

    if format is None:
        return Matrix(read_plain(rows, columns))
    # A block's scale comes from all of the block, so that every layout runs the same model.
    whole = (scheme.format_of(name, None) if scheme is not None and scheme.at_load else None) or format
    outer = _on_block_edges(rows, columns if whole.block_columns else Slice.whole(columns.total), whole)
    return _crop(_quantize(read_plain(*outer), whole), outer, rows, columns, format, dtype)


def _on_block_edges(rows: Slice, columns: Slice, format: Format) -> tuple[Slice, Slice]:
    return rows.widened(format.block_rows), columns.widened(math.lcm(format.block_columns or 1, format.column_step))


def _quantize(plain: Tensor, format: Format) -> Matrix:
    if plain.ndim == 2:
        return quantize(plain, format)
    runs = [quantize(run, format) for run in plain.split(_MATRICES_AT_ONCE)]
    joined = {field: torch.cat([getattr(run, field) for run in runs]) for field in runs[0].tensors}
    return runs[0]._replace(**joined)  # type: ignore[arg-type]


def _crop(
    matrix: Matrix, held: tuple[Slice, Slice], rows: Slice, columns: Slice, format: Format | None, dtype: torch.dtype
) -> Matrix:
    """Those rows and columns of a matrix that holds more, in a format whose blocks divide its own."""
    assert matrix.format is not None and matrix.scales is not None
    if (held, matrix.format) == ((rows, columns), format):
        return matrix
    rows, columns = (
        part.shifted(-outer.own.start, len(outer)) for part, outer in zip((rows, columns), held, strict=True)
    )
    if format is None:
        return Matrix(dequantize(matrix, dtype)[..., rows.index, columns.index])
    stored, kept = matrix.format, format

    def regroup(of_blocks: Tensor) -> Tensor:
        of_blocks = _regroup(of_blocks.mT, rows, stored.block_rows, kept.block_rows).mT
        return _regroup(of_blocks, columns, stored.block_columns, kept.block_columns)

    return Matrix(
        matrix.values[..., rows.index, columns.blocks(format.values_per_byte).index],
        regroup(matrix.scales),
        format,
        None if matrix.zeros is None else regroup(matrix.zeros),
        None if matrix.row_scales is None else matrix.row_scales[..., rows.index, :],
    )


def _regroup(scales: Tensor, part: Slice, block: int | None, smaller: int | None) -> Tensor:
    """Along the last dimension: from a scale for each block, to one for each smaller block of the part."""
    if block is None or smaller is None:
        return scales
    repeated = scales[..., None].expand(*scales.shape, block // smaller).flatten(-2)
    return repeated[..., part.blocks(smaller).index]
