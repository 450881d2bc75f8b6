"""How a user asks for tokens to be chosen."""

import copy
import enum
import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, Self

import msgspec

from tokenloom.core.errors import InvalidRequestError


class StructuredOutputsParams(msgspec.Struct, kw_only=True):
    """A constraint on the reply's form. Exactly one field is set."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        given = [name for name in self.__struct_fields__ if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured_outputs needs exactly one of {', '.join(self.__struct_fields__)}.", "structured_outputs"
            )
        if isinstance(self.choice, str):
            raise InvalidRequestError("choice must be a list of strings, not one string.", "structured_outputs")


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields: all so far, what is new, or only the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class _VllmParams(msgspec.Struct, kw_only=True):
    """vLLM's parameters that we lack. The first three change no result here; the others are refused once set."""

    spaces_between_special_tokens: bool = True
    flat_logprobs: bool = False
    skip_clone: bool = False
    best_of: int | None = None
    guided_decoding: Any = None
    logits_processors: Any = None
    logprob_token_ids: Any = None
    repetition_detection: Any = None
    extra_args: Any = None
    skip_reading_prefix_cache: bool | None = None


class PoolingParams(msgspec.Struct, kw_only=True):
    """Settings of an embedding or a score, named as in vLLM."""

    dimensions: int | None = None  # keeps the leading values, before normalising
    use_activation: bool | None = None  # normalises an embedding, or takes a score's sigmoid
    truncate_prompt_tokens: int | None = None  # -1 is the context
    truncation_side: Literal["left", "right"] | None = None


class SamplingParams(_VllmParams, kw_only=True):
    """Sampling settings, named as in vLLM. Those left at None come from the model's generation_config.json."""

    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    seed: int | None = None  # -1 is no seed too
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16
    thinking_token_budget: int | None = None  # -1 is no limit too
    truncate_prompt_tokens: int | None = None  # -1 keeps what leaves room for max_tokens
    truncation_side: Literal["left", "right"] | None = None
    logprobs: int | None = None  # -1 lists the whole vocabulary
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self.validate()

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def validate(self) -> None:
        for name, instead in _LACKING:
            if getattr(self, name) and not (name == "best_of" and self.best_of in (1, self.n)):
                raise InvalidRequestError(f"{name} is not supported: use {instead}.", name)
        for name in ("n", "min_tokens", "presence_penalty", "frequency_penalty"):
            if not hasattr(getattr(self, name), "__float__"):  # `SupportsFloat` would take most of a request's time
                raise InvalidRequestError(f"{name} must be a number, not {getattr(self, name)!r:.100}.", name)
        for name, kinds, wanted in _TYPES:
            if not isinstance(getattr(self, name), kinds):
                raise InvalidRequestError(f"{name} must be {wanted}, not {getattr(self, name)!r:.100}.", name)
        for name, low, high in _WHOLE_RANGES:
            _check_range(name, getattr(self, name), low, high, whole=True)
        for name, low, high in _REAL_RANGES:
            _check_range(name, getattr(self, name), low, high)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise InvalidRequestError(f"{name} must be above 0.", name)
        for bias in (self.logit_bias or {}).values():
            _check_range("logit_bias", "None" if bias is None else bias, -100, 100)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens"
            )
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InvalidRequestError("Each stop must be a string that is not empty.", "stop")
        if not all(isinstance(word, str) and word.strip() for word in self.bad_words or ()):
            raise InvalidRequestError("Each of bad_words must be a string with more than whitespace.", "bad_words")
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise InvalidRequestError("allowed_token_ids is empty, so no token could come.", "allowed_token_ids")
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be above 0, or -1.", "truncate_prompt_tokens")
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError('truncation_side must be "left" or "right".', "truncation_side")


_LACKING = (
    ("best_of", "n, with logprobs"),
    ("guided_decoding", "structured_outputs"),
    ("logits_processors", "logit_bias, bad_words, allowed_token_ids or structured_outputs"),
    ("extra_args", "the named parameters"),
    ("logprob_token_ids", "logprobs or prompt_logprobs"),
    ("repetition_detection", "max_tokens or a penalty"),
    ("skip_reading_prefix_cache", "a cache_salt of its own"),
)
_TYPES: tuple[tuple[str, Any, str], ...] = (
    ("logit_bias", Mapping | None, "a dict from token id to bias"),
    ("stop", str | list | tuple | set | None, "a string or a list of them"),
    ("stop_token_ids", list | tuple | set | None, "a list of token ids"),
    ("bad_words", list | tuple | set | None, "a list of strings"),
    ("allowed_token_ids", Collection | None, "a list of token ids"),
    ("output_kind", RequestOutputKind, "a RequestOutputKind"),
    ("structured_outputs", StructuredOutputsParams | None, "a StructuredOutputsParams"),
)
_WHOLE_RANGES = (
    ("n", 1, math.inf),
    ("top_k", -1, math.inf),
    ("seed", -math.inf, math.inf),
    ("min_tokens", 0, math.inf),
    ("max_tokens", 0, math.inf),
    ("thinking_token_budget", -1, math.inf),
    ("truncate_prompt_tokens", -1, math.inf),
    ("logprobs", -1, math.inf),
    ("prompt_logprobs", -1, math.inf),
)
_REAL_RANGES = (
    ("temperature", 0, 1e6),
    ("top_p", 0, 1),
    ("min_p", 0, 1),
    ("repetition_penalty", 0, 1e6),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
)


def _check_range(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    if value is None:
        return
    if not hasattr(value, "__index__" if whole else "__float__"):
        raise InvalidRequestError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}.", name)
    if not low <= value <= high:  # NaN fails here too
        bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InvalidRequestError(f"{name} must be {bounds}, not {value}.", name)
