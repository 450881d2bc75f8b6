"""Ranks that are forked from one process which has imported torch and transformers: imports are most of a small rank's
time. They are still processes of their own, with the real loop and sockets."""

import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import threading
import time

import msgspec
import pytest
import torch

from tokenloom.parallel import launch

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "tokenloom.workers.rank_loop",
        "transformers.models.llama.configuration_llama",
        "transformers.models.auto.configuration_auto",
        "pytest",
    ]
)


class _Fork:
    """As much of `subprocess.Popen` as `RankProcesses` uses."""

    def __init__(self, module, arguments, variables, stdin):
        self._process = _FORKS.Process(target=_run, args=(module, arguments, {**os.environ, **variables}), daemon=True)
        self._process.start()
        self._lock = threading.Lock()  # the exit code can be read only once
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        with self._lock:
            return self._process.exitcode

    def wait(self, timeout=None):
        multiprocessing.connection.wait([self._process.sentinel], timeout if self.poll() is None else 0)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a rank", timeout)


def _run(module, arguments, environ):
    def exit_with_pytest():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=exit_with_pytest, daemon=True).start()
    rank_info = msgspec.json.decode(environ["TOKENLOOM_RANK"]) | {"parent_pid": os.getppid()}
    os.environ.clear()
    os.environ.update(environ, TOKENLOOM_RANK=msgspec.json.encode(rank_info).decode())
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


@pytest.fixture(autouse=True)
def forked_ranks(request, monkeypatch):
    """Not for a test that asks for `fresh_processes`, nor beside a card, whose driver does not survive a fork."""
    if not torch.cuda.is_available() and "fresh_processes" not in request.fixturenames:
        monkeypatch.setattr(launch, "start_module", _Fork)


@pytest.fixture
def fresh_processes():
    """Ranks start as they do for users: as children of the test's process, with its streams."""


def run_ranks(module, ranks, *arguments):
    """Runs a module on that many ranks, and fails if one of them does."""
    processes = launch.RankProcesses()
    try:
        processes.start(module, [*map(str, arguments)], processes.local_rank_infos(ranks))
        while len(codes := processes.exit_codes()) < ranks and not any(codes.values()):
            time.sleep(0.05)
    finally:
        processes.stop()
    assert codes == dict.fromkeys(range(ranks), 0)
