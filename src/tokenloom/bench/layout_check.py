"""`tokenloom check`: starts a layout again and again, with one more feature each time, and compares its logprobs."""

import math
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenloom.bench.link_times import Machine
from tokenloom.core.errors import ConfigError, NotEnoughMemoryError, TokenloomError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient, EngineRequest, RequestEvent, Sampling
from tokenloom.parallel.launch import RankInfo
from tokenloom.workers.jobs import run_job
from tokenloom.workers.remote import RemoteEngine

ONE_RANK = "one rank"
_FUSED_OP = "all_reduce_add_norm"
_SHORT_PROMPTS, _LONG_PROMPT = (5, 23, 40), 600  # the long one is beyond the piecewise graphs
_COMPARED_TOKENS, _TIMED_TOKENS, _TIMED_PROMPT = 8, 32, 64
# Of the mean difference of a logprob. A lost or doubled term gives one or more.
_TOLERANCE, _COARSE_TOLERANCE = 5e-3, 0.3


class Stage(NamedTuple):
    name: str
    options: EngineOptions
    remedy: str  # if it fails
    why_not: str = ""  # it is skipped


@dataclass
class StageResult:
    stage: str
    skipped: str = ""  # why
    compared_with: str | None = None
    difference: float | None = None  # the mean of a logprob's, in prompts or in decoding, whichever is larger
    start_up_seconds: float | None = None
    first_token_seconds: float | None = None  # of a short prompt, alone
    seconds_per_token: float | None = None  # of one request alone


class _Logprobs(NamedTuple):
    stage: str
    prompts: list[float]
    decodes: list[float]


def check_machine(options: EngineOptions, rank_info: RankInfo | None) -> Machine:
    try:
        return msgspec.msgpack.decode(run_job("tokenloom.bench.link_check", options, rank_info), type=Machine)
    except (ConfigError, NotEnoughMemoryError):
        raise
    except TokenloomError as error:
        raise type(error)(f'The stage "collectives" failed. {error}') from None


def stages(options: EngineOptions, machine: Machine) -> list[Stage]:
    unfused = replace(options, kernels=(options.kernels or {}) | {_FUSED_OP: "torch"})
    eager = replace(unfused, enforce_eager=True)
    layout = {"dense_tp_size": None, "expert_parallel_size": None, "enable_expert_parallel": False}
    alone = replace(eager, tensor_parallel_size=1, data_parallel_size=1, **layout)
    no_graphs = "" if machine.has_graphs else "graphs need a card for each rank"
    not_fused = "" if any(group.max_tokens for group in machine.fused_reductions) else "no group takes the kernel"
    return [
        Stage(ONE_RANK, alone, "The fault is not in the layout.", "" if options.world_size > 1 else "as the next"),
        Stage("eager", eager, "Try another layout, and NCCL_DEBUG=INFO."),
        Stage("decode graphs", replace(unfused, piecewise_graphs=False), "Serve with --enforce-eager.", no_graphs),
        Stage("piecewise graphs", unfused, "Serve with --no-piecewise-graphs.", no_graphs),
        Stage("fused reduction", options, f"""Serve with --kernels '{{"{_FUSED_OP}": "torch"}}'.""", not_fused),
    ]


def run_stages(stages: Sequence[Stage], machine: Machine, rank_info: RankInfo | None) -> Iterator[StageResult]:
    """Each is compared with one rank or, where the model needs several, with the stage before. The first that fails
    raises. Under torchrun all ranks call it, and only rank 0 gets results."""
    reference: _Logprobs | None = None
    lengths: list[int] = []
    groups = max(stage.options.data_parallel_size for stage in stages)
    for launch, stage in enumerate(stages, 1):
        own = None if rank_info is None or stage.name == ONE_RANK else replace(rank_info, launch=launch)
        if rank_info is not None and rank_info.rank > 0:
            if own is not None and not stage.why_not:
                RemoteEngine(stage.options, own).follow()
            continue
        result, began = StageResult(stage.name, stage.why_not), time.perf_counter()
        if stage.why_not:
            yield result
            continue
        try:
            with closing(RemoteEngine(stage.options, own)) as engine:
                result.start_up_seconds = time.perf_counter() - began
                lengths = lengths or _prompt_lengths(engine, groups)
                found = _logprobs(stage.name, engine, lengths)
                result.first_token_seconds, result.seconds_per_token = _times(engine, min(_TIMED_PROMPT, max(lengths)))
        except (ConfigError, NotEnoughMemoryError) as error:
            if stage.name != ONE_RANK or isinstance(error, ConfigError):
                raise
            yield StageResult(stage.name, "the model does not fit")
            continue
        except TokenloomError as error:
            raise _failure(stage, str(error)) from None
        if reference is not None:
            result.compared_with, result.difference = reference.stage, _difference(found, reference)
        yield result
        tolerance = _COARSE_TOLERANCE if machine.rounds_coarsely else _TOLERANCE
        if result.difference is not None and not result.difference <= tolerance:
            by = f"{result.difference:.3g} on average, and rounding explains {tolerance:g}"
            raise _failure(stage, f'Its logprobs differ from those of "{result.compared_with}" by {by}.')
        if reference is None or reference.stage != ONE_RANK:
            reference = found


def _failure(stage: Stage, problem: str) -> TokenloomError:
    return TokenloomError(f'The stage "{stage.name}" failed. {problem} {stage.remedy}')


def _prompt_lengths(engine: EngineClient, groups: int) -> list[int]:
    """A short one, then a long one, then short ones for every data-parallel group."""
    room = engine.info.max_model_len - _TIMED_TOKENS
    if not engine.info.generates:
        raise ConfigError("A check compares logprobs, and this model only embeds or scores.")
    if room < 2:
        raise ConfigError(f"A check needs a context of {_TIMED_TOKENS + 2} tokens: raise --max-model-len.")
    return [min(length, room) for length in (_SHORT_PROMPTS[1], _LONG_PROMPT, *_SHORT_PROMPTS * groups)]


def _request(engine: EngineClient, name: str, length: int, max_tokens: int, logprobs: int | None) -> EngineRequest:
    """A bias forces its reply, so that all stages score the same tokens however they round."""
    *prompt, forced = random.Random(name).choices(range(engine.info.vocab_size), k=length + 1)
    sampling = Sampling(temperature=0, logit_bias={forced: 1e4})
    return EngineRequest(
        id=name,
        prompt_token_ids=prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        logprobs=logprobs,
        prompt_logprobs=logprobs,
    )


def _events(engine: EngineClient, requests: Sequence[EngineRequest]) -> Iterator[RequestEvent]:
    for request in requests:
        engine.submit(request)
    running = len(requests)
    while running:
        for event in engine.poll():
            if event.error:
                raise TokenloomError(event.error)
            running -= event.finish_reason is not None
            yield event


def _logprobs(stage: str, engine: EngineClient, lengths: Sequence[int]) -> _Logprobs:
    """First a request alone, which leaves groups idle; then the short ones together; then all beside the long one."""
    short, long, *others = lengths
    found = _Logprobs(stage, [], [])
    for turn, batch in enumerate([[short], others, [long, *others]]):
        requests = [_request(engine, f"{turn}-{at}", own, _COMPARED_TOKENS, 0) for at, own in enumerate(batch)]
        for event in sorted(_events(engine, requests), key=lambda event: event.request_id):
            found.prompts.extend(entry.logprob for entry in event.prompt_logprobs or ())
            found.decodes.extend(entry.logprob for entry in event.logprobs or ())
    return found


def _difference(found: _Logprobs, reference: _Logprobs) -> float:
    pairs = zip(found.prompts, reference.prompts, strict=True), zip(found.decodes, reference.decodes, strict=True)
    means = [statistics.fmean(0.0 if own == other else abs(own - other) for own, other in part) for part in pairs]
    return math.nan if any(map(math.isnan, means)) else max(means)


def _times(engine: EngineClient, length: int) -> tuple[float, float]:
    """To the first token, and for each further one: the best of three requests."""
    firsts, rests = [], []
    for turn in range(3):
        request, began = _request(engine, f"timed-{turn}", length, _TIMED_TOKENS, None), time.perf_counter()
        first, *_, last = [time.perf_counter() for _ in _events(engine, [request])]
        firsts.append(first - began)
        rests.append((last - first) / (_TIMED_TOKENS - 1))
    return min(firsts), min(rests)
