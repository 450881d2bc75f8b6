"""A model's defaults for generating, from generation_config.json. People edit that file by hand."""

from typing import Any

from tokenloom.core.errors import InvalidRequestError, ModelError
from tokenloom.core.protocol import Sampling
from tokenloom.core.sampling_params import SamplingParams

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def eos_token_ids(generation: dict[str, Any], config: dict[str, Any], vocab_size: int) -> list[int]:
    """Those of generation_config.json, or else of config.json."""
    given = generation.get("eos_token_id")
    given = config.get("eos_token_id") if given is None else given
    listed = given if isinstance(given, list) else [given]
    ids = [_as_integer(token) for token in listed if token is not None]
    if any(type(token) is not int for token in ids):
        raise _invalid(f"eos_token_id must be a token id or a list of them, not {given!r:.80}.")
    return [token for token in ids if 0 <= token < vocab_size]


def default_sampling(generation: dict[str, Any]) -> Sampling:
    given = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    if "top_k" in given:
        given["top_k"] = _as_integer(given["top_k"])
    do_sample = generation.get("do_sample")
    if do_sample not in (None, True, False):
        raise _invalid(f"do_sample must be true or false, not {do_sample!r:.80}.")
    if do_sample is not None and not do_sample:
        given["temperature"] = 0.0
    try:
        SamplingParams(**given)
    except InvalidRequestError as error:
        raise _invalid(str(error)) from None
    return Sampling(**given)


def _as_integer(value: Any) -> Any:
    """2.0 and "2" can mean only 2. Anything else is left for the caller to refuse."""
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole or (isinstance(value, str) and value.isdecimal() and len(value) < 20) else value


def _invalid(problem: str) -> ModelError:
    return ModelError(f"generation_config.json is not valid: {problem}")
