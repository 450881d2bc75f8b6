"""From options to one rank's engine, loaded, warmed up and ready."""

import logging
import secrets
from dataclasses import replace

import torch
from torch import nn

from tokenloom.core.errors import ConfigError, NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineInfo
from tokenloom.engine.engine import Engine
from tokenloom.kernels.cache import StateCache
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Site, StepSize
from tokenloom.layers.caching import CachingLayer
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.models.config import ModelDescription, describe_model
from tokenloom.models.loader import load_model
from tokenloom.models.meta_model import MetaModel, site_for
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import RankInfo
from tokenloom.parallel.plan import stages_of
from tokenloom.parallel.world import World
from tokenloom.runner import devices, memory
from tokenloom.runner.kv_store import CacheLayout
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.piecewise import short_step_bytes, short_step_sizes
from tokenloom.runner.sampler import Sampler
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.setup import load_draft_model, make_drafter, make_pacer
from tokenloom.runner.transfer import Transfers
from tokenloom.runner.warm_up import warm_up
from tokenloom.scheduler.pacer import step_widths
from tokenloom.scheduler.scheduler import Limits

logger = logging.getLogger(__name__)
phases = logging.getLogger(f"{__name__}.phases")  # each as it ends, for `tokenloom bench start`


def build_engine(options: EngineOptions, files: ConfigFiles, rank_info: RankInfo) -> tuple[Engine, World]:
    phases.debug("imports")
    description = describe_model(files)
    phases.debug("config")
    if (options.max_model_len or 0) > description.max_context:
        raise ConfigError(
            f"--max-model-len {options.max_model_len} is above the {description.max_context} positions of "
            f"{options.model}. To stretch them, set rope_parameters through --hf-overrides."
        )
    device = devices.choose_device(options.device, rank_info)
    sharers = devices.ranks_sharing(options.device, device, rank_info)
    meta_model = MetaModel(description, options, device.type, rank_info.rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if problem := devices.missing_build_tool():
            raise ConfigError(problem)
    memory.check_weights_fit(options, meta_model.weight_bytes, device, sharers)
    phases.debug("device")
    # NCCL refuses two ranks on one card.
    world = World(rank_info, "nccl" if device.type == "cuda" and sharers == 1 else "gloo")
    try:
        return _build(options, description, meta_model, world, device, sharers), world
    except torch.OutOfMemoryError:
        raise NotEnoughMemoryError(
            f"{device} ran out of memory while loading {options.model}. Lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization, or raise --tensor-parallel-size."
        ) from None


def _build(
    options: EngineOptions,
    description: ModelDescription,
    meta_model: MetaModel,
    world: World,
    device: torch.device,
    sharers: int,
) -> Engine:
    config, rank, reach = description.config, world.rank_info.rank, options.num_speculative_tokens
    kernels = Registry(detect_platform(device), options.kernels)
    site = site_for(description, options, kernels, device, rank)
    meta_model.plan()  # a layout that cannot work fails before the weights load
    model = load_model(description, site, options)
    draft_model = load_draft_model(description, site, options, model)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what the weights passed through would count against the cache
    phases.debug("weights")
    modules = [*model.modules(), *(draft_model.modules() if draft_model else ())]
    layers = [layer for layer in modules if isinstance(layer, CachingLayer)]
    cache = CacheLayout([layer.declared_cache for layer in layers], site.page_size, reach, int(bool(draft_model)))
    limits = _limits(options, cache, meta_model, world, device)

    def executor_of(module: nn.Module) -> Executor:
        plan = compile_plan(list(stages_of(module)), site.layout)
        return Executor(plan, module, world, config.hidden_size, site.dtype)

    slots = Slots(limits.max_num_seqs, site.max_positions, reach, cache.paging, Transfers(device))
    executor = executor_of(model)
    runner = ModelRunner(executor, slots, make_drafter(options, slots, draft_model, executor_of))
    widths = {size: step_widths(size, reach, limits.max_step_tokens) for size in runner.buckets}
    shapes = [(size, width) for size in widths for width in widths[size]]
    rows = [size * width for size, width in shapes]
    short_sizes = short_step_sizes(executor, limits.max_step_tokens)
    uses_graphs = device.type == "cuda" and sharers == 1 and not options.enforce_eager
    if uses_graphs and (uncapturable := kernels.uncapturable(max(rows))):  # of the model's ops: sampling launches apart
        logger.warning("No CUDA graphs: the kernels chosen for %s wait for the device.", ", ".join(uncapturable))
        uses_graphs = False
    if kernels.uncapturable(max(short_sizes, default=1)):
        short_sizes = []
    seed = _least(secrets.randbits(62) if options.seed is None else options.seed % 2**62, world)
    seed += rank // site.layout.tensor_parallel
    sampler = Sampler(limits.max_num_seqs, config.vocab_size, site.dtype, kernels, slots.transfers, seed)
    kernels.check_overrides_apply()
    if device.type == "cuda":
        cache.allocate(layers, 0, 0, device)
        warm_up(runner, sampler, kernels, limits, site.max_positions - reach, site.layout.data_parallel)
    phases.debug("warm-up")

    # Each graph keeps its logits and, with drafts, a few hidden states' worth for the drafter and each recurrent layer.
    keepers = bool(reach) * (1 + sum(isinstance(layer.declared_cache, StateCache) for layer in layers))
    row_bytes = (config.vocab_size + 8 * keepers * config.hidden_size) * site.dtype.itemsize
    short_bytes = short_step_bytes(short_sizes, len(layers), config.hidden_size * site.dtype.itemsize)
    graph_bytes = uses_graphs * ((sum(rows) + max(rows)) * row_bytes + short_bytes)
    limits, context = _size_pools(options, cache, limits, site, world, sharers, graph_bytes)
    cache.allocate(layers, limits.pages, limits.states, device)
    if uses_graphs:
        with torch.inference_mode():
            runner.capture_graphs(shapes, short_sizes)
    phases.debug("graphs")
    if rank == 0:
        size = (limits.pages * cache.page_bytes + limits.states * cache.state_bytes) / memory.GIB
        dtype = str(site.dtype).removeprefix("torch.")
        logger.info("%s on %s in %s: context %d, cache %.1f GiB.", options.model, device, dtype, context, size)

    info = EngineInfo(
        vocab_size=config.vocab_size,
        max_model_len=context,
        eos_token_ids=description.eos_token_ids,
        default_sampling=description.default_sampling,
        keeps_states=bool(limits.states),
    )
    tensor_parallel = site.layout.tensor_parallel
    peers = world.groups([range(at, site.layout.world_size, tensor_parallel) for at in range(tensor_parallel)], "gloo")
    pacer = make_pacer(options, widths, meta_model, draft_model, world.control)
    return Engine(info, limits, runner, sampler, pacer, peers)


def _size_pools(
    options: EngineOptions, cache: CacheLayout, limits: Limits, site: Site, world: World, sharers: int, set_aside: int
) -> tuple[Limits, int]:
    """The limits with what memory allows filled in, and the context that they hold."""
    reach, slots = options.num_speculative_tokens, limits.max_num_seqs
    longest_step = max(limits.max_step_tokens, 2 * (reach + 1))  # two decode steps may be under way
    one_request = cache.paging.most_held(site.max_positions, longest_step)
    affordable = memory.affordable_pools(options, cache, site.device, sharers, slots, one_request, set_aside)
    pages, states = (_least(count, world) for count in affordable)
    fitting = cache.longest_context(pages, longest_step, site.max_positions)
    context = memory.settle_context(options, site.max_positions - reach, fitting - reach, announce=site.rank == 0)
    if 0 < states < 2 * slots:
        slots = states // 2
        if options.max_num_seqs is not None and site.rank == 0:
            logger.warning("Only %d requests run at once: memory holds no more recurrent states.", slots)
    return replace(limits, pages=pages, states=states, max_num_seqs=slots), context


def _least(value: int, world: World) -> int:
    """One value for all ranks, whose plans must not differ."""
    return int(world.control.all_reduce(torch.tensor([value]), "min"))


def _limits(
    options: EngineOptions, cache: CacheLayout, meta_model: MetaModel, world: World, device: torch.device
) -> Limits:
    if device.type == "cpu":
        sequences, tokens = 64, 512
    elif _least(torch.cuda.mem_get_info(device)[1], world) < 40 * memory.GIB:
        sequences, tokens = 128, 2048
    else:
        sequences, tokens = 256, 8192
    probe = 16384
    near, far = (meta_model.cost(StepSize(1, 128, past)).flops for past in (0, probe))
    return Limits(
        pages=0,
        max_num_seqs=options.max_num_seqs or sequences,
        max_step_tokens=options.max_num_batched_tokens or tokens,
        paging=cache.paging,
        prefix_caching=options.enable_prefix_caching,
        # A small model's steps are short at any context, hence the floor.
        costly_context=_least(max(probe, round(probe * near / max(far - near, near / 1000))), world),
    )
