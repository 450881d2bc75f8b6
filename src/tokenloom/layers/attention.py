"""Grouped-query attention over the paged cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.cache import PagedCache
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.attention import (
    DECODE_ATTENTION,
    PREFILL_ATTENTION,
    ROTATE_AND_CACHE,
    AttentionCase,
    Rotation,
)
from tokenloom.kernels.ops.output_gate import OUTPUT_GATE, OutputGateCase
from tokenloom.layers.base import Site, Slice, StepSize
from tokenloom.layers.caching import CachingLayer
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.layers.rotary import shared_rotary_table
from tokenloom.parallel.layout import cut_heads
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Mapping[str, Any]  # as a config's rope_parameters
    input_size: int | None = None  # by default, the hidden size
    rotary_size: int | None = None  # by default, the whole head
    scale: float | None = None  # by default, 1 / sqrt(head size)
    window: int | None = None  # a query sees itself and window - 1 tokens before it
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: no norm on queries and keys
    norm: type[RMSNorm] = RMSNorm  # of queries and keys
    gated: bool = False  # in q_proj, each head's query is followed by a sigmoid gate for its output
    sinks: bool = False
    multiplier: float = 1.0  # on the output


class Attention(CachingLayer):
    """Heads are cut over the attention group."""

    spec = ModuleSpec(
        kind=ModuleKind.ATTENTION,
        input_placement=Replicate(Group.ATTENTION),
        output_placement=Partial(Group.ATTENTION),
        call=Call.FUSED,
        piecewise_safe=True,
    )

    def __init__(self, site: Site, shape: AttentionShape) -> None:
        super().__init__()
        if shape.heads % shape.kv_heads:
            raise ModelError(f"{shape.heads} query heads cannot be shared out among {shape.kv_heads} KV heads.")
        cuts = cut_heads(shape.heads, shape.kv_heads, site.layout.size(Group.ATTENTION))
        heads, kv_heads = cuts[site.position_in(Group.ATTENTION)]
        size = shape.head_size
        self._heads = Slice(shape.heads, heads)
        queries, keys = self._heads.times(size), Slice(shape.kv_heads, kv_heads).times(size)
        gates_then_queries = [
            Slice(2 * shape.heads, range(2 * head + half, 2 * head + half + 1)).times(size)
            for half in (1, 0)
            for head in heads
        ]
        self.qkv_proj = Linear(
            site,
            shape.input_size or shape.hidden_size,
            {"q_proj": gates_then_queries if shape.gated else queries, "k_proj": keys, "v_proj": keys},
            bias=shape.qkv_bias,
        )
        self.o_proj = Linear(site, queries, shape.hidden_size, bias=shape.output_bias, multiplier=shape.multiplier)
        self.sinks = site.parameter(len(heads)) if shape.sinks else None

        self._rotation = Rotation(shared_rotary_table(site, shape.rotary_size or size, shape.rope))
        if shape.qk_norm_eps is not None:
            self.q_norm, self.k_norm = (shape.norm(site, size, shape.qk_norm_eps) for _ in range(2))
            self._rotation = Rotation(self._rotation.table, self.q_norm.weight, self.k_norm.weight, self.q_norm.eps)
        self._scale = size**-0.5 if shape.scale is None else float(shape.scale)
        self.declared_cache = PagedCache((2, len(kv_heads), size), site.cache_dtype, shape.window)
        self.attn_output_shape = (len(heads), size)

        self._case = AttentionCase(
            heads=len(heads),
            kv_heads=len(kv_heads),
            head_size=size,
            rotary_size=shape.rotary_size,
            window=shape.window,
            qk_norm=shape.qk_norm_eps is not None,
            sinks=shape.sinks,
            dtype=site.dtype,
            cache_dtype=site.cache_dtype,
            page_size=site.page_size,
        )
        self._rotate = site.kernels.bind(ROTATE_AND_CACHE, self._case)
        self._prefill = site.kernels.bind(PREFILL_ATTENTION, self._case)
        self._decode = site.kernels.bind(DECODE_ATTENTION, self._case)
        gate = OutputGateCase(heads=len(heads), head_size=size, dtype=site.dtype)
        self._gate = site.kernels.bind(OUTPUT_GATE, gate) if shape.gated else None

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        qkv = self.qkv_proj.forward(x, norm).view(x.shape[0], -1, self._case.head_size)
        if self._gate is None:
            return self.o_proj.forward(self.attend(batch, qkv).flatten(1), residual=residual)
        gate, qkv = qkv.tensor_split([self._case.heads], 1)
        mixed = self._gate[x.shape[0]](self.attend(batch, qkv.contiguous()).flatten(1), gate.flatten(1))
        return self.o_proj.forward(mixed, residual=residual)

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        [qkv], outputs = projected, []
        if batch.decode:
            rows = batch.decode[self.cache_group]
            tokens = rows.positions.shape[0]
            outputs.append(
                self._decode[tokens](qkv[:tokens], self.cache, rows, self._rotation, self._scale, self.sinks)
            )
        if batch.prefill:
            chunks = batch.prefill[self.cache_group]
            tokens = chunks.positions.shape[0]
            q = self._rotate[tokens](qkv[-tokens:], self.cache, chunks, self._rotation)
            outputs.append(self._prefill[tokens](q, self.cache, chunks, self._scale, self.sinks))
        return outputs

    def pieces(self, name: str) -> Iterator[Piece]:
        if self.sinks is not None:
            yield TensorPiece(f"{name}.sinks", [self._heads], self.sinks, std=1.0)

    def cost(self, work: StepSize) -> Cost:
        return PREFILL_ATTENTION.cost(replace(self._case, tokens=work.rows, requests=work.requests, past=work.past))
