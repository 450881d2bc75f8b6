"""Stand-ins for the references whose very method depends on the batch. They run on invariant arithmetic too."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata
from tokenloom.kernels.op import Function
from tokenloom.kernels.ops import delta_net, mamba, routing
from tokenloom.kernels.ops.masks import dense_batches
from tokenloom.kernels.ops.routing import Held, Routing


def absorbed_attention(q: Tensor, q_rotary: Tensor, cache: Tensor, metadata: DecodeMetadata, scale: float) -> Tensor:
    """As one call of attention, since a product over a padded context would round by its length."""
    queries, out, (_, heads, rank) = torch.cat([q, q_rotary], -1), q.new_empty(q.shape), q.shape
    for dense in dense_batches(metadata):
        requests, context = dense.locations.shape
        entries = cache.index_select(0, dense.locations.view(-1)).to(q.dtype).view(requests, 1, context, -1)
        own = queries[dense.rows].view(requests, -1, heads, cache.shape[1]).transpose(1, 2)
        attended = F.scaled_dot_product_attention(
            own, entries, entries[..., :rank], dense.mask, scale=scale, enable_gqa=True
        )
        out[dense.rows] = attended.transpose(1, 2).flatten(0, 1)
    return out


def _delta_by_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = []
    columns = (q[..., None], k[..., None], v, beta, decay.exp()[..., None])
    for query, key, value, strength, kept in zip(*(x.unbind(2) for x in columns), strict=True):
        state = state * kept
        state += key * (strength * (value - (state * key).sum(2)))[:, :, None]
        outputs.append((state * query).sum(2))
    return torch.stack(outputs, 2), state


def _mamba_by_token(state: Tensor, writes: Tensor, b: Tensor, c: Tensor, decays: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    columns = (writes[..., None], b[..., None, :], c[..., None, :], decays.exp()[..., None, None])
    for write, own_b, own_c, kept in zip(*(x.unbind(2) for x in columns), strict=True):
        state = state * kept + write * own_b
        outputs.append((state * own_c).sum(-1))
    return torch.stack(outputs, 2), state


def without_turns(route: Function) -> Function:
    """Sets of ranks take turns at the shared experts by a token's row, which moves their term within the ranks' sum."""

    def route_by_token(logits: Tensor, routing: Routing, held: Held, *args: Any, **kwargs: Any) -> Any:
        return route(logits, routing, replace(held, takes_turns=False), *args, **kwargs)

    return route_by_token


route = without_turns(routing.route)
# A chunk's closed form rounds otherwise than decoding does, and by where the chunk starts.
delta_prefill = partial(delta_net.delta_prefill, scan=_delta_by_token)
delta_decode = partial(delta_net.delta_decode, scan=_delta_by_token)
delta_commit = partial(delta_net.delta_commit, scan=_delta_by_token)
mamba_scan = partial(mamba.mamba_scan, scan=_mamba_by_token)
