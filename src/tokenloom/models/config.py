"""Reads what a model is from its JSON files. A checkpoint's own code is never imported."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenloom.core.errors import ConfigError, InvalidRequestError, ModelError, one_line
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import Sampling
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.models import hub
from tokenloom.models.decoder import Config, Family
from tokenloom.models.families import find_family

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}
_SIZES = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings")
_OF_THE_WHOLE = ("architectures", "quantization_config", "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")


@dataclass(frozen=True)
class ModelDescription:
    name: str
    config: Config
    family: Family
    eos_token_ids: list[int]
    default_sampling: Sampling
    quantization_config: dict[str, Any] | None  # as config.json has it

    @property
    def max_context(self) -> int:
        """YaRN is often added to a config without raising max_position_embeddings."""
        rope = self.config.rope_parameters
        stretched = rope.get("rope_type") == "yarn" and rope.get("factor")
        reach = int(rope["factor"] * rope["original_max_position_embeddings"]) if stretched else 0
        return max(self.config.max_position_embeddings, reach)

    def dtype(self, asked: str, device_type: str) -> torch.dtype:
        return choose_dtype(asked, device_type, saved=self.config.dtype)


def choose_dtype(asked: str, device_type: str, saved: torch.dtype | None = None) -> torch.dtype:
    """By default float32 on a CPU, where few have fast 16-bit arithmetic, and 16 bits on a GPU."""
    if asked == "auto":
        if device_type == "cpu":
            return torch.float32
        return torch.float16 if saved == torch.float16 else torch.bfloat16
    if asked not in _DTYPES:
        raise ConfigError(f"dtype must be auto, bfloat16, float16 or float32, not {asked!r}.")
    return _DTYPES[asked]


def describe_model(options: EngineOptions, *, config_only: bool = False) -> ModelDescription:
    folder = hub.locate(options.model, options.revision, presets=config_only or options.load_format == "dummy")
    raw = _text_model(hub.read_json(folder / "config.json"), options.hf_overrides or {})
    family = find_family(_architecture(raw))
    config = _parse(raw, options.model)
    generation_file = folder / "generation_config.json"
    generation = hub.read_json(generation_file) if generation_file.exists() else {}
    ends = generation.get("eos_token_id")
    ends = raw.get("eos_token_id") if ends is None else ends
    eos_token_ids = [
        token for token in ([ends] if isinstance(ends, int) else ends or []) if 0 <= token < config.vocab_size
    ]
    sampling = _default_sampling(generation)
    return ModelDescription(options.model, config, family, eos_token_ids, sampling, raw.get("quantization_config"))


def _text_model(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config with its overrides. Of a model that also sees, it is the text part, with what holds for the whole."""
    text, text_overrides = raw.get("text_config"), overrides.get("text_config", {})
    if not isinstance(text_overrides, dict):
        raise ConfigError("text_config in --hf-overrides must be an object.")
    if isinstance(text, dict):
        whole = {name: raw[name] for name in _OF_THE_WHOLE if raw.get(name) is not None}
        raw = {"model_type": f"{raw.get('model_type')}_text"} | text | whole
    raw = raw | {name: value for name, value in overrides.items() if name != "text_config"} | text_overrides
    return raw | {"model_type": "deepseek_v3"} if raw.get("model_type") == "kimi_k2" else raw


def _architecture(raw: dict[str, Any]) -> str:
    if raw.get("architectures"):
        return raw["architectures"][0]
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if "model_type" not in raw:
        raise ModelError("config.json names neither `architectures` nor `model_type`.")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(raw["model_type"], raw["model_type"])


def _parse(raw: dict[str, Any], model: str) -> Config:
    """Through transformers' config classes, so that every default and old spelling means what it does there."""
    from transformers import CONFIG_MAPPING

    model_type = raw.get("model_type")
    if model_type == "mistral" and "layer_types" in raw:
        model_type = "ministral"
    if model_type not in CONFIG_MAPPING:
        raise ModelError(f"{model} has the model_type {model_type!r}, which transformers does not know.")
    try:
        config = CONFIG_MAPPING[model_type].from_dict(dict(raw))
    except Exception as error:
        raise ModelError(f"The config of {model} is not valid: {one_line(error)}") from None
    for name in _SIZES:
        if getattr(config, name) < 1:
            raise ModelError(f"The config of {model} is not valid: {name} is {getattr(config, name)}.")
    if getattr(config, "is_causal", True) is False:
        raise ModelError(f"{model} sets is_causal to false; only causal attention is supported.")
    return config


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
