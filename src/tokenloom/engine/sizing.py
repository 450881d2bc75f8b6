"""The sizes of the batch and the cache. All ranks must make the same plans, so each size is the least of theirs."""

import logging
import math
from typing import NamedTuple

import torch

from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import StepSize
from tokenloom.loading.meta_model import MetaModel
from tokenloom.parallel.world import World
from tokenloom.runner import memory
from tokenloom.runner.devices import DeviceShare
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_PROBED_CONTEXT = 16384
_USUAL_REQUEST_TOKENS = 768
_STEP_BYTES = 4 * memory.GIB  # roughly, for activations and graphs; they are measured only later


class CacheSize(NamedTuple):
    num_pages: int
    num_states: int
    bytes: int
    context: int  # a request of this length always fits
    max_num_seqs: int  # fewer than were asked for, where memory holds too few recurrent states


def least(value: int, world: World) -> int:
    return int(world.control.all_reduce(torch.tensor([value]), "min"))


def batch_limits(options: EngineOptions, layout: KVLayout, share: DeviceShare, world: World) -> tuple[int, int]:
    """--max-num-seqs and --max-num-batched-tokens, or their defaults. Call it once the weights are loaded."""
    if share.device.type == "cpu":
        sequences, tokens = 64, 512
    else:
        is_small = least(torch.cuda.mem_get_info(share.device)[1], world) < 40 * memory.GIB
        fewest, tokens = (128, 2048) if is_small else (256, 8192)
        cache_bytes = memory.gpu_budget(options, share) - _STEP_BYTES
        if options.num_gpu_blocks_override is not None:
            cache_bytes = options.num_gpu_blocks_override * layout.page_bytes
        sequences = least(requests_held(layout, cache_bytes, fewest), world)
    return options.max_num_seqs or sequences, options.max_num_batched_tokens or tokens


def requests_held(layout: KVLayout, cache_bytes: float, fewest: int) -> int:
    """How many requests of a usual length the cache holds, from `fewest` to four times that.

    It is rounded up: requests that wait for a slot beside free pages end a batch late, and nearly alone.
    More would only be preempted, and each slot costs memory of its own: penalties, and logits in the graphs.
    """
    page_bytes = layout.paging.most_held(_USUAL_REQUEST_TOKENS, 1) * layout.page_bytes
    request_bytes = max(page_bytes + 2 * layout.state_bytes, 4 * layout.state_bytes)  # states get half of it at most
    return min(max(fewest, math.ceil(cache_bytes / request_bytes / 128) * 128), 4 * fewest)


def costly_context(meta_model: MetaModel, world: World) -> int:
    """The context at which attention doubles a prompt token's FLOPs. A small model's steps are short at any context,
    hence the floor."""
    near, far = (meta_model.cost(StepSize(1, 128, past)).flops for past in (0, _PROBED_CONTEXT))
    return least(max(_PROBED_CONTEXT, round(_PROBED_CONTEXT * near / max(far - near, near / 1000))), world)


def size_cache(
    options: EngineOptions,
    runner: ModelRunner,
    max_positions: int,
    max_num_batched_tokens: int,
    share: DeviceShare,
    world: World,
    graph_bytes: int,
) -> CacheSize:
    """What the memory that is left holds, less `graph_bytes`."""
    layout, drafts, slots = runner.kv_store.layout, options.num_speculative_tokens, runner.slots.count
    announce = world.rank_info.rank == 0
    longest_step = max(max_num_batched_tokens, 2 * (drafts + 1))  # two decode steps may be under way
    one_request = layout.paging.most_held(max_positions, longest_step)
    affordable = memory.affordable_pools(options, layout, share, slots, one_request, graph_bytes)
    pages, states = (least(count, world) for count in affordable)
    fitting = layout.longest_context(pages, longest_step, max_positions)
    context = memory.choose_context(options, max_positions - drafts, fitting - drafts, announce)
    if 0 < states < 2 * slots:
        slots = states // 2
        if options.max_num_seqs is not None and announce:
            logger.warning("Only %d requests run at once: memory holds no more recurrent states.", slots)
    return CacheSize(pages, states, pages * layout.page_bytes + states * layout.state_bytes, context, slots)
