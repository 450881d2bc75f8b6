"""The running requests' grammars, as masks for the sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import EngineRequest, Vocabulary
from tokenloom.scheduler.scheduler import Draw

if TYPE_CHECKING:
    from tokenloom.engine.grammar import Grammars, Matcher


class Constraints:
    """A grammar that fails lands in `failures`, for the engine to end its request."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._grammars: Grammars | None = None
        self._matchers: dict[str, Matcher] = {}
        self.failures: dict[str, str] = {}

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        from tokenloom.engine.grammar import Grammars

        self._grammars = Grammars(vocabulary, self._vocab_size)

    def add(self, request: EngineRequest) -> None:
        if request.constraint is not None:
            assert self._grammars is not None, "the vocabulary comes before the first constraint"
            try:
                self._matchers[request.id] = self._grammars.matcher(request.constraint)
            except InvalidRequestError as error:
                self.failures[request.id] = str(error)

    def remove(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)
        self.failures.pop(request_id, None)

    def apply_to(self, draws: Sequence[Draw]) -> bool:
        return bool(self._matchers) and any(draw.sequence.request.id in self._matchers for draw in draws)

    def accept(self, request_id: str, token_ids: Sequence[int]) -> None:
        try:
            for token_id in token_ids if request_id in self._matchers else ():
                self._matchers[request_id].accept(token_id)
        except InvalidRequestError as error:
            self.failures[request_id] = str(error)

    def masks(self, draws: Sequence[Draw], drafts: Sequence[Sequence[int]]) -> np.ndarray:
        """A bit for each token, set where it is allowed: a row for each draw, and one after each of its drafts."""
        masks = np.full((len(draws), 1 + len(drafts[0]), -(-self._vocab_size // 32)), -1, np.int32)
        for rows, draw, guesses in zip(masks, draws, drafts, strict=True):
            request_id = draw.sequence.request.id
            try:
                if request_id in self._matchers:
                    self._matchers[request_id].fill_masks(rows, guesses)
            except InvalidRequestError as error:
                self.failures[request_id] = str(error)
        return masks.reshape(-1, masks.shape[2])
