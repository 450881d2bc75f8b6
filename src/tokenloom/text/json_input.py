"""Reads JSON from outside, so that later code meets neither endless nesting nor broken Unicode."""

import json
import re
from typing import Any

from tokenloom.core.errors import InvalidRequestError

MAX_NESTING = 100
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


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
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"This is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_NESTING):
        groups = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            break
    else:
        raise too_deep
    if _SURROGATE_ESCAPE.search(text):
        return json.loads(valid_unicode(json.dumps(value, ensure_ascii=False)))
    return value
