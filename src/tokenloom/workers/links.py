"""A rank's sockets to the front end."""

import msgspec
import zmq

from tokenloom.core.errors import EngineDeadError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineInfo, EngineStats, RequestEvent
from tokenloom.parallel.world import World
from tokenloom.workers.messages import Answer, GroupLink, RankFolder, Ready, Update
from tokenloom.workers.peers import own_address

_HEARTBEAT_MS = 500


class FrontEndLinks:
    """The first rank of each replica takes commands, the first of each data-parallel group reports, and rank 0 answers.

    Under torchrun every rank has a parent of its own, and only rank 0's is the front end. The others get a heartbeat.
    """

    def __init__(self, world: World, options: EngineOptions, rank_folder: RankFolder) -> None:
        self._world, self._rank_folder, self._timeout = world, rank_folder, options.step_timeout
        self._context = zmq.Context()
        self._context.sndhwm = 0
        rank = world.rank_info.rank
        self._group, place_in_group = divmod(rank, options.tensor_parallel_size)
        self._has_own_parent = rank > 0 and world.rank_info.store_path is None
        self._commands = self._bind(zmq.PULL, "in") if world.rank == 0 else None
        self._reports = self._bind(zmq.PUSH, "out") if place_in_group == 0 else None
        self._parent = self._connect(rank_folder.reports) if rank == 0 or self._has_own_parent else None
        self._answers = self._connect(rank_folder.answers) if rank == 0 else None
        self._is_heard = True

    def open(self, info: EngineInfo, stats: EngineStats) -> None:
        """All ranks call it. It tells the front end where to find them, and waits until it has."""
        own = None if self._reports is None else GroupLink(_address(self._reports), _address(self._commands), stats)
        groups = msgspec.convert([link for link in self._world.control.gather_values(own) if link], list[GroupLink])
        if self._parent is not None:
            self._parent.send(msgspec.msgpack.encode(Ready(info, [] if self._has_own_parent else groups)))
        if self._reports is not None and not self._reports.poll(int(1000 * self._timeout), zmq.POLLOUT):
            raise EngineDeadError(f"The front end has not connected to {_address(self._reports)}.")

    def receive(self, wait: bool) -> list[msgspec.Raw]:
        commands: list[msgspec.Raw] = []
        if self._commands is not None:
            while self._commands.poll(_HEARTBEAT_MS if wait and not commands else 0):
                commands.append(msgspec.Raw(self._commands.recv()))
            if not self._is_heard and not commands:  # or they end with its order to stop
                raise EngineDeadError("The front end is gone.")
        return commands

    def report(self, events: list[RequestEvent], stats: EngineStats) -> None:
        if self._reports is not None:
            try:
                self._reports.send(msgspec.msgpack.encode(Update(self._group, events, stats)), zmq.NOBLOCK)
            except zmq.Again:
                self._is_heard = False
        if self._parent is not None and self._has_own_parent:
            self._parent.send(msgspec.msgpack.encode(Update(0, [], stats)))

    def answer(self, answer: Answer) -> None:
        if self._answers is not None:
            self._answers.send(msgspec.msgpack.encode(answer))

    def _bind(self, kind: int, name: str) -> zmq.Socket[bytes]:
        link = self._context.socket(kind)
        if self._world.rank_info.store_path is not None:
            link.bind(f"ipc://{self._rank_folder.folder}/{name}{self._world.rank_info.rank}")
        else:
            host = own_address()
            link.ipv6 = ":" in host
            link.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        return link

    def _connect(self, address: str) -> zmq.Socket[bytes]:
        link = self._context.socket(zmq.PUSH)
        link.connect(address)
        return link


def _address(link: zmq.Socket[bytes] | None) -> str:
    return "" if link is None else link.getsockopt_string(zmq.LAST_ENDPOINT)
