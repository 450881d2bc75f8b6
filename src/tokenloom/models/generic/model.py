"""A transformers model as two stages of a plan: its whole backbone, and its head."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.kernels.op import Cost
from tokenloom.kernels.ops.attention import AttentionCase, Rotation
from tokenloom.layers.base import Layer, Site, StepSize
from tokenloom.layers.paged_attention import PagedAttention
from tokenloom.layers.rotary import identity_rotary_table
from tokenloom.models.generic.calls import AttentionCall
from tokenloom.models.generic.halves import backbone_of, run_backbone, run_head
from tokenloom.models.generic.interface import route_attention
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate

_HEAD_SIZE_STEP = 16  # queries, keys and values are padded to one size, a multiple of this


class Backbone(Layer):
    """From token ids to hidden states. The n-th attention call of a forward pass is answered by the n-th layer."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH, piecewise_safe=True)

    def __init__(self, site: Site, model: Any, calls: Sequence[AttentionCall], capturable: bool) -> None:
        super().__init__()
        self.spec = replace(self.spec, capturable=capturable)
        self.backbone = backbone_of(model)
        self.attention = nn.ModuleList(_paged_attention(site, call) for call in calls)
        self._dtype, self._last_position = site.dtype, (site.max_model_len or site.max_positions) - 1
        self._embedding_size = model.get_input_embeddings().weight.numel()
        self._choices = getattr(model.config, "num_experts_per_tok", None)
        self._waiting: Iterator[tuple[Any, Batch]] = iter(())

    def forward(self, token_ids: Tensor, batch: Batch) -> Tensor:
        positions = torch.zeros_like(token_ids)
        if batch.split_point is None:
            _write_positions(batch, positions)
        else:
            batch.split_point(_write_positions, (positions,))
        self._waiting = ((layer, batch) for layer in self.attention)
        positions.clamp_(max=self._last_position)  # drafts reach past the context, and a table of positions does not
        return run_backbone(self.backbone, token_ids, positions)[0][:, 0]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        layer, batch = next(self._waiting)
        size = layer.attn_output_shape[1]
        parts = [x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (query, key, value)]
        attn_output = layer.attend(batch, torch.cat(parts, 1)[:, :, 0].to(self._dtype))
        return attn_output[:, None, :, : value.shape[3]].to(value.dtype).contiguous()

    def cost(self, work: StepSize) -> Cost:
        """Every weight but the embedding is taken for a matrix, and a stack of them for experts chosen evenly."""
        flops, read = -2.0 * self._embedding_size, -float(self._embedding_size)
        for weight in self.backbone.parameters():
            chosen = min(1.0, self._choices / len(weight)) if weight.ndim == 3 and self._choices else 1.0
            flops += 2 * weight.numel() * chosen
            read += weight.numel() * (1 - (1 - chosen) ** work.rows)
        return Cost(flops * work.rows, read * self._dtype.itemsize)


class Head(Layer):
    """From hidden states to logits."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION))

    def __init__(self, site: Site, head: Any) -> None:
        super().__init__()
        self.head = head
        self._dtype, self._size = site.dtype, head.get_input_embeddings().weight.numel()

    def forward(self, hidden: Tensor) -> Tensor:
        return run_head(self.head, hidden).to(self._dtype).contiguous()

    def cost(self, work: StepSize) -> Cost:
        return Cost(2 * self._size * work.requests, self._size * self._dtype.itemsize)


def as_stages(
    site: Site, model: Any, head: nn.Module, calls: Sequence[AttentionCall], capturable: bool = True
) -> nn.Module:
    backbone = Backbone(site, model, calls, capturable)
    route_attention(model, backbone.attend)
    return nn.Sequential(backbone, Head(site, head))


def _paged_attention(site: Site, call: AttentionCall) -> PagedAttention:
    size = -(-max(call.key_size, call.value_size) // _HEAD_SIZE_STEP) * _HEAD_SIZE_STEP
    sinks = None if call.sinks is None else call.sinks.detach().flatten().to(site.dtype)
    no_rotation = identity_rotary_table(site, size)  # the model has applied its own
    case = AttentionCase(
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_size=size,
        rotary_size=no_rotation.shape[2],
        window=call.window,
        sinks=sinks is not None,
        dtype=site.dtype,
        cache_dtype=site.cache_dtype,
        page_size=site.page_size,
    )
    return PagedAttention(site, case, Rotation(no_rotation), call.scale, sinks)


def _write_positions(batch: Batch, positions: Tensor) -> None:
    known = [groups[0].positions for groups in (batch.decode, batch.prefill) if groups]
    torch.cat(known, out=positions[: len(batch.token_ids)])
