"""The sweep: steady decode steps over users and contexts, and prefills over their length, on one loaded engine."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenloom.bench.workloads import random_prompts
from tokenloom.core.errors import TokenloomError
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request, Session
from tokenloom.text.detokenizer import Delta

Phase = Literal["decode", "prefill"]

SLOWER = 1.05  # a point is marked if it takes this much longer than a larger one
_TIMED_STEPS = 8  # in one repetition
_SETTLING_STEPS = 3  # after the last prompt, since steps overlap
_STALLED_STEPS = 3  # in a row in which requests wait and none is prefilled
_CACHE_FULL = "the KV cache is too small"


@dataclass(frozen=True)
class Grid:
    """What a sweep measures. Each list is ascending."""

    users: Sequence[int]
    contexts: Sequence[int]
    input_lens: Sequence[int]


@dataclass(frozen=True)
class Size:
    """A place in the grid. A prefill is one user's, and its context is its length."""

    phase: Phase
    users: int
    context: int

    def __str__(self) -> str:
        return f"{self.users:,} × {self.context:,}" if self.phase == "decode" else f"{self.context:,} tokens"


@dataclass(frozen=True)
class Point(Size):
    seconds: float  # of one decode step, or of the whole prefill
    tokens_per_second: float
    share_of_limit: float
    mean_context: int  # replies grow while they are timed; the limit is that of the context that they had


@dataclass(frozen=True)
class Skipped(Size):
    reason: str


@dataclass
class Sweep:
    points: list[Point] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def slower_than(self, point: Point) -> Size | None:
        """The fastest larger point, if this one is more than 5% slower than it."""
        larger = [
            other
            for other in self.points
            if other.phase == point.phase and other.users >= point.users and other.context >= point.context
        ]
        best = min(larger, key=lambda other: other.seconds)
        return Size(best.phase, best.users, best.context) if point.seconds > SLOWER * best.seconds else None


class DoesNotFitError(Exception):
    """The engine cannot decode this many users at this context. The message says why."""


@dataclass(frozen=True)
class StepTime:
    seconds: float
    tokens: float  # for each user; above 1 where drafts are accepted
    mean_context: int


class DecodingUsers:
    """Users who decode together at one context. More join for each point, so every prompt is prefilled only once."""

    def __init__(self, session: Session, context: int, sampling: SamplingParams) -> None:
        self._session = session
        self._context = context
        self._sampling = sampling
        self._replies: list[Reply] = []
        self._deliveries = 0  # one for each user in each step
        self._preemptions = session.engine.stats.preemptions

    def grow_to(self, users: int) -> None:
        """Adds users, and steps until all of them decode."""
        engine = self._session.engine
        if self._context >= engine.info.max_model_len:
            raise DoesNotFitError(beyond_context(self._session))
        if self._replies:  # so that no prompt is prefilled in vain
            pages_a_user = engine.stats.used_pages / len(self._replies) * self._context / self._mean_context()
            if users * pages_a_user > engine.stats.total_pages:
                raise DoesNotFitError(_CACHE_FULL)
        prompts = random_prompts(users - len(self._replies), self._context, engine.info.vocab_size)
        joining = self._session.prepare(Request(prompts, self._sampling))
        self._replies += joining
        self._session.submit(joining, self._count)
        stalled = 0
        while (decoding := sum(1 for reply in self._replies if reply.token_ids)) < users:
            stalled = stalled + 1 if engine.stats.waiting and engine.stats.running == decoding > 0 else 0
            if stalled > _STALLED_STEPS:
                raise DoesNotFitError(
                    f"only {decoding} run at once, held by --max-num-seqs, --max-num-batched-tokens or the KV cache"
                )
            self._poll()
        self._run_steps(_SETTLING_STEPS)

    def time_step(self, repeats: int) -> StepTime:
        """The median over `repeats` runs of a few steps."""
        before = self._mean_context()
        runs = [self._run_steps(_TIMED_STEPS) for _ in range(repeats)]
        after = self._mean_context()
        seconds = statistics.median(seconds / steps for seconds, steps in runs)
        return StepTime(seconds, (after - before) / sum(steps for _, steps in runs), round((before + after) / 2))

    def close(self) -> None:
        """Cancels the users, and waits until their pages are free."""
        self._session.cancel(self._replies)
        engine = self._session.engine
        while engine.stats.running or engine.stats.waiting:
            engine.poll()

    def _run_steps(self, steps: int) -> tuple[float, float]:
        """The seconds, and the steps that they took: one poll of other processes may bring several."""
        self._deliveries = 0
        start = time.perf_counter()
        while self._deliveries < steps * len(self._replies):
            self._poll()
        return time.perf_counter() - start, self._deliveries / len(self._replies)

    def _poll(self) -> None:
        engine = self._session.engine
        self._session.deliver(engine.poll())
        if engine.stats.preemptions > self._preemptions:
            raise DoesNotFitError(_CACHE_FULL)
        if self._session.num_unfinished < len(self._replies):
            if error := next((reply.error for reply in self._replies if reply.error), None):
                raise TokenloomError(f"A request of the sweep failed. {error}")
            raise DoesNotFitError(beyond_context(self._session))

    def _count(self, reply: Reply, delta: Delta) -> None:
        self._deliveries += 1

    def _mean_context(self) -> float:
        return self._context + statistics.fmean(len(reply.token_ids) for reply in self._replies)


def beyond_context(session: Session) -> str:
    return f"the engine's context ends at {session.engine.info.max_model_len:,} tokens"
