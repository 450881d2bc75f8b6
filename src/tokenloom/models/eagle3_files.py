"""Reads EAGLE-3 checkpoints: the authors' layout, which SpecForge follows, and that of vLLM's speculators."""

from dataclasses import dataclass
from typing import Any

import torch

from tokenloom.core.errors import ModelError, one_line
from tokenloom.loading import hub
from tokenloom.loading.checkpoint import Checkpoint, map_safetensors, unpickle_tensors
from tokenloom.loading.config_fields import ConfigReader
from tokenloom.models.decoder import Config

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config:
    """What an EAGLE-3 drafter's config.json says."""

    layer: Config
    target_hidden_size: int
    draft_vocab_size: int
    target_layers: list[int]  # it reads what leaves these
    norm_before_residual: bool
    norm_before_fc: bool  # one norm over the joined hidden states
    fc_norm: bool  # EAGLE-3.1: a norm for each of them
    norm_output: bool  # EAGLE-3.1: a further draft starts from the state after the final norm


def read_config(model: str, revision: str | None, target: Config) -> Eagle3Config:
    raw = hub.read_json(hub.locate(model, revision) / "config.json")
    given = raw.get("transformer_layer_config") or raw
    if not isinstance(given, dict):
        raise ModelError(f"The config of {model} is not valid: transformer_layer_config must be an object.")
    layer = ConfigReader(given | {"model_type": "llama"}, model).result()
    try:
        nested = dict(raw.get("eagle_config") or {})
        layers = _target_layers(raw, target.num_hidden_layers)
        draft_vocab_size = int(raw.get("draft_vocab_size") or layer.vocab_size)
    except Exception as error:
        raise ModelError(f"The config of {model} is not valid: {one_line(error)}") from None
    if layer.num_hidden_layers != 1:
        raise ModelError(f"{model} has {layer.num_hidden_layers} layers, and an EAGLE-3 drafter has one.")
    target_hidden_size = raw.get("target_hidden_size") or layer.hidden_size
    for name, own in (("hidden_size", target_hidden_size), ("vocab_size", layer.vocab_size)):
        wanted = getattr(target, name)
        if own != wanted:
            raise ModelError(f"{model} was made for another model: its {name} is {own}, not {wanted}.")
    if not all(0 <= index < target.num_hidden_layers for index in layers):
        raise ModelError(f"{model} reads the layers {layers}, and the model has {target.num_hidden_layers}.")
    flags = raw | nested
    return Eagle3Config(
        layer=layer,
        target_hidden_size=target.hidden_size,
        draft_vocab_size=draft_vocab_size,
        target_layers=layers,
        norm_before_residual=bool(flags.get("norm_before_residual")),
        norm_before_fc=bool(flags.get("norm_before_fc")),
        fc_norm=bool(flags.get("fc_norm") or flags.get("use_aux_norm")),
        norm_output=bool(flags.get("norm_output")),
    )


def _target_layers(raw: dict[str, Any], count: int) -> list[int]:
    """Under `eagle_config` the ids name the layers whose outputs it reads; elsewhere, those whose inputs."""
    if not raw.get(_LAYER_IDS) and (nested := (raw.get("eagle_config") or {}).get(_LAYER_IDS)):
        return [int(index) for index in nested]
    return [int(index) - 1 for index in raw.get(_LAYER_IDS) or (2, count // 2, count - 3)]


def open_checkpoint(model: str, revision: str | None, device: torch.device) -> Checkpoint:
    path = hub.first_file(model, revision, ["model.safetensors", "pytorch_model.bin"])
    tensors = map_safetensors(path) if path.suffix == ".safetensors" else unpickle_tensors(path)
    return Checkpoint(model, {name.removeprefix("model."): tensor for name, tensor in tensors.items()}, device)
