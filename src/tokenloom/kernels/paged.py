"""What the ops on a paged cache share: how it is written, where it can be fp8, and a random one for checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom.kernels.batch import DecodeMetadata, Span
from tokenloom.kernels.op import Platform, Random

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0


def write_cache(cache: Tensor, locations: Tensor, entries: Tensor) -> None:
    if cache.dtype == FP8:
        cache, entries = cache.view(torch.uint8), entries.clamp(-_FP8_MAX, _FP8_MAX).to(FP8).view(torch.uint8)
    cache.index_copy_(0, locations, entries)


def cache_refuses(platform: Platform, dtype: torch.dtype | None) -> str | None:
    if dtype == FP8 and platform.device_type == "cuda" and platform.capability < (8, 9):
        return "an fp8 cache needs compute capability 8.9"
    return None


def random_cache(
    random: Random,
    pasts: Sequence[int],
    step: int,
    page_size: int,
    entry_shape: Sequence[int],
    dtype: torch.dtype,
    *,
    written: bool,
    window: int | None = None,
) -> tuple[Tensor, DecodeMetadata, list[Span]]:
    """A paged cache for checks: shuffled pages, with NaN in every location that holds no token.

    Each request has its past cached and `step` new tokens, which are cached too if `written`.
    """
    requests, width = len(pasts), -(-(max(pasts) + step) // page_size)
    block_table = random.permutation(requests * width).view(requests, width) + 1
    slots = random.permutation(requests)
    spans = [Span(slot, at * step, pasts[at], step) for at, slot in enumerate(slots.tolist())]
    cache = random.normal((block_table.numel() + 1) * page_size, *entry_shape, dtype=dtype)
    is_unused = torch.ones(len(cache), dtype=torch.bool, device=random.device)
    for span in spans:
        first = max(0, span.first_position + 1 - window) if window else 0
        held = torch.arange(first, span.first_position + (step if written else 0), device=random.device)
        is_unused[block_table[span.slot, held // page_size] * page_size + held % page_size] = False
    cache[is_unused] = torch.nan
    positions = torch.tensor([past + at for past in pasts for at in range(step)], dtype=torch.int32)
    metadata = DecodeMetadata(
        positions.to(random.device), slots.repeat_interleave(step), block_table, page_size, window, step
    )
    return cache, metadata, spans
