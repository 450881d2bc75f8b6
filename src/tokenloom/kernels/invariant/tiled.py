"""Products with a weight matrix on a CPU, at nearly the library's speed.

A BLAS library picks its kernel, its blocking and its threads by the shape, so here it sees only a few fixed shapes:
tokens are padded to tiles. A probe shows which tiles sum a token's product in the same order, at every place in them.
If none does, each token gets a call of its own.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

_TILES = (1, 2, 4, 8, 16, 32, 64, 128)  # tokens
_USUAL_TILE = 16  # the others must agree with this one
_BLOCK_ELEMENTS = 2**22  # of the weight at a time, which bounds the probe's memory too
_ALIGNMENT = 64  # bytes; libraries take other paths for data that is not aligned
_PROBES = 2


def tiled_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, columns] @ weight.T."""
    out = x.new_zeros(len(x), len(weight))
    if not x.numel() * len(weight):
        return out
    rows = max(_ALIGNMENT, _BLOCK_ELEMENTS // x.shape[1] // _ALIGNMENT * _ALIGNMENT)
    for block, columns in zip(weight.split(rows), out.split(rows, 1), strict=True):
        if block.data_ptr() % _ALIGNMENT or not block.is_contiguous():
            block = block.clone(memory_format=torch.contiguous_format)
        sizes = agreeing_tiles(*block.shape, x.dtype, torch.get_num_threads())
        first = 0
        while first < len(x):
            size = _next_tile(sizes, len(x) - first)
            tokens = x[first : first + size]
            tile = x.new_zeros(size, x.shape[1])
            tile[: len(tokens)] = tokens
            columns[first : first + size] = _product(tile, block)[: len(tokens)]
            first += size
    return out


def _next_tile(sizes: tuple[int, ...], tokens: int) -> int:
    """The largest that is more than half full, or else the smallest."""
    return max((size for size in sizes if size < 2 * tokens), default=sizes[0])


def _product(tile: Tensor, weight: Tensor) -> Tensor:
    if tile.dtype == torch.float32 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise.default(tile, weight, None, "none", [], "")  # see `onednn_linear`
    return F.linear(tile, weight)


@functools.cache
def agreeing_tiles(rows: int, columns: int, dtype: torch.dtype, threads: int) -> tuple[int, ...]:
    """The tile sizes that give a token the same bits. `threads`, the library's current count, is part of the key."""
    sizes = list(_TILES)
    for seed in range(_PROBES):
        token, weight = _cancelling_terms(rows, columns, dtype, seed)
        results = {size: _product(token.repeat(size, 1), weight) for size in sizes}
        expected = results[_USUAL_TILE][0]
        sizes = [size for size, result in results.items() if (result == expected).all()]
        if _USUAL_TILE not in sizes:
            return (1,)
    return tuple(sizes)


def _cancelling_terms(rows: int, columns: int, dtype: torch.dtype, seed: int) -> tuple[Tensor, Tensor]:
    """A token and a weight whose product is zero. What is left is rounding, so another order shows even in 16 bits."""
    generator, pairs = torch.Generator().manual_seed(seed), columns // 2
    magnitudes = torch.empty(rows + 1, pairs, dtype=torch.float32).uniform_(0, 8, generator=generator)
    values = magnitudes.exp2_().to(dtype)
    token, weight = values[:1].repeat(1, 2), torch.cat([values[1:], -values[1:]], 1)
    if columns % 2:  # the first term gives half of itself to the odd one
        token = torch.cat([token, token[:, :1] if pairs else token.new_ones(1, 1)], 1)
        weight = torch.cat([weight, weight[:, :1].div_(2) if pairs else weight.new_ones(rows, 1)], 1)
    order = torch.randperm(columns, generator=generator)
    return token.index_select(1, order), weight.index_select(1, order)
