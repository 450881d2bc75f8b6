"""Gated delta-net: linear attention, whose cache is a state of fixed size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.slices import end_to_end
from tokenloom.kernels.batch import Batch, DecodeMetadata, PrefillMetadata
from tokenloom.kernels.cache import StateCache
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.delta_deferred import DELTA_DEFERRED, PERIOD, updates_shape
from tokenloom.kernels.ops.delta_net import DELTA_COMMIT, DELTA_DECODE, DELTA_PREFILL, DeltaCase, DeltaWeights, by_head
from tokenloom.kernels.ops.output_gate import OUTPUT_GATE, OutputGateCase
from tokenloom.kernels.registry import Chosen
from tokenloom.layers.attention import attention_spec
from tokenloom.layers.base import Site, Slice, StepSize
from tokenloom.layers.caching import CachingLayer, require_positive_sizes
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.parallel.layout import cut_heads
from tokenloom.parallel.placement import Group

_Parts = dict[str, list[Slice]]
_CONSTANT_GATE = 16.0  # its SiLU is itself in 16 bits, so the product with it rounds nothing


@dataclass(frozen=True, kw_only=True)
class DeltaShape:
    hidden_size: int
    value_heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    eps: float
    multiplier: float = 1.0  # on the output
    interleaved: bool = False  # as in Qwen3-Next: two input projections, each laid out by key head


class GatedDeltaNet(CachingLayer):
    """Value heads are cut over the attention group as query heads are, and key heads as KV heads."""

    spec = attention_spec()

    def __init__(self, site: Site, shape: DeltaShape) -> None:
        super().__init__()
        require_positive_sizes(shape, "linear attention")
        if shape.value_heads % shape.key_heads:
            raise ModelError(f"{shape.value_heads} value heads cannot be shared out among {shape.key_heads} key heads.")
        cuts = cut_heads(shape.value_heads, shape.key_heads, site.layout.size(Group.ATTENTION))
        heads, key_heads = cuts[site.position_in(Group.ATTENTION)]
        self._heads = Slice(shape.value_heads, heads)
        keys, values = Slice(shape.key_heads, key_heads).times(shape.key_size), self._heads.times(shape.value_size)
        self._convolved = end_to_end(keys, keys, values)
        self._widths = [2 * (len(keys) + len(values)), 2 * len(heads)]

        mixed: _Parts = {"in_proj_qkv": self._convolved, "in_proj_z": [values]}
        gates: _Parts = {"in_proj_b": [self._heads], "in_proj_a": [self._heads]}
        if shape.interleaved:
            mixed, gates = _interleaved_parts(shape, heads, key_heads)
        # Quantised checkpoints leave the gates' few rows in 16 bits, and then they cannot join the stack.
        self.in_proj = Linear(site, shape.hidden_size, mixed if site.quantization else mixed | gates)
        self.gates_proj = Linear(site, shape.hidden_size, gates) if site.quantization else None
        self.norm = RMSNorm(site, shape.value_size, shape.eps)
        self.out_proj = Linear(site, values, shape.hidden_size, multiplier=shape.multiplier)

        channels = 2 * shape.key_size + shape.value_size
        self.convolution = site.parameter(len(heads), shape.taps, channels)
        self.decay_rate, self.decay_bias = (site.parameter(len(heads), dtype=torch.float32) for _ in range(2))
        self._weights = DeltaWeights(
            self.convolution, self.decay_rate, self.decay_bias, self.norm.weight, self.norm.eps
        )
        self.attn_output_shape = (len(values),)

        self._case = DeltaCase(
            heads=len(heads),
            key_heads=len(key_heads),
            key_size=shape.key_size,
            value_size=shape.value_size,
            taps=shape.taps,
            dtype=site.dtype,
        )
        self._prefill, self._decode, self._commit = (
            site.kernels.bind(op, self._case) for op in (DELTA_PREFILL, DELTA_DECODE, DELTA_COMMIT)
        )
        gate = OutputGateCase(heads=len(heads), head_size=shape.value_size, norm=True, dtype=site.dtype)
        self._gate = site.kernels.bind(OUTPUT_GATE, gate)
        self._deferred = self._choose_deferred(site)

        memory = len(heads), shape.key_size, shape.value_size
        parts = [((len(heads), shape.taps - 1, channels), site.dtype), (memory, torch.float32)]
        if self._deferred is not None:
            parts.append((updates_shape(*memory), torch.float32))
        self.declared_cache = StateCache(tuple(parts))

    def _choose_deferred(self, site: Site) -> Chosen | None:
        """No other op knows of deferred updates, so none may meet a state in the middle of a period.

        A request that decodes reads no more of its prompt, and snapshots are taken between pages.
        """
        is_named = site.kernels.is_named(DELTA_DEFERRED)
        if site.has_drafts or site.page_size % PERIOD:
            if is_named:
                cause = "drafts" if site.has_drafts else f"--block-size {site.page_size}"
                raise ConfigError(
                    f"The op {DELTA_DEFERRED.name} does not run with {cause}, so --kernels cannot name it."
                )
            return None
        # It does not pass over a kernel that the user named or plugged in. Unused, it is not bound, since its reference
        # would keep steps out of CUDA graphs.
        is_built_in = all(own.kernel in DELTA_DECODE.kernels and not own.named for own in self._decode.choices)
        gains = is_built_in and not site.kernels.choose(DELTA_DEFERRED, self._case).is_reference
        return site.kernels.bind(DELTA_DEFERRED, self._case) if gains or is_named else None

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        return self.out_proj.forward(self.attend(batch, *self._project(x, norm)), residual=residual)

    def _project(self, x: Tensor, norm: RMSNorm | None) -> tuple[Tensor, ...]:
        """`mixed` and `gates`, as the ops take them."""
        if self.gates_proj is None:
            return self.in_proj.forward(x, norm).split(self._widths, 1)
        return self.in_proj.forward(x, norm), self.gates_proj.forward(x, norm)

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        (mixed, gates), outputs = projected, []
        if batch.decode:
            outputs.append(self._attend_decode(batch.decode[self.cache_group], mixed, gates))
        if batch.prefill:
            outputs.append(self._attend_prefill(batch.prefill[self.cache_group], mixed, gates))
        return outputs

    def _attend_decode(self, rows: DecodeMetadata, mixed: Tensor, gates: Tensor) -> Tensor:
        tokens = rows.positions.shape[0]
        arguments = (mixed[:tokens], gates[:tokens], self._weights, *self.states[:2], rows.state_indices)
        if self._deferred is not None:
            return self._deferred[tokens](*arguments, self.states[2], rows.positions)
        if rows.query_len > 1:
            rows.derived[self] = arguments
        return self._decode[tokens](*arguments)

    def _attend_prefill(self, chunks: PrefillMetadata, mixed: Tensor, gates: Tensor) -> Tensor:
        tokens = chunks.positions.shape[0]
        mixed, gates = mixed[-tokens:], gates[-tokens:]
        read_out = self._prefill[tokens](
            mixed, gates, self._weights, *self.states[:2], chunks.state_indices, chunks.spans, chunks.bounds
        )
        if self._deferred is not None:  # a reply may begin in the middle of a period
            if "targets" not in chunks.derived:
                chunks.derived["targets"] = chunks.state_indices.targets.long()
            self.states[2].index_fill_(0, chunks.derived["targets"], 0)
        return self._gate[tokens](read_out, mixed[:, -read_out.shape[1] :], self.norm.weight, self.norm.eps)

    def commit_state(self, batch: Batch, num_accepted: Tensor) -> None:
        metadata = batch.decode[self.cache_group]
        self._commit[len(metadata.positions)](*metadata.derived[self], num_accepted)

    def pieces(self, name: str) -> Iterator[Piece]:
        whole, heads = (self._convolved[0].total, 1, self._case.taps), [self._heads]
        yield TensorPiece(f"{name}.conv1d.weight", whole, self.convolution, transform=self._own_taps, std=0.5)
        yield TensorPiece(
            f"{name}.A_log", heads, self.decay_rate, transform=lambda x: -x.float().exp(), mean=-2.0, std=1.0
        )
        yield TensorPiece(f"{name}.dt_bias", heads, self.decay_bias, std=1.0)

    def _own_taps(self, taps: Tensor) -> Tensor:
        """From all channels' [channels, 1, taps] to this rank's [heads, taps, channels]."""
        case, own = self._case, torch.cat([taps[part.index, 0] for part in self._convolved])
        return by_head(own.T, case.heads, case.key_size, case.value_size).transpose(0, 1)

    def cost(self, work: StepSize) -> Cost:
        return DELTA_PREFILL.cost(replace(self._case, tokens=work.rows, requests=work.requests))


class SigmoidGatedDeltaNet(GatedDeltaNet):
    """Its output gate is a sigmoid, where the fused kernels have SiLU. They get a constant, and the gate runs apart."""

    spec = attention_spec()

    def __init__(self, site: Site, shape: DeltaShape) -> None:
        silu_of_constant = _CONSTANT_GATE / (1 + math.exp(-_CONSTANT_GATE))
        super().__init__(site, replace(shape, multiplier=shape.multiplier / silu_of_constant))
        gate = OutputGateCase(heads=self._case.heads, head_size=shape.value_size, dtype=site.dtype)
        self._sigmoid_gate = site.kernels.bind(OUTPUT_GATE, gate)

    def forward(self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None) -> Tensor:
        mixed, gates = self._project(x, norm)
        gate_columns = mixed[:, -self.attn_output_shape[0] :]
        logits = gate_columns.clone()
        gate_columns.fill_(_CONSTANT_GATE)
        gated = self._sigmoid_gate[x.shape[0]](self.attend(batch, mixed, gates), logits)
        return self.out_proj.forward(gated, residual=residual)


def _interleaved_parts(shape: DeltaShape, heads: range, key_heads: range) -> tuple[_Parts, _Parts]:
    """Each key head has its query, its key, its values and their output gates; and its write and decay logits."""
    group, key, value = shape.value_heads // shape.key_heads, shape.key_size, shape.value_size
    stride = 2 * (key + group * value)
    starts = [(head * stride + at, key) for at in (0, key) for head in key_heads]
    starts += [
        (head // group * stride + 2 * key + (at + head % group) * value, value) for at in (0, group) for head in heads
    ]
    logits = [head // group * 2 * group + at + head % group for at in (0, group) for head in heads]
    return (
        {"in_proj_qkvz": [Slice(shape.key_heads * stride, range(start, start + size)) for start, size in starts]},
        {"in_proj_ba": [Slice(2 * shape.value_heads, range(row, row + 1)) for row in logits]},
    )
