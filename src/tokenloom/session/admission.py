"""Checks a user's request against an engine's limits, so that nothing wrong ever reaches the step loop."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from tokenloom.core.errors import ContextLengthError, InvalidRequestError
from tokenloom.core.pictures import Picture
from tokenloom.core.protocol import Constraint, EngineInfo, EngineRequest, Sampling, ThinkingBudget
from tokenloom.core.sampling_params import SamplingParams

# Below this, dividing by the temperature overflows, and the draw would be the top token anyway.
_GREEDY_BELOW = 1e-5
_SEED_STRIDE = 0x9E3779B97F4A7C15


class RequestBuilder:
    """One request's sampling parameters, checked once, from which the engine requests for each prompt are made."""

    def __init__(
        self,
        params: SamplingParams,
        info: EngineInfo,
        cache_salt: str = "",
        bad_words: Iterable[list[int]] = (),
        pools: bool = False,
        adapter: str = "",
    ) -> None:
        params.validate()
        self._params = params
        self._info = info
        self._stop_ids = set(_token_ids(params.stop_token_ids or (), info, "stop_token_ids"))
        allowed = params.allowed_token_ids
        self._shared = EngineRequest(
            id="",
            prompt_token_ids=[],
            max_tokens=0,
            sampling=_fill_defaults(params, info),
            logprobs=_listed_logprobs(params.logprobs, info, "logprobs"),
            prompt_logprobs=_listed_logprobs(params.prompt_logprobs, info, "prompt_logprobs"),
            pools=info.pooling.reads if pools and info.pooling else None,
            cache_salt=cache_salt.encode("utf-8", "backslashreplace").decode(),
            adapter=adapter,
            allowed_token_ids=None if allowed is None else sorted(set(_token_ids(allowed, info, "allowed_token_ids"))),
            bad_words=[word for word in bad_words if max(word) < info.vocab_size],  # the others can never come
        )

    def build(
        self,
        request_id: str,
        prompt_token_ids: Iterable[int],
        *,
        eos_token_ids: Iterable[int] | None = None,
        constraint: Constraint | None = None,
        thinking_budget: ThinkingBudget | None = None,
        resume_points: Iterable[int] = (),
        pictures: tuple[Picture, ...] = (),
    ) -> list[EngineRequest]:
        """One engine request for each of `params.n` replies, with ids `request_id/0`, `request_id/1` and so on."""
        params, info = self._params, self._info
        prompt = _token_ids(prompt_token_ids, info, "prompt")
        if not prompt:
            raise InvalidRequestError("The prompt is empty: it needs at least one token.", "prompt")
        room = info.max_model_len - len(prompt)
        if room < (0 if params.max_tokens == 0 else 1):
            raise ContextLengthError(len(prompt), info.max_model_len)
        max_tokens = room if params.max_tokens is None else min(int(params.max_tokens), room)
        stop_ids = self._stop_ids
        if not params.ignore_eos or constraint is not None:  # a finished grammar allows nothing but the end
            stop_ids = stop_ids.union(info.eos_token_ids if eos_token_ids is None else eos_token_ids)
        request = msgspec.structs.replace(
            self._shared,
            prompt_token_ids=prompt,
            max_tokens=max_tokens,
            min_tokens=min(int(params.min_tokens), max_tokens),
            stop_token_ids=sorted(stop_ids),
            constraint=constraint,
            thinking_budget=thinking_budget,
            resume_points=tuple(resume_points),
            pictures=pictures,
        )
        return [
            msgspec.structs.replace(
                request,
                id=f"{request_id}/{index}",
                sampling=_with_seed(request.sampling, params.seed, index),
                prompt_logprobs=request.prompt_logprobs if index == 0 else None,
            )
            for index in range(params.n)
        ]


def truncated(token_ids: Sequence[int], params: SamplingParams, max_model_len: int) -> Sequence[int]:
    """What `truncate_prompt_tokens` keeps of a prompt."""
    kept = params.truncate_prompt_tokens
    if kept is None:
        return token_ids
    if kept == -1:
        kept = max_model_len - (1 if params.max_tokens is None else params.max_tokens)
        if kept < 1:
            message = f"max_tokens fills the context of {max_model_len} tokens, so no part of the prompt could stay."
            raise InvalidRequestError(message, "truncate_prompt_tokens")
    kept = min(kept, len(token_ids))
    return token_ids[:kept] if params.truncation_side == "right" else token_ids[len(token_ids) - kept :]


def _listed_logprobs(asked: int | None, info: EngineInfo, param: str) -> int | None:
    if asked is None:
        return None
    count = info.vocab_size if asked == -1 else min(int(asked), info.vocab_size)
    if count > info.max_logprobs:
        message = f"{param} must be between 0 and {info.max_logprobs}, not {asked}. --max-logprobs raises that limit."
        raise InvalidRequestError(message, param)
    return count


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
    if seed is None or seed == -1:
        return sampling
    return msgspec.structs.replace(sampling, seed=(int(seed) + index * _SEED_STRIDE) % 2**63)
