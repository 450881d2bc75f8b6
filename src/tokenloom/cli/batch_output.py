"""Writes a batch's results so that an interrupted run can resume."""

import contextlib
import fcntl
import json
import os
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.cli.batch_input import Record
from tokenloom.core.errors import ConfigError
from tokenloom.server.encoding import Json, encode_json
from tokenloom.server.errors import ApiError

FORMAT_VERSION = 1
_OPENAI_ID_PREFIX = "batch_req_"
_LINE_STARTS = (b'{"version":', b'{"id":"' + _OPENAI_ID_PREFIX.encode())


def result_line(record: Record, answer: Json | ApiError) -> bytes:
    failure = answer if isinstance(answer, ApiError) else None
    body = answer.openai_body() if isinstance(answer, ApiError) else answer
    result: Json
    if record.is_openai:
        response = {"status_code": failure.status if failure else 200, "request_id": record.fingerprint, "body": body}
        result = {"id": _OPENAI_ID_PREFIX + record.fingerprint, "custom_id": record.id, "response": response}
    else:
        choice = body.get("choices", [{}])[0]
        result = {
            "version": FORMAT_VERSION,
            "id": record.id,
            "text": choice.get("message", {}).get("content", choice.get("text")),
            "finish_reason": choice.get("finish_reason"),
            "response": None if failure else body,
            "fingerprint": record.fingerprint,
        }
    result["error"] = failure and {"code": failure.code or "invalid_request", "message": str(failure)}
    return encode_json(result) + b"\n"


class StreamedResults:
    """Results for a pipe, which cannot be put in order afterwards: each waits for those before it."""

    def __init__(self, stream: BinaryIO, records: list[Record]) -> None:
        self.pending = records
        self._stream = stream
        self._order = deque(record.fingerprint for record in records)
        self._held: dict[str, bytes] = {}

    def add(self, record: Record, line: bytes) -> None:
        self._held[record.fingerprint] = line
        while self._order and self._order[0] in self._held:
            self._stream.write(self._held.pop(self._order.popleft()))
        self._stream.flush()

    def finish(self) -> None:
        self._stream.flush()


class ResultsFile:
    """A results file. Results are appended as they come and put in order at the end; a resumed run retries failures."""

    def __init__(self, path: Path, stream: BinaryIO, records: list[Record]) -> None:
        self._path = path
        self._stream = stream
        self._records = records
        self._lines: dict[str, bytes] = {}
        done = self._read_earlier_results()
        self.pending = [record for record in records if record.fingerprint not in done]

    def _read_earlier_results(self) -> set[str]:
        known = {record.fingerprint for record in self._records}
        done, whole_bytes = set(), 0
        self._stream.seek(0)
        for number, line in enumerate(self._stream, 1):
            result = _parse(line)
            is_torn = result is None and any(line[: len(start)] == start[: len(line)] for start in _LINE_STARTS)
            if is_torn and not line.endswith(b"\n"):
                break
            whole_bytes += len(line)
            if not line.strip():
                continue
            fingerprint = result and str(result.get("fingerprint", result.get("id"))).removeprefix(_OPENAI_ID_PREFIX)
            if result and fingerprint and fingerprint in known:
                self._lines[fingerprint] = line.rstrip() + b"\n"
                done.update([] if result.get("error") else [fingerprint])
            elif not (result and result.get("error") and line.startswith(_LINE_STARTS)):  # its record was mended
                raise ConfigError(
                    f"{self._path}, line {number}: this is not a result for this input, model and sampling flags. "
                    "Name another --output, or delete the file to start again."
                )
        self._stream.truncate(whole_bytes)
        self._stream.seek(max(0, whole_bytes - 1))
        if self._stream.read(1) not in (b"", b"\n"):  # an editor dropped the last line break
            self._stream.write(b"\n")
        return done

    def add(self, record: Record, line: bytes) -> None:
        self._stream.write(line)
        self._stream.flush()
        self._lines[record.fingerprint] = line

    def finish(self) -> None:
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with os.fdopen(descriptor, "wb") as ordered:
                ordered.writelines(self._lines[record.fingerprint] for record in self._records)
                ordered.flush()
                os.fsync(descriptor)
            shutil.copymode(target, name)
            Path(name).replace(target)
        finally:
            Path(name).unlink(missing_ok=True)


@contextlib.contextmanager
def open_results(path: Path | None, records: list[Record]) -> Iterator[StreamedResults | ResultsFile]:
    if path is None or str(path) in ("-", "/dev/stdout"):
        yield StreamedResults(sys.stdout.buffer, records)
        return
    is_pipe = path.exists() and not path.is_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") if is_pipe else path.open("a+b") as stream:
            if not is_pipe:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield StreamedResults(stream, records) if is_pipe else ResultsFile(path, stream, records)
    except BlockingIOError:
        raise ConfigError(f"Another run is writing {path}. Wait for it, or name another --output.") from None
    except OSError as error:
        raise ConfigError(f"{error.filename or path} cannot be written: {error.strerror}.") from None


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return result if isinstance(result, dict) else None
