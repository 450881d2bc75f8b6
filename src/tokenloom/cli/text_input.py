"""Decodes a user's text file or pipe."""

import json

from tokenloom.core.errors import InvalidRequestError


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends. A legacy encoding would be a guess."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequestError(f"{name}, line {line}: this is not UTF-8. Save the text as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
