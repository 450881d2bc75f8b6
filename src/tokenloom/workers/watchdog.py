"""Finds out that ranks hang, and where. It runs in their parent, so it needs nothing of a rank that is stuck."""

import logging
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from tokenloom.core.options import EngineOptions
from tokenloom.parallel.launch import STACK_SIGNAL, RankProcesses, phase_file, stack_file

logger = logging.getLogger(__name__)

IN_COMMAND = "command"  # the phase of a rank that obeys one
_WAITS_FOR_OTHER_HOSTS = {"joining", "weights"}
_PATIENCE = 6  # times --startup-timeout, where ranks wait for something whose progress cannot be seen from here
_PROGRESS_BYTES = 4 * 2**20
_LONGEST_TICK = 1.0  # seconds; what is beyond it was a pause of the caller's, not of the ranks
_STACK_SECONDS = 2.0


class _Stopwatch:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def seconds(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - last, _LONGEST_TICK)
        return self._seconds


class Watchdog:
    """Each `check_` method is called several times a second, and says what hangs, if anything does.

    Steps must end within --step-timeout. Start-up and commands may take any time, as long as they make progress: some
    rank begins a phase, or reads, writes or allocates a few MiB.
    """

    def __init__(self, ranks: RankProcesses, options: EngineOptions) -> None:
        self._ranks = ranks
        self._options = options
        self._silences: dict[int, _Stopwatch] = {}
        self._stall = _Stopwatch()
        self._command_wait = _Stopwatch()
        self._progress: tuple[dict[int, str], dict[int, int]] = {}, {}

    def check_start_up(self) -> str | None:
        phases, limit = self._phases(), self._options.startup_timeout
        if len(phases) < self._options.world_size and set(phases.values()) <= _WAITS_FOR_OTHER_HOSTS:
            limit *= _PATIENCE
        if self._seconds_without_progress(phases) <= limit:
            return None
        where = ", ".join(f"rank {rank}: {phase or 'starting'}" for rank, phase in phases.items())
        return _message(f"Start-up hangs ({where}): nothing has moved for {limit:g} s", "--startup-timeout")

    def note_heartbeat(self, group: int) -> None:
        self._silences.setdefault(group, _Stopwatch()).reset()

    def check_steps(self) -> str | None:
        if self._all_obey():
            for silence in self._silences.values():
                silence.reset()
            return self._check_obeying()
        limit = self._options.step_timeout
        silent = [group for group, silence in self._silences.items() if silence.seconds() > limit]
        if not silent:
            return None
        where = f" in data-parallel group {silent[0]}" if len(self._silences) > 1 else ""
        return _message(f"A rank hangs: no step has ended{where} for {limit:g} s", "--step-timeout")

    def note_command(self) -> None:
        """One is sent, or is answered."""
        for stopwatch in (self._command_wait, self._stall, *self._silences.values()):
            stopwatch.reset()

    def check_command(self) -> str | None:
        """While its answer is awaited."""
        if self._all_obey():
            self._command_wait.reset()
            return self._check_obeying()
        limit = 2 * self._options.step_timeout  # it waits for the step that runs, and travels with the next
        if self._command_wait.seconds() <= limit:
            return None
        return _message(f"A rank hangs: it has not taken up a command for {limit:g} s", "--step-timeout")

    def log_stacks(self) -> None:
        """Of every thread of every rank. A signal handler in C writes them, so a rank may be stuck anywhere."""
        began, stopped = time.monotonic(), set()
        processes = self._processes()
        for rank, process in processes.items():
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    stopped.add(rank)
                process.send_signal(STACK_SIGNAL)
        for rank in stopped:
            with suppress(psutil.Error):
                processes[rank].send_signal(signal.SIGCONT)
        for rank, stack in self._read_stacks(processes, began + _STACK_SECONDS).items():
            state = " was stopped by a signal, and" if rank in stopped else ""
            logger.error("Rank %d%s %s", rank, state, f"is at:\n{stack}" if stack else "gives no stack.")
        if len(processes) < self._options.world_size:  # the others' parents must find their ranks still waiting
            time.sleep(max(0.0, began + _STACK_SECONDS - time.monotonic()))

    def _read_stacks(self, ranks: Collection[int], deadline: float) -> dict[int, str]:
        stacks: dict[int, str] = {}
        while True:
            time.sleep(0.1)
            earlier, stacks = stacks, {rank: _read(stack_file(self._ranks.folder, rank)) for rank in ranks}
            if (stacks == earlier and all(stacks.values())) or time.monotonic() > deadline:
                return stacks

    def _all_obey(self) -> bool:
        return set(self._phases().values()) == {IN_COMMAND}

    def _check_obeying(self) -> str | None:
        limit = _PATIENCE * self._options.startup_timeout
        if self._seconds_without_progress(self._phases()) <= limit:
            return None
        return _message(f"A command hangs: nothing has moved for {limit:g} s", "--startup-timeout")

    def _phases(self) -> dict[int, str]:
        return {rank: _read(phase_file(self._ranks.folder, rank)) for rank in self._ranks.pids()}

    def _seconds_without_progress(self, phases: dict[int, str]) -> float:
        moved = {rank: _bytes_moved(process) for rank, process in self._processes().items()}
        old_phases, old_moved = self._progress
        if phases != old_phases or any(abs(moved[rank] - old_moved.get(rank, 0)) > _PROGRESS_BYTES for rank in moved):
            self._progress = phases, moved
            self._stall.reset()
        return self._stall.seconds()

    def _processes(self) -> dict[int, psutil.Process]:
        processes = {}
        for rank, pid in self._ranks.pids().items():
            with suppress(psutil.Error):
                processes[rank] = psutil.Process(pid)
        return processes


def _message(problem: str, flag: str) -> str:
    return f"{problem}, so the engine was stopped. Each rank's stack is in the log. If it is only slow, raise {flag}."


def _bytes_moved(process: psutil.Process) -> int:
    """CPU time would not do: a rank that waits for its card spins."""
    moved = 0
    with suppress(psutil.Error, AttributeError, OSError):  # not every system counts I/O
        moved += process.memory_info().rss
        counters = process.io_counters()
        moved += counters.read_bytes + counters.write_chars
    return moved


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""
