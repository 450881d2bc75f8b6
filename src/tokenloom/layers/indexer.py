"""Indexers, which choose the cached tokens that a query of sparse attention sees. Every rank holds them whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import AttentionMetadata, PrefillMetadata
from tokenloom.kernels.cache import PagedCache
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.sparse import INDEX_SCORES, IndexCase
from tokenloom.layers.base import Site, StepSize
from tokenloom.layers.caching import CachingLayer, require_positive_sizes
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm, ZeroCentredNorm
from tokenloom.layers.rotary import rotary_rows

# Queries are scored so many at a time, since each has a score for every token of its context.
_ROWS_AT_ONCE = 256
_KEY_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexerShape:
    hidden_size: int
    heads: int
    head_size: int
    budget: int  # tokens that a query may choose
    block: int = 1  # consecutive tokens that are chosen together


def row_pieces(tokens: int) -> Iterator[slice]:
    return (slice(first, first + _ROWS_AT_ONCE) for first in range(0, tokens, _ROWS_AT_ONCE))


class Indexer(CachingLayer):
    """Caches a short key for each token, and picks each query's best blocks. Its attention layer calls `choose`."""

    def __init__(self, site: Site, shape: IndexerShape, table: Tensor, entry_shape: tuple[int, ...]) -> None:
        super().__init__()
        require_positive_sizes(shape, "indexer")
        if table.shape[2] > shape.head_size:
            raise ModelError(f"The indexer's heads of {shape.head_size} are narrower than their rotary part.")
        self.shape, self._table = shape, table
        self.declared_cache = PagedCache(entry_shape, site.dtype)
        self._case = IndexCase(
            heads=shape.heads, head_size=shape.head_size, block=shape.block, page_size=site.page_size, dtype=site.dtype
        )
        self._scores = site.kernels.bind(INDEX_SCORES, self._case)

    def choose(self, projected: Tensor, metadata: AttentionMetadata) -> Tensor | None:
        """Caches these tokens' keys. Returns their best blocks, [tokens, chosen] int32, with negatives last for none;
        or None for a prefill whose contexts all fit the budget, so that dense attention gives the same."""
        q, weights, keys = self._prepare(projected, metadata)
        shape, context = self.shape, metadata.block_table.shape[1] * metadata.page_size  # the same in every replay
        if isinstance(metadata, PrefillMetadata):
            context = max(span.first_position + span.length for span in metadata.spans)
            if context <= shape.budget:
                return None
        blocks, chosen = max(1, context // shape.block), []
        for rows in row_pieces(len(q)):
            some = AttentionMetadata(
                metadata.positions[rows], metadata.slots[rows], metadata.block_table, metadata.page_size, None
            )
            own_weights = None if weights is None else weights[rows]
            scores = self._scores[len(some.positions)](q[rows], own_weights, keys, some, blocks, shape.block)
            best = scores.topk(min(shape.budget // shape.block, blocks))
            chosen.append(best.indices.int().masked_fill_(best.values == -torch.inf, -1))
        return torch.cat(chosen)

    def _prepare(self, projected: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor | None, Tensor]:
        """Writes the cache, and returns the queries, the heads' weights and the cache's keys."""
        raise NotImplementedError

    def _rotated(self, x: Tensor, positions: Tensor, interleaved: bool = False) -> Tensor:
        """Rotary on the first channels of x [tokens, heads, head size]."""
        turning, still = x.tensor_split([self._table.shape[2]], 2)
        if interleaved:
            turning = torch.cat([turning[..., 0::2], turning[..., 1::2]], 2)
        cos, sin = rotary_rows(self._table, positions).chunk(2, 1)
        turned = (turning * cos).addcmul_(turning.roll(turning.shape[2] // 2, 2), sin)
        return torch.cat([turned.to(x.dtype), still], 2)

    def cost(self, work: StepSize) -> Cost:
        return INDEX_SCORES.cost(replace(self._case, tokens=work.rows, requests=work.requests, past=work.past))


class LightningIndexer(Indexer):
    """DeepSeek-V3.2's and GLM-5's: it chooses single tokens, with queries from MLA's query latent."""

    def __init__(self, site: Site, shape: IndexerShape, table: Tensor, q_lora_rank: int, interleaved: bool) -> None:
        super().__init__(site, shape, table, (shape.head_size,))
        self._interleaved = interleaved
        self.wq_b = Linear(site, q_lora_rank, shape.heads * shape.head_size)
        self.wk = Linear(site, shape.hidden_size, shape.head_size)
        self.weights_proj = Linear(site, shape.hidden_size, shape.heads, quantize=False)
        self.k_norm = nn.ParameterDict({name: site.parameter(shape.head_size) for name in ("weight", "bias")})

    def project(self, x: Tensor, norm: RMSNorm | None, q_latent: Tensor, q_norm: RMSNorm | None) -> Tensor:
        """The queries, the key and the heads' weights, side by side. The scores' constant factors choose nothing."""
        key = F.layer_norm(
            self.wk.forward(x, norm), [self.shape.head_size], self.k_norm["weight"], self.k_norm["bias"], _KEY_NORM_EPS
        )
        return torch.cat([self.wq_b.forward(q_latent, q_norm), key, self.weights_proj.forward(x, norm)], 1)

    def _prepare(self, projected: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor | None, Tensor]:
        heads, weights = projected.tensor_split([-self.shape.heads], 1)
        rotated = self._rotated(heads.unflatten(1, (-1, self.shape.head_size)), metadata.positions, self._interleaved)
        self.cache.index_copy_(0, metadata.slot_mapping, rotated[:, -1])
        return rotated[:, :-1], weights, self.cache


class BlockIndexer(Indexer):
    """Qwen4's: it chooses blocks, each by the mean of its tokens' keys.

    A token's entry holds its own key, and the key of the block that would end with it.
    """

    def __init__(self, site: Site, shape: IndexerShape, table: Tensor, eps: float) -> None:
        super().__init__(site, shape, table, (2, shape.head_size))
        self.index_qk_proj = Linear(site, shape.hidden_size, (shape.heads + 1) * shape.head_size)
        self.q_layernorm, self.k_layernorm = (ZeroCentredNorm(site, shape.head_size, eps) for _ in range(2))

    def _prepare(self, projected: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor | None, Tensor]:
        size, (own_keys, block_keys) = self.shape.head_size, self.cache.unbind(1)
        q, key = projected.tensor_split([-size], 1)
        own_keys.index_copy_(0, metadata.slot_mapping, key)
        members = (metadata.positions[:, None] - torch.arange(self.shape.block, device=q.device)).clamp_(min=0)
        mean = own_keys[metadata.locate(metadata.slots[:, None], members)].mean(1)
        of_tokens, of_blocks = metadata.rotary_rows, members[:, -1]
        if metadata.multi_axis is not None and metadata.multi_axis.of_blocks is not None:
            of_tokens, of_blocks = metadata.multi_axis.of_tokens, metadata.multi_axis.of_blocks
        elif metadata.rotary_positions is not None:
            of_blocks = (of_tokens - (self.shape.block - 1)).clamp_(min=0)
        block_key = self._rotated(self.k_layernorm.forward(mean)[:, None], of_blocks)
        block_keys.index_copy_(0, metadata.slot_mapping, block_key[:, 0])
        q = self.q_layernorm.forward(q.reshape(-1, size)).view(len(q), -1, size)
        return self._rotated(q, of_tokens), None, block_keys
