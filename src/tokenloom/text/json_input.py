"""Reads JSON from outside, within limits on its nesting and its number of values, and mends broken Unicode."""

import json
import re
from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError

MAX_NESTING = 100
MAX_VALUES = 2**22
MAX_COMPOUND_VALUES = 2**19  # strings, keys, arrays and objects: each costs many times what a number does
_CONTAINERS = {dict, list}
_SLICE = 2**18
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Escaped backslashes or a surrogate pair, which stay; or else half of a pair.
_ESCAPES = re.compile(r"((?:\\\\)++|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


def valid_unicode(text: str) -> str:
    """The text with U+FFFD for each lone surrogate, such as JavaScript leaves where it cuts a string."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def read_json(data: str | bytes) -> Any:
    too_deep = InvalidRequestError(f"The JSON is nested too deeply: the limit is {MAX_NESTING} levels.")
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        value = _parse(text)
    except InvalidRequestError:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"This is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (node.values() if type(node) is dict else node for node in level if type(node) in _CONTAINERS)
        level = [child for group in groups for child in group if type(child) in _CONTAINERS]
        if not level:
            break
    else:
        raise too_deep
    return value


def _parse(text: str) -> Any:
    """A parser holds the GIL, so the fast one goes first. Python's takes what Python and JavaScript write besides."""
    if len(text) > MAX_COMPOUND_VALUES:
        _check_value_counts(text)
    try:
        return msgspec.json.decode(text)
    except (msgspec.MsgspecError, UnicodeError):  # NaN, Infinity, half of a surrogate pair, or a real fault
        mended = _ESCAPES.sub(lambda match: match[1] or r"\ufffd", text) if _SURROGATE_ESCAPE.search(text) else text
        # The hooks are Python, and so let other threads run.
        return json.loads(mended, parse_float=lambda digits: float(digits), object_hook=lambda members: members)


def _check_value_counts(text: str) -> None:
    """Counts the punctuation outside strings, a slice at a time, before anything is built of it."""
    quotes = brackets = commas = 0
    unpaired = ""  # a backslash at the end of the last slice
    for start in range(0, len(text), _SLICE):
        piece = (unpaired + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
        unpaired = "\\" if piece.endswith("\\") else ""
        parts = piece.split('"')
        outside = "".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        brackets += outside.count("[") + outside.count("{")
        commas += outside.count(",")
        if quotes // 2 + brackets > MAX_COMPOUND_VALUES or commas >= MAX_VALUES:
            raise InvalidRequestError(
                f"The JSON holds too many values: the limit is {MAX_VALUES}, of which {MAX_COMPOUND_VALUES} may be "
                "strings, keys, arrays or objects."
            )
