"""Runs something other than an engine on the ranks of a layout, under the same watchdog."""

import time
from pathlib import Path

from tokenloom.core.errors import EngineDeadError
from tokenloom.core.options import EngineOptions
from tokenloom.parallel.launch import RankInfo, RankProcesses
from tokenloom.workers.supervision import cause_of_exit, start_ranks
from tokenloom.workers.watchdog import Watchdog


def result_file(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}"


def run_job(module: str, options: EngineOptions, rank_info: RankInfo | None) -> bytes:
    """What the first rank that it starts has left in its `result_file`. The module's main calls `worker.run_rank`."""
    ranks = RankProcesses()
    try:
        watchdog = Watchdog(ranks, options)
        start_ranks(ranks, module, options, rank_info)
        while ranks.pids() and not any(ranks.exit_codes().values()):
            if hang := watchdog.check_start_up():
                watchdog.log_stacks()
                raise EngineDeadError(hang)
            time.sleep(0.1)
        if any(ranks.exit_codes().values()):
            raise cause_of_exit(ranks, starting=True)
        return result_file(ranks.folder, rank_info.rank if rank_info else 0).read_bytes()
    finally:
        ranks.stop()
