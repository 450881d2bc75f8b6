"""Starts an engine wherever it should live."""

import os

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo, torchrun_rank_info
from tokenloom.parallel.layout import Layout


def own_rank_info(options: EngineOptions) -> RankInfo | None:
    """This process's, if torchrun started it."""
    rank_info, world_size = torchrun_rank_info(os.environ), Layout.of(options).world_size
    if rank_info is not None and rank_info.world_size != world_size:
        raise ConfigError(
            f"torchrun started {rank_info.world_size} ranks, but --tensor-parallel-size times --data-parallel-size "
            f"is {world_size}."
        )
    return rank_info


def start_engine(options: EngineOptions, *, separate_process: bool) -> EngineClient:
    """Under torchrun, a rank other than 0 serves until rank 0 closes its engine, and then exits."""
    world_size = Layout.of(options).world_size
    if world_size == 1 and not separate_process:
        files = ConfigFiles(options)  # first, so that its work goes on while torch is imported
        from tokenloom.workers.local import LocalEngine

        return LocalEngine(options, files)

    from tokenloom.workers.remote import RemoteEngine

    rank_info = own_rank_info(options)
    engine = RemoteEngine(options, rank_info)
    if rank_info is not None and rank_info.rank != 0:
        engine.follow()
        raise SystemExit(0)
    return engine
