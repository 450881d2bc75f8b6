"""Starts and watches the processes of one host's ranks. Light to import: the parent needs no torch."""

import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

_RANK_VARIABLE = "TOKENLOOM_RANK"
STACK_SIGNAL = signal.SIGUSR1  # makes a rank write its threads' stacks to its `stack_file`


class RankInfo(msgspec.Struct, frozen=True):
    """One process's place among the ranks."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    store_path: str | None = None  # where ranks of one host meet; under torchrun they meet at its address
    parent_pid: int | None = None
    folder: str | None = None  # the parent's, for this run
    launch: int = 0  # under torchrun, the number of these ranks among those that one command starts in turn


def torchrun_rank_info(environ: Mapping[str, str]) -> RankInfo | None:
    """The rank that torchrun gave this process, if it started it."""
    if "TORCHELASTIC_RUN_ID" not in environ:
        return None
    rank, local_rank = int(environ["RANK"]), int(environ["LOCAL_RANK"])
    return RankInfo(rank, int(environ["WORLD_SIZE"]), local_rank, int(environ["LOCAL_WORLD_SIZE"]))


def enter_rank() -> RankInfo:
    """The rank of a process that `RankProcesses` started. From this call on, the process ends when its parent does."""
    rank_info = msgspec.json.decode(os.environ[_RANK_VARIABLE], type=RankInfo)

    def exit_with_parent() -> None:
        while os.getppid() == rank_info.parent_pid:
            time.sleep(0.2)
        if rank_info.folder is not None:
            shutil.rmtree(rank_info.folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if rank_info.folder is not None:
        stacks = os.open(stack_file(Path(rank_info.folder), rank_info.rank), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(STACK_SIGNAL, stacks)
    return rank_info


def enter_phase(rank_info: RankInfo, phase: str) -> None:
    """Tells the parent's watchdog, if there is one, what this rank does from now on."""
    if rank_info.folder is not None:
        phase_file(Path(rank_info.folder), rank_info.rank).write_text(phase)


def phase_file(folder: Path, rank: int) -> Path:
    return folder / f"phase-{rank}"


def stack_file(folder: Path, rank: int) -> Path:
    return folder / f"stack-{rank}"


def start_module(
    module: str, arguments: Sequence[str], variables: Mapping[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    """`python -m module`, on this process's import path. Its own session keeps the terminal's Ctrl-C away from it."""
    environ = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry)}
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env=environ, start_new_session=True, **streams)


class RankProcesses:
    """Runs `python -m module` for each rank. Being new programs, not forks, they need no `__main__` guard here."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tokenloom-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)  # only this user can enter it
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def local_rank_infos(self, world_size: int) -> list[RankInfo]:
        store = str(self.folder / "store")
        return [RankInfo(rank, world_size, rank, world_size, store) for rank in range(world_size)]

    def start(self, module: str, arguments: Sequence[str], rank_infos: Sequence[RankInfo]) -> None:
        for rank_info in rank_infos:
            rank_info = msgspec.structs.replace(rank_info, parent_pid=os.getpid(), folder=str(self.folder))
            variables = {_RANK_VARIABLE: msgspec.json.encode(rank_info).decode()}
            if rank_info.store_path is not None:
                loopback = "lo0" if sys.platform == "darwin" else "lo"
                nccl_interface = os.environ.get("NCCL_SOCKET_IFNAME") or loopback
                variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": nccl_interface}
            self._processes[rank_info.rank] = start_module(module, arguments, variables, stdin=subprocess.DEVNULL)

    def pids(self) -> dict[int, int]:
        """Of the ranks that still run."""
        return {rank: process.pid for rank, process in self._processes.items() if process.poll() is None}

    def exit_codes(self) -> dict[int, int]:
        """The exit code of each rank that has ended."""
        return {rank: code for rank, process in self._processes.items() if (code := process.poll()) is not None}

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Wait that long for the ranks to end by themselves, kill the rest, and remove the folder."""
        deadline = time.monotonic() + grace_seconds
        for process in self._processes.values():
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._folder.cleanup()


def describe_exit(rank: int, code: int) -> str:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return f"Rank {rank} {how}"
