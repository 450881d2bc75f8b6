"""A picture in a prompt, as the engine gets it."""

import msgspec


class Picture(msgspec.Struct, frozen=True, kw_only=True):
    """The prompt's tokens from `start` up to `end` stand for this picture."""

    key: bytes  # a SHA-256 of all that decides its embeddings
    start: int
    end: int
    is_bidirectional: bool = False  # its tokens attend to each other both ways, so no prefill chunk ends inside it
