"""Workloads, their limit, and what a run of one measures."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from tokenloom.bench.ceilings import Ceilings
from tokenloom.kernels.op import Cost
from tokenloom.layers.base import StepSize

_COSTED_STEPS = 16  # of a reply; the floors between them are interpolated


@dataclass(frozen=True)
class Workload:
    """`users` conversations go turn by turn together. Each adds prompt tokens, and gets a reply of fixed length."""

    users: int
    turns: Sequence[int]
    output_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0

    @property
    def context(self) -> int:
        return sum(self.turns) + len(self.turns) * self.output_tokens

    def __str__(self) -> str:
        return f"{self.users} × ({'+'.join(map(str, self.turns))} in, {self.output_tokens} out)"


@dataclass
class TimedReply:
    """A reply's tokens, and when each delivery of them arrived, in seconds since the turn began."""

    token_ids: list[int]
    arrivals: list[float]
    cached_tokens: int = 0


class Target(Protocol):
    name: str

    def run_turn(self, prompts: list[list[int]], workload: Workload) -> list[TimedReply]: ...


@dataclass(frozen=True)
class Limit:
    seconds: float
    flops: float
    bytes: float


@dataclass(frozen=True)
class Measurement:
    target: str
    workload: Workload
    seconds: float
    first_token_seconds: float  # the median over replies, as are the next two
    seconds_per_token: float | None
    tokens_per_delivery: float  # above 1 where drafts are accepted, or a server sends tokens in bunches
    longest_wait_seconds: float | None  # between two tokens of any reply
    output_tokens_per_second: float
    prompt_tokens_per_second: float  # new ones, over the whole run
    cached_share: float  # of all prompt tokens
    limit: Limit | None = None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit.seconds / self.seconds if self.limit else None


def limit_of(workload: Workload, cost: Callable[[StepSize], Cost], ceilings: Ceilings, devices: int = 1) -> Limit:
    """The floors of the ideal steps: in each turn all new prompt tokens at once, then all replies together."""
    steps: list[tuple[float, Cost]] = []
    past = 0
    for new in workload.turns:
        steps.append((1, cost(StepSize(workload.users, new, past))))
        past += new
        decodes = workload.output_tokens - 1
        points = min(decodes, _COSTED_STEPS)
        for point in range(points):
            steps.append(
                (decodes / points, cost(StepSize(workload.users, 1, past + int((point + 0.5) * decodes / points))))
            )
        past += workload.output_tokens
    return Limit(
        sum(count * ceilings.floor(step) for count, step in steps) / devices,
        sum(count * step.flops for count, step in steps),
        sum(count * step.stored_bytes for count, step in steps),
    )


def random_prompts(users: int, tokens: int, vocab_size: int) -> list[list[int]]:
    """Fresh each time, so that no prefix cache, in this process or a server, gives anything away."""
    return [random.choices(range(vocab_size // 100, vocab_size * 9 // 10), k=tokens) for _ in range(users)]


def measure(target: Target, workload: Workload, vocab_size: int) -> Measurement:
    additions = [random_prompts(workload.users, new, vocab_size) for new in workload.turns]
    histories: list[list[int]] = [[] for _ in range(workload.users)]
    replies: list[TimedReply] = []
    prompt_tokens = 0
    start = time.perf_counter()
    for added in additions:
        prompts = [history + new for history, new in zip(histories, added, strict=True)]
        turn = target.run_turn(prompts, workload)
        histories = [prompt + reply.token_ids for prompt, reply in zip(prompts, turn, strict=True)]
        prompt_tokens += sum(map(len, prompts))
        replies += turn
    seconds = time.perf_counter() - start
    paces = [(r.arrivals[-1] - r.arrivals[0]) / (len(r.token_ids) - 1) for r in replies if len(r.arrivals) > 1]
    return Measurement(
        target=target.name,
        workload=workload,
        seconds=seconds,
        first_token_seconds=statistics.median(reply.arrivals[0] for reply in replies),
        seconds_per_token=statistics.median(paces) if paces else None,
        tokens_per_delivery=statistics.median(len(reply.token_ids) / len(reply.arrivals) for reply in replies),
        longest_wait_seconds=max((b - a for reply in replies for a, b in pairwise(reply.arrivals)), default=None),
        output_tokens_per_second=sum(len(reply.token_ids) for reply in replies) / seconds,
        prompt_tokens_per_second=workload.users * sum(workload.turns) / seconds,
        cached_share=sum(reply.cached_tokens for reply in replies) / prompt_tokens,
    )
