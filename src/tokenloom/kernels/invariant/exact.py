"""Sums that have the same bits in any order, because nothing in them is rounded.

The operands are first rounded to a grid, each row by its own size, so that every partial sum is a whole number of at
most 53 bits. A library may then add them up in float64 however it likes, and zeros for padding change nothing.
The grids are about as fine as float32.
"""

import torch
from torch import Tensor

_EXPONENT_BITS = 0x7FF << 52
_LEAST_SCALE = 2.0**-200
_SUMMED_BITS = 32  # of each term of a plain sum, which leaves room for 2**21 keys
_VALUE_BITS = 24
_WEIGHT_BITS = 28  # of all of a query's weights together
_SCORES_AT_ONCE = 2**17
_LEAST_QUERIES_AT_ONCE = 16


def _power_of_two_above(x: Tensor) -> Tensor:
    return (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64) * 2


def _on_grid(x: Tensor, scale: Tensor | float, bits: int) -> Tensor:
    """Rounds float64 values below `scale`, a power of two, to multiples of scale / 2**bits."""
    shift = scale * (1.5 * 2.0 ** (52 - bits))
    return (x + shift).sub_(shift)


def _row_scales(x: Tensor) -> Tensor:
    return _power_of_two_above(x.abs().amax(-1, keepdim=True).double())


def _factor(x: Tensor) -> Tensor:
    """Rows whose products with each other are exact."""
    return _on_grid(x.double(), _row_scales(x), (53 - (x.shape[-1] - 1).bit_length()) // 2)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. An element of the result depends only on its row of a and its column of b."""
    if not a.shape[-1]:
        return a @ b
    return (_factor(a) @ _factor(b.mT).mT).to(a.dtype)


def exact_attention(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention of q [batch, heads, queries, size] over [batch, kv heads, context, size].

    `mask` is boolean, or is added to the scores. A query's result depends only on the keys and values that it sees.
    """
    (batch, heads, queries, _), (_, kv_heads, context, _) = q.shape, keys.shape
    out = q.new_empty(batch, heads, queries, values.shape[-1])
    q, keys, value_scales = _factor(q), _factor(keys), _row_scales(values).clamp_(min=_LEAST_SCALE)
    # A value's scale goes into its weight: a grid for all values would depend on those that the query cannot see.
    values = _on_grid(values / value_scales, 1.0, _VALUE_BITS)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    at_once = max(_LEAST_QUERIES_AT_ONCE, _SCORES_AT_ONCE // (batch * heads * context))
    for first in range(0, queries, at_once):
        rows, seen, bias = slice(first, first + at_once), slice(None), None
        if mask is not None:
            bias = mask.expand(*mask.shape[:-2], queries, context)[..., rows, :]
            seen = _visible_keys(bias) if queries > at_once else seen
        scores = (q[:, :, rows].reshape(batch, kv_heads, -1, q.shape[-1]) @ keys[:, :, seen].mT).mul_(scale)
        if bias is not None:
            scores.view(batch, heads, -1, scores.shape[-1]).add_(bias[..., seen])
        averaged = _softmax_average(scores, values[:, :, seen], value_scales[:, :, seen].mT)
        out[:, :, rows] = averaged.view(batch, heads, -1, averaged.shape[-1])
    return out


def _visible_keys(bias: Tensor) -> slice:
    visible = (bias > -torch.inf).flatten(0, -2).any(0).nonzero()
    return slice(int(visible[0]), int(visible[-1]) + 1)


def _softmax_average(scores: Tensor, values: Tensor, value_scales: Tensor) -> Tensor:
    masses = _on_grid(scores.sub_(scores.amax(-1, keepdim=True)).exp_(), 1.0, _SUMMED_BITS)
    total = masses.sum(-1, keepdim=True)
    weights = masses.mul_(value_scales)
    # A grid that goes by the weights' sum keeps the product exact, however long the context is.
    largest = _power_of_two_above(weights.amax(-1, keepdim=True))
    summed = _on_grid(weights, largest, _SUMMED_BITS).sum(-1, keepdim=True)
    return (_on_grid(weights, _power_of_two_above(summed), _WEIGHT_BITS) @ values).div_(total)
