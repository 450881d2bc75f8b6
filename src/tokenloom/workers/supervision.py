"""Starts the ranks' processes, and says why they have ended."""

import logging
import os
import time

import msgspec

from tokenloom.core import errors
from tokenloom.core.errors import EngineDeadError, TokenloomError
from tokenloom.core.logs import current_log_format
from tokenloom.core.options import EngineOptions
from tokenloom.parallel.launch import RankInfo, RankProcesses, describe_exit
from tokenloom.workers.messages import Failure, RankFolder

logger = logging.getLogger(__name__)

CAUSE_SECONDS = 0.1  # when one rank is killed, its peers fail too; by then the true cause shows


def start_ranks(ranks: RankProcesses, module: str, options: EngineOptions, rank_info: RankInfo | None) -> None:
    """All ranks on this host or, given a rank by torchrun, that one rank."""
    RankFolder(ranks.folder).options.write_bytes(msgspec.msgpack.encode(options))
    arguments = [os.fspath(ranks.folder), str(logger.getEffectiveLevel()), current_log_format()]
    ranks.start(module, arguments, [rank_info] if rank_info else ranks.local_rank_infos(options.world_size))


def as_error(failure: Failure) -> TokenloomError:
    return getattr(errors, failure.kind, errors.ModelError)(failure.message)


def cause_of_exit(ranks: RankProcesses, starting: bool) -> TokenloomError:
    """Once some rank has ended. An error at start-up keeps its class."""
    time.sleep(CAUSE_SECONDS)
    exit_codes, rank_folder = ranks.exit_codes(), RankFolder(ranks.folder)
    failures = {}
    for rank in [rank for rank, code in exit_codes.items() if code] or exit_codes:
        if not rank_folder.failure(rank).exists():
            return EngineDeadError(f"{describe_exit(rank, exit_codes[rank])}, so the engine has stopped.")
        failures[rank] = msgspec.msgpack.decode(rank_folder.failure(rank).read_bytes(), type=Failure)
    rank, failure = min(failures.items(), key=lambda item: item[1].when)
    if starting and failure.kind:
        return as_error(failure)
    if not failure.kind:
        logger.error("%s", failure.message)
    return EngineDeadError(f"Rank {rank} failed, so the engine has stopped: {failure.message.splitlines()[-1]}")
