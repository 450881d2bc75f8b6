"""Multi-head latent attention (MLA): the KV cache holds one short vector a token, from which keys and values derive."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tokenloom.kernels.batch import QUERY_TILE, AttentionMetadata, Batch, DecodeMetadata, PrefillMetadata, Span
from tokenloom.kernels.cache import PagedCache
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.head_linear import HEAD_LINEAR, HeadLinearCase
from tokenloom.kernels.ops.latent import (
    ABSORBED_ATTENTION,
    ABSORBED_ROWS,
    CACHE_LATENTS,
    EXPANDED_ATTENTION,
    Contexts,
    LatentCase,
    contexts_of,
    expanded_at_once,
)
from tokenloom.kernels.registry import Chosen
from tokenloom.kernels.upload import upload
from tokenloom.layers.attention import attention_spec
from tokenloom.layers.base import Site, Slice, StepSize
from tokenloom.layers.caching import CachingLayer, phases_of, require_positive_sizes
from tokenloom.layers.linear import Linear
from tokenloom.layers.lora import AdapterSlots
from tokenloom.layers.lora_latent import LatentLora
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import MatrixPiece, Piece
from tokenloom.layers.rotary import shared_rotary_table
from tokenloom.parallel.layout import cut_heads
from tokenloom.parallel.placement import Group

_NORM_EPS = 1e-6  # of the latents, whatever the config gives the other norms
_ABSORBED_AT_ONCE = 256  # groups of prompt tokens; absorbed queries are wide, and this bounds their memory


@dataclass(frozen=True, kw_only=True)
class LatentShape:
    hidden_size: int
    heads: int
    kv_lora_rank: int
    q_lora_rank: int | None  # None: queries come straight from the hidden state
    qk_nope_head_dim: int  # of a key, the part that is not rotated
    qk_rope_head_dim: int
    v_head_dim: int
    rope: Mapping[str, Any]
    interleaved: bool  # rotary pairs are neighbours
    scale: float


class _Forms(NamedTuple):
    """A step's prompt chunks, by the form of attention that they take."""

    expanded: Contexts | None
    absorbed: list[tuple[Tensor, DecodeMetadata]]  # some of the chunks' rows, and those as requests that decode


class LatentAttention(CachingLayer):
    """MLA. Heads are cut over the attention group, but each of its ranks caches every latent."""

    spec = attention_spec(writes_cache_alone=True)

    def __init__(self, site: Site, shape: LatentShape) -> None:
        super().__init__()
        require_positive_sizes(shape, "latent attention")
        own, _ = cut_heads(shape.heads, 1, site.layout.size(Group.ATTENTION))[site.position_in(Group.ATTENTION)]
        self._shape, self._heads = shape, Slice(shape.heads, own)
        heads, rank, nope, value = len(own), shape.kv_lora_rank, shape.qk_nope_head_dim, shape.v_head_dim
        queries, self._entry_size = self._heads.times(nope + shape.qk_rope_head_dim), rank + shape.qk_rope_head_dim
        first = {"q_a_proj": Slice.whole(shape.q_lora_rank)} if shape.q_lora_rank else {"q_proj": queries}
        self.in_proj = Linear(site, shape.hidden_size, first | {"kv_a_proj_with_mqa": Slice.whole(self._entry_size)})
        self.q_a_layernorm = RMSNorm(site, shape.q_lora_rank, _NORM_EPS) if shape.q_lora_rank else None
        self.q_b_proj = Linear(site, shape.q_lora_rank, queries) if shape.q_lora_rank else None
        self.kv_a_layernorm = RMSNorm(site, rank, _NORM_EPS)
        self.up = site.parameter(heads, nope + value, rank)  # never quantised: it is read along both of its sides
        self.o_proj = Linear(site, self._heads.times(value), shape.hidden_size)
        self._table = shared_rotary_table(site, shape.qk_rope_head_dim, shape.rope)
        self.declared_cache = PagedCache((self._entry_size,), site.cache_dtype)
        self.attn_output_shape = (heads, value)

        self._case = LatentCase(
            heads=heads,
            kv_lora_rank=rank,
            qk_rope_head_dim=shape.qk_rope_head_dim,
            qk_nope_head_dim=nope,
            v_head_dim=value,
            interleaved=shape.interleaved,
            dtype=site.dtype,
            cache_dtype=site.cache_dtype,
            page_size=site.page_size,
        )
        self._write, self._absorbed, self._expanded = (
            site.kernels.bind(op, self._case) for op in (CACHE_LATENTS, ABSORBED_ATTENTION, EXPANDED_ATTENTION)
        )
        self._absorbing = HeadLinearCase(heads=heads, inputs=nope, outputs=rank, dtype=site.dtype)
        self._projecting = HeadLinearCase(heads=heads, inputs=rank, outputs=value, dtype=site.dtype)
        self._absorb, self._project = (site.kernels.bind(HEAD_LINEAR, c) for c in (self._absorbing, self._projecting))
        self._lora: LatentLora | None = None

    def take_adapters(self, site: Site, name: str, slots: AdapterSlots) -> LatentLora:
        """Makes room for LoRA adapters of kv_b_proj, which `name` names."""
        sizes = self._shape.qk_nope_head_dim, self._shape.v_head_dim, self._shape.kv_lora_rank
        self._lora = LatentLora(site, slots, name, self._heads, *sizes)
        return self._lora

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        attn_output = self.attend(batch, *self._queries_and_latents(x, norm))
        return self.o_proj.forward(attn_output.flatten(1), residual=residual)

    def write_cache(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> None:
        chunks = batch.prefill[self.cache_group]
        q, latents = (own[-len(chunks.positions) :] for own in self._queries_and_latents(x, norm))
        self._cache_latents(q, latents, chunks)

    def _queries_and_latents(self, x: Tensor, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        q, latents = self.in_proj.forward(x, norm).tensor_split([-self._entry_size], 1)
        return q if self.q_b_proj is None else self.q_b_proj.forward(q, self.q_a_layernorm), latents

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        outputs = []
        for rows, groups in phases_of(batch):
            metadata = groups[self.cache_group]
            q, q_rotary = self._cache_latents(projected[0][rows], projected[1][rows], metadata)
            if isinstance(metadata, DecodeMetadata):
                outputs.append(self._attend_absorbed(q, q_rotary, metadata, self._absorbed, metadata.slots))
            else:
                outputs.append(self._prefill(q, q_rotary, metadata))
        return outputs

    def _cache_latents(self, q: Tensor, latents: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, Tensor]:
        """Writes the cache, and returns each head's query in its two parts, the second rotated."""
        q, q_rotary = q.unflatten(1, (self._case.heads, -1)).tensor_split([self._case.qk_nope_head_dim], 2)
        rotation = (self._table, self.kv_a_layernorm.weight, _NORM_EPS, self._shape.interleaved)
        return q, self._write[q.shape[0]](q_rotary, latents, self.cache, metadata, *rotation)

    def _attend_absorbed(
        self, q: Tensor, q_rotary: Tensor, rows: DecodeMetadata, kernels: Chosen, request_slots: Tensor
    ) -> Tensor:
        tokens, nope = q.shape[0], q.shape[2]
        absorbed = self._absorb[tokens](q, self.up[:, :nope])
        if self._lora is not None:
            self._lora.add_to_queries(q, absorbed, request_slots)
        attended = kernels[tokens](absorbed, q_rotary, self.cache, rows, self._shape.scale)
        values = self._project[tokens](attended, self.up[:, nope:].mT)
        if self._lora is not None:
            self._lora.add_to_values(attended, values, request_slots)
        return values

    def _prefill(self, q: Tensor, q_rotary: Tensor, chunks: PrefillMetadata) -> Tensor:
        lora = self._lora
        adapted = frozenset(() if lora is None else (span.slot for span in chunks.spans if lora.changes(span.slot)))
        if (self._case, adapted) not in chunks.derived:
            chunks.derived[self._case, adapted] = self._choose_forms(chunks, adapted)
        expanded, absorbed = chunks.derived[self._case, adapted]
        if expanded is None:
            out = q.new_empty(*q.shape[:2], self._case.v_head_dim)
        else:
            out = self._expanded[q.shape[0]](q, q_rotary, self.cache, self.up, expanded, self._shape.scale)
        for index, rows in absorbed:
            out[index] = self._attend_absorbed(q[index], q_rotary[index], rows, self._absorbed, rows.slots)
        return out

    def _choose_forms(self, chunks: PrefillMetadata, adapted: frozenset[int]) -> _Forms:
        """Absorbed chunks go in groups of a few tokens that share a read of the cache; a short group repeats a row."""
        step = max(1, ABSORBED_ROWS // self._case.heads)
        expanded: list[Span] = []
        absorbed: list[int] = []
        for span in chunks.spans:
            if span.slot in adapted or not self._expanded.is_offered or self._is_cheaper_absorbed(span):
                absorbed += (
                    span.first_row + min(at, span.length - 1) for at in range(span.length + -span.length % step)
                )
            else:
                expanded.append(span)
        pieces = upload(absorbed, chunks.positions.device).split(_ABSORBED_AT_ONCE * step) if absorbed else ()
        paging = (chunks.block_table, chunks.page_size, None)
        return _Forms(
            contexts_of(expanded, chunks, expanded_at_once(self._case)) if expanded else None,
            [(index, DecodeMetadata(chunks.positions[index], chunks.slots[index], *paging, step)) for index in pieces],
        )

    def _is_cheaper_absorbed(self, span: Span) -> bool:
        """Expanding pays for every cached token and for whole tiles of queries; absorbing pays more for each pair."""
        case, new, past = self._case, span.length, span.first_position
        expanded_rows = new + -new % QUERY_TILE
        dearer = new * (2 * case.kv_lora_rank + case.qk_rope_head_dim)
        dearer -= expanded_rows * (case.qk_nope_head_dim + case.qk_rope_head_dim + case.v_head_dim)
        return dearer * (past + new / 2) < past * case.kv_lora_rank * (case.qk_nope_head_dim + case.v_head_dim)

    def pieces(self, name: str) -> Iterator[Piece]:
        _, rows, columns = self.up.shape
        own = self._heads.times(rows), Slice.whole(columns)
        yield MatrixPiece(f"{name}.kv_b_proj.weight", own, Matrix(self.up.flatten(0, 1)))

    def cost(self, work: StepSize) -> Cost:
        case = replace(self._case, tokens=work.rows, requests=work.requests, past=work.past)
        absorbed = ABSORBED_ATTENTION.cost(case)
        for product in (self._absorbing, self._projecting):
            absorbed += HEAD_LINEAR.cost(replace(product, tokens=work.rows))
        return min(absorbed, EXPANDED_ATTENTION.cost(case), key=lambda cost: cost.flops)
