"""What a rank does from its start until it is stopped. Rank 0 also talks to the front end."""

import gc

import msgspec
import zmq

from tokenloom.core.control import Control
from tokenloom.core.errors import TokenloomError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import Constraint, EngineStats, RequestEvent
from tokenloom.engine.build import build_engine
from tokenloom.engine.engine import Engine
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.parallel.launch import RankInfo
from tokenloom.parallel.world import share_cores
from tokenloom.workers.messages import (
    Answer,
    Cancel,
    Command,
    Failure,
    Obey,
    RankFolder,
    Ready,
    SetVocabulary,
    Stop,
    Submit,
    Update,
)

_HEARTBEAT_MS = 500


class _Round(msgspec.Struct, array_like=True):
    """What a group's first rank tells all others between two steps."""

    commands: list[msgspec.Raw]
    events: list[RequestEvent]
    stats: EngineStats
    is_busy: bool


class _FrontEnd:
    """Rank 0's link. Under torchrun every rank has a parent of its own, which gets the heartbeat."""

    def __init__(self, rank_folder: RankFolder, rank: int, reports: bool) -> None:
        context = zmq.Context()
        self._commands = context.socket(zmq.PULL) if rank == 0 else None
        self._answers = context.socket(zmq.PUSH) if rank == 0 else None
        self._reports = context.socket(zmq.PUSH) if reports else None
        if self._commands is not None:
            self._commands.bind(rank_folder.commands)
        if self._answers is not None:
            self._answers.connect(rank_folder.answers)
        if self._reports is not None:
            self._reports.sndhwm = 0
            self._reports.connect(rank_folder.reports)

    def receive(self, wait: bool) -> list[msgspec.Raw]:
        commands: list[msgspec.Raw] = []
        while self._commands is not None and self._commands.poll(_HEARTBEAT_MS if wait and not commands else 0):
            commands.append(msgspec.Raw(self._commands.recv()))
        return commands

    def send(self, report: Ready | Update) -> None:
        if self._reports is not None:
            self._reports.send(msgspec.msgpack.encode(report))

    def answer(self, answer: Answer) -> None:
        if self._answers is not None:
            self._answers.send(msgspec.msgpack.encode(answer))


class _Worker:
    """All ranks go round together: share commands and events, then step. So one that hangs silences the heartbeat."""

    def __init__(self, engine: Engine, front_end: _FrontEnd, tensor_parallel: int) -> None:
        self._engine = engine
        self._world = engine.world
        self._front_end = front_end
        self._group, self._place_in_group = divmod(engine.world.rank_info.rank, tensor_parallel)
        self._last_constraint: Constraint | None = None
        self._decode_command = msgspec.msgpack.Decoder(Command).decode
        self._decode_round = msgspec.msgpack.Decoder(_Round).decode

    def run(self) -> None:
        rounds = self._share([], [])
        self._front_end.send(Ready(self._engine.info, _total(rounds)))
        events: list[RequestEvent] = []
        is_busy = False
        while True:
            rounds = self._share(self._front_end.receive(wait=not is_busy), events)
            theirs = [event for item in rounds for event in item.events] if self._world.rank_info.rank == 0 else []
            self._front_end.send(Update(theirs, _total(rounds)))
            commands = [self._decode_command(raw) for raw in rounds[0].commands]
            if any(isinstance(command, Stop) for command in commands):
                return
            for command in commands:
                self._obey(command)
            if not is_busy and not commands:  # for a whole heartbeat
                self._engine.constraints.prepare()
            is_busy = bool(commands) or any(item.is_busy for item in rounds)
            events = self._engine.step() if is_busy else []

    def _share(self, commands: list[msgspec.Raw], events: list[RequestEvent]) -> list[_Round]:
        own = _Round(commands, events, self._engine.stats(), self._engine.is_busy)
        if self._world.rank_info.world_size == 1:
            return [own]
        messages = self._world.control.exchange(b"" if self._place_in_group else msgspec.msgpack.encode(own))
        return [self._decode_round(message) for message in messages if message]

    def _obey(self, command: Command) -> None:
        match command:
            case Submit(request, group, same_constraint):
                if same_constraint:
                    request = msgspec.structs.replace(request, constraint=self._last_constraint)
                self._last_constraint = request.constraint or self._last_constraint
                if group == self._group:
                    self._engine.add(request)
            case Cancel(request_id):
                self._engine.cancel(request_id)
            case SetVocabulary(vocabulary):
                self._engine.constraints.set_vocabulary(vocabulary)
            case Obey(control, number):
                self._front_end.answer(Answer(number, self._control(control)))

    def _control(self, command: Control) -> Failure | None:
        """Why the first rank that refused it did so."""
        own = b""
        try:
            self._engine.control(command)
        except TokenloomError as error:
            own = msgspec.msgpack.encode(Failure(type(error).__name__, str(error)))
        failures = self._world.control.exchange(own)
        return next((msgspec.msgpack.decode(failure, type=Failure) for failure in failures if failure), None)


def _total(rounds: list[_Round]) -> EngineStats:
    return EngineStats(*map(sum, zip(*(msgspec.structs.astuple(item.stats) for item in rounds), strict=True)))


def serve(options: EngineOptions, files: ConfigFiles, rank_info: RankInfo, rank_folder: RankFolder) -> None:
    share_cores(rank_info)
    engine = build_engine(options, files, rank_info)
    gc.freeze()  # a full collection would walk all of torch in mid-step
    front_end = _FrontEnd(rank_folder, rank_info.rank, reports=rank_info.rank == 0 or rank_info.store_path is None)
    _Worker(engine, front_end, options.tensor_parallel_size).run()
