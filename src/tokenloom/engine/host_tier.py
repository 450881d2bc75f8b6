"""Sizes the host tier, and prices its copies against the model's own work."""

import psutil
import torch

from tokenloom.core.errors import ConfigError, NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.engine.sizing import least
from tokenloom.layers.base import StepSize
from tokenloom.loading.meta_model import MetaModel
from tokenloom.parallel.world import World
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.memory import GIB
from tokenloom.runner.speculation.setup import FLOPS_A_BYTE
from tokenloom.scheduler.host_tier import HostTierConfig

# Times are in bytes that the device reads meanwhile. They are nominal, so that a run repeats itself.
_COPIED_BYTE = {"cuda": 64.0, "cpu": 2.0}
_TOKEN_IN_A_LAYER = {"cuda": 3e5, "cpu": 1e4}  # all but the products, which is most of a small model's prefill
_TOKENS_STORED_AHEAD = 65536  # a prompt takes all its pages at once


def check_host_tier(options: EngineOptions, world: World) -> None:
    """Before the weights load."""
    if not (size := options.kv_offloading_size):
        return
    if not options.enable_prefix_caching:
        raise ConfigError("--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns off.")
    needed, free = size * world.rank_info.local_size / options.world_size, psutil.virtual_memory().available / GIB
    if needed > free:
        raise NotEnoughMemoryError(
            f"--kv-offloading-size needs {needed:.1f} GiB of this host's memory, and {free:.1f} GiB are free."
        )


def host_tier_config(
    options: EngineOptions, layout: KVLayout, meta_model: MetaModel, world: World
) -> HostTierConfig | None:
    """Each rank gets an equal share. Recurrent states, where there are any, get half of it."""
    if not options.kv_offloading_size:
        return None
    share = options.kv_offloading_size * GIB / options.world_size
    has_states = layout.paging.state_interval is not None
    states = least(int(share / 2 // max(1, layout.state_bytes)), world) if has_states else 0
    pages = least(int((share - states * layout.state_bytes) // max(1, layout.page_bytes)), world)
    if not pages or (has_states and not states):
        smallest = 2 * max(layout.page_bytes, layout.state_bytes) * options.world_size / GIB
        raise ConfigError(f"--kv-offloading-size is too small to hold anything: give it at least {smallest:.2g} GiB.")

    device_type = meta_model.site.kernels.platform.device_type
    token = meta_model.cost(StepSize(1, 128)).flops / 128 / FLOPS_A_BYTE[device_type]
    token += len(meta_model.caches) * _TOKEN_IN_A_LAYER[device_type]
    copies = [size * _COPIED_BYTE[device_type] for size in (layout.page_bytes, layout.state_bytes)]
    times = torch.tensor([token, *copies, meta_model.cost(StepSize(1, 1)).stored_bytes], dtype=torch.float64)
    token, *others = world.control.all_reduce(times, "max").tolist()
    page_time, state_time, step_time = (time / token for time in others)
    stored_ahead = layout.paging.pages_for(_TOKENS_STORED_AHEAD) * len(layout.groups)
    return HostTierConfig(pages, states, page_time, state_time, step_time, stored_ahead)
