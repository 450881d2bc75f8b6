"""A transformers model's tensors, for weight updates."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from tokenloom.core.errors import ModelError, one_line
from tokenloom.layers.pieces import Piece, TensorPiece
from tokenloom.loading.weight_update import MappedLayer, Weights
from tokenloom.models.generic.kernels import refresh_norms
from tokenloom.quant.source import TensorSource


def generic_weights(stages: Any) -> Weights:
    """Under the names that they have in memory."""
    model = stages[1].head  # a copy of the whole model, with the same tensors
    own: dict[int, TensorPiece] = {}
    tied: dict[str, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in own:
            tied[name] = own[id(tensor)].name
        elif tensor.is_floating_point():
            own[id(tensor)] = TensorPiece(name, tensor.shape, tensor)
    buffers = {name for name, _ in model.named_buffers()}
    layers = [MappedLayer(partial(_under_any_name, piece, tied)) for piece in own.values()]
    return Weights(layers, None, is_buffer=buffers.__contains__, tied=tied, refresh=partial(refresh_norms, model))


def _under_any_name(piece: TensorPiece, tied: Mapping[str, str], source: TensorSource) -> Iterator[Piece]:
    names = [piece.name, *(other for other, name in tied.items() if name == piece.name)]
    yield replace(piece, name=next((name for name in names if name in source), piece.name))


def as_in_memory(stages: Any, saved: Mapping[str, Tensor], path: str) -> dict[str, Tensor]:
    """transformers may rename and stack a checkpoint's tensors as it loads them."""
    model = stages[1].head
    try:
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(saved),
            dtype=model.dtype,
            output_loading_info=True,
        )
    except (RuntimeError, ValueError) as error:
        raise ModelError(f"{path} does not fit this model: {one_line(error)[:300]}") from None
    left_out = set(report["missing_keys"])
    tensors = {name: x for name, x in loaded.state_dict().items() if name not in left_out and x.is_floating_point()}
    return tensors | {name: saved[name] for name in report["unexpected_keys"] if name in saved}
