"""Pictures, as they pass between a front end and an engine."""

from typing import Any

import msgspec


class Picture(msgspec.Struct, frozen=True, kw_only=True):
    """A picture in a prompt. From `start` up to `end`, each `PictureInfo.token_id` takes one of its embeddings."""

    key: bytes  # a SHA-256 of all that decides its embeddings
    start: int
    end: int
    is_bidirectional: bool = False  # its tokens attend to each other both ways, so no prefill chunk ends inside it
    data: bytes = b""  # its file
    kwargs: dict[str, Any] = {}  # the request's settings for the image processor
    columns: int = 0  # of its grid of tokens, for multi-axis rotary

    def __repr__(self) -> str:
        return f"Picture({self.key.hex()[:12]}, {self.start}, {self.end})"


class PictureInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a front end must know to turn a prompt's pictures into tokens."""

    model_type: str
    settings: dict[str, Any]  # of the image processor, with --mm-processor-kwargs
    token_id: int
    max_tokens: int  # the most embeddings of one picture that memory is planned for
    is_bidirectional: bool = False
