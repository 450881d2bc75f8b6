"""Checks a user's request against an engine's limits, so that nothing wrong ever reaches the step loop."""

import operator
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenloom.core.errors import ContextLengthError, InvalidRequestError
from tokenloom.core.protocol import Constraint, EngineInfo, EngineRequest, Sampling
from tokenloom.core.sampling_params import SamplingParams

# Below this, dividing by the temperature overflows, and the draw would be the top token anyway.
_GREEDY_BELOW = 1e-5
_SEED_STRIDE = 0x9E3779B97F4A7C15


def admit(
    request_id: str,
    prompt_token_ids: Iterable[int],
    params: SamplingParams,
    info: EngineInfo,
    *,
    cache_salt: str = "",
    constraint: Constraint | None = None,
    resume_points: Iterable[int] = (),
) -> list[EngineRequest]:
    """One engine request for each of `params.n` replies, with ids `request_id/0`, `request_id/1` and so on."""
    params.validate()
    prompt = _token_ids(prompt_token_ids, info, "prompt")
    if not prompt:
        raise InvalidRequestError("The prompt is empty: it needs at least one token.", "prompt")
    room = info.max_model_len - len(prompt)
    if room < (0 if params.max_tokens == 0 else 1):
        raise ContextLengthError(len(prompt), info.max_model_len)
    max_tokens = room if params.max_tokens is None else min(int(params.max_tokens), room)
    stop_ids = set(_token_ids(params.stop_token_ids or (), info, "stop_token_ids"))
    if not params.ignore_eos or constraint is not None:  # a finished grammar allows nothing but the end
        stop_ids.update(info.eos_token_ids)
    sampling = _fill_defaults(params, info)
    return [
        EngineRequest(
            id=f"{request_id}/{index}",
            prompt_token_ids=prompt,
            max_tokens=max_tokens,
            sampling=_with_seed(sampling, params.seed, index),
            min_tokens=min(int(params.min_tokens), max_tokens),
            stop_token_ids=sorted(stop_ids),
            logprobs=_optional_int(params.logprobs),
            prompt_logprobs=_optional_int(params.prompt_logprobs) if index == 0 else None,
            cache_salt=cache_salt.encode("utf-8", "backslashreplace").decode(),
            constraint=constraint,
            resume_points=tuple(resume_points),
        )
        for index in range(params.n)
    ]


def _optional_int(value: int | None) -> int | None:
    return None if value is None else int(value)


def _token_ids(values: Iterable[Any], info: EngineInfo, param: str) -> list[int]:
    try:
        ids = list(map(operator.index, values))
    except TypeError:
        raise InvalidRequestError(f"Token ids in {param} must be whole numbers.", param) from None
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < info.vocab_size:
            raise InvalidRequestError(
                f"Token id {extreme} in {param} is outside the vocabulary (0 to {info.vocab_size - 1}).", param
            )
    return ids


def _fill_defaults(params: SamplingParams, info: EngineInfo) -> Sampling:
    def chosen(name: str) -> float:
        value = getattr(params, name)
        return float(getattr(info.default_sampling, name) if value is None else value)

    bias = params.logit_bias or {}
    top_k = info.default_sampling.top_k if params.top_k is None else int(params.top_k)
    return Sampling(
        temperature=chosen("temperature") if chosen("temperature") >= _GREEDY_BELOW else 0.0,
        top_p=chosen("top_p"),
        top_k=top_k if 0 < top_k < info.vocab_size else 0,
        min_p=chosen("min_p"),
        repetition_penalty=max(chosen("repetition_penalty"), 1e-6),
        presence_penalty=float(params.presence_penalty),
        frequency_penalty=float(params.frequency_penalty),
        logit_bias=dict(zip(_token_ids(bias, info, "logit_bias"), map(float, bias.values()), strict=True)),
    )


def _with_seed(sampling: Sampling, seed: int | None, index: int) -> Sampling:
    if seed is None:
        return sampling
    return msgspec.structs.replace(sampling, seed=(int(seed) + index * _SEED_STRIDE) % 2**63)
