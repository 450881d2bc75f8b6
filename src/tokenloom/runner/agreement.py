"""Brings the ranks together at start-up. A choice that shapes a collective is agreed, since their cards may differ."""

import msgspec
from torch import nn

import tokenloom
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.kernels.ops.reduce_norm import ReduceNormCase
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.layers.base import Site
from tokenloom.loading.meta_model import MetaModel
from tokenloom.moe.layer import MoE
from tokenloom.parallel.equations import stages_of
from tokenloom.parallel.plan import AddNorm
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.self_test import check_collectives, groups_of
from tokenloom.parallel.world import World
from tokenloom.runner.devices import DeviceShare
from tokenloom.runner.fused_reduction import Trial, Verdict

# Paths and shares of a host's own, and what only the front end reads.
_MAY_DIFFER = {
    *("model", "device", "gpu_memory_utilization", "kv_offloading_size", "step_timeout", "startup_timeout"),
    *("tokenizer", "chat_template", "generation_config", "allowed_local_media_path", "allowed_media_domains"),
}


def connect_ranks(options: EngineOptions, meta_model: MetaModel, world: World, share: DeviceShare) -> None:
    """Before the weights load."""
    check_started_alike(options, meta_model, world, share)
    for group in groups_of(meta_model.plan(), world):
        check_collectives(group, share.device)
    try_fused_reductions(options, meta_model, world, share)


def check_started_alike(options: EngineOptions, meta_model: MetaModel, world: World, share: DeviceShare) -> None:
    settings = {name: value for name, value in msgspec.to_builtins(options).items() if name not in _MAY_DIFFER}
    if drafts := settings["speculative_config"]:
        drafts.pop("model")
    settings |= {
        "the version": tokenloom.__version__,
        "the kind of device": f"{share.device.type}{'' if share.is_own_gpu else ', shared'}",
        "dtype": str(meta_model.site.dtype),
        "having a host tier": bool(options.kv_offloading_size),
    }
    first, *others = world.control.gather_values(settings)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other.get(name) != first[name]:
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {name}: {first[name]} and {other.get(name)}. "
                    "Run the same command on every host."
                )


def try_fused_reductions(
    options: EngineOptions, meta_model: MetaModel, world: World, share: DeviceShare
) -> dict[int, Verdict]:
    """By the size of the group. Only ranks with a card each can share memory."""
    if not share.is_own_gpu:
        return {}
    plan, specs = meta_model.plan(), dict(stages_of(equations_of(meta_model.model)))
    norms = {step.fusable_ranks(specs[step.norm]): step.norm for step in plan.body if isinstance(step, AddNorm)}
    kernels = Registry(detect_platform(share.device), options.kernels, options.batch_invariant)
    verdicts = {}
    for ranks in sorted(filter(None, norms)):
        width = len(meta_model.model.get_parameter(f"{norms[ranks]}.weight"))
        case = ReduceNormCase(ranks=ranks, width=width, dtype=meta_model.site.dtype)
        group = world.groups(plan.layout.partition(ranks))
        verdicts[ranks] = Trial(group, world, case, kernels, share.device, not options.enforce_eager).run()
    kernels.check_overrides_apply()
    return verdicts


def agree_on_exchanges(models: list[nn.Module | None], world: World) -> None:
    """Dynamic dispatch sends quantised rows only if all ranks would quantise them at the same token counts."""
    layers = [layer for model in models if model for layer in model.modules() if isinstance(layer, MoE)]
    if world.rank_info.world_size > 1:  # also without experts: here the ranks wait until all have their weights
        choices = world.control.gather_values([layer.quantized_sizes() for layer in layers])
        for layer, (first, *others) in zip(layers, zip(*choices, strict=True), strict=True):
            layer.sends_quantized = all(other == first for other in others)


def turning_points(site: Site, world: World) -> set[int]:
    """The token counts at which any rank changes a kernel. All warm up at each, since a step has collectives."""
    return {tokens for own in world.control.gather_values(site.kernels.turning_points()) for tokens in own}
