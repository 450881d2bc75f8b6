"""From options to one rank's engine, loaded, warmed up and ready."""

import logging
import secrets
from dataclasses import replace

import torch

from tokenloom.core.errors import ConfigError, NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineInfo
from tokenloom.engine import devices, memory
from tokenloom.engine.cache_layout import CacheLayout
from tokenloom.engine.engine import Engine
from tokenloom.engine.runner import Runner
from tokenloom.engine.sampler import Sampler
from tokenloom.engine.scheduler import Limits
from tokenloom.engine.transfer import Transfers
from tokenloom.engine.warm_up import warm_up
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Work
from tokenloom.layers.caching import CachingLayer
from tokenloom.models.config import ModelDescription, describe_model
from tokenloom.models.loader import load_model
from tokenloom.models.outline import Outline, site_for
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import Seat
from tokenloom.parallel.world import World

logger = logging.getLogger(__name__)


def build_engine(options: EngineOptions, seat: Seat) -> tuple[Engine, World]:
    description = describe_model(options)
    if (options.max_model_len or 0) > description.max_context:
        raise ConfigError(
            f"--max-model-len {options.max_model_len} is above the {description.max_context} positions of "
            f"{options.model}. To stretch them, set rope_parameters through --hf-overrides."
        )
    device = devices.choose_device(options.device, seat)
    sharers = devices.ranks_sharing(options.device, device, seat)
    outline = Outline(description, options, device.type, seat.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if problem := devices.missing_build_tool():
            raise ConfigError(problem)
    memory.check_weights_fit(options, outline.weight_bytes, device, sharers)
    # NCCL refuses two ranks on one card.
    world = World(seat, "nccl" if device.type == "cuda" and sharers == 1 else "gloo")
    try:
        return _build(options, description, outline, world, device, sharers), world
    except torch.OutOfMemoryError:
        raise NotEnoughMemoryError(
            f"{device} ran out of memory while loading {options.model}. Lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization, or raise --tensor-parallel-size."
        ) from None


def _build(
    options: EngineOptions,
    description: ModelDescription,
    outline: Outline,
    world: World,
    device: torch.device,
    sharers: int,
) -> Engine:
    config, rank = description.config, world.seat.rank
    kernels = Registry(detect_platform(device), options.kernels)
    site = site_for(description, options, kernels, device, rank)
    plan = outline.plan()
    model = load_model(description, site, options)
    layers = [layer for layer in model.modules() if isinstance(layer, CachingLayer)]
    cache = CacheLayout(outline.caches, options.block_size)
    limits = _limits(options, cache, outline, world, device)

    uncapturable = kernels.uncapturable(limits.max_num_seqs)  # of the model's ops: sampling launches apart
    transfers = Transfers(device)
    executor = Executor(plan, model, world, config.hidden_size, site.dtype)
    runner = Runner(executor, cache.paging, limits.max_num_seqs, site.max_positions, transfers)
    seed = _least(secrets.randbits(62) if options.seed is None else options.seed % 2**62, world)
    seed += rank // site.layout.tensor_parallel
    sampler = Sampler(limits.max_num_seqs, config.vocab_size, site.dtype, kernels, transfers, seed)
    kernels.check_overrides_apply()

    uses_graphs = device.type == "cuda" and sharers == 1 and not options.enforce_eager
    if uses_graphs and uncapturable:
        logger.warning("No CUDA graphs: the kernels chosen for %s wait for the device.", ", ".join(uncapturable))
        uses_graphs = False
    if device.type == "cuda":
        cache.allocate(layers, 0, device)
        warm_up(runner, sampler, transfers, kernels, limits, site.max_positions, site.layout.data_parallel)

    one_request = cache.paging.most_held(site.max_positions, limits.max_step_tokens)
    graph_bytes = uses_graphs * (sum(runner.buckets) + runner.buckets[-1]) * config.vocab_size * site.dtype.itemsize
    pages = _least(memory.affordable_pages(options, cache, device, sharers, one_request, graph_bytes), world)
    fitting = cache.longest_context(pages, limits.max_step_tokens, site.max_positions)
    context = memory.settle_context(options, site.max_positions, fitting, announce=rank == 0)
    cache.allocate(layers, pages, device)
    if uses_graphs:
        with torch.inference_mode():
            runner.capture_graphs()
    if rank == 0:
        size = pages * cache.page_bytes / memory.GIB
        dtype = str(site.dtype).removeprefix("torch.")
        logger.info("%s on %s in %s: context %d, cache %.1f GiB.", options.model, device, dtype, context, size)

    info = EngineInfo(
        vocab_size=config.vocab_size,
        max_model_len=context,
        eos_token_ids=description.eos_token_ids,
        default_sampling=description.default_sampling,
    )
    tensor_parallel = site.layout.tensor_parallel
    peers = world.groups([range(at, site.layout.world_size, tensor_parallel) for at in range(tensor_parallel)], "gloo")
    return Engine(info, replace(limits, pages=pages), runner, sampler, transfers, peers)


def _least(value: int, world: World) -> int:
    """One value for all ranks, whose plans must not differ."""
    return int(world.control.all_reduce(torch.tensor([value]), "min"))


def _limits(options: EngineOptions, cache: CacheLayout, outline: Outline, world: World, device: torch.device) -> Limits:
    if device.type == "cpu":
        sequences, tokens = 64, 512
    elif _least(torch.cuda.mem_get_info(device)[1], world) < 40 * memory.GIB:
        sequences, tokens = 128, 2048
    else:
        sequences, tokens = 256, 8192
    probe = 16384
    near, far = (outline.cost(Work(1, 128, past)).flops for past in (0, probe))
    return Limits(
        pages=0,
        max_num_seqs=options.max_num_seqs or sequences,
        max_step_tokens=options.max_num_batched_tokens or tokens,
        paging=cache.paging,
        prefix_caching=options.enable_prefix_caching,
        # A small model's steps are short at any context, hence the floor.
        costly_context=_least(max(probe, round(probe * near / max(far - near, near / 1000))), world),
    )
