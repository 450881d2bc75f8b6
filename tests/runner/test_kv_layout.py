import random

import pytest
import torch

from tokenloom.engine.sizing import requests_held
from tokenloom.kernels.cache import PagedCache
from tokenloom.layers.caching import CachingLayer
from tokenloom.runner.block_tables import BlockTables
from tokenloom.runner.kv_layout import KVLayout
from tokenloom.runner.kv_store import KVStore
from tokenloom.runner.transfer import Transfers
from tokenloom.scheduler.step_plan import BlockTableUpdate

CPU = torch.device("cpu")


def caches(count, heads, size, window=None):
    return [PagedCache((2, heads, size), torch.bfloat16, window)] * count


@pytest.mark.parametrize(
    ("declared", "kib"),
    [
        (caches(12, 8, 64, 128) + caches(12, 8, 64), 24),  # gpt-oss-20b
        (caches(12, 8, 64, 128) + caches(13, 8, 64), 26),  # with a drafter's layer
        (caches(50, 16, 256, 1024) + caches(10, 4, 512), 80),  # unlike layers, as in Gemma 4
        (caches(36, 8, 128) + caches(1, 2, 64), 144.5),
    ],
)
def test_a_long_context_costs_only_the_bytes_of_the_layers_without_a_window(declared, kib):
    layout = KVLayout(declared, 16)
    assert layout.paging.windows.count(None) * layout.page_bytes / 16 == kib * 1024


@pytest.mark.parametrize("seed", range(20))
def test_no_two_layers_share_a_byte_of_the_pages_that_their_groups_hold(seed):
    draw, size = random.Random(seed), 2
    declared = []
    for _ in range(draw.randint(1, 4)):
        declared += caches(draw.randint(1, 7), draw.randint(1, 4), draw.choice([4, 8]), draw.choice([None, 3, 9]))
    draw.shuffle(declared)
    layout, layers = KVLayout(declared, size), [CachingLayer() for _ in declared]
    pages = list(range(1, 3 * len(layout.groups) + 1))
    KVStore(layers, layout, CPU).allocate(len(pages), 0)
    draw.shuffle(pages)
    tables = BlockTables(1, 3 * size, layout, Transfers(CPU))
    tables.update([BlockTableUpdate(group, 0, 0, pages[3 * group :][:3]) for group in range(len(layout.groups))])
    metadata = tables.decode_metadata(torch.zeros(3 * size, dtype=torch.long), torch.arange(3 * size))
    generator = torch.Generator().manual_seed(seed)
    written = [torch.randn(3 * size, *cache.token_shape, generator=generator).bfloat16() for cache in declared]
    for layer, values in zip(layers, written, strict=True):
        layer.cache[metadata[layer.cache_group].slot_mapping] = values
    for layer, cache, values in zip(layers, declared, written, strict=True):
        assert metadata[layer.cache_group].window == cache.window
        assert torch.equal(layer.cache[metadata[layer.cache_group].slot_mapping], values)
        assert not layer.cache[:size].any()  # the null page


@pytest.mark.parametrize(
    ("gigabytes", "requests"), [(-1, 256), (10, 256), (50, 512), (95, 896), (105, 1024), (900, 1024)]
)
def test_as_many_requests_run_as_the_cache_holds(gigabytes, requests):
    assert requests_held(KVLayout(caches(36, 8, 128), 16), gigabytes * 1e9, fewest=256) == requests
