"""One rank's process: `python -m tokenloom.workers.worker FOLDER LOG_LEVEL`."""

import os
import sys
import traceback
from pathlib import Path

import msgspec

from tokenloom.core.errors import TokenloomError
from tokenloom.core.logs import LogFormat, log_to_stderr
from tokenloom.core.options import EngineOptions
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import enter_phase, enter_rank
from tokenloom.workers.messages import Failure, RankFolder


def main() -> None:
    rank_info, rank_folder = enter_rank(), RankFolder(Path(sys.argv[1]))
    log_to_stderr(int(sys.argv[2]), msgspec.convert(sys.argv[3], LogFormat))
    try:
        options = msgspec.msgpack.decode(rank_folder.options.read_bytes(), type=EngineOptions)
        enter_phase(rank_info, "config")
        files = ConfigFiles(options)  # first, so that its work goes on while torch is imported
        from tokenloom.workers.rank_loop import serve

        serve(options, files, rank_info, rank_folder)
    except Exception as error:
        failure = Failure(type(error).__name__, str(error))
        if not isinstance(error, TokenloomError):
            failure = Failure("", traceback.format_exc())
        rank_folder.failure(rank_info.rank).write_bytes(msgspec.msgpack.encode(failure))
        os._exit(1)
    os._exit(0)  # tearing down NCCL under live CUDA graphs can hang, and the process holds nothing to save


if __name__ == "__main__":
    main()
