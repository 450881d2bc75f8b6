"""An engine in processes of its own, seen from the front end. It needs no torch."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import zmq

from tokenloom.core.control import Control
from tokenloom.core.errors import EngineDeadError, TokenloomError
from tokenloom.core.options import EngineOptions
from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import Constraint, EngineRequest, EngineStats, RequestEvent, Vocabulary
from tokenloom.parallel.launch import RankInfo, RankProcesses
from tokenloom.workers.messages import (
    Answer,
    Cancel,
    Command,
    GroupLink,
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
from tokenloom.workers.supervision import CAUSE_SECONDS, as_error, cause_of_exit, start_ranks
from tokenloom.workers.tensor_files import sendable
from tokenloom.workers.watchdog import Watchdog

_POLL_MS = 200
_STOP_SECONDS = 5.0


@dataclass
class _Replica:
    commands: zmq.Socket[bytes]
    last_constraint: Constraint | None = None
    last_pictures: tuple[Picture, ...] = ()


class RemoteEngine:
    """Starts all ranks on this host or, given a rank by torchrun, that one rank."""

    def __init__(self, options: EngineOptions, rank_info: RankInfo | None = None) -> None:
        self._router = Router(options.data_parallel_size)
        self._lock = threading.Lock()  # for the router and the command sockets
        self._control_lock = threading.Lock()  # for the answers' socket
        self._watch_lock = threading.Lock()  # for the watchdog and the processes
        self._control_numbers = itertools.count()
        self._dead: TokenloomError | None = None
        self._decode = msgspec.msgpack.Decoder(Report).decode
        self._ranks = RankProcesses()
        self._watchdog = Watchdog(self._ranks, options)
        self._rank_folder = RankFolder(self._ranks.folder)
        self._context = zmq.Context()
        self._context.sndhwm, self._context.ipv6 = 0, True
        self._reports, self._answers = self._context.socket(zmq.PULL), self._context.socket(zmq.PULL)
        self._reports.bind(self._rank_folder.reports)
        self._answers.bind(self._rank_folder.answers)
        # Only so is the death of a replica on another host seen at once.
        self._disconnections = rank_info and self._reports.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        try:
            start_ranks(self._ranks, "tokenloom.workers.worker", options, rank_info)
            while not self._reports.poll(_POLL_MS):
                self._check_alive(self._watchdog.check_start_up, starting=True)
        except BaseException:
            self._ranks.stop()
            self._context.destroy(linger=0)
            raise
        ready = self._decode(self._reports.recv())
        assert isinstance(ready, Ready)
        self.info = ready.info
        self._replicas: list[_Replica] = []
        self._replica_of_group = [self._connect(link) for link in ready.groups]
        self._group_stats = [link.stats for link in ready.groups] or [EngineStats()]
        self.stats = _total(self._group_stats)
        for group in range(len(self._group_stats)):
            self._watchdog.note_heartbeat(group)
        self._next_check = 0.0

    def _connect(self, link: GroupLink) -> _Replica:
        self._reports.connect(link.reports)
        if link.commands:
            self._replicas.append(_Replica(self._context.socket(zmq.PUSH)))
            self._replicas[-1].commands.connect(link.commands)  # so it queues, and never blocks, when a rank is gone
        return self._replicas[-1]

    def submit(self, request: EngineRequest) -> None:
        with self._lock:
            group = self._router.place(request)
            replica = self._replica_of_group[group]
            same_constraint = request.constraint is not None and request.constraint == replica.last_constraint
            same_pictures = bool(request.pictures) and request.pictures == replica.last_pictures
            sent = request
            if same_constraint:
                sent = msgspec.structs.replace(sent, constraint=None)
            if same_pictures:
                sent = msgspec.structs.replace(sent, pictures=())
            self._send(Submit(sent, group, same_constraint, same_pictures), [replica])
            # Only now: after a request that could not be sent, the next would get the pictures of the one before.
            replica.last_constraint = request.constraint or replica.last_constraint
            replica.last_pictures = request.pictures

    def cancel(self, request_id: str) -> None:
        with self._lock:
            self._router.note_progress(request_id, ended=True)
            self._send(Cancel(request_id), self._replicas)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        with self._lock:
            self._send(SetVocabulary(vocabulary), self._replicas)

    def control(self, command: Control) -> None:
        with self._control_lock, sendable(command, self._ranks.folder) as sent:
            number = next(self._control_numbers)
            with self._watch_lock:
                self._watchdog.note_command()
            with self._lock:
                self._send(Obey(sent, number), self._replicas)
            while (answer := self._next_answer()).number != number:
                pass  # its sender was interrupted
        if answer.failure is not None:
            raise as_error(answer.failure)

    def _next_answer(self) -> Answer:
        while self._dead is None:
            if self._answers.poll(_POLL_MS):
                with self._watch_lock:
                    self._watchdog.note_command()
                return msgspec.msgpack.decode(self._answers.recv(), type=Answer)
            self._check_alive(self._watchdog.check_command)
        raise self._dead

    def poll(self) -> list[RequestEvent]:
        if self._dead is not None:
            raise self._dead
        events: list[RequestEvent] = []
        heard: set[int] = set()
        while self._reports.poll(0 if heard else _POLL_MS):
            update = self._decode(self._reports.recv())
            assert isinstance(update, Update)
            events += update.events
            self._group_stats[update.group] = update.stats
            heard.add(update.group)
        self.stats = _total(self._group_stats)
        with self._watch_lock:
            for group in heard:
                self._watchdog.note_heartbeat(group)
        if time.monotonic() > self._next_check:  # also while one replica talks, since another may be dead
            self._next_check = time.monotonic() + _POLL_MS / 2000
            self._check_alive(self._watchdog.check_steps)
            if self._disconnections and self._disconnections.poll(0):
                time.sleep(CAUSE_SECONDS)
                self._check_alive(lambda: None)
                self._give_up(EngineDeadError("A rank of another host or process is gone: see its log."))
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
            self._send(Stop(), self._replicas)
            self._dead = self._dead or EngineDeadError("The engine is closed.")
        self._ranks.stop(_STOP_SECONDS)
        with self._control_lock:
            self._context.destroy(linger=_POLL_MS if self._disconnections else 0)  # other hosts must get the order

    def _send(self, command: Command, replicas: list[_Replica]) -> None:
        if self._dead is None:
            message = msgspec.msgpack.encode(command)
            for replica in replicas:
                replica.commands.send(message)

    def _check_alive(self, find_hang: Callable[[], str | None], starting: bool = False) -> None:
        with self._watch_lock:
            if self._dead is not None:
                raise self._dead
            if self._ranks.exit_codes():
                self._give_up(cause_of_exit(self._ranks, starting))
            if hang := find_hang():
                self._watchdog.log_stacks()
                self._give_up(EngineDeadError(hang))

    def _give_up(self, error: TokenloomError) -> NoReturn:
        self._dead = error
        self._ranks.stop()
        raise error


def _total(stats: list[EngineStats]) -> EngineStats:
    return (
        stats[0] if len(stats) == 1 else EngineStats(*map(sum, zip(*map(msgspec.structs.astuple, stats), strict=True)))
    )
