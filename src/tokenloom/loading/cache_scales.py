"""Finds a checkpoint's scales for an fp8 KV cache."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.attention import Attention
from tokenloom.layers.cache_scales import CacheScales
from tokenloom.layers.caching import CachingLayer
from tokenloom.layers.paged_attention import PagedAttention
from tokenloom.quant.source import TensorSource

logger = logging.getLogger(__name__)

# Under an attention layer, as compressed-tensors, ModelOpt and older fp8 checkpoints name them.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def load_cache_scales(modules: Sequence[tuple[str, nn.Module]], source: TensorSource) -> None:
    """For the layers whose cache is in fp8. Scales of 1 cost nothing."""
    passed_over = []
    for name, module in modules:
        core = module.attn if isinstance(module, Attention) else module
        if not isinstance(core, CachingLayer) or getattr(core.declared_cache, "dtype", None) != torch.float8_e4m3fn:
            continue
        key, value = (_scale(source, name, part) for part in "kv")
        if (key, value) == (1, 1):
            continue
        if type(core) is PagedAttention:
            core.cache_scales = CacheScales(key, value, core.case, core.rotation)
        else:
            passed_over.append(name)
    if passed_over:
        logger.warning(
            "The checkpoint's cache scales are not used in %s: MLA and sparse attention take none.", passed_over[0]
        )


def _scale(source: TensorSource, layer: str, part: str) -> float:
    """Of scales for each head, the largest serves all: e4m3 loses no precision by it, short of its smallest values."""
    name = next((key for pattern in _NAMES if (key := f"{layer}.{pattern.format(part)}") in source), None)
    scale = 1.0 if name is None else float(source.read(name, *source.header(name).shape).max())
    if not 0 < scale < math.inf:
        raise ModelError(f"{name} is {scale}, which cannot scale a KV cache. Leave out --kv-cache-dtype fp8.")
    return scale
