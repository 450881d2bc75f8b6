"""The running requests' grammars, as masks for the sampler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import EngineRequest, RequestEvent, Vocabulary
from tokenloom.scheduler.step_plan import SampleRow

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

    def apply_to(self, rows: Sequence[SampleRow]) -> bool:
        return bool(self._matchers) and any(row.request_id in self._matchers for row in rows)

    def observe(self, events: Sequence[RequestEvent]) -> None:
        for event in events if self._matchers else ():
            if event.finish_reason:
                self.remove(event.request_id)
            elif (matcher := self._matchers.get(event.request_id)) is not None:
                try:
                    for token_id in event.token_ids:
                        matcher.accept(token_id)
                except InvalidRequestError as error:
                    self.failures[event.request_id] = str(error)

    def masks(self, rows: Sequence[SampleRow], drafts: Sequence[Sequence[int]]) -> np.ndarray:
        """A bit for each token, set where it is allowed: a mask for each row, and one after each of its drafts."""
        masks = np.full((len(rows), 1 + len(drafts[0]), -(-self._vocab_size // 32)), -1, np.int32)
        for own, (request_id, *_), guesses in zip(masks, rows, drafts, strict=True):
            try:
                if request_id in self._matchers:
                    self._matchers[request_id].fill_masks(own, guesses)
            except InvalidRequestError as error:
                self.failures[request_id] = str(error)
        return masks.reshape(-1, masks.shape[2])
