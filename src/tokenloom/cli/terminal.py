"""Writes a model's text to the terminal."""

import sys
from collections.abc import Sequence
from typing import TextIO

from tokenloom.cli.printing import spelled_out
from tokenloom.core.errors import InvalidRequestError
from tokenloom.session.reply import Reply
from tokenloom.session.session import Session
from tokenloom.text.detokenizer import Delta

_DIM, _NORMAL = "\x1b[2m", "\x1b[0m"


def write_text(stream: TextIO, text: str, dim: bool = False) -> None:
    """A terminal would obey control characters, so it gets them spelled out. A pipe gets the text as it is."""
    if stream.isatty():
        text = spelled_out(text.replace("\r", ""), keep="\t\n")
        text = f"{_DIM}{text}{_NORMAL}" if dim else text
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def stream_reply(session: Session, replies: Sequence[Reply]) -> None:
    """Generate one reply. Its answer goes to stdout, and its reasoning to stderr, so that a pipe gets the answer."""
    is_reasoning = False

    def show(reply: Reply, delta: Delta) -> None:
        nonlocal is_reasoning
        for kind, text in delta.pieces:
            if is_reasoning and kind != "reasoning":
                write_text(sys.stderr, "\n\n")
            is_reasoning = kind == "reasoning"
            write_text(sys.stderr if is_reasoning else sys.stdout, text, dim=is_reasoning)

    [reply] = replies
    try:
        session.run([replies], show)
    finally:
        write_text(sys.stdout, "\n")
    if reply.error:
        raise InvalidRequestError(reply.error)
    if reply.finish_reason == "length":
        write_text(sys.stderr, f"(Cut off after {len(reply.token_ids)} tokens, by --max-tokens or the context.)\n")
