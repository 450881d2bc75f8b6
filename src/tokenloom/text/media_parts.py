"""Media in a message: the content parts that are not text, and the marks that keep their places in its text."""

import re
import secrets
from typing import Any

import msgspec

from tokenloom.core.errors import InvalidRequestError

MEDIA_MARK = f"\ufffc{secrets.token_hex(12)}\ufffc"  # random, so that no text can spell it
PICTURE_KINDS = ("image", "image_url", "input_image", "image_pil")

_MARK_AS_PART = re.compile(f"\n?{MEDIA_MARK}\n?")


class PictureTokens(msgspec.Struct, frozen=True):
    """How a model's prompts spell a picture."""

    token: str  # stands for the picture, until the processor replaces it
    placeholder: str  # the token, with any that belong around it


class MediaPart(msgspec.Struct, frozen=True):
    """A content part as it came. Only a model that takes pictures looks inside it."""

    kind: str
    fields: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kind.removeprefix("input_").removesuffix("_url")

    def source(self) -> Any:
        """The picture's URL, or the object that a Python caller gave."""
        fields = self.fields
        if isinstance(source := fields.get("source"), dict):  # Anthropic's form
            fields = source
        if isinstance(data := fields.get("data"), str):
            return f"data:;base64,{data}"
        for name in ("image_url", "image_pil", "image", "url"):
            given = fields.get(name)
            if (given := given.get("url") if isinstance(given, dict) else given) is not None:
                return given
        if fields.get("file_id"):
            raise InvalidRequestError("file_id is not supported, since no files are stored. Send a data: URL.")
        raise InvalidRequestError(f"A content part of type {self.kind} needs a URL, or base64 data.")


def without_separators(content: str) -> str:
    """A content's parts are joined by line breaks. Beside a picture, the spacing is the template's to choose."""
    return _MARK_AS_PART.sub(MEDIA_MARK, content)
