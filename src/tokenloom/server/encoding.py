"""Writes answers as JSON and as server-sent events."""

from typing import Any

import msgspec

Json = dict[str, Any]

# JSON allows these inside strings, but str.splitlines and the readers built on it end a line there.
_LINE_BREAKS = [(character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"]


def encode_json(value: Any) -> bytes:
    """JSON that every reader takes for one line."""
    data = msgspec.json.encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def encode_answer(answer: Json) -> bytes:
    """`encode_json` a choice at a time, for an answer that may be large: joining bytes does not hold the GIL."""
    if len(answer.get("choices", ())) < 2:
        return encode_json(answer)
    first, *others = map(encode_json, answer["choices"])
    rest = encode_json({name: value for name, value in answer.items() if name != "choices"})
    return b"".join([b'{"choices":[', first, *(part for other in others for part in (b",", other)), b"],", rest[1:]])


def pre_encoded(value: Any) -> msgspec.Raw:
    """A part of an answer, encoded now.

    Encoding, collecting or freeing millions of objects at once holds the GIL, and so stalls every stream. A large
    answer is therefore built from small pre-encoded parts, which only need copying.
    """
    return msgspec.Raw(msgspec.json.encode(value))


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode_json(data)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))
