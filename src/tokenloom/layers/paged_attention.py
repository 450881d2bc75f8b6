"""The core of grouped-query attention: the transform of queries and keys, the KV cache, and the masked softmax."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.kernels.batch import AttentionMetadata, Batch, MultiAxisPositions
from tokenloom.kernels.cache import PagedCache
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.attention import (
    DECODE_ATTENTION,
    PREFILL_ATTENTION,
    ROTATE_AND_CACHE,
    AttentionCase,
    Rotation,
)
from tokenloom.kernels.ops.group_norm import GROUP_RMS_NORM, GroupNormCase
from tokenloom.layers.base import Site, StepSize
from tokenloom.layers.bidirectional import attend_both_ways
from tokenloom.layers.cache_scales import CacheScales
from tokenloom.layers.caching import CachingLayer
from tokenloom.layers.rotary import rotary_rows

# An unfused step ahead of the fused QK-norm and rotary, for what the attention kernels do not do themselves. It takes
# qkv [tokens, heads + 2 * kv heads, head size], which it may change in place, and returns it.
Transform = Callable[[Tensor, AttentionMetadata], Tensor]
TransformFactory = Callable[[Site, AttentionCase], Transform]


class PagedAttention(CachingLayer):
    """Causal attention, within the case's window, from one rank's projected queries, keys and values."""

    def __init__(
        self,
        site: Site,
        case: AttentionCase,
        rotation: Rotation,
        scale: float,
        sinks: Tensor | None = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        super().__init__()
        self.case, self.rotation, self.transforms = case, rotation, list(transforms)
        self._scores = (scale, sinks)
        self.cache_scales: CacheScales | None = None  # set by loading
        self.declared_cache = PagedCache((2, case.kv_heads, case.head_size), site.cache_dtype, case.window)
        self.attn_output_shape = (case.heads, case.head_size)
        self._rotate = site.kernels.bind(ROTATE_AND_CACHE, case)
        self._prefill = site.kernels.bind(PREFILL_ATTENTION, case)
        self._decode = site.kernels.bind(DECODE_ATTENTION, replace(case, one_token_each=True))
        self._verify = site.kernels.bind(DECODE_ATTENTION, case, optional=True)  # drafts

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        [qkv], outputs = projected, []
        (scale, sinks), scales = self._scores, self.cache_scales
        if scales is not None:
            scale *= scales.key
        if batch.decode:
            rows = batch.decode[self.cache_group]
            tokens = rows.positions.shape[0]
            own = self._transformed(qkv[:tokens], rows)
            attend = self._decode if rows.query_len == 1 else self._verify
            outputs.append(attend[tokens](own, self.cache, rows, self._scaled_rotation(), scale, sinks))
        if batch.prefill:
            chunks, q = batch.prefill[self.cache_group], self.write_cache(batch, qkv)
            outputs.append(self._prefill[q.shape[0]](q, self.cache, chunks, scale, sinks))
            if chunks.bidirectional:
                attend_both_ways(outputs[-1], q, self.cache, chunks, scale)
        return outputs if scales is None else [output.mul_(scales.value) for output in outputs]

    def write_cache(self, batch: Batch, qkv: Tensor) -> Tensor:
        """Writes the keys and values of the batch's prompt chunks, and returns their queries."""
        chunks = batch.prefill[self.cache_group]
        own = self._transformed(qkv[-chunks.positions.shape[0] :], chunks)
        return self._rotate_and_cache(own, chunks, self._scaled_rotation())

    def _scaled_rotation(self) -> Rotation:
        return self.rotation if self.cache_scales is None else self.cache_scales.rotation(self.rotation)

    def _rotate_and_cache(self, qkv: Tensor, metadata: AttentionMetadata, rotation: Rotation) -> Tensor:
        """With multi-axis positions, the kernel gets a table with a row for each token. A drafter's heads may have
        another size than the axes were shared out for; it then goes by the first axis."""
        axes, table = metadata.multi_axis, rotation.table
        if axes is not None and table.shape[2] == 2 * axes.of_tokens.shape[1]:
            key = (MultiAxisPositions, id(table))
            if key not in metadata.derived:
                rows = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
                metadata.derived[key] = rotary_rows(table, axes.of_tokens), replace(metadata, rotary_positions=rows)
            table, metadata = metadata.derived[key]
            rotation = rotation._replace(table=table)
        return self._rotate[len(qkv)](qkv, self.cache, metadata, rotation)

    def _transformed(self, qkv: Tensor, metadata: AttentionMetadata) -> Tensor:
        for transform in self.transforms:
            qkv = transform(qkv, metadata)
        return qkv if self.cache_scales is None else self.cache_scales.divide(qkv)

    def keep_keys_and_values(self, qkv: Tensor, metadata: AttentionMetadata) -> Tensor:
        """A transform for a layer whose cache others share. It copies, since a graph's later pieces reuse `qkv`."""
        metadata.derived[self] = qkv[:, self.case.heads :].clone()
        return qkv

    def cost(self, work: StepSize) -> Cost:
        return PREFILL_ATTENTION.cost(replace(self.case, tokens=work.rows, requests=work.requests, past=work.past))


class SharedPagedAttention(PagedAttention):
    """Attention of a layer's own queries over an earlier layer's keys and values.

    The fused kernels always write the cache, so they get the source's keys and values again, and write the same bytes.
    It has no storage of its own: keep it out of the model's modules, among which the KV store finds its layers.
    """

    def __init__(self, site: Site, source: PagedAttention, query_norm: Tensor | None, scale: float) -> None:
        rotation = source.rotation._replace(query_norm=query_norm)
        super().__init__(site, source.case, rotation, scale, transforms=[self._with_keys_and_values])
        self.source = source
        if source.keep_keys_and_values not in source.transforms:
            source.transforms.append(source.keep_keys_and_values)

    def _attend(self, batch: Batch, *projected: Tensor) -> list[Tensor]:
        self.cache, self.cache_group = self.source.cache, self.source.cache_group
        self.cache_scales = self.source.cache_scales
        return super()._attend(batch, *projected)

    def _with_keys_and_values(self, q: Tensor, metadata: AttentionMetadata) -> Tensor:
        return torch.cat([q, metadata.derived[self.source]], 1)


def norm_values(eps: float) -> TransformFactory:
    """An RMS norm without gains on each head's value."""

    def make(site: Site, case: AttentionCase) -> Transform:
        kernel = site.kernels.bind(
            GROUP_RMS_NORM, GroupNormCase(groups=case.kv_heads, size=case.head_size, gains=False, dtype=site.dtype)
        )

        def transform(qkv: Tensor, metadata: AttentionMetadata) -> Tensor:
            kernel[qkv.shape[0]](qkv[:, -case.kv_heads :], None, eps)
            return qkv

        return transform

    return make


def scale_queries(beta: float, period: int) -> TransformFactory:
    """Queries grow with their position, by 1 + beta * log(1 + position // period). A QK-norm would undo it."""

    def make(site: Site, case: AttentionCase) -> Transform:
        key = ("query scales", beta, period)
        if key not in site.shared:
            periods = torch.arange(site.max_positions) // period
            site.shared[key] = (1 + beta * periods.log1p()).view(-1, 1, 1).to(site.device)
        scales = site.shared[key]

        def transform(qkv: Tensor, metadata: AttentionMetadata) -> Tensor:
            qkv[:, : case.heads].mul_(scales.index_select(0, metadata.positions))
            return qkv

        return transform

    return make
