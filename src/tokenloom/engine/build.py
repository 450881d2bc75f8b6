"""From options to one rank's engine: loaded, warmed up, its cache sized and its graphs captured."""

import gc
import logging
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Thread

import torch
from torch import nn

from tokenloom.core.errors import ConfigError, NotEnoughMemoryError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineInfo
from tokenloom.engine import sizing
from tokenloom.engine.commands import Commands
from tokenloom.engine.engine import Engine
from tokenloom.engine.host_tier import check_host_tier, host_tier_config
from tokenloom.engine.invariance import check_invariance
from tokenloom.engine.sleeper import Sleeper
from tokenloom.engine.trainer_link import TrainerLink
from tokenloom.engine.updater import Updater
from tokenloom.engine.weights import EngineWeights
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Site
from tokenloom.layers.caching import CachingLayer
from tokenloom.layers.embedding import NoHead
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import load_model, open_weights
from tokenloom.loading.meta_model import MetaModel, site_for
from tokenloom.models.describe import describe_model
from tokenloom.models.draft_model import DraftModel
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import RankInfo, enter_phase
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.replicas import replica_options
from tokenloom.parallel.world import World
from tokenloom.runner import agreement, devices, memory
from tokenloom.runner.adapters import Adapters
from tokenloom.runner.cuda_graphs import CudaGraphs, GraphCapture
from tokenloom.runner.graph_shapes import GraphShapes
from tokenloom.runner.host_cache import HostCache
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.kv_store import KVStore
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.pooler import Pooler
from tokenloom.runner.sampler import Sampler
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.setup import load_draft_model, make_drafter, make_pacer
from tokenloom.runner.transfer import Transfers
from tokenloom.runner.vision import Vision
from tokenloom.runner.warm_up import pooling_plan, warm_up, warm_up_plans
from tokenloom.scheduler.scheduler import Scheduler, SchedulerConfig
from tokenloom.scheduler.step_plan import StepPlan

logger = logging.getLogger(__name__)


@dataclass
class _PhaseTimer:
    """It also tells the watchdog."""

    rank_info: RankInfo
    seconds: dict[str, float] = field(default_factory=dict)
    _phase: str = "config"
    _last: float = field(default_factory=time.perf_counter)

    def begin(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[self._phase], self._phase, self._last = now - self._last, phase, now
        enter_phase(self.rank_info, phase)


def build_engine(
    options: EngineOptions, files: ConfigFiles, rank_info: RankInfo, graphs: GraphCapture | None = None
) -> Engine:
    """`graphs` stands in for CUDA graphs. With it, a CPU warms up and captures as a GPU does."""
    timer = _PhaseTimer(rank_info)
    hashing = devices.start_hashing_triton(options.device, rank_info)  # first, as the config is still on its way
    description = describe_model(files)
    timer.begin("device")
    if (options.max_model_len or 0) > description.max_context:
        raise ConfigError(
            f"--max-model-len {options.max_model_len} is above the {description.max_context} positions of "
            f"{options.model}. To stretch them, set rope_parameters through --hf-overrides."
        )
    share = devices.claim_device(options.device, rank_info)
    meta_model = MetaModel(description, options, share.device.type, rank_info.rank)
    meta_model.plan()  # a layout that cannot work fails before the weights load
    check_invariance(options, description, meta_model.model)
    memory.check_weights_fit(options, meta_model.weight_bytes, share)
    replica = replica_options(options, equations_of(meta_model.model))
    if rank_info.world_size > 1:
        timer.begin("joining")
    world = World(rank_info, share.device if share.is_own_gpu else None, replica.world_size, options.batch_invariant)
    if replica is not options:
        meta_model = MetaModel(description, replica, share.device.type, world.rank)
    if rank_info.world_size > 1:
        timer.begin("collectives")
        agreement.connect_ranks(options, meta_model, world, share)
    options = replica  # from here on, a rank knows only its own replica's layout
    check_host_tier(options, world)
    timer.begin("weights")
    try:
        return _build(options, files, description, meta_model, world, share, graphs, timer, hashing)
    except torch.OutOfMemoryError:
        raise NotEnoughMemoryError(
            f"{share.device} ran out of memory while loading {options.model}. Lower --max-num-batched-tokens, "
            "--max-num-seqs or --gpu-memory-utilization, or raise --tensor-parallel-size."
        ) from None


def _build(
    options: EngineOptions,
    files: ConfigFiles,
    description: ModelDescription,
    meta_model: MetaModel,
    world: World,
    share: devices.DeviceShare,
    graphs: GraphCapture | None,
    timer: _PhaseTimer,
    hashing: Thread | None,
) -> Engine:
    """Each phase needs those before it: the cache gets the memory that warm-up leaves, and graphs hold its address."""
    device, rank = share.device, world.rank
    site = site_for(
        description, options, Registry(detect_platform(device), options.kernels, options.batch_invariant), device, rank
    )
    vision = Vision(files, description, site)
    model = load_model(description, site, options)
    draft_model = load_draft_model(description, site, options, model)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what the weights passed through would count against the cache
    agreement.agree_on_exchanges([model, draft_model], world)
    timer.begin("warm-up")
    if hashing is not None:
        hashing.join()  # or the first launch would take the hash again

    kv_store = _make_kv_store(options, site, model, draft_model)
    max_num_seqs, max_tokens = sizing.batch_limits(options, kv_store.layout, share, world)
    step_tokens = vision.most_step_tokens(max_tokens)
    runner = _make_runner(options, description, site, world, model, draft_model, kv_store, max_num_seqs, step_tokens)
    vision.before_warm_up(runner)
    generates = not description.only_pools and not any(isinstance(module, NoHead) for module in model.modules())
    shapes = GraphShapes.of(runner, options, max_tokens)
    shapes = shapes if generates else replace(shapes, decode=[])
    if graphs is None and share.is_own_gpu and not options.enforce_eager:
        shapes, graphs = shapes.capturable(runner.executor, site.kernels), CudaGraphs()
    shapes = shapes.agreed(world.control)
    site.kernels.check_overrides_apply()
    if device.type == "cuda" or graphs is not None:
        max_length = site.max_positions - options.num_speculative_tokens
        plans = warm_up_plans(max_tokens, max_num_seqs, max_length, agreement.turning_points(site, world))
        if runner.pooler is not None:
            plans = [*(plans if generates else ()), *map(pooling_plan, plans)]
        if device.type == "cuda" and site.kernels.platform.has_triton:
            _compile_if_cold(runner, site.kernels, plans, None if graphs is None else shapes, world)
        warm_up(runner, plans)

    graph_bytes = 0 if graphs is None else shapes.estimated_bytes(runner, description.config.hidden_size, site.dtype)
    timer.begin("vision tower")
    vision.load(runner, draft_model, world, share, max_tokens, graph_bytes)
    timer.begin("graphs")
    if vision.info is None:
        del timer.seconds["vision tower"]
    longest_chunk, held_back = vision.longest_chunk(max_tokens), graph_bytes + vision.held_back_bytes
    cache = sizing.size_cache(options, runner, site.max_positions, longest_chunk, share, world, held_back)
    kv_store.allocate(cache.num_pages, cache.num_states)
    if host_tier := host_tier_config(options, kv_store.layout, meta_model, world):
        runner.host_cache = HostCache(kv_store, host_tier.num_pages, host_tier.num_states, device)
    _capture_graphs(runner, graphs, shapes)
    if device.type == "cuda":
        gc.collect()  # after so many new objects a full collection is due, and it would stall dozens of steps
    timer.begin("serving")
    if world.rank_info.rank == 0:
        dtype, size = str(site.dtype).removeprefix("torch."), cache.bytes / memory.GIB
        logger.info("%s on %s in %s: context %d, cache %.1f GiB.", options.model, device, dtype, cache.context, size)

    info = EngineInfo(
        vocab_size=description.config.vocab_size,
        max_model_len=cache.context,
        max_logprobs=description.config.vocab_size if options.max_logprobs == -1 else options.max_logprobs,
        eos_token_ids=description.eos_token_ids,
        default_sampling=description.default_sampling,
        keeps_states=bool(cache.num_states),
        generates=generates,
        pooling=None if runner.pooler is None else runner.pooler.info,
        pictures=vision.info,
        no_pictures=vision.absence,
        start_up=timer.seconds,
    )
    config = SchedulerConfig(
        num_pages=cache.num_pages,
        num_states=cache.num_states,
        max_num_seqs=cache.max_num_seqs,
        max_num_batched_tokens=max_tokens,
        paging=kv_store.layout.paging,
        prefix_caching=options.enable_prefix_caching,
        costly_context=sizing.costly_context(meta_model, world),
        max_adapters=options.max_loras,
        host_tier=host_tier,
        prefilled_after_picture=vision.prefilled_after_picture,
    )
    pacer = make_pacer(options, runner.decode_steps.buckets, max_tokens, meta_model, draft_model, world.control)
    seed = sizing.least(secrets.randbits(62) if options.seed is None else options.seed % 2**62, world)
    sleeper = Sleeper(runner, draft_model, partial(_capture_graphs, runner, graphs, shapes), world.control)
    weights = EngineWeights(options, description, site, runner, draft_model)
    updater = Updater(weights, TrainerLink(options, world.rank_info, device), world.control)
    return Engine(info, Scheduler(config, pacer), runner, Commands(sleeper, updater), world, seed)


def _capture_graphs(runner: ModelRunner, graphs: GraphCapture | None, shapes: GraphShapes) -> None:
    if graphs is not None:  # a pool of CUDA graphs ends with the last of them, so each capture takes a new one
        runner.capture_graphs(
            CudaGraphs() if isinstance(graphs, CudaGraphs) else graphs, shapes.decode, shapes.piecewise
        )


def _compile_if_cold(
    runner: ModelRunner, kernels: Registry, plans: list[StepPlan], shapes: GraphShapes | None, world: World
) -> None:
    from tokenloom.runner import cold_start  # it imports Triton

    marker = cold_start.warm_marker(kernels, ([plan.num_tokens for plan in plans], shapes))
    if sizing.least(int(marker.exists()), world):  # the rehearsal has collectives, so all ranks join it or none
        return
    with cold_start.compiling_side_by_side(runner.device):
        warm_up(runner, plans)
        if shapes is not None:
            runner.capture_graphs(cold_start.Rehearsal(), shapes.decode, shapes.piecewise)
    runner.drop_graphs()
    torch.cuda.empty_cache()
    with suppress(OSError):  # a cache that is read-only
        marker.touch()


def _make_kv_store(options: EngineOptions, site: Site, model: nn.Module, draft_model: DraftModel | None) -> KVStore:
    modules = [*model.modules(), *(draft_model.modules() if draft_model else ())]
    layers = [layer for layer in modules if isinstance(layer, CachingLayer)]
    declared, lookahead = [layer.declared_cache for layer in layers], 0 if draft_model is None else 1
    return KVStore(layers, KVLayout(declared, site.page_size, options.num_speculative_tokens, lookahead), site.device)


def _make_runner(
    options: EngineOptions,
    description: ModelDescription,
    site: Site,
    world: World,
    model: nn.Module,
    draft_model: DraftModel | None,
    kv_store: KVStore,
    max_num_seqs: int,
    max_tokens: int,
) -> ModelRunner:
    def executor_of(module: nn.Module, captures: list[str]) -> Executor:
        plan = compile_plan(equations_of(module), site.layout, captures)
        owner = description.config if module is model or draft_model is None else draft_model
        return Executor(plan, module, world, owner.hidden_size, site.dtype)

    drafts = options.num_speculative_tokens
    slots = Slots(max_num_seqs, site.max_positions, drafts, kv_store.layout, Transfers(site.device))
    vocab_size, mode = description.config.vocab_size, options.logprobs_mode
    sampler = Sampler(max_num_seqs, vocab_size, site.dtype, site.kernels, slots.transfers, mode)
    adapters = Adapters(description, options, site, model, slots, max_tokens)
    executor = executor_of(model, draft_model.target_captures if draft_model else [])
    drafter = make_drafter(options, slots, draft_model, executor_of)
    pooler = None
    if description.pooling is not None:
        width = description.config.hidden_size
        pooler = Pooler(description.pooling, executor, slots, width, open_weights(options, site))
    return ModelRunner(executor, kv_store, slots, sampler, drafter, pooler, adapters)
