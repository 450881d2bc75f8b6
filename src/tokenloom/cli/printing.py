"""Makes a user's or a model's text safe to print: a terminal would obey its control characters."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def spelled_out(text: str, keep: str = "") -> str:
    """The text with its control characters and line breaks written as escapes, except those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
