"""One rank's process: `python -m tokenloom.workers.worker FOLDER LOG_LEVEL`."""

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import msgspec

from tokenloom.core.errors import TokenloomError
from tokenloom.core.logs import LogFormat, log_to_stderr
from tokenloom.core.options import EngineOptions
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo, enter_phase, enter_rank
from tokenloom.workers.messages import Failure, RankFolder


def run_rank(task: Callable[[EngineOptions, ConfigFiles, RankInfo, RankFolder], None]) -> NoReturn:
    """Leaves a failure where the parent looks for it."""
    rank_info, rank_folder = enter_rank(), RankFolder(Path(sys.argv[1]))
    log_to_stderr(int(sys.argv[2]), msgspec.convert(sys.argv[3], LogFormat))
    try:
        options = msgspec.msgpack.decode(rank_folder.options.read_bytes(), type=EngineOptions)
        enter_phase(rank_info, "config")
        task(options, ConfigFiles(options), rank_info, rank_folder)
    except Exception as error:
        failure = Failure(type(error).__name__, str(error))
        if not isinstance(error, TokenloomError):
            failure = Failure("", traceback.format_exc())
        rank_folder.failure(rank_info.rank).write_bytes(msgspec.msgpack.encode(failure))
        os._exit(1)
    os._exit(0)  # tearing down NCCL under live CUDA graphs can hang, and the process holds nothing to save


def _serve(options: EngineOptions, files: ConfigFiles, rank_info: RankInfo, rank_folder: RankFolder) -> None:
    from tokenloom.workers.rank_loop import serve  # only now, so that the config is read while torch is imported

    serve(options, files, rank_info, rank_folder)


if __name__ == "__main__":
    run_rank(_serve)
