"""A model's JSON files, with the user's overrides. It needs no torch, so a start can read them first."""

import json
from typing import Any

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.loading import hub
from tokenloom.loading.config_fields import ConfigReader

_OF_THE_WHOLE = ("architectures", "quantization_config", "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")
# Model types whose text model has another's config. Qwen2.5-VL was published with its text settings at the top level.
_READ_AS = {"kimi_k2": "deepseek_v3", "qwen2_5_vl": "qwen2_5_vl_text", "mistral3_text": "mistral"}


class ConfigFiles:
    """A model's config files. `whole` is config.json as it is, and `raw` its text model with the overrides.

    With `config_only`, a preset stands in for its model whatever the load format.
    """

    def __init__(self, options: EngineOptions, *, config_only: bool = False) -> None:
        folder = hub.locate(options.model, options.revision, presets=config_only or options.load_format == "dummy")
        self.model = options.model
        self.whole = hub.read_json(folder / "config.json")
        overrides = json.loads(json.dumps(options.hf_overrides or {}, default=lambda x: str(x).removeprefix("torch.")))
        self.raw = _text_model(self.whole, overrides)
        self.architecture = _architecture(self.raw)
        self.reader = ConfigReader(self.raw, options.model)
        generation_file = folder / "generation_config.json"
        self.generation = hub.read_json(generation_file) if generation_file.exists() else {}


def _text_model(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config with its overrides. Of a model that also sees, it is the text part, with what holds for the whole."""
    text, text_overrides = raw.get("text_config"), overrides.get("text_config", {})
    if not isinstance(text_overrides, dict):
        raise ConfigError("text_config in --hf-overrides must be an object.")
    if isinstance(text, dict):
        whole = {name: raw[name] for name in _OF_THE_WHOLE if raw.get(name) is not None}
        raw = {"model_type": f"{raw.get('model_type')}_text"} | text | whole
    raw = raw | {name: value for name, value in overrides.items() if name != "text_config"} | text_overrides
    return raw | {"model_type": _READ_AS[raw["model_type"]]} if raw.get("model_type") in list(_READ_AS) else raw


def _architecture(raw: dict[str, Any]) -> str:
    if raw.get("architectures"):
        return raw["architectures"][0]
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if "model_type" not in raw:
        raise ModelError("config.json names neither `architectures` nor `model_type`.")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(raw["model_type"], raw["model_type"])
