"""Data-parallel groups that share no collective are replicas: engines of their own, which never wait for each other."""

import math

from msgspec.structs import replace

from tokenloom.core.options import EngineOptions
from tokenloom.parallel.equations import Chain, stages_of
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Group


def replica_options(options: EngineOptions, equations: Chain) -> EngineOptions:
    """The options of one replica: the shortest run of ranks that holds whole groups of every kind."""
    placements = (own for _, spec in stages_of(equations) for own in (spec.input_placement, spec.output_placement))
    groups = {Group.ATTENTION, Group.DENSE, *(placement.group for placement in placements if placement)}
    ranks = math.lcm(*map(Layout.of(options).size, groups))
    if ranks == options.world_size:
        return options
    return replace(
        options,
        data_parallel_size=ranks // options.tensor_parallel_size,
        expert_parallel_size=None,
        kv_offloading_size=options.kv_offloading_size and options.kv_offloading_size * ranks / options.world_size,
    )
