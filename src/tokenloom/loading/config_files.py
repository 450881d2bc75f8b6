"""A model's JSON files, with the user's overrides. It needs no torch, so a start can read them first."""

import json
from pathlib import Path
from typing import Any

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.loading import hub
from tokenloom.loading.config_fields import ConfigReader
from tokenloom.loading.overrides import overridden
from tokenloom.loading.pooling import causal_architecture, read_pooling

_OF_THE_WHOLE = ("architectures", "quantization_config", "tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype")
# Model types whose text model has another's config. Qwen2.5-VL was published with its text settings at the top level.
_READ_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "mistral3_text": "mistral",
    "idefics3_text": "llama",
    "smolvlm_text": "llama",
}
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


class ConfigFiles:
    """A model's config files. `whole` is config.json as it is, and `raw` its text model with the overrides.

    With `config_only`, a preset stands in for its model whatever the load format.
    """

    def __init__(self, options: EngineOptions, *, config_only: bool = False) -> None:
        folder = hub.locate(options.model, options.revision, presets=config_only or options.load_format == "dummy")
        self.options, self.model, self.folder = options, options.model, folder
        self.whole = hub.read_config(options.model, folder)
        overrides = _flat(options.hf_overrides or {})
        self.overridden = list(overrides)
        self.raw = _text_model(self.whole, overrides)
        if not self.raw.get("quantization_config") and "quantization_config" not in overrides:
            self.raw |= _quantization_elsewhere(self.whole, folder)
        self.saved_architecture = _architecture(self.raw)
        self.architecture = causal_architecture(self.saved_architecture)
        self.pooling = read_pooling(options, folder, self.raw, self.saved_architecture)
        self.only_pools = options.runner == "pooling" or self.saved_architecture != self.architecture
        self.reader = ConfigReader(self.raw, options.model, self.overridden)
        generation_file = folder / "generation_config.json"
        self.generation = hub.read_json(generation_file) if generation_file.exists() else {}


def _flat(overrides: dict[str, Any]) -> dict[str, Any]:
    """As plain JSON, with those under text_config brought up, since only the text model runs."""
    overrides = json.loads(json.dumps(overrides, default=lambda value: str(value).removeprefix("torch.")))
    of_text = overrides.pop("text_config", {})
    if not isinstance(of_text, dict):
        raise ConfigError("text_config in --hf-overrides must be an object.")
    return overrides | of_text


def _text_model(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config with its overrides. Of a model that also sees, it is the text part, with what holds for the whole."""
    text = raw.get("text_config")
    if isinstance(text, dict):
        whole = {name: raw[name] for name in _OF_THE_WHOLE if raw.get(name) is not None}
        raw = {"model_type": f"{raw.get('model_type')}_text"} | text | whole
    raw = overridden(raw, overrides)
    if isinstance(raw.get("architectures"), str):
        raw["architectures"] = [raw["architectures"]]
    return raw | {"model_type": _READ_AS[raw["model_type"]]} if raw.get("model_type") in list(_READ_AS) else raw


def _quantization_elsewhere(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """ModelOpt, and the first versions of other makers' tools, keep it outside of quantization_config."""
    if config.get("compression_config"):
        return {"quantization_config": config["compression_config"]}
    for name, method in _QUANTIZATION_FILES.items():
        if (folder / name).exists():
            return {"quantization_config": {"quant_method": method} | hub.read_json(folder / name)}
    return {}


def _architecture(raw: dict[str, Any]) -> str:
    if names := raw.get("architectures"):
        if not isinstance(names, list) or not isinstance(names[0], str):
            raise ModelError(f"`architectures` in config.json must be a list of names, not {names!r:.80}.")
        return names[0]
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not isinstance(raw.get("model_type"), str):
        raise ModelError("config.json names neither `architectures` nor `model_type`.")
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(raw["model_type"], raw["model_type"])
