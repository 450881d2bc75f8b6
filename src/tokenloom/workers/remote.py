"""An engine in processes of its own, seen from the front end. It needs no torch."""

import itertools
import logging
import os
import threading
import time

import msgspec
import zmq

from tokenloom.core import errors
from tokenloom.core.control import Control
from tokenloom.core.errors import EngineDeadError, TokenloomError
from tokenloom.core.logs import current_log_format
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import Constraint, EngineRequest, RequestEvent, Vocabulary
from tokenloom.parallel.launch import RankInfo, RankProcesses, describe_exit
from tokenloom.workers.messages import (
    Answer,
    Cancel,
    Command,
    Failure,
    Obey,
    RankFolder,
    Ready,
    Report,
    SetVocabulary,
    Stop,
    Submit,
    Update,
)
from tokenloom.workers.router import Router

logger = logging.getLogger(__name__)

_POLL_MS = 200
_STOP_SECONDS = 5.0


class RemoteEngine:
    """Starts all ranks on this host or, given a rank by torchrun, that one rank."""

    def __init__(self, options: EngineOptions, rank_info: RankInfo | None = None) -> None:
        self._timeout = options.step_timeout
        self._router = Router(options.data_parallel_size)
        self._lock = threading.Lock()  # for the router and the command socket
        self._control_lock = threading.Lock()  # for the answers' socket
        self._control_numbers = itertools.count()
        self._last_constraint: Constraint | None = None
        self._dead: TokenloomError | None = None
        self._decode = msgspec.msgpack.Decoder(Report).decode
        self._ranks = RankProcesses()
        self._rank_folder = RankFolder(self._ranks.folder)
        self._rank_folder.options.write_bytes(msgspec.msgpack.encode(options))
        self._context = zmq.Context()
        self._commands, self._reports = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._commands.sndhwm = 0
        self._commands.connect(
            self._rank_folder.commands
        )  # connected, it queues rather than blocks when the rank is gone
        self._reports.bind(self._rank_folder.reports)
        self._answers = self._context.socket(zmq.PULL)
        self._answers.bind(self._rank_folder.answers)
        try:
            arguments = [os.fspath(self._ranks.folder), str(logger.getEffectiveLevel()), current_log_format()]
            rank_infos = [rank_info] if rank_info else self._ranks.local_rank_infos(options.world_size)
            self._ranks.start("tokenloom.workers.worker", arguments, rank_infos)
            while not self._reports.poll(_POLL_MS):
                self._check_alive(starting=True)
        except BaseException:
            self._ranks.stop()
            self._context.destroy(linger=0)
            raise
        ready = self._decode(self._reports.recv())
        assert isinstance(ready, Ready)
        self.info, self.stats = ready.info, ready.stats
        self._silence = 0.0

    def submit(self, request: EngineRequest) -> None:
        with self._lock:
            group = self._router.place(request)
            if request.constraint is not None and request.constraint == self._last_constraint:
                self._send(Submit(msgspec.structs.replace(request, constraint=None), group, same_constraint=True))
            else:
                self._last_constraint = request.constraint or self._last_constraint
                self._send(Submit(request, group))

    def cancel(self, request_id: str) -> None:
        with self._lock:
            self._router.note_progress(request_id, ended=True)
            self._send(Cancel(request_id))

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        with self._lock:
            self._send(SetVocabulary(vocabulary))

    def control(self, command: Control) -> None:
        with self._control_lock:
            number = next(self._control_numbers)
            with self._lock:
                self._send(Obey(command, number))
            while (answer := self._next_answer()).number != number:
                pass  # its sender was interrupted
        if answer.failure is not None:
            raise getattr(errors, answer.failure.kind, errors.ModelError)(answer.failure.message)

    def _next_answer(self) -> Answer:
        while self._dead is None:
            if self._answers.poll(_POLL_MS):
                return msgspec.msgpack.decode(self._answers.recv(), type=Answer)
            self._check_alive(starting=False)
        raise self._dead

    def poll(self) -> list[RequestEvent]:
        if self._dead is not None:
            raise self._dead
        if not self._reports.poll(_POLL_MS):
            # Counted in waits, not by the clock, so that a caller's own pause is not taken for a hang.
            if not self._control_lock.locked():  # loading weights may take longer than any step
                self._silence += _POLL_MS / 1000
            self._check_alive(starting=False)
            return []
        self._silence = 0.0
        events: list[RequestEvent] = []
        while self._reports.poll(0):
            update = self._decode(self._reports.recv())
            assert isinstance(update, Update)
            events += update.events
            self.stats = update.stats
        with self._lock:
            for event in events:
                self._router.note_progress(event.request_id, ended=event.finish_reason is not None)
        return events

    def follow(self) -> None:
        """Under torchrun, on ranks other than 0: watch this rank until rank 0 stops it."""
        try:
            while True:
                self.poll()
        except EngineDeadError:
            if any(self._ranks.exit_codes().values()):
                raise
        finally:
            self.close()

    def close(self) -> None:
        with self._lock:
            self._send(Stop())
            self._dead = self._dead or EngineDeadError("The engine is closed.")
        self._ranks.stop(_STOP_SECONDS)
        with self._control_lock:
            self._context.destroy(linger=0)

    def _send(self, command: Command) -> None:
        if self._dead is None:
            self._commands.send(msgspec.msgpack.encode(command))

    def _check_alive(self, starting: bool) -> None:
        if self._ranks.exit_codes():
            time.sleep(0.1)  # when one rank is killed, its peers fail too; let the true cause show
            self._dead = self._cause(self._ranks.exit_codes(), starting)
        elif not starting and self._silence > self._timeout:
            self._dead = EngineDeadError(
                f"A rank hangs: no step has ended for {self._timeout:g} s, so the engine was stopped. "
                "If steps really take that long, raise --step-timeout."
            )
        else:
            return
        self._ranks.stop()
        raise self._dead

    def _cause(self, exit_codes: dict[int, int], starting: bool) -> TokenloomError:
        paths = {rank: self._rank_folder.failure(rank) for rank in exit_codes}
        for rank, path in paths.items():
            if not path.exists():
                return EngineDeadError(f"{describe_exit(rank, exit_codes[rank])}, so the engine has stopped.")
        rank = min(paths, key=lambda rank: paths[rank].stat().st_mtime_ns)
        failure = msgspec.msgpack.decode(paths[rank].read_bytes(), type=Failure)
        if starting and failure.kind:
            return getattr(errors, failure.kind, errors.ModelError)(failure.message)
        if not failure.kind:
            logger.error("%s", failure.message)
        return EngineDeadError(f"Rank {rank} failed, so the engine has stopped: {failure.message.splitlines()[-1]}")
