"""The prefix hash: the key under which the prefix cache finds a page."""

import hashlib
from array import array
from collections import defaultdict

import msgspec

from tokenloom.core.protocol import EngineRequest
from tokenloom.scheduler.paging import Paging


class PrefixHashes:
    """For each page of a growing list of tokens, a hash of everything up to the page's end.

    It is a SHA-256 chain over the salt, the adapter, the tokens and the pictures, so that two prefixes cannot share a
    key, even on purpose. Whatever else changes a request's keys and values belongs in it. The model's weights do not,
    since new ones empty the cache.
    """

    def __init__(self, token_ids: list[int], request: EngineRequest, paging: Paging) -> None:
        self._token_ids = token_ids
        self._paging = paging
        self._chain = [hashlib.sha256(msgspec.msgpack.encode([request.cache_salt, request.adapter])).digest()]
        self._pictures: dict[int, bytes] = defaultdict(bytes)  # by the first page that depends on them
        for picture in request.pictures:
            page = max(0, picture.start - paging.lookahead) // paging.page_size
            self._pictures[page] += msgspec.msgpack.encode([picture.key, picture.start, picture.end])

    def __getitem__(self, index: int) -> bytes:
        size, lookahead = self._paging.page_size, self._paging.lookahead
        for page in range(len(self._chain) - 1, index + 1):
            tokens = array("I", self._token_ids[page * size : (page + 1) * size + lookahead])
            assert len(tokens) == size + lookahead
            content = self._chain[-1] + tokens.tobytes() + self._pictures.get(page, b"")
            self._chain.append(hashlib.sha256(content).digest())
        return self._chain[index + 1]
