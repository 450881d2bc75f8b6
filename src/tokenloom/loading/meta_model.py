"""A model with no storage behind it: enough for its plan, its memory and its cost, from a config alone."""

import torch

from tokenloom.core.options import EngineOptions
from tokenloom.kernels.cache import PagedCache, StateCache
from tokenloom.kernels.op import Cost, Platform
from tokenloom.kernels.registry import Registry
from tokenloom.layers.base import Site, StepSize, cost_of
from tokenloom.layers.caching import CachingLayer
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.weight_map import allocate_weights
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.plan import Plan
from tokenloom.parallel.reader import equations_of
from tokenloom.quant.configs import choose_scheme


def site_for(
    description: ModelDescription, options: EngineOptions, kernels: Registry, device: torch.device, rank: int = 0
) -> Site:
    dtype = description.dtype(options.dtype, kernels.platform.device_type)
    saved_format = description.raw.get("quantization_config")
    max_model_len = options.max_model_len or description.default_context
    return Site(
        layout=Layout.of(options),
        rank=rank,
        device=device,
        dtype=dtype,
        cache_dtype=dtype if options.kv_cache_dtype == "auto" else torch.float8_e4m3fn,
        kernels=kernels,
        max_positions=max_model_len + options.num_speculative_tokens,
        max_model_len=max_model_len,
        page_size=options.block_size,
        quantization=choose_scheme(options.model, saved_format, options.quantization),
        count_expert_hits=options.count_expert_hits,
    )


class MetaModel:
    """One rank's part of a model, as it would be on that kind of device."""

    def __init__(
        self,
        description: ModelDescription,
        options: EngineOptions,
        device_type: str,
        rank: int = 0,
        kernels: Registry | None = None,
    ) -> None:
        self.site = site_for(
            description, options, kernels or Registry(Platform(device_type)), torch.device("meta"), rank
        )
        self.model = description.family(self.site, description.config)
        allocate_weights(list(self.model.named_modules()), self.site.quantization, None)

    def plan(self) -> Plan:
        return compile_plan(equations_of(self.model), self.site.layout)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.site.shared.values()))

    @property
    def caches(self) -> list[PagedCache | StateCache]:
        return [layer.declared_cache for layer in self.model.modules() if isinstance(layer, CachingLayer)]

    def cost(self, work: StepSize) -> Cost:
        return cost_of(self.model, work)
