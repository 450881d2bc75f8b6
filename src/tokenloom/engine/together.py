"""Keeps the ranks in step through a command that may fail on only some of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from tokenloom.core import errors
from tokenloom.core.errors import NotEnoughMemoryError, TokenloomError, one_line
from tokenloom.parallel.collectives import Communicator


@contextmanager
def together(ranks: Communicator) -> Iterator[None]:
    """If the block fails on any rank, all raise the first one's error. The block may hold no collective."""
    own = b""
    try:
        yield
    except TokenloomError as error:
        own = msgspec.msgpack.encode([type(error).__name__, str(error)])
    except torch.OutOfMemoryError as error:
        own = msgspec.msgpack.encode([NotEnoughMemoryError.__name__, one_line(error)[:300]])
    if first := next(filter(None, ranks.exchange(own)), None):
        kind, message = msgspec.msgpack.decode(first)
        raise getattr(errors, kind, errors.ModelError)(message)
