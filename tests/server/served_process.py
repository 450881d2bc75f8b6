"""`tokenloom serve` as a user starts it."""

import contextlib
import os
import re
import subprocess
import sys

import psutil

from tests.server.harness import Clients, wait_until

TOKENLOOM = [sys.executable, "-m", "tokenloom"]
DUMMY = ["--load-format", "dummy", "--device", "cpu", "--seed", "0"]


def is_gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def served(model, log_folder, *flags, **environ):
    log = log_folder / "serve.log"
    with log.open("w") as stream:
        command = [*TOKENLOOM, "serve", str(model), "--port", "0", *flags]
        process = subprocess.Popen(command, stdout=stream, stderr=stream, env=os.environ | environ)
    try:
        wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, seconds=600)
        assert process.poll() is None, log.read_text()
        clients = Clients(wait_until(lambda: re.search(r"at (https?://[\d.:]+)\D", log.read_text()))[1])
        clients.process, clients.log = process, log
        clients.workers = psutil.Process(process.pid).children(recursive=True)
        clients.ranks = [child for child in clients.workers if "text.sandbox" not in " ".join(child.cmdline())]
        yield clients
    finally:
        process.kill()
        process.wait()
