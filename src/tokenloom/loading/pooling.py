"""How a model's hidden states become an embedding or a score, from its config and its sentence-transformers files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.core.errors import ConfigError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.loading import hub

# With the keys that older versions wrote, in the order in which several modes are joined.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_VLLM_MODES = {"LAST": "lasttoken", "MEAN": "mean", "CLS": "cls"}
_WITHOUT_LM_HEAD = ("ForSequenceClassification", "Model")


class Dense(NamedTuple):
    """A sentence-transformers layer after the pooling."""

    weights: Path
    activation: str  # a class of torch.nn


@dataclass(frozen=True)
class Pooling:
    """An embedding is `modes` of the final hidden states, through `dense`. A score is read at the last token: from the
    checkpoint's `score` matrix, or as the logit of the first of `score_token_ids` less that of the second."""

    modes: tuple[str, ...] = ("lasttoken",)
    dense: tuple[Dense, ...] = ()
    normalize: bool = True
    scores: bool = False
    score_token_ids: tuple[int, ...] = ()


def causal_architecture(architecture: str) -> str:
    """The language model whose decoder a model without an LM head has: Qwen3ForCausalLM for Qwen3Model."""
    for ending in _WITHOUT_LM_HEAD:
        if architecture.endswith(ending) and "LMHead" not in architecture:
            return architecture.removesuffix(ending) + "ForCausalLM"
    return architecture


def read_pooling(options: EngineOptions, folder: Path, config: dict[str, Any], architecture: str) -> Pooling | None:
    """None for a model that only generates."""
    has_lm_head = causal_architecture(architecture) == architecture
    if options.runner == "generate":
        if not has_lm_head:
            raise ConfigError(f"{architecture} has no LM head, so it cannot generate. Use --runner pooling.")
        return None
    if architecture.endswith("ForSequenceClassification"):
        pooling: Pooling | None = _classifier(config, folder)
    elif (folder / "modules.json").exists():
        pooling = _from_modules(options, folder)
    else:
        pooling = Pooling() if options.runner == "pooling" or not has_lm_head else None
    return _overridden(pooling, options.pooler_config or {})


def _classifier(config: dict[str, Any], folder: Path) -> Pooling:
    if (words := config.get("classifier_from_token")) is None:
        return Pooling(scores=True)
    from tokenizers import Tokenizer

    if not isinstance(words, list) or len(words) not in (1, 2) or not (folder / "tokenizer.json").exists():
        raise ConfigError('classifier_from_token takes one or two tokens of tokenizer.json, such as ["no", "yes"].')
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    if unknown := [word for word in words if not isinstance(word, str) or word not in vocabulary]:
        raise ConfigError(f"classifier_from_token names {unknown[0]!r}, which is no token of this model.")
    return Pooling(scores=True, score_token_ids=tuple(vocabulary[word] for word in reversed(words)))


def _from_modules(options: EngineOptions, folder: Path) -> Pooling:
    def file_of(module: dict[str, Any], name: str) -> Path:
        return hub.first_file(options.model, options.revision, [f"{module['path']}/{name}"])

    modules = _read_modules(folder / "modules.json")
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds == ["Transformer", "LogitScore"]:
        saved = hub.read_json(file_of(modules[1], "config.json"))
        token_ids = tuple(saved[key] for key in ("true_token_id", "false_token_id") if saved.get(key) is not None)
        return Pooling(scores=True, score_token_ids=token_ids)
    normalize = kinds[-1:] == ["Normalize"]
    layers = modules[2:-1] if normalize else modules[2:]
    if kinds[: 2 + len(layers)] != ["Transformer", "Pooling", *["Dense"] * len(layers)]:
        raise ModelError(
            f"{options.model} has the sentence-transformers modules {', '.join(kinds)}. These are supported: "
            "Transformer, then Pooling, any Dense and perhaps Normalize; or Transformer and LogitScore."
        )
    dense = []
    for module in layers:
        saved = hub.read_json(file_of(module, "config.json"))
        if saved.get("use_residual"):
            raise ModelError(f"{module['path']} of {options.model} sets use_residual, which is not supported.")
        activation = saved.get("activation_function", "Tanh").rpartition(".")[2]
        dense.append(Dense(file_of(module, "model.safetensors"), activation))
    return Pooling(_modes(hub.read_json(file_of(modules[1], "config.json"))), tuple(dense), normalize)


def _read_modules(path: Path) -> list[dict[str, Any]]:
    try:
        return [{"type": str(entry["type"]), "path": str(entry["path"])} for entry in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ModelError(f"{path} must be a JSON list of modules, each with a type and a path.") from None


def _modes(saved: dict[str, Any]) -> tuple[str, ...]:
    modes = saved.get("pooling_mode") or [mode for mode, key in _MODES.items() if saved.get(key)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if mode not in list(_MODES)]:
        raise ModelError(f"The pooling mode {unknown[0]!r} is not supported. These are: {', '.join(_MODES)}.")
    if saved.get("include_prompt") is False and modes != ["lasttoken"]:
        raise ModelError("Pooling that leaves out a prompt (include_prompt: false) is not supported.")
    return tuple(modes)


def _overridden(pooling: Pooling | None, asked: dict[str, Any]) -> Pooling | None:
    """By vLLM's --pooler-config."""
    if not asked:
        return pooling
    if pooling is None or pooling.scores:
        raise ConfigError("--pooler-config applies to embeddings. Add --runner pooling for a model that generates.")
    kind, normalize = asked.get("pooling_type"), asked.get("normalize", asked.get("use_activation", pooling.normalize))
    unknown = asked.keys() - {"pooling_type", "normalize", "use_activation"}
    if unknown or kind not in (None, *_VLLM_MODES) or not isinstance(normalize, bool):
        raise ConfigError(f"--pooler-config takes pooling_type ({', '.join(_VLLM_MODES)}) and normalize, not {asked}.")
    return Pooling(pooling.modes if kind is None else (_VLLM_MODES[kind],), pooling.dense, normalize)
