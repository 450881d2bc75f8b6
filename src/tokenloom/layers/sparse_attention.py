"""Sparse attention layers, in which a query sees only the cached tokens that an indexer chose for it."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import AttentionMetadata, Batch, DecodeMetadata, PrefillMetadata
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.latent import ABSORBED_ATTENTION
from tokenloom.kernels.ops.sparse import SPARSE_ATTENTION, SparseCase
from tokenloom.layers.attention import Attention, AttentionShape, attention_spec, gate_in_queries
from tokenloom.layers.base import Site, StepSize
from tokenloom.layers.caching import phases_of
from tokenloom.layers.indexer import BlockIndexer, IndexerShape, LightningIndexer, row_pieces
from tokenloom.layers.latent_attention import LatentAttention, LatentShape
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.paged_attention import PagedAttention


class SparseLatentAttention(LatentAttention):
    """DeepSeek sparse attention (DSA). Without `has_indexer`, it takes the choice of the last layer that had one."""

    spec = attention_spec()

    def __init__(
        self, site: Site, shape: LatentShape, index: IndexerShape, *, has_indexer: bool, interleaved_index: bool
    ) -> None:
        super().__init__(site, shape)
        if shape.q_lora_rank is None:
            raise ModelError("Sparse attention needs q_lora_rank, since its indexer reads the query latent.")
        self._budget = index.budget
        self.indexer = (
            LightningIndexer(site, index, self._table, shape.q_lora_rank, interleaved_index) if has_indexer else None
        )
        self._over_chosen = site.kernels.bind(ABSORBED_ATTENTION, replace(self._case, page_size=1))

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        assert self.q_b_proj is not None
        q_latent, latents = self.in_proj.forward(x, norm).tensor_split([-self._entry_size], 1)
        projected = [self.q_b_proj.forward(q_latent, self.q_a_layernorm), latents]
        if self.indexer is not None:
            projected.append(self.indexer.project(x, norm, q_latent, self.q_a_layernorm))
        return self.o_proj.forward(self.attend(batch, *projected).flatten(1), residual=residual)

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        outputs = []
        for rows, groups in phases_of(batch):
            metadata = groups[self.cache_group]
            choice = (LightningIndexer, type(metadata))
            if self.indexer is not None:
                batch.shared[choice] = self.indexer.choose(projected[2][rows], groups[self.indexer.cache_group])
            q, q_rotary = self._cache_latents(projected[0][rows], projected[1][rows], metadata)
            if batch.shared[choice] is None:
                assert isinstance(metadata, PrefillMetadata)
                outputs.append(self._prefill(q, q_rotary, metadata))
            else:
                for some in row_pieces(len(q)):
                    chosen = _as_requests(metadata, some, batch.shared[choice])
                    outputs.append(self._attend_to_chosen(q[some], q_rotary[some], chosen, metadata.slots[some]))
        return outputs

    def _attend_to_chosen(self, q: Tensor, q_rotary: Tensor, chosen: DecodeMetadata, request_slots: Tensor) -> Tensor:
        # Under dependent launch the kernel may read its block table early. This copy, a plain launch, waits for it.
        return self._attend_absorbed(q.clone(), q_rotary, chosen, self._over_chosen, request_slots)

    def cost(self, work: StepSize) -> Cost:
        return super().cost(replace(work, past=min(work.past, self._budget)))


def _as_requests(metadata: AttentionMetadata, rows: slice, chosen: Tensor) -> DecodeMetadata:
    """Each row as a request of its own, whose context is its chosen tokens, in pages of one token."""
    locations = metadata.locate(metadata.slots[rows, None], chosen[rows].clamp(min=0)).int()
    last = metadata.positions[rows].clamp(max=chosen.shape[1] - 1)
    return DecodeMetadata(last, torch.arange(len(last), dtype=torch.int32, device=last.device), locations, 1, None)


class BlockSparseAttention(Attention):
    """Qwen sparse attention (QSA): gated attention over the chosen blocks, and the block that is not yet complete."""

    spec = attention_spec()

    def __init__(self, site: Site, shape: AttentionShape, index: IndexerShape) -> None:
        super().__init__(site, shape, gate_in_queries)
        assert shape.qk_norm_eps is not None
        self.indexer = BlockIndexer(site, index, self.attn.rotation.table, shape.qk_norm_eps)
        self.attn = _BlockSparseCore(site, self.attn, shape.softmax_scale, self.indexer)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        attn_output = self._attend(self.qkv_proj.forward(x, norm), batch, self.indexer.index_qk_proj.forward(x, norm))
        return self.o_proj.forward(attn_output, residual=residual)


class _BlockSparseCore(PagedAttention):
    def __init__(self, site: Site, dense: PagedAttention, scale: float, indexer: BlockIndexer) -> None:
        case, index = dense.case, indexer.shape
        super().__init__(site, case, dense.rotation, scale)
        self._scale, self._indexer = scale, (indexer,)  # in a tuple, since it has its name in the layer
        sparse = SparseCase(
            heads=case.heads,
            kv_heads=case.kv_heads,
            head_size=case.head_size,
            chosen=index.budget + index.block - 1,
            dtype=case.dtype,
            cache_dtype=case.cache_dtype,
        )
        self._sparse = site.kernels.bind(SPARSE_ATTENTION, sparse)

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        (qkv, index_qk), [indexer], outputs = projected, self._indexer, []
        for rows, groups in phases_of(batch):
            metadata = groups[self.cache_group]
            tokens = len(metadata.positions)
            q = self._rotate_and_cache(qkv[rows], metadata, self.rotation)
            chosen = indexer.choose(index_qk[rows], groups[indexer.cache_group])
            if chosen is None:
                outputs.append(self._prefill[tokens](q, self.cache, metadata, *self._scores))
                continue
            for some in row_pieces(tokens):
                locations = _block_locations(metadata, some, chosen[some], indexer.shape.block)
                outputs.append(self._sparse[len(locations)](q[some], self.cache, locations, self._scale))
        return outputs

    def cost(self, work: StepSize) -> Cost:
        return super().cost(replace(work, past=min(work.past, self._indexer[0].shape.budget)))


def _block_locations(metadata: AttentionMetadata, rows: slice, blocks: Tensor, block: int) -> Tensor:
    """The cache locations of the chosen blocks' tokens and of the incomplete block's, with -1 for no token."""
    positions, offsets = metadata.positions[rows, None], torch.arange(block, dtype=torch.int32, device=blocks.device)
    incomplete = (positions + 1) // block * block + offsets[:-1]
    wanted = torch.cat([(blocks[..., None] * block + offsets).flatten(1), incomplete], 1)
    is_absent = (wanted < 0) | (wanted > positions)
    return (
        metadata.locate(metadata.slots[rows, None], wanted.masked_fill(is_absent, 0)).int().masked_fill_(is_absent, -1)
    )
