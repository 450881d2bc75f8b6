"""Reads a batch file's requests."""

import hashlib
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.cli.json_records import split_records
from tokenloom.cli.printing import spelled_out
from tokenloom.cli.text_input import decode_text
from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.bodies import convert_body, unread_fields
from tokenloom.server.dialects import DIALECTS
from tokenloom.server.encoding import Json
from tokenloom.text.json_input import read_json
from tokenloom.text.messages import convert

logger = logging.getLogger(__name__)

PROMPT_MAX_TOKENS = 256
_SHOWN_PROBLEMS = 10
_SHOWN_FIELDS = 50
_RENAMED = {"/v1/responses": {"max_tokens": "max_output_tokens"}, "/v1/messages": {"stop": "stop_sequences"}}
_COLUMNS = {"system", "instructions", "reasoning", "thinking"}  # datasets' own, which some API has as a field too


class Record(msgspec.Struct):
    line: int
    id: Any
    url: str
    body: Json
    is_openai: bool  # in OpenAI's batch format, and so answered in it
    fingerprint: str  # of the id and the request: a result that has it is this record's
    unread_fields: list[str]


def read_records(path: Path, model: str, sampling: Json) -> list[Record]:
    """Every record, with `sampling` as defaults. If any is malformed, nothing runs, and the error names the lines."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None
    records: dict[str, Record] = {}
    problems = []
    for number, (line, text, problem) in enumerate(split_records(decode_text(data, str(path))), 1):
        try:
            if problem:
                raise InvalidRequestError(f"This is not valid JSON: {problem}.")
            record = _read_record(read_json(text), line, number, model, sampling)
            if (first := records.setdefault(json.dumps(record.id), record)) is not record:
                raise InvalidRequestError(f"The id {record.id} is already used on line {first.line}.")
        except InvalidRequestError as error:
            problems.append(f"{path}, line {line}: {spelled_out(str(error))}")
    if len(problems) > _SHOWN_PROBLEMS:
        problems[_SHOWN_PROBLEMS:] = [f"There are {len(problems) - _SHOWN_PROBLEMS} more bad records."]
    if problems or not records:
        raise InvalidRequestError("\n       ".join(problems) or f"{path} holds no records.")
    _warn_of_unread_fields(path, records.values())
    return list(records.values())


def _warn_of_unread_fields(path: Path, records: Iterable[Record]) -> None:
    """A misspelt field would otherwise go unnoticed through a long run."""
    counts: Counter[str] = Counter()
    first_lines: dict[str, int] = {}
    for record in records:
        counts.update(record.unread_fields)
        for name in record.unread_fields:
            first_lines.setdefault(name, record.line)
    for name, line in list(first_lines.items())[:_SHOWN_FIELDS]:
        more = f" {counts[name]} records have it." if counts[name] > 1 else ""
        logger.warning("warning: %s, line %d: nothing reads the field %.200s.%s", path, line, spelled_out(name), more)
    if len(first_lines) > _SHOWN_FIELDS:
        logger.warning("warning: %s has %d more fields that nothing reads.", path, len(first_lines) - _SHOWN_FIELDS)


def _read_record(data: Any, line: int, number: int, model: str, sampling: Json) -> Record:
    if not isinstance(data, dict):
        raise InvalidRequestError('A record must be a JSON object, such as {"prompt": "..."}.')
    data = {name: value for name, value in data.items() if value is not None}
    is_openai = "body" in data and not data.keys() & {"prompt", "messages", "prompt_token_ids"}
    if is_openai:
        url, body = data.get("url", "/v1/chat/completions"), data["body"]
        if not isinstance(url, str) or url not in DIALECTS:
            raise InvalidRequestError(f"The url {url} is not supported. Use one of {', '.join(DIALECTS)}.")
        if not isinstance(body, dict):
            raise InvalidRequestError("body must be a JSON object.")
    elif "messages" in data:
        url, body = "/v1/chat/completions", data
    elif data.keys() & {"prompt", "prompt_token_ids"}:
        url, body = "/v1/completions", data | {"prompt": data.get("prompt_token_ids", data.get("prompt"))}
        sampling = {"max_tokens": PROMPT_MAX_TOKENS} | sampling
    else:
        raise InvalidRequestError('A record needs "prompt", "messages", "prompt_token_ids", or OpenAI\'s "body".')
    given = {name: value for name, value in body.items() if value is not None} | {"model": model, "stream": False}
    record_id = data.get("custom_id", data.get("id", number))
    fingerprint = _fingerprint(record_id, url, sampling, given)

    columns = set() if is_openai else {name for name in given.keys() & _COLUMNS if not isinstance(given[name], dict)}
    given = {name: value for name, value in given.items() if name not in columns}
    if url == "/v1/completions" and "prompt_token_ids" in data:  # as a prompt, a string would count as text
        given["prompt"] = convert(data["prompt_token_ids"], list[int | list[int]], "prompt_token_ids")
    shape = DIALECTS[url].body_type
    body = _defaults(url, sampling, given) | given
    unread = (set(unread_fields(given, convert_body(body, shape))) - shape.refusals.keys()) | columns
    if is_openai:
        unread |= data.keys() - {"id", "custom_id", "method", "url", "body"}
    else:
        unread -= {"id", "custom_id"}
        if url == "/v1/completions":
            unread.discard("prompt_token_ids")
    return Record(line, record_id, url, body, is_openai, fingerprint, sorted(unread))


def _fingerprint(record_id: Any, url: str, sampling: Json, given: Json) -> str:
    """Stored results hold this hash, so what goes into it must never change."""
    hashed = json.dumps([record_id, url, _as_named_in(url, sampling) | given], sort_keys=True)
    return hashlib.sha256(hashed.encode()).hexdigest()[:24]


def _defaults(url: str, sampling: Json, given: Json) -> Json:
    """Without those that would hide that the record has another API's name for its field."""
    refusals = DIALECTS[url].body_type.refusals
    hiding = {name for other in given.keys() & refusals.keys() for name in refusals[other].own_names}
    defaults = _as_named_in(url, {name: value for name, value in sampling.items() if name not in given})
    return {name: value for name, value in defaults.items() if name not in hiding}


def _as_named_in(url: str, sampling: Json) -> Json:
    return {_RENAMED.get(url, {}).get(name, name): value for name, value in sampling.items()}
