"""Fits the weights, the cache and the context into the memory that there is."""

import logging

import torch

from tokenloom.core.errors import NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.runner.devices import DeviceShare
from tokenloom.runner.kv_layout import KVLayout

logger = logging.getLogger(__name__)

GIB = 2**30
_CUDA_CONTEXT_BYTES = 0.75 * GIB  # what the process holds outside PyTorch's allocator
_CUDA_SLACK_BYTES = 0.5 * GIB  # for kernels that load later, and the allocator's fragments
_USUAL_CPU_CACHE_BYTES = 2 * GIB
_SPARE_STATES = 256  # snapshots that stay cached even while every slot runs


def check_weights_fit(options: EngineOptions, needed: int, share: DeviceShare) -> None:
    device, free = share.device, share.free_bytes
    if needed < free:
        return
    gpus = options.tensor_parallel_size * 2
    while needed * options.tensor_parallel_size / gpus > 0.7 * free and gpus < 1024:
        gpus *= 2
    remedy = f"Try --tensor-parallel-size {gpus}, or see `tokenloom plan {options.model} --gpus {gpus}`."
    if device.type == "cpu":
        remedy = "Try a smaller model" + (", or --dtype bfloat16." if options.dtype in ("auto", "float32") else ".")
    raise NotEnoughMemoryError(
        f"{options.model} needs {needed / GIB:.1f} GiB for its weights, and {device} has {free / GIB:.1f} GiB free. "
        + remedy
    )


def gpu_budget(options: EngineOptions, share: DeviceShare) -> float:
    """The bytes that --gpu-memory-utilization still allows, as far as they are free."""
    allowed = options.gpu_memory_utilization * torch.cuda.mem_get_info(share.device)[1] / share.ranks
    taken = torch.cuda.memory_reserved(share.device) + _CUDA_CONTEXT_BYTES + share.communicator_bytes
    return min(allowed - taken, share.free_bytes - _CUDA_SLACK_BYTES)


def affordable_pools(
    options: EngineOptions,
    layout: KVLayout,
    share: DeviceShare,
    slots: int,
    one_request: int,
    graph_bytes: int,
) -> tuple[int, int]:
    """How many pages and recurrent states. Call it after the largest step has run, so that its memory is taken."""
    device, free = share.device, share.free_bytes
    if device.type == "cpu":
        budget = min((free - graph_bytes) / 2, max(_USUAL_CPU_CACHE_BYTES, one_request * layout.page_bytes))
    else:
        budget = gpu_budget(options, share) - graph_bytes
    states = state_bytes = 0
    if layout.state_bytes:
        states = min(2 * slots + _SPARE_STATES, max(2, int(budget / 2 // layout.state_bytes)))
        state_bytes = (states + 1) * layout.state_bytes
    if options.num_gpu_blocks_override is None:
        return max(0, int((budget - state_bytes) // layout.page_bytes)), states
    needed = options.num_gpu_blocks_override * layout.page_bytes + state_bytes
    if needed > free:
        raise NotEnoughMemoryError(
            f"{options.num_gpu_blocks_override} pages need {needed / GIB:.1f} GiB, and {device} has "
            f"{free / GIB:.1f} GiB free. Lower --num-gpu-blocks-override, or leave it out."
        )
    return options.num_gpu_blocks_override, states


def choose_context(options: EngineOptions, wanted: int, fitting: int, announce: bool) -> int:
    """The context shrinks to what the pool holds, unless the user asked for it and memory is what stands in the way."""
    if fitting == wanted:
        return wanted
    if options.num_gpu_blocks_override is not None:
        remedy = "Raise --num-gpu-blocks-override for more."
    else:
        remedy = "Raise --gpu-memory-utilization or --tensor-parallel-size, or lower --max-num-batched-tokens."
    if fitting < 2:
        raise NotEnoughMemoryError(f"No memory is left for the cache of {options.model}. {remedy}")
    if options.max_model_len is not None and options.num_gpu_blocks_override is None:
        raise NotEnoughMemoryError(
            f"--max-model-len is {wanted}, but the cache holds a context of only {fitting} tokens. {remedy}"
        )
    if announce:
        logger.warning(
            "The context shrinks from %d to %d tokens, which is what the cache holds. %s", wanted, fitting, remedy
        )
    return fitting
