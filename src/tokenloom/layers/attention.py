"""Grouped-query attention layers: a projection, `PagedAttention`, an optional gate, and the output projection."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.core.errors import ModelError
from tokenloom.core.slices import Slice, end_to_end
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.attention import AttentionCase, Rotation
from tokenloom.kernels.ops.output_gate import OUTPUT_GATE, OutputGateCase
from tokenloom.layers.base import Layer, Site, StepSize
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm, SlicedNorm
from tokenloom.layers.paged_attention import PagedAttention, SharedPagedAttention, TransformFactory
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.layers.rotary import identity_rotary_table, shared_rotary_table
from tokenloom.parallel.layout import cut_heads
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes of an attention layer, and the settings that its fused kernels take."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    rope: Mapping[str, Any] | None  # as a config's rope_parameters; None for a layer without rotary positions
    input_size: int | None = None  # by default, the hidden size
    rotary_size: int | None = None  # by default, the whole head
    scale: float | None = None  # by default, 1 / sqrt(head size)
    window: int | None = None  # a query sees itself and window - 1 tokens before it
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm_eps: float | None = None  # None: no norm on each head's query and key
    norm: type[RMSNorm] = RMSNorm  # of queries and keys
    sinks: bool = False
    multiplier: float = 1.0  # on the output

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else float(self.scale)


class Heads(NamedTuple):
    """One rank's heads."""

    query_heads: Slice
    kv_heads: Slice
    size: int

    @classmethod
    def of(cls, site: Site, shape: AttentionShape) -> "Heads":
        if shape.heads % shape.kv_heads:
            raise ModelError(f"{shape.heads} query heads cannot be shared out among {shape.kv_heads} KV heads.")
        cuts = cut_heads(shape.heads, shape.kv_heads, site.layout.size(Group.ATTENTION))
        heads, kv_heads = cuts[site.position_in(Group.ATTENTION)]
        return cls(Slice(shape.heads, heads), Slice(shape.kv_heads, kv_heads), shape.head_size)

    @property
    def queries(self) -> Slice:
        """The query heads' channels."""
        return self.query_heads.times(self.size)

    @property
    def keys(self) -> Slice:
        """The KV heads' channels."""
        return self.kv_heads.times(self.size)


# Which rows of which of the checkpoint's matrices are a rank's queries, keys and values, in that order. If as many
# rows as the queries have come before them, those are a sigmoid gate on the heads' output.
Projection = Callable[[Heads], dict[str, list[Slice]]]


def separate_qkv(heads: Heads) -> dict[str, list[Slice]]:
    return {"q_proj": [heads.queries], "k_proj": [heads.keys], "v_proj": [heads.keys]}


def stacked_qkv(heads: Heads) -> dict[str, list[Slice]]:
    return {"qkv_proj": end_to_end(heads.queries, heads.keys, heads.keys)}


def keys_as_values(heads: Heads) -> dict[str, list[Slice]]:
    return {"q_proj": [heads.queries], "k_proj": [heads.keys, heads.keys]}


def gate_beside_qkv(heads: Heads) -> dict[str, list[Slice]]:
    return {"gate_proj": [heads.queries]} | separate_qkv(heads)


def gate_in_queries(heads: Heads) -> dict[str, list[Slice]]:
    """In q_proj, each head's query is followed by its gate."""
    halves = [2 * head + half for half in (1, 0) for head in heads.query_heads.own]
    gates_then_queries = [Slice(2 * heads.query_heads.total, range(at, at + 1)).times(heads.size) for at in halves]
    return separate_qkv(heads) | {"q_proj": gates_then_queries}


def attention_spec(two_stages: bool = False, writes_cache_alone: bool = False) -> ModuleSpec:
    """The spec of a layer whose heads are cut over the attention group, and which reads the batch only in `attend`."""
    return ModuleSpec(
        kind=ModuleKind.ATTENTION,
        input_placement=Replicate(Group.ATTENTION),
        output_placement=Partial(Group.ATTENTION),
        call=Call.FUSED,
        piecewise_safe=True,
        two_stages=two_stages,
        writes_cache_alone=writes_cache_alone,
    )


class Attention(Layer):
    """Grouped-query attention with rotary positions. Heads are cut over the attention group."""

    spec = attention_spec(writes_cache_alone=True)
    q_norm: Layer
    k_norm: Layer

    def __init__(
        self,
        site: Site,
        shape: AttentionShape,
        projection: Projection = separate_qkv,
        transforms: Sequence[TransformFactory] = (),
    ) -> None:
        super().__init__()
        self.shape, self.heads = shape, (heads := Heads.of(site, shape))
        size, parts = shape.head_size, projection(heads)
        self.qkv_proj = Linear(site, shape.input_size or shape.hidden_size, parts, bias=shape.qkv_bias)
        self.o_proj = _output_projection(site, shape, heads)
        self.sinks = site.parameter(len(heads.query_heads)) if shape.sinks else None

        if shape.rope is None:
            rotation = Rotation(identity_rotary_table(site, size))
        else:
            rotation = Rotation(shared_rotary_table(site, shape.rotary_size or size, shape.rope))
        if shape.qk_norm_eps is not None:
            self.q_norm, self.k_norm = q_norm, k_norm = [shape.norm(site, size, shape.qk_norm_eps) for _ in range(2)]
            rotation = Rotation(rotation.table, q_norm.weight, k_norm.weight, q_norm.eps)
        case = AttentionCase(
            heads=len(heads.query_heads),
            kv_heads=len(heads.kv_heads),
            head_size=size,
            rotary_size=rotation.table.shape[2] if shape.rope is None else shape.rotary_size,
            window=shape.window,
            qk_norm=shape.qk_norm_eps is not None,
            sinks=shape.sinks,
            dtype=site.dtype,
            cache_dtype=site.cache_dtype,
            page_size=site.page_size,
        )
        made = [make(site, case) for make in transforms]
        self.attn = PagedAttention(site, case, rotation, shape.softmax_scale, self.sinks, made)

        rows = sum(len(part) for slices in parts.values() for part in slices)
        is_gated = rows > len(heads.queries) + 2 * len(heads.keys)
        gate = OutputGateCase(heads=case.heads, head_size=size, dtype=site.dtype)
        self._gate = site.kernels.bind(OUTPUT_GATE, gate) if is_gated else None

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.o_proj.forward(self._attend(self.qkv_proj.forward(x, norm), batch), residual=residual)

    def write_cache(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> None:
        qkv = self.qkv_proj.forward(x, norm).unflatten(1, (-1, self.heads.size))
        self.attn.write_cache(batch, qkv if self._gate is None else qkv[:, self.attn.case.heads :].contiguous())

    def _attend(self, projected: Tensor, batch: Batch, *others: Tensor) -> Tensor:
        """From the projection's result to the output projection's input. `others` are for a core that takes more."""
        tokens = projected.shape[0]
        qkv = projected.view(tokens, -1, self.heads.size)
        if self._gate is None:
            return self.attn.attend(batch, qkv, *others).flatten(1)
        gate, qkv = qkv.tensor_split([self.attn.case.heads], 1)
        return self._gate[tokens](self.attn.attend(batch, qkv.contiguous(), *others).flatten(1), gate.flatten(1))

    def pieces(self, name: str) -> Iterator[Piece]:
        if self.sinks is not None:
            yield TensorPiece(f"{name}.sinks", [self.heads.query_heads], self.sinks, std=1.0)


class FullNormAttention(Attention):
    """Attention whose queries, and whose keys, have one RMS norm over all heads. That takes a sum over the ranks."""

    spec = attention_spec(two_stages=True)
    q_norm: SlicedNorm
    k_norm: SlicedNorm

    def __init__(self, site: Site, shape: AttentionShape, eps: float) -> None:
        super().__init__(site, shape)
        heads = self.heads
        self.q_norm, self.k_norm = SlicedNorm(site, heads.queries, eps), SlicedNorm(site, heads.keys, eps)
        self._widths = [len(heads.queries), len(heads.keys), len(heads.keys)]
        # A KV head that several ranks hold must count once.
        cuts = cut_heads(shape.heads, shape.kv_heads, site.layout.size(Group.ATTENTION))
        self._key_holders = [kv_heads for _, kv_heads in cuts].count(heads.kv_heads.own)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.second_stage(self.qkv_proj.forward(x, norm), None, batch, residual)

    def first_stage(self, x: Tensor, batch: Batch, norm: RMSNorm | None) -> tuple[Tensor, Tensor]:
        """The projection, and this rank's terms of the queries' and the keys' mean squares."""
        projected = self.qkv_proj.forward(x, norm)
        q, k, _ = projected.split(self._widths, 1)
        return projected, torch.cat([self.q_norm.mean_square(q), self.k_norm.mean_square(k, self._key_holders)], 1)

    def second_stage(
        self, projected: Tensor, mean_squares: Tensor | None, batch: Batch, residual: Tensor | None
    ) -> Tensor:
        q, k, _ = projected.split(self._widths, 1)
        of_q, of_k = (None, None) if mean_squares is None else mean_squares.split(1, 1)
        self.q_norm.apply_in_place(q, mean_squares=of_q)
        self.k_norm.apply_in_place(k, mean_squares=of_k)
        return self.o_proj.forward(self._attend(projected, batch), residual=residual)


class SharedKVAttention(Layer):
    """Attention that has only queries of its own, and reads the KV cache of `source`, an earlier layer of its shape."""

    spec = attention_spec()

    def __init__(self, site: Site, source: Attention) -> None:
        super().__init__()
        shape = source.shape
        self.q_proj = Linear(site, shape.hidden_size, source.heads.queries, bias=shape.qkv_bias)
        self.q_norm = None if shape.qk_norm_eps is None else shape.norm(site, shape.head_size, shape.qk_norm_eps)
        self.o_proj = _output_projection(site, shape, source.heads)
        query_norm = None if self.q_norm is None else self.q_norm.weight
        attn = SharedPagedAttention(site, source.attn, query_norm, shape.softmax_scale)
        self._attend, self._cost, self._head_size = attn.attend, attn.cost, shape.head_size

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        q = self.q_proj.forward(x, norm).unflatten(1, (-1, self._head_size))
        return self.o_proj.forward(self._attend(batch, q).flatten(1), residual=residual)

    def cost(self, work: StepSize) -> Cost:
        return self._cost(work)


def _output_projection(site: Site, shape: AttentionShape, heads: Heads) -> Linear:
    return Linear(site, heads.queries, shape.hidden_size, bias=shape.output_bias, multiplier=shape.multiplier)
