"""What travels between a front end and its ranks, as MessagePack. Nothing is ever pickled."""

import time
from pathlib import Path

import msgspec

from tokenloom.core.control import Control
from tokenloom.core.protocol import EngineInfo, EngineRequest, EngineStats, RequestEvent, Vocabulary


class Submit(msgspec.Struct, tag=True):
    request: EngineRequest
    group: int
    same_constraint: bool = False  # as the last that travelled: a request's replies share one, which may be large
    same_pictures: bool = False  # as the request before, for the same reason


class Cancel(msgspec.Struct, tag=True):
    request_id: str


class SetVocabulary(msgspec.Struct, tag=True):
    vocabulary: Vocabulary


class Obey(msgspec.Struct, tag=True):
    """It gets an `Answer` with the same number."""

    command: Control
    number: int


class Stop(msgspec.Struct, tag=True):
    pass


Command = Submit | Cancel | SetVocabulary | Obey | Stop


class GroupLink(msgspec.Struct):
    """Where the front end finds a data-parallel group."""

    reports: str
    commands: str  # empty for a group in the same replica as the one before
    stats: EngineStats


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo
    groups: list[GroupLink]  # none for a parent that is not the front end


class Update(msgspec.Struct, tag=True):
    """A group sends it after every step, and twice a second when idle, so it is also its ranks' heartbeat."""

    group: int
    events: list[RequestEvent]
    stats: EngineStats


Report = Ready | Update


class Failure(msgspec.Struct):
    """Why a rank gave up, or refused a command: the name of a class in core.errors, and its message."""

    kind: str
    message: str
    when: float = msgspec.field(default_factory=time.monotonic)  # the first failure is the cause of the others


class Answer(msgspec.Struct):
    number: int
    failure: Failure | None


class RankFolder:
    """The files and sockets in the ranks' private folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.options = folder / "options"
        self.reports = f"ipc://{folder}/out"
        self.answers = f"ipc://{folder}/answers"

    def failure(self, rank: int) -> Path:
        return self.folder / f"failure-{rank}"
