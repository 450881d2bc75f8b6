"""Starts an engine wherever it should live."""

import os

from tokenloom.core.errors import ConfigError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient
from tokenloom.models.config_files import ConfigFiles
from tokenloom.parallel.launch import torchrun_seat
from tokenloom.parallel.layout import Layout


def start_engine(options: EngineOptions, *, separate_process: bool) -> EngineClient:
    """Under torchrun, a rank other than 0 serves until rank 0 closes its engine, and then exits."""
    world_size = Layout.of(options).world_size
    if world_size == 1 and not separate_process:
        files = ConfigFiles(options)  # first, so that its work goes on while torch is imported
        from tokenloom.engine.local import LocalEngine

        return LocalEngine(options, files)

    from tokenloom.engine.remote import RemoteEngine

    seat = torchrun_seat(os.environ)
    if seat is not None and seat.world_size != world_size:
        raise ConfigError(
            f"torchrun started {seat.world_size} ranks, but --tensor-parallel-size times --data-parallel-size "
            f"is {world_size}."
        )
    engine = RemoteEngine(options, seat)
    if seat is not None and seat.rank != 0:
        engine.follow()
        raise SystemExit(0)
    return engine
