"""Compiles each distinct grammar once, beside the step loop."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from tokenloom.core.protocol import Constraint, Vocabulary

if TYPE_CHECKING:
    from tokenloom.engine.grammar import Grammars, Matcher

_KEPT = 32
# llguidance recurses as deeply as a grammar nests. The front end has compiled each one on a far smaller stack.
_STACK_BYTES = 64 * 2**20


class GrammarCache:
    """llguidance releases the GIL while it compiles, so one thread of ours does that, and steps go on meanwhile."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary, self._vocab_size = vocabulary, vocab_size
        self._compiled: OrderedDict[tuple[object, ...], Future[Matcher]] = OrderedDict()
        self._grammars: Future[Grammars] | None = None
        self._thread = ThreadPoolExecutor(1, "grammars")

    def prepare(self) -> "Future[Grammars]":
        """Starts to build the vocabulary's trie. That holds the GIL for up to a second, so an idle engine does it."""
        if self._grammars is None:
            usual = threading.stack_size(_STACK_BYTES)
            self._grammars = self._thread.submit(self._build_trie)  # the first task starts the thread
            threading.stack_size(usual)
        return self._grammars

    def compile(self, constraint: Constraint) -> "Future[Matcher]":
        """A matcher at the reply's start. It is shared, so each request advances a copy."""
        key = constraint.grammar, tuple(constraint.after_token_ids), tuple(constraint.prefix_token_ids)
        if key not in self._compiled:
            grammars = self.prepare()
            self._compiled[key] = self._thread.submit(lambda: grammars.result().matcher(constraint))
            if len(self._compiled) > _KEPT:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(key)
        return self._compiled[key]

    def _build_trie(self) -> "Grammars":
        from tokenloom.engine.grammar import Grammars

        return Grammars(self._vocabulary, self._vocab_size)
