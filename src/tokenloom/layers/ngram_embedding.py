"""Qwen3.8-Flash-Next's n-gram embedding: hashed n-grams look up a table on the host, which is gated into streams."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.ops.host_rows import HOST_ROWS, HostRowsCase
from tokenloom.layers.base import Layer, Site
from tokenloom.layers.hyper_connections import StreamNorm, StreamsShape
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.layers.recurrent import History
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate

_LAYER_SEED_STEP = 10007
_LEAST_MATCH = 1e-6


@dataclass(frozen=True, kw_only=True)
class NgramShape:
    index: int  # among the layers that have such a table
    vocab_size: int
    end_token: int  # no n-gram reaches back past it
    longest: int  # n-grams have from 2 to so many tokens
    heads_per_length: int
    width: int  # of all heads' rows together
    least_rows: int  # of a head; each has a prime number of its own
    row_multiple: int
    shards: int  # in which the checkpoint keeps the table
    seed: int
    taps: int  # of the convolution, whose dilation is `longest`


class NgramEmbedding(Layer):
    """The rows of a token's n-grams. The table is cut over the attention group, so the result is a partial sum."""

    def __init__(self, site: Site, shape: NgramShape) -> None:
        super().__init__()
        heads = (shape.longest - 1) * shape.heads_per_length
        primes = (n for n in count(max(2, shape.least_rows)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        sizes = list(islice(primes, shape.index * heads, (shape.index + 1) * heads))
        *starts, used = accumulate(sizes, initial=0)
        self._shape, self._rows = shape, site.channels(used + -used % shape.row_multiple, Group.ATTENTION)
        self._sizes, self._starts, self._multipliers = (
            torch.tensor(values, device=site.device)
            for values in (sizes, [start - self._rows.own.start for start in starts], _multipliers(shape))
        )
        # Not a parameter, since it takes none of the device's memory. An empty slice still has one row, of zeros.
        size = max(1, len(self._rows)), shape.width // heads
        host = "meta" if site.device.type == "meta" else "cpu"
        self.table = torch.empty(size, dtype=site.dtype, device=host, pin_memory=site.device.type == "cuda")
        self.table[len(self._rows) :] = 0
        self.earlier_tokens = History(1, torch.int32, range(1, shape.longest))
        self._look_up = site.kernels.bind(HOST_ROWS, HostRowsCase(lookups=heads, width=size[1], dtype=site.dtype))

    def forward(self, batch: Batch) -> Tensor:
        end = self._shape.end_token  # subtracted, so that the zeros before a request's start stand for it
        earlier = self.earlier_tokens.attend(batch, (batch.token_ids.int() - end)[:, None])[..., 0]
        earlier = earlier.masked_fill((earlier == 0).cumsum(1) > 0, 0) + end
        terms = torch.cat([batch.token_ids[:, None], earlier], 1) * self._multipliers
        _, *hashes = accumulate(terms.unbind(1), torch.bitwise_xor)
        by_head = torch.stack(hashes, 1).repeat_interleave(self._shape.heads_per_length, 1)
        return self._look_up[len(by_head)](self.table, by_head % self._sizes + self._starts)

    @property
    def shard_rows(self) -> int:
        return -(-self._rows.total // self._shape.shards)

    def pieces(self, name: str) -> Iterator[Piece]:
        total, own, step = self._rows.total, self._rows.own, self.shard_rows
        for shard, first in enumerate(range(0, total, step)):
            held = range(max(first, own.start), min(first + step, own.stop))
            if held:
                rows = Slice(min(step, total - first), range(held.start - first, held.stop - first))
                target = self.table[held.start - own.start : held.stop - own.start]
                key, scale = (f"{name}.ngram_embedding.{part}" for part in (f"shard_{shard}.weight", "weight_scale"))
                yield TensorPiece(key, (rows, self.table.shape[1]), target, fp8_scale=scale)


def _multipliers(shape: NgramShape) -> list[int]:
    """An odd number for each place in an n-gram, drawn by SplitMix64, whose product with a token fits int64."""
    seed, odd_numbers, drawn = shape.seed + _LAYER_SEED_STEP * shape.index, (2**63 - 1) // shape.vocab_size // 2, []
    for draw in range(2, shape.longest + 2):  # the generator's first draw is not used
        z = (seed + draw * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ z >> shift) * factor % 2**64
        drawn.append((z ^ z >> 31) % odd_numbers * 2 + 1)
    return drawn


class NgramLayer(Layer):
    """Each stream takes the n-grams' value as far as it matches their key; a dilated convolution of that is added."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.FUSED, piecewise_safe=True, two_stages=True)

    def __init__(self, site: Site, streams: StreamsShape, shape: NgramShape) -> None:
        super().__init__()
        self._streams = (streams.streams, streams.hidden_size)
        self.ple_embedding = NgramEmbedding(site, shape)
        self.key_proj = Linear(site, shape.width, streams.width)
        self.value_proj = Linear(site, shape.width, streams.hidden_size)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(site, streams) for _ in range(3))
        self.convolution = site.parameter(shape.taps, streams.width)
        self.earlier_values = History(
            streams.width, site.dtype, range((shape.taps - 1) * shape.longest, -1, -shape.longest)
        )

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.second_stage(*self.first_stage(x, batch, norm), batch, residual)

    def first_stage(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        assert norm is None
        return x, self.ple_embedding.forward(batch)

    def second_stage(self, x: Tensor, embedded: Tensor, batch: Batch, residual: Tensor | None) -> Tensor:
        assert residual is None
        products = self.norm_key.forward(self.key_proj.forward(embedded)).mul_(self.norm_query.forward(x.clone()))
        match = products.unflatten(1, self._streams).sum(2, keepdim=True) * self._streams[1] ** -0.5
        gate = (match.abs().clamp_(min=_LEAST_MATCH).sqrt_() * match.sign()).sigmoid_()
        values = (gate * self.value_proj.forward(embedded)[:, None]).flatten(1)
        earlier = self.earlier_values.attend(batch, self.norm_conv.forward(values.clone()))
        return values.add_(F.silu(earlier.mul_(self.convolution).sum(1)))

    def pieces(self, name: str) -> Iterator[Piece]:
        target = self.convolution.T[:, None]
        yield TensorPiece(f"{name}.conv1d.weight", target.shape, target, std=0.5)
