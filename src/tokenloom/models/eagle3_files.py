"""Reads EAGLE-3 checkpoints: the authors' layout, which SpecForge follows, and that of vLLM's speculators."""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tokenloom.core.errors import ModelError, one_line
from tokenloom.layers.base import Slice, Weights
from tokenloom.loading import hub
from tokenloom.loading.config_fields import ConfigFields
from tokenloom.models.decoder import Config
from tokenloom.models.weights import shape_and_index

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Eagle3Config:
    layer: Config
    draft_vocab_size: int
    target_layers: list[int]  # it reads what leaves these
    norm_before_residual: bool
    norm_before_fc: bool


def read_config(model: str, revision: str | None, target: Config) -> Eagle3Config:
    raw = hub.read_json(hub.locate(model, revision) / "config.json")
    given = raw.get("transformer_layer_config") or raw
    if not isinstance(given, dict):
        raise ModelError(f"The config of {model} is not valid: transformer_layer_config must be an object.")
    layer = ConfigFields(given | {"model_type": "llama"}, model).result()
    try:
        layers = _target_layers(raw, target.num_hidden_layers)
        draft_vocab_size = int(raw.get("draft_vocab_size") or layer.vocab_size)
    except Exception as error:
        raise ModelError(f"The config of {model} is not valid: {one_line(error)}") from None
    if layer.num_hidden_layers != 1:
        raise ModelError(f"{model} has {layer.num_hidden_layers} layers, and an EAGLE-3 drafter has one.")
    for name in ("hidden_size", "vocab_size"):
        own, wanted = getattr(layer, name), getattr(target, name)
        if own != wanted:
            raise ModelError(f"{model} was made for another model: its {name} is {own}, not {wanted}.")
    if not all(0 <= index < target.num_hidden_layers for index in layers):
        raise ModelError(f"{model} reads the layers {layers}, and the model has {target.num_hidden_layers}.")
    norms = (bool(raw.get(name)) for name in ("norm_before_residual", "norm_before_fc"))
    return Eagle3Config(layer, draft_vocab_size, layers, *norms)


def _target_layers(raw: dict[str, Any], count: int) -> list[int]:
    """Under `eagle_config` the ids name the layers whose outputs it reads; elsewhere, those whose inputs."""
    if not raw.get(_LAYER_IDS) and (nested := (raw.get("eagle_config") or {}).get(_LAYER_IDS)):
        return [int(index) for index in nested]
    return [int(index) - 1 for index in raw.get(_LAYER_IDS) or (2, count // 2, count - 3)]


class LoadedTensors(Weights):
    def __init__(self, model: str, tensors: dict[str, Tensor]) -> None:
        self.model = model
        self._tensors = tensors
        self._unread = set(tensors) - {"t2d"}  # the inverse of d2t

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *dimensions: Slice | int, mean: float = 0.0, std: float = 0.02) -> Tensor:
        if name not in self:
            raise ModelError(f"{self.model} lacks the tensor {name}. Is it an EAGLE-3 drafter?")
        shape, index = shape_and_index(dimensions)
        tensor = self._tensors[name]
        if list(tensor.shape) != shape:
            raise ModelError(f"{name} of {self.model} has the shape {list(tensor.shape)}, and should have {shape}.")
        self._unread.discard(name)
        return tensor[index]

    def check_all_were_read(self) -> None:
        """A tensor that is left over is a part that this drafter was trained with, and would run without."""
        unused = sorted(name for name in self._unread if not name.endswith(("o_proj.bias", "down_proj.bias", "_freq")))
        if unused:
            raise ModelError(f"{self.model} has the tensor {unused[0]}, which a plain EAGLE-3 drafter does not.")


def read_tensors(model: str, revision: str | None) -> LoadedTensors:
    path = hub.first_file(model, revision, ["model.safetensors", "pytorch_model.bin"])
    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(f"{path} holds more than tensors, or is damaged. A checkpoint's code never runs.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError) as error:
        raise ModelError(f"{path} is truncated or damaged ({one_line(error)[:200]}).") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ModelError(f"{path} must hold a dict of tensors.")
    return LoadedTensors(model, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
