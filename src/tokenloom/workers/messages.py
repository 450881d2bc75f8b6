"""What travels between a front end and its ranks, as MessagePack. Nothing is ever pickled."""

from pathlib import Path

import msgspec

from tokenloom.core.control import Control
from tokenloom.core.protocol import EngineInfo, EngineRequest, EngineStats, RequestEvent, Vocabulary


class Submit(msgspec.Struct, tag=True):
    request: EngineRequest
    group: int
    same_constraint: bool = False  # as the last that travelled: a request's replies share one, which may be large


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


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo
    stats: EngineStats


class Update(msgspec.Struct, tag=True):
    """Sent after every step, and twice a second when idle, so it is also the ranks' heartbeat."""

    events: list[RequestEvent]
    stats: EngineStats


Report = Ready | Update


class Failure(msgspec.Struct):
    """Why a rank gave up, or refused a command: the name of a class in core.errors, and its message."""

    kind: str
    message: str


class Answer(msgspec.Struct):
    number: int
    failure: Failure | None


class RankFolder:
    """The files and sockets in the ranks' private folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.options = folder / "options"
        self.commands = f"ipc://{folder}/in"
        self.reports = f"ipc://{folder}/out"
        self.answers = f"ipc://{folder}/answers"

    def failure(self, rank: int) -> Path:
        return self.folder / f"failure-{rank}"
