"""Works through a batch file, with the server's own dialects on an engine in this process."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from tokenloom.cli.batch_input import Record, read_records
from tokenloom.cli.batch_output import ResultsFile, StreamedResults, open_results, result_line
from tokenloom.cli.engine_flags import EngineSettings
from tokenloom.cli.printing import spelled_out
from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.server.dialects import DIALECTS
from tokenloom.server.encoding import Json
from tokenloom.server.errors import ApiError
from tokenloom.server.exchange import Exchange, ServedModel
from tokenloom.server.limits import ServerLimits
from tokenloom.session.reply import Reply
from tokenloom.session.session import command_session
from tokenloom.text.detokenizer import Delta

logger = logging.getLogger(__name__)

_WINDOW = 2048  # replies handed to the engine at a time: enough to fill any batch, and few enough to hold
_WINDOW_PICTURE_BYTES = 2**31  # a short record may name large files


def run_batch(model: str, settings: EngineSettings, sampling: Json, source: Path, target: Path | None) -> bool:
    """Whether every record was answered."""
    records = read_records(source, model, sampling)
    if target is not None and target.is_file() and source.is_file() and target.samefile(source):
        raise ConfigError("--output is the same file as --input. Name another.")
    failures = 0
    with open_results(target, records) as results:
        if done := len(records) - len(results.pending):
            logger.info("%s already holds %d of %d results.", target, done, len(records))
        if results.pending:
            with command_session(engine_options(model, **settings)) as session:
                served = ServedModel(session, [model], ServerLimits())
                failures = _answer(served, results, source, done)
        results.finish()
    if failures:
        logger.error("%d of %d records failed. Their results hold the errors.", failures, len(records))
    return not failures


def _answer(served: ServedModel, results: StreamedResults | ResultsFile, source: Path, done: int) -> int:
    """Returns the number of records that failed."""
    running: dict[Reply, tuple[Record, Exchange]] = {}
    waiting = deque(results.pending)
    failures = picture_bytes = 0
    pace = 0.1 if sys.stderr.isatty() else 10  # a log gets few lines
    bar = tqdm(total=done + len(results.pending), initial=done, unit="record", mininterval=pace)

    def write_result(record: Record, answer: Json | ApiError) -> None:
        nonlocal failures
        if isinstance(answer, ApiError):
            failures += 1
            bar.write(f"error: {source}, line {record.line}: {spelled_out(str(answer))}", sys.stderr)
        results.add(record, result_line(record, answer))
        bar.update()

    def prepared() -> Iterator[list[Reply]]:
        nonlocal picture_bytes
        while waiting and picture_bytes < _WINDOW_PICTURE_BYTES:
            record = waiting.popleft()
            try:
                exchange = DIALECTS[record.url](record.body, served)
            except (InvalidRequestError, ApiError) as error:
                write_result(record, ApiError.of(error))
            else:
                running.update(dict.fromkeys(exchange.replies, (record, exchange)))
                picture_bytes += _picture_bytes(exchange)
                yield exchange.replies

    def on_delta(reply: Reply, delta: Delta) -> None:
        nonlocal picture_bytes
        if delta.finish_reason:
            record, exchange = running.pop(reply)
            if all(other.finish_reason for other in exchange.replies):
                picture_bytes -= _picture_bytes(exchange)
                error = next((other.error for other in exchange.replies if other.error), None)
                write_result(record, ApiError.of_failed_reply(error) if error else exchange.whole())

    with bar:
        while waiting:
            served.session.run(prepared(), on_delta, _WINDOW)
    return failures


def _picture_bytes(exchange: Exchange) -> int:
    """Its replies share their pictures."""
    return sum(len(picture.data) for picture in exchange.replies[0].request.pictures)
