"""A rank's slices of a checkpoint's matrices, allocated and read in the format that it keeps them in."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.matrix import Format, Matrix, dequantize, quantize
from tokenloom.layers.base import Site, Slice, Weights


def is_quantized(site: Site, weights: Weights | None, module: str, tensor: str) -> bool:
    """A quantised checkpoint has the last word, since configs leave out some of what they do not convert."""
    quantization = site.quantization
    if quantization is None:
        return False
    if weights is not None and not quantization.at_load and tensor in weights:
        return weights.header(tensor).is_quantized
    return not quantization.ignores(module)


def fit_blocks(format: Format, row_edges: Sequence[int], column_edges: Sequence[int]) -> Format:
    """Where a cut or a seam falls inside a block, as one between heads may, smaller blocks repeat its scale."""
    columns = format.block_columns and math.gcd(format.block_columns, *column_edges)
    return replace(format, block_rows=math.gcd(format.block_rows, *row_edges), block_columns=columns)


def allocate(site: Site, format: Format | None, *shape: int) -> tuple[nn.Parameter, nn.Parameter | None]:
    """The values and the scales of a matrix, or of a stack of them."""
    if format is None:
        return site.parameter(*shape), None
    *stack, rows, columns = shape
    values = site.parameter(*stack, rows, columns // format.values_per_byte, dtype=format.dtype)
    return values, site.parameter(*stack, *format.scales_shape(rows, columns), dtype=format.scale_dtype)


def place(target: Matrix, first_row: int, part: Matrix) -> None:
    """Copies `part` into the target's rows from `first_row` on, and its first columns."""
    block_rows = target.format.block_rows if target.format else 1
    for into, source, first in zip(target[:2], part[:2], (first_row, first_row // block_rows), strict=True):
        if isinstance(into, Tensor) and isinstance(source, Tensor) and source.numel():
            into[..., first : first + source.shape[-2], : source.shape[-1]] = source


def read_matrix(site: Site, weights: Weights, name: str, format: Format | None, *dimensions: Slice) -> Matrix:
    """A slice of a matrix or of a stack of them, in `format`, whatever format the checkpoint has it in."""
    *stack, rows, columns = dimensions
    stored = site.quantization
    if stored and not stored.at_load and name in weights and weights.header(name).is_quantized:
        kept = format or fit_blocks(stored.format, [rows.own.start], [columns.own.start])
        values = weights.read_quantized(name, kept.dtype, *dimensions)
        matrix = Matrix(values, _read_scales(weights, name, stored.format, kept, dimensions), kept)
        return matrix if format else Matrix(dequantize(matrix, site.dtype))
    # A row's scale comes from all of the row, so that every layout runs the same model.
    read = Slice.whole(columns.total) if format and not format.block_columns else columns
    plain = weights.read(name, *stack, rows, read, std=columns.total**-0.5)
    return narrow(plain, format, slice(None) if read is columns else slice(columns.own.start, columns.own.stop))


def narrow(plain: Tensor, format: Format | None, columns: slice) -> Matrix:
    """Quantises, a few matrices of a stack at a time, and keeps some columns."""
    if format is None:
        return Matrix(plain[..., columns])
    pieces = [plain] if plain.ndim == 2 else plain.split(8)
    values, scales, _ = zip(*(quantize(piece, format) for piece in pieces), strict=True)
    return Matrix(torch.cat(values)[..., columns], torch.cat(scales), format)


def _read_scales(weights: Weights, name: str, stored: Format, kept: Format, dimensions: Sequence[Slice]) -> Tensor:
    *stack, rows, columns = dimensions
    # Despite its name, weight_scale_inv multiplies too.
    source = next((name + end for end in ("_scale_inv", "_scale") if name + end in weights), None)
    if source is None:
        raise ModelError(f"{name} is quantised, but the checkpoint has neither {name}_scale nor {name}_scale_inv.")
    shape = weights.header(source).shape
    wanted = [*(part.total for part in stack), *stored.scales_shape(rows.total, columns.total)]
    scales = weights.read(source, *shape).float()
    if scales.numel() == math.prod(wanted[:-2]):
        scales = scales.view(*wanted[:-2], 1, 1).expand(wanted)
    elif shape not in (wanted, wanted[:-1] if wanted[-1] == 1 else wanted):
        raise ModelError(f"{source} has the shape {shape}, and {stored} scales call for {wanted}.")
    scales = scales.reshape(wanted)[tuple(slice(part.own.start, part.own.stop) for part in stack)]
    scales = scales[..., [row // stored.block_rows for row in rows.own[:: kept.block_rows]], :]
    if stored.block_columns is None:
        return scales
    return scales[..., [column // stored.block_columns for column in columns.own[:: kept.block_columns]]]
