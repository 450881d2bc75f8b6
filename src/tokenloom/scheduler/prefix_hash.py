"""The prefix hash: the key under which the prefix cache finds a page."""

import hashlib
from array import array

from tokenloom.scheduler.paging import Paging


class PrefixHashes:
    """For each page of a growing list of tokens, a hash of everything up to the page's end.

    It is a SHA-256 chain from the salt on, so that two prefixes cannot share a key, even on purpose. Whatever else
    changes a request's keys and values belongs in the root of this chain.
    """

    def __init__(self, token_ids: list[int], salt: str, paging: Paging) -> None:
        self._token_ids = token_ids
        self._paging = paging
        self._chain = [hashlib.sha256(b"salt" + salt.encode()).digest()]

    def __getitem__(self, index: int) -> bytes:
        size, lookahead = self._paging.page_size, self._paging.lookahead
        for page in range(len(self._chain) - 1, index + 1):
            tokens = array("I", self._token_ids[page * size : (page + 1) * size + lookahead])
            assert len(tokens) == size + lookahead
            self._chain.append(hashlib.sha256(self._chain[-1] + tokens.tobytes()).digest())
        return self._chain[index + 1]
