"""An `EngineClient` that says what a test tells it to, within the engine's contract."""

import operator
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from tokenizers import Tokenizer

from tests.text.toy_model import END_OF_TEXT, END_OF_TURN, VOCAB_SIZE
from tokenloom.core.errors import EngineDeadError
from tokenloom.core.pictures import PictureInfo
from tokenloom.core.protocol import EngineInfo, EngineRequest, EngineStats, RequestEvent, TokenLogprobs
from tokenloom.engine.grammar import Grammars, Matcher

ABORT = object()  # in a script: the engine ends the request


def allowed_ids(matcher: Matcher, vocab_size: int = VOCAB_SIZE) -> list[int]:
    row = np.zeros(-(-vocab_size // 32), np.int32)
    matcher.fill_mask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def admits(matcher: Matcher, token_ids: list[int]) -> bool:
    """Whether each of these tokens is in the mask when its turn comes."""
    row = np.zeros(-(-VOCAB_SIZE // 32), np.int32)
    for token_id in token_ids:
        matcher.fill_mask(row)
        if not row[token_id // 32] >> token_id % 32 & 1:
            return False
        matcher.accept(token_id)
    return True


def logprobs_of(token_id: int, top: int) -> TokenLogprobs:
    """The token is always the likeliest, and every other is impossible."""
    others = (id_ % VOCAB_SIZE for id_ in range(100, 101 + top))
    top_ids = [token_id, *(id_ for id_ in others if id_ != token_id)][:top]
    return TokenLogprobs(-token_id / 1000, 1, tuple(top_ids), (-token_id / 1000, *[float("-inf")] * top)[:top])


@dataclass
class _Running:
    request: EngineRequest
    script: deque[int]
    cached: int
    matcher: Matcher | None
    output: list[int] = field(default_factory=list)


class ScriptedEngine:
    def __init__(self, folder, max_model_len=4096):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        pictures = None
        if (token_id := self.tokenizer.token_to_id("<|image_pad|>")) is not None:  # a token for 28 x 28 pixels
            settings = {"image_token_id": token_id}
            pictures = PictureInfo(model_type="qwen2_5_vl", settings=settings, token_id=token_id, max_tokens=4096)
        ends = [END_OF_TURN, END_OF_TEXT]
        self.info = EngineInfo(
            vocab_size=VOCAB_SIZE, max_model_len=max_model_len, eos_token_ids=ends, pictures=pictures
        )
        self.stats = EngineStats(total_pages=100)
        self.requests: list[EngineRequest] = []
        self.cancelled: list[str] = []
        self.running: dict[str, _Running] = {}
        self.is_closed = False
        self.death: str | None = None
        self._scripts: deque[list[int]] = deque()
        self._seen: deque[tuple[str, list[int]]] = deque(maxlen=32)
        self._grammars = None
        self._changed = threading.Condition()
        self.reset()

    def reset(self):
        self.tokens_per_step = 1
        self.step_seconds = 0.0
        self.is_paused = False
        self.steps_before_pause = -1
        for record in (self.requests, self.cancelled, self.running, self._scripts, self._seen):
            record.clear()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def will_say(self, *replies):
        """One for each coming request: text, which is followed by the end of the turn, or ids (a text is an error)."""
        self._scripts += ([*self.encode(r), END_OF_TURN] if isinstance(r, str) else r for r in replies)

    def prompt(self, index=-1):
        return self.tokenizer.decode(self.requests[index].prompt_token_ids, skip_special_tokens=False)

    def submit(self, request):
        with self._changed:
            self.requests.append(request)
            script = self._scripts.popleft() if self._scripts else self.encode(" sunny") * request.max_tokens
            shared = [
                len(list(takewhile(bool, map(operator.eq, ids, request.prompt_token_ids[:-1]))))
                for salt, ids in self._seen
                if salt == request.cache_salt
            ]
            matcher = request.constraint and self._grammars.matcher(request.constraint)
            self.running[request.id] = _Running(request, deque(script), max(shared, default=0), matcher)
            self._changed.notify()

    def cancel(self, request_id):
        with self._changed:
            self.cancelled.append(request_id)
            self.running.pop(request_id, None)

    def set_vocabulary(self, vocabulary):
        self._grammars = Grammars(vocabulary, VOCAB_SIZE)

    def poll(self):
        time.sleep(self.step_seconds)
        with self._changed:
            if self.death:
                raise EngineDeadError(self.death)
            self.stats.running = len(self.running)
            if self.is_paused or not self.running:
                self._changed.wait(0.01)
                return []
            self.steps_before_pause -= 1
            if self.steps_before_pause == 0:
                self.is_paused = True
            # Last first, since nothing promises that the replies to one prompt come in order.
            return [self._step(state) for state in reversed(list(self.running.values()))]

    def close(self):
        self.is_closed = True

    def _step(self, state):
        request = state.request
        event = RequestEvent(request.id, [], state.cached)
        if not state.output and request.prompt_logprobs is not None:
            event.prompt_logprobs = [logprobs_of(id_, request.prompt_logprobs) for id_ in request.prompt_token_ids[1:]]
        for _ in range(min(self.tokens_per_step, request.max_tokens - len(state.output))):
            token_id = state.script.popleft()
            if token_id is ABORT:
                event.finish_reason = "abort"
                break
            if isinstance(token_id, str):
                event.finish_reason, event.error = "error", token_id
                break
            if state.matcher:
                if token_id not in allowed_ids(state.matcher):
                    event.finish_reason, event.error = "error", f"The grammar forbids token {len(state.output)}."
                    break
                state.matcher.accept(token_id)
            state.output.append(token_id)
            event.token_ids.append(token_id)
            if token_id in request.stop_token_ids:
                event.finish_reason = "stop"
                break
        if request.logprobs is not None:
            event.logprobs = [logprobs_of(id_, request.logprobs) for id_ in event.token_ids]
        if not event.finish_reason and len(state.output) == request.max_tokens:
            event.finish_reason = "length"
        self.stats.generated_tokens += len(event.token_ids)
        if event.finish_reason:
            self._seen.append((request.cache_salt, request.prompt_token_ids + state.output))
            del self.running[request.id]
        return event
