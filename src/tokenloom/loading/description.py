"""What a model is, from its JSON files. A checkpoint's own code is never imported."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.protocol import Sampling
from tokenloom.layers.base import Site
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.generation_config import default_sampling, eos_token_ids
from tokenloom.loading.pooling import Pooling

Config = Any  # a transformers config, or its ConfigAttributes
Family = Callable[[Site, Config], nn.Module]

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_POSITIVE = {
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("max_position_embeddings", "original_max_position_embeddings", "logits_scaling", "decoder_sparse_step"),
    *("rope_theta", "factor", "low_freq_factor", "high_freq_factor"),
    *("query_pre_attn_scalar", "ple_conv_kernel_size", "make_ngram_vocab_size_divisible_by"),
}
_NOT_NEGATIVE = {"beta_fast", "beta_slow", "head_dim", "hidden_size_per_layer_input", "num_experts"}
_NUMBERS = {"partial_rotary_factor", "attention_factor", "mscale", "mscale_all_dim", "llama_4_scaling_beta"}
_BY_LAYER = ("indexer_types", "layer_rope_theta", "no_rope_layers")  # transformers checks the other lists' lengths
# Their trained activations pass float16's largest value. Tools for GPTQ and AWQ write that dtype all the same.
_OVERFLOW_FLOAT16 = ("gemma3_text", "glm4")


@dataclass(frozen=True)
class ModelDescription:
    """A model without its weights: its config, the family that builds it, and its defaults for generating."""

    name: str
    config: Config
    family: Family
    eos_token_ids: list[int]
    default_sampling: Sampling
    raw: dict[str, Any]  # config.json, with the overrides
    pooling: Pooling | None = None
    only_pools: bool = False
    own_loader: Callable[[Site], nn.Module] | None = None  # on the generic path, where `family` only gives the sizes

    @classmethod
    def of(cls, files: ConfigFiles, config: Config, family: Family) -> "ModelDescription":
        _check(config, files.model)
        ends = eos_token_ids(files.generation, files.raw, config.vocab_size)
        return cls(
            files.model,
            config,
            family,
            ends,
            default_sampling(files.generation),
            files.raw,
            files.pooling,
            files.only_pools,
        )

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
        saved = _DTYPES.get(str(self.config.dtype).removeprefix("torch."))
        return choose_dtype(asked, device_type, None if self.raw.get("model_type") in _OVERFLOW_FLOAT16 else saved)


def choose_dtype(asked: str, device_type: str, saved: torch.dtype | None = None) -> torch.dtype:
    """By default float32 on a CPU, where few have fast 16-bit arithmetic, and 16 bits on a GPU."""
    if asked == "auto":
        if device_type == "cpu":
            return torch.float32
        return torch.float16 if saved == torch.float16 else torch.bfloat16
    if asked not in _DTYPES:
        raise ConfigError(f"dtype must be auto, bfloat16, float16 or float32, not {asked!r}.")
    return _DTYPES[asked]


def _check(config: Config, model: str) -> None:
    """Refuses what transformers lets through, and would end in a traceback or in logits that are not numbers."""
    if getattr(config, "is_causal", True) is False:
        raise ModelError(f"{model} sets is_causal to false; only causal attention is supported.")
    for name in _BY_LAYER:
        if isinstance(listed := getattr(config, name, None), list) and len(listed) < config.num_hidden_layers:
            raise ModelError(
                f"The config of {model} is not valid: {name} must have an entry for each of the "
                f"{config.num_hidden_layers} layers."
            )
    for name, value in (setting for layer in config.per_layer_config or [config] for setting in _settings(vars(layer))):
        if problem := _problem(name, value):
            raise ModelError(f"The config of {model} is not valid: {name} is {value!r:.80}, and must be {problem}.")


def _settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """With those of the rotary embedding, which may be given for each layer type."""
    for name, value in settings.items():
        if isinstance(value, dict) and (name == "rope_parameters" or name.endswith("_attention")):
            yield from _settings(value)
        elif value is not None or name in _needed_by_rotary(settings):
            yield name, value


def _needed_by_rotary(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """What may not be null, if these are a rotary embedding's settings. YaRN and LongRoPE derive their factor."""
    if "rope_type" not in settings:
        return ()
    takes_factor = settings["rope_type"] in ("linear", "llama3", "proportional")
    return ("rope_theta", "partial_rotary_factor", *(["factor"] if takes_factor else []))


def _problem(name: str, value: Any) -> str | None:
    is_finite = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if name in _POSITIVE and not (is_finite and value > 0):
        return "a number above 0"
    if (name in _NOT_NEGATIVE or name.endswith(("_eps", "_epsilon"))) and not (is_finite and value >= 0):
        return "a number that is not negative"
    if (name in _NUMBERS and not is_finite) or (isinstance(value, float) and math.isnan(value)):
        return "a finite number"
    return None
