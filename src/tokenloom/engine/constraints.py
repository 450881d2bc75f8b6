"""The token masks of a step, for the requests that have rules."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

import numpy as np
import torch

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import EngineRequest, RequestEvent, Vocabulary
from tokenloom.engine.grammar_cache import GrammarCache
from tokenloom.engine.token_rules import Mask, TokenRules, allows, mask_words
from tokenloom.parallel.collectives import Communicator
from tokenloom.scheduler.step_plan import SampleRow

if TYPE_CHECKING:
    from tokenloom.engine.grammar import Matcher

_IDLE_WAIT_SECONDS = 0.02


class Constraints:
    """Holds a request back until its grammar is compiled, and then follows its reply.

    Rules that fail get a mask that allows nothing. The sampler then finds no token, which ends that request alone.
    """

    def __init__(self, vocab_size: int, group: Communicator) -> None:
        """`group` holds the ranks that have the same requests, on the CPU."""
        self.compiling: dict[str, tuple[EngineRequest, Future[Matcher]]] = {}
        self._vocab_size = vocab_size
        self._group = group
        self._grammars: GrammarCache | None = None
        self._rules: dict[str, TokenRules] = {}
        self._failures: dict[str, str] = {}  # for good
        self._dead_ends: dict[str, str] = {}  # in the last step's masks, perhaps only behind a draft

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._grammars = GrammarCache(vocabulary, self._vocab_size)

    def prepare(self) -> None:
        """For an idle moment: what the first grammar would wait for."""
        if self._grammars is not None:
            self._grammars.prepare()

    def add(self, request: EngineRequest) -> bool:
        """Whether the request can run at once. If not, `take_compiled` hands it back later."""
        if request.constraint is not None:
            assert self._grammars is not None, "the vocabulary comes before the first constraint"
            self.compiling[request.id] = request, self._grammars.compile(request.constraint)
            return False
        if TokenRules.apply_to(request):
            self._rules[request.id] = TokenRules(request, self._vocab_size)
        return True

    def take_compiled(self, is_idle: bool) -> list[EngineRequest]:
        """The requests whose grammars are ready on every rank of the group, so that all admit them in the same step."""
        if not self.compiling:
            return []
        futures = [future for _, future in self.compiling.values()]
        if is_idle:
            wait(futures[:1], _IDLE_WAIT_SECONDS)
        is_done = self._group.all_reduce(torch.tensor([future.done() for future in futures], dtype=torch.int32), "min")
        ready = [request_id for request_id, done in zip(self.compiling, is_done.tolist(), strict=True) if done]
        requests = []
        for request, future in map(self.compiling.pop, ready):
            try:
                self._rules[request.id] = TokenRules(request, self._vocab_size, future.result())
            except InvalidRequestError as error:
                self._rules[request.id] = TokenRules(request, self._vocab_size)
                self._failures[request.id] = str(error)
            requests.append(request)
        return requests

    def remove(self, request_id: str) -> None:
        for by_request in (self.compiling, self._rules, self._failures):
            by_request.pop(request_id, None)

    def apply_to(self, rows: Sequence[SampleRow]) -> bool:
        rules = self._rules
        return bool(rules) and any(row.request_id in rules and rules[row.request_id].need_mask for row in rows)

    def masks(self, rows: Sequence[SampleRow], drafts: Sequence[Sequence[int]]) -> Mask:
        """A mask for each row, and one after each of its drafts."""
        masks = np.full((len(rows), 1 + len(drafts[0]), mask_words(self._vocab_size)), -1, np.int32)
        self._dead_ends = {}
        for row, own_masks, own_drafts in zip(rows, masks, drafts, strict=True):
            if row.request_id in self._failures:
                own_masks[:] = 0
            elif row.request_id in self._rules:
                self._fill_masks(row.request_id, own_masks, own_drafts)
        return masks.reshape(-1, masks.shape[2])

    def observe(self, events: Sequence[RequestEvent]) -> None:
        """Advances the rules over new tokens. Where they left no token, the event's error is made to say why."""
        for event in events if self._rules else ():
            request_id = event.request_id
            if event.finish_reason:
                if event.error:
                    event.error = self._failures.get(request_id) or self._dead_ends.get(request_id) or event.error
                self.remove(request_id)
            elif request_id in self._rules:
                try:
                    for token_id in event.token_ids:
                        self._rules[request_id].accept(token_id)
                except InvalidRequestError as error:
                    self._failures[request_id] = str(error)

    def _fill_masks(self, request_id: str, masks: Mask, drafts: Sequence[int]) -> None:
        """It stops at a draft that is not allowed, since no later position can be accepted."""
        rules = self._rules[request_id]
        for at, mask in enumerate(masks):
            try:
                if at:
                    rules = rules.copy() if at == 1 else rules
                    rules.accept(drafts[at - 1])
                rules.fill_mask(mask)
            except InvalidRequestError as error:
                mask[:] = 0
                self._dead_ends[request_id] = str(error)
                return
            if at < len(drafts) and not allows(mask, drafts[at]):
                return
