"""Reads a batch file's requests."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.cli.text_input import decode_text
from tokenloom.core.errors import InvalidRequestError
from tokenloom.server.dialects import DIALECTS
from tokenloom.server.exchange import Json, read_body
from tokenloom.text.json_input import read_json

PROMPT_MAX_TOKENS = 256
_GAP = re.compile(r"[\s\ufeff\x1a\x1e]*")  # files that were joined have a BOM in the middle
_SHOWN_PROBLEMS = 10


class Record(msgspec.Struct):
    line: int
    id: Any
    url: str
    body: Json
    is_openai: bool  # in OpenAI's batch format, and so answered in it
    fingerprint: str  # of the id and the request: a result that has it is this record's


def read_records(path: Path, model: str, sampling: Json) -> list[Record]:
    """Every record, with `sampling` as defaults. If any is malformed, nothing runs, and the error names the lines."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"{path} cannot be read: {error.strerror}.") from None
    records: dict[str, Record] = {}
    problems = []
    for number, (line, text) in enumerate(_split_values(decode_text(data, str(path))), 1):
        try:
            record = _read_record(read_json(text), line, number, model, sampling)
            if (first := records.setdefault(json.dumps(record.id), record)) is not record:
                raise InvalidRequestError(f"The id {record.id} is already used on line {first.line}.")
        except InvalidRequestError as error:
            problems.append(
                f"{path}, line {line}: " + re.sub(r": line 1 (column \d+) \(char \d+\)", r" at \1", str(error))
            )
    if len(problems) > _SHOWN_PROBLEMS:
        problems[_SHOWN_PROBLEMS:] = [f"There are {len(problems) - _SHOWN_PROBLEMS} more bad records."]
    if problems or not records:
        raise InvalidRequestError("\n       ".join(problems) or f"{path} holds no records.")
    return list(records.values())


def _split_values(text: str) -> Iterator[tuple[int, str]]:
    """Each record's line and text. Records may span lines, and the file may be one JSON array of them."""
    decoder = json.JSONDecoder()
    position, line = 0, 1
    is_array = bool(re.fullmatch(r"\s*\[\s*\{.*\}\s*\]\s*", text, re.DOTALL)) and not re.search(r"\]\s*\n\[", text)
    if is_array:
        text = text.rstrip()[:-1].replace("[", " ", 1)
    while (gap := _GAP.match(text, position)) and (start := gap.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            end = decoder.raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            end = text.find("\n", start) % (len(text) + 1)
        yield line, text[start:end]
        line += text.count("\n", start, end)
        position = end + text.startswith(",", end)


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
    renamed = {"/v1/responses": {"max_tokens": "max_output_tokens"}, "/v1/messages": {"stop": "stop_sequences"}}
    defaults = {renamed.get(url, {}).get(name, name): value for name, value in sampling.items()}
    given = {name: value for name, value in body.items() if value is not None}
    body = defaults | given | {"model": model, "stream": False}
    read_body(body, DIALECTS[url].body_type)
    record_id = data.get("custom_id", data.get("id", number))
    fingerprint = hashlib.sha256(json.dumps([record_id, url, body], sort_keys=True).encode()).hexdigest()[:24]
    return Record(line, record_id, url, body, is_openai, fingerprint)
