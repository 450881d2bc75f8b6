"""From --speculative-config to a drafter and a pacer."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import nn

from tokenloom.core.options import EngineOptions
from tokenloom.layers.base import Site, StepSize, cost_of
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.draft_model import DraftModel
from tokenloom.models.eagle3 import load_eagle3
from tokenloom.models.mtp import load_mtp
from tokenloom.parallel.collectives import Communicator
from tokenloom.parallel.executor import Executor
from tokenloom.runner.slots import Slots
from tokenloom.runner.speculation.drafter import Drafter
from tokenloom.runner.speculation.model_drafter import ModelDrafter
from tokenloom.runner.speculation.ngram import NgramDrafter
from tokenloom.scheduler.pacer import Pacer, decode_query_lens

FLOPS_A_BYTE = {"cuda": 250.0, "cpu": 7.5}  # the arithmetic that takes as long as reading one byte
_SEVERAL_ROWS = {"cuda": 1.1, "cpu": 1.35}  # what it costs to give up the one-token kernels
_VERIFYING = 1.03


def load_draft_model(
    description: ModelDescription, site: Site, options: EngineOptions, target: nn.Module
) -> DraftModel | None:
    match options.speculative_config and options.speculative_config.method:
        case "eagle3":
            return load_eagle3(description, site, options, target)
        case "mtp":
            return load_mtp(description, site, options, target)
    return None


def make_drafter(
    options: EngineOptions,
    slots: Slots,
    model: DraftModel | None,
    executor_of: Callable[[nn.Module, list[str]], Executor],
) -> Drafter | None:
    config = options.speculative_config
    if config is None:
        return None
    if model is not None:
        return ModelDrafter(slots, model, executor_of(model.stages, model.captures))
    shortest = config.prompt_lookup_min or min(2, config.prompt_lookup_max or 2)
    return NgramDrafter(slots, shortest, config.prompt_lookup_max or max(4, shortest))


def make_pacer(
    options: EngineOptions,
    buckets: Sequence[int],
    max_num_batched_tokens: int,
    meta_model: MetaModel,
    model: DraftModel | None,
    ranks: Communicator,
) -> Pacer | None:
    """For decode steps of these batch sizes. A step is costed by the slowest rank."""
    if options.speculative_config is None:
        return None
    device_type = meta_model.site.kernels.platform.device_type

    @cache
    def time_of(module: nn.Module | None, rows: int) -> float:
        if module is None:
            return 0.0
        cost = cost_of(module, StepSize(rows, 1))
        floor = cost.stored_bytes + cost.flops / FLOPS_A_BYTE[device_type]
        return floor * (_SEVERAL_ROWS[device_type] if rows > 1 else 1)

    def step_time(size: int, query_len: int) -> float:
        verifying = time_of(meta_model.model, size * query_len) * (_VERIFYING if query_len > 1 else 1)
        drafting = time_of(model, size * query_len) + max(0, query_len - 2) * time_of(model, size)
        return float(ranks.all_reduce(torch.tensor([verifying + drafting]), "max"))

    costs = {}
    for size in buckets:
        query_lens = decode_query_lens(size, options.num_speculative_tokens, max_num_batched_tokens)
        costs[size] = {query_len: step_time(size, query_len) for query_len in query_lens}
    return Pacer(costs, options.speculative_config.adaptive)
