"""Runs work that a request controls in child processes, under a budget of CPU time, stack and memory.

One child sets a service up, and then only forks workers. A worker serves job after job, until one exceeds the budget:
the kernel then ends it, even inside native code, and the next job gets a fresh fork within milliseconds. Every process
ends when its socket to the parent closes, however the parent ended.
"""

import contextlib
import importlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from tokenloom.core.errors import TokenloomError

CPU_SECONDS = 1.25
MEMORY_BYTES = 2**30
_STACK_BYTES = 4 * 2**20  # half of a usual thread's, so that what passes here is safe in the engine
_MAX_WORKERS = 8
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from tokenloom.text.sandbox import main; main(int(sys.argv[1]))"


class OverBudgetError(Exception):
    """A job needed too much time, stack or memory."""


class Sandbox:
    """A service in child processes, started on first use. Any number of threads may call it."""

    def __init__(self, factory: str, *arguments: Any) -> None:
        """`factory` is a "module:function" that the child calls with `arguments`, and that returns the service."""
        self._setup = factory, arguments
        self._lock = threading.Lock()
        self._free_workers = threading.Semaphore(_MAX_WORKERS)
        self._idle: list[Connection] = []
        self._parent_id = 0
        self._child: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> None:
        """Set the service up now, so that the first call does not wait for it."""
        self._idle.append(self._worker())

    def close(self) -> None:
        """End the child processes. A later call would start them again."""
        with self._lock:
            if self._child is not None:
                _stop(*self._child, self._idle)
            self._child = None

    def call(self, *arguments: Any, seconds: float = CPU_SECONDS) -> Any:
        """The service's result. Its errors are raised here."""
        with self._free_workers:
            worker = self._worker()
            try:
                worker.send((seconds, arguments))
                result = worker.recv()
            except BaseException as error:
                worker.close()
                if isinstance(error, EOFError | ConnectionError):
                    raise OverBudgetError from None
                raise
            self._idle.append(worker)
        if isinstance(result, Exception):
            raise result
        return result

    def _worker(self) -> Connection:
        with self._lock:
            if self._parent_id != os.getpid():  # a fork of the parent must not share its sockets
                self._parent_id, self._child = os.getpid(), None
                self._idle.clear()
            while self._idle:
                if not (worker := self._idle.pop()).poll():  # an idle worker has something to read only if it died
                    return worker
                worker.close()
            if self._child is None or self._child[0].poll() is not None:
                self._child = self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._child[1], [b"w"], [theirs.fileno()])
            return _connection(ours)

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(theirs.fileno()), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"},
                start_new_session=True,  # Ctrl-C is for the parent
            )
        weakref.finalize(self, _stop, process, control, self._idle)
        with _connection(control.dup()) as connection:
            try:
                connection.send(self._setup)
                failure = connection.recv()
            except (EOFError, ConnectionError):
                failure = RuntimeError(f"The child process for {self._setup[0]} ended while it started.")
        if failure is not None:
            process.wait()
            raise failure
        return process, control


@contextlib.contextmanager
def separate_budget(seconds: float) -> Iterator[None]:
    """Inside a job, for work that its request does not control: the job's own time stands still."""
    left, _ = signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, left)


def _connection(end: socket.socket) -> Connection:
    end.setblocking(True)  # whatever default timeout the program has set
    return Connection(end.detach())


def _stop(process: subprocess.Popen[bytes], control: socket.socket, idle: list[Connection]) -> None:
    control.close()
    while idle:
        idle.pop().close()
    process.kill()
    process.wait()


def main(descriptor: int) -> None:
    """The child: set the service up, then fork a worker for each socket that the parent sends."""
    control = socket.socket(fileno=descriptor)
    with contextlib.suppress(EOFError, ConnectionError), _connection(control.dup()) as connection:
        factory, arguments = connection.recv()
        module, _, name = factory.partition(":")
        try:
            service = getattr(importlib.import_module(module), name)(*arguments)
        except TokenloomError as error:
            connection.send(error)
            return
        connection.send(None)
        connection.close()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the workers
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            if os.fork() == 0:
                try:
                    control.close()
                    _work(service, _connection(socket.socket(fileno=descriptors[0])))
                finally:
                    os._exit(0)
            os.close(descriptors[0])


def _work(service: Callable[..., Any], connection: Connection) -> None:
    import psutil

    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # a crash is the request's error, and no news for the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit is in force
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve, args=(service, connection))
    thread.start()
    thread.join()


def _serve(service: Callable[..., Any], connection: Connection) -> None:
    """Any failure that is not a deliberate error ends the worker, which the parent reads as over budget."""
    with connection:
        while True:
            seconds, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so that a busy machine refuses nothing
            try:
                result = service(*arguments)
            except TokenloomError as error:
                result = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send(result)
            del arguments, result
