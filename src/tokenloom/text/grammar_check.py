"""Writes a request's grammar and tries it as the engine will. This runs in the sandbox, never in the server."""

import random
import re
import time
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Constraint, Vocabulary
from tokenloom.engine.grammar import Grammars, Matcher
from tokenloom.text.constraints import GrammarRequest
from tokenloom.text.markers import Markers
from tokenloom.text.reply_grammar import reply_grammar

_TRIAL_TOKENS = 24
_TRIAL_SECONDS = 0.1
_MAX_MASK_SECONDS = 0.25  # every stream waits for a step's masks
_LIMIT_ERROR = re.compile(r"max is|too (many|complex|big|large)|fuel|TooComplex", re.IGNORECASE)
_JSON_SPACE = re.compile(r'("(?:[^"\\]|\\.?)*"?)|\s+', re.DOTALL)


class GrammarCheck:
    """Turns a grammar request into a constraint that the engine can run, or refuses it."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, added_ids: Mapping[str, int]) -> None:
        self._grammars = Grammars(vocabulary, vocab_size)
        self._tokenizer = tokenizer = self._grammars.tokenizer
        self._control_tokens = {text: id_ for text, id_ in added_ids.items() if tokenizer.is_special_token(id_)}
        # llguidance tokenises a grammar's fixed text, and then fails on these tokens, whose bytes it reads otherwise.
        self._misread = Markers(
            text
            for text, id_ in added_ids.items()
            if text in self._control_tokens or tokenizer.decode_bytes([id_]) != text.encode()
        )
        self._end_ids = vocabulary.eos_token_ids
        self._mask = np.empty(-(-vocab_size // 32), np.int32)

    def __call__(self, request: GrammarRequest) -> Constraint:
        supplied = msgspec.json.encode([request.answer, request.syntax and request.syntax.tools]).decode()
        constraint = reply_grammar(request, self._control_tokens, any_tokens=bool(self._misread.search(supplied)))
        try:
            matcher = self._grammars.matcher(replace(constraint, after_token_ids=[]))
            self._fill_mask(matcher)
        except InvalidRequestError as error:
            if _LIMIT_ERROR.search(str(error)):
                raise request.too_complex() from None
            raise InvalidRequestError(str(error)[:500], request.field) from None
        if prefix := self._prefill_ids(request):
            try:
                matcher = self._grammars.matcher(replace(constraint, prefix_token_ids=prefix))
                self._fill_mask(matcher)
            except InvalidRequestError:
                message = f"The final assistant message cannot be continued, since it does not fit {request.subject}."
                raise InvalidRequestError(message, "messages") from None
        try:
            self._wander(matcher)
        except InvalidRequestError as error:
            if _LIMIT_ERROR.search(str(error)):  # a dead end, on the other hand, is one that a model may never meet
                raise request.too_complex() from None
        return replace(constraint, prefix_token_ids=prefix)

    def _fill_mask(self, matcher: Matcher) -> None:
        start = time.thread_time()
        matcher.fill_mask(self._mask)
        if time.thread_time() - start > _MAX_MASK_SECONDS:
            raise InvalidRequestError("The grammar is too complex.")

    def _wander(self, matcher: Matcher) -> None:
        """Write a few random tokens, since a grammar may become costly only after its start."""
        rng, deadline = random.Random(0), time.thread_time() + _TRIAL_SECONDS
        for _ in range(_TRIAL_TOKENS):
            word = int(rng.choice(np.flatnonzero(self._mask)))
            token_id = 32 * word + rng.choice([bit for bit in range(32) if int(self._mask[word]) >> bit & 1])
            if token_id in self._end_ids or time.thread_time() > deadline:
                return
            matcher.accept(token_id)
            self._fill_mask(matcher)

    def _prefill_ids(self, request: GrammarRequest) -> list[int]:
        """The start of the answer that the prompt holds, as the grammar reads it."""
        syntax, answer = request.syntax, request.answer
        if syntax is None or not (text := syntax.prefill):
            return []
        if answer is not None and (answer.json_object or answer.json is not None) and not request.require_call:
            text = _JSON_SPACE.sub(lambda match: match[1] or "", text)  # the grammar has no indentation
        tags = sorted(syntax.markup & self._control_tokens.keys(), key=len, reverse=True)
        token_ids = []
        for index, piece in enumerate(re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)):
            token_ids += [self._control_tokens[piece]] if index % 2 else self._tokenizer.greedy_tokenize(piece)
        return token_ids
