"""What a model is, from its JSON files. A checkpoint's own code is never imported."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import nn

from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError
from tokenloom.core.protocol import Sampling
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.layers.base import Site
from tokenloom.loading.config_files import ConfigFiles

Config = Any  # a transformers config, or its ConfigAttributes
Family = Callable[[Site, Config], nn.Module]

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_SIZES = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")


@dataclass(frozen=True)
class ModelDescription:
    """A model without its weights: its config, the family that builds it, and its defaults for generating."""

    name: str
    config: Config
    family: Family
    eos_token_ids: list[int]
    default_sampling: Sampling
    raw: dict[str, Any]  # config.json, with the overrides

    @classmethod
    def of(cls, files: ConfigFiles, config: Config, family: Family) -> "ModelDescription":
        _check(config, files.model)
        ends = _eos_token_ids(files, config.vocab_size)
        return cls(files.model, config, family, ends, _default_sampling(files.generation), files.raw)

    @property
    def max_context(self) -> int:
        """YaRN is often added to a config without raising max_position_embeddings."""
        rope = self._rope
        stretched = rope.get("rope_type") == "yarn" and rope.get("factor")
        reach = int(rope["factor"] * rope["original_max_position_embeddings"]) if stretched else 0
        return max(self.config.max_position_embeddings, reach)

    @property
    def default_context(self) -> int:
        """A longer context than LongRoPE's original one changes the rotary of short requests too, so it is opt-in."""
        is_longrope = self._rope.get("rope_type") == "longrope"
        return (
            min(self._rope["original_max_position_embeddings"], self.max_context) if is_longrope else self.max_context
        )

    @property
    def _rope(self) -> dict[str, Any]:
        """The rotary parameters of the layers that see the whole context."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get("full_attention") or rope

    def dtype(self, asked: str, device_type: str) -> torch.dtype:
        return choose_dtype(asked, device_type, saved=_DTYPES.get(str(self.config.dtype).removeprefix("torch.")))


def choose_dtype(asked: str, device_type: str, saved: torch.dtype | None = None) -> torch.dtype:
    """By default float32 on a CPU, where few have fast 16-bit arithmetic, and 16 bits on a GPU."""
    if asked == "auto":
        if device_type == "cpu":
            return torch.float32
        return torch.float16 if saved == torch.float16 else torch.bfloat16
    if asked not in _DTYPES:
        raise ConfigError(f"dtype must be auto, bfloat16, float16 or float32, not {asked!r}.")
    return _DTYPES[asked]


def _eos_token_ids(files: ConfigFiles, vocab_size: int) -> list[int]:
    ends = files.generation.get("eos_token_id")
    ends = files.raw.get("eos_token_id") if ends is None else ends
    return [token for token in ([ends] if isinstance(ends, int) else ends or []) if 0 <= token < vocab_size]


def _check(config: Config, model: str) -> None:
    for layer, name in product(config.per_layer_config or [config], _SIZES):
        if getattr(layer, name) < 1:
            raise ModelError(f"The config of {model} is not valid: {name} is {getattr(layer, name)}.")
    if getattr(config, "is_causal", True) is False:
        raise ModelError(f"{model} sets is_causal to false; only causal attention is supported.")


def _default_sampling(generation: dict[str, Any]) -> Sampling:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    given = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        SamplingParams(**given)
    except InvalidRequestError as error:
        raise ModelError(f"generation_config.json is not valid: {error}") from None
    return Sampling(**given)
