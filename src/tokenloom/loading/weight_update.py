"""New weights for a loaded model, which arrive in any order and over any number of buckets, and are written in place.

A source's names choose among the ways to store a layer, and here they are not known ahead. So each layer's questions
are noted, and it is mapped again when a tensor arrives that it has asked for.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tokenloom.core.errors import ModelError
from tokenloom.layers.pieces import MatrixPiece, Piece
from tokenloom.loading.checkpoint import Checkpoint
from tokenloom.loading.weight_map import NamedModules, load_piece, pieces_of, read_piece, targets_of
from tokenloom.moe.layer import MoE
from tokenloom.quant.encodings import Encoding
from tokenloom.quant.scheme import Scheme
from tokenloom.quant.source import TensorSource


class MappedLayer(NamedTuple):
    pieces: Callable[[TensorSource], Iterable[Piece]]
    prefix: str | None = None  # of its names, if it recognises some of them only once others have come


@dataclass(frozen=True, eq=False)
class Weights:
    """A decoder, a vision tower or a drafter, as an update sees it."""

    layers: Sequence[MappedLayer]
    scheme: Scheme | None
    is_optional: bool = False  # an update may leave out all of it
    # transformers keeps these as buffers, which trainers do not send.
    is_buffer: Callable[[str], bool] = lambda name: name.endswith(("e_score_correction_bias", "layer_scalar"))
    tied: Mapping[str, str] = field(default_factory=dict)  # a head's name, and that of the embedding which it shares
    refresh: Callable[[], None] = lambda: None  # recomputes what is derived from its tensors


Written = tuple[Weights, str]  # a tensor or a matrix, and whose it is


def mapped_layers(modules: NamedModules, tied: Mapping[nn.Module | None, str]) -> list[MappedLayer]:
    return [
        MappedLayer(
            partial(pieces_of, name, module, tied), f"{name.rpartition('.')[0]}." if isinstance(module, MoE) else None
        )
        for name, module in modules
    ]


class _Arrivals(Checkpoint):
    """Every tensor that was announced. One that is still to come, or was written, stands here on the meta device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__("The update", {}, device)
        self.tensors = self._mapped
        self.asked_in_vain: set[str] = set()
        self.had_last_answer = True

    def __contains__(self, name: str) -> bool:
        self.had_last_answer = name in self.tensors
        if not self.had_last_answer:
            self.asked_in_vain.add(name)
        return self.had_last_answer

    def is_at_hand(self, name: str) -> bool:
        return name in self.tensors and not self.tensors[name].is_meta

    def let_go(self, name: str) -> None:
        self.tensors[name] = torch.empty_like(self.tensors[name], device="meta")


@dataclass(eq=False)
class _Progress:
    """One layer's part in an update."""

    layer: MappedLayer
    weights: Weights
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    matrix_of: dict[str, str] = field(default_factory=dict)  # for each tensor that it can use, its key in `pieces`
    written: set[str] = field(default_factory=set)


class WeightUpdate:
    """One rank's progress through one update. Each tensor is announced, then taken, then written."""

    def __init__(self, models: Sequence[Weights], device: torch.device) -> None:
        # What an update wrote that was never finished. This one must write it again, even if it could be left out.
        self.owed: frozenset[Written] = frozenset()
        self._models = models
        self._tied = {head: embedding for weights in models for head, embedding in weights.tied.items()}
        self._source = _Arrivals(device)
        self._layers = [_Progress(layer, weights) for weights in models for layer in weights.layers]
        self._askers: dict[str, set[_Progress]] = defaultdict(set)
        self._users: dict[str, list[_Progress]] = defaultdict(list)
        self._held: set[str] = set()  # they wait for their scales, or for the names that tell what they are
        self._why_held: dict[str, str] = {}
        self._taken: list[str] = []
        self._ready: list[tuple[_Progress, str]] = []
        self._map(self._layers)

    def announce(self, tensors: Mapping[str, Tensor]) -> None:
        """Checks shapes and dtypes, as far as they can be told. The tensors may be on the meta device."""
        new = {name: tensor for name, tensor in tensors.items() if name not in self._source.tensors}
        self._source.tensors.update({name: torch.empty_like(tensor, device="meta") for name, tensor in new.items()})
        self._map({layer for name in new for layer in self._askers.pop(name, ())})
        for layer, name in self._matrices(new):
            if name in self._source.tensors and self._encoding(layer, name) is None:
                for piece in layer.pieces[name]:
                    shape = list(piece.dimensions)
                    if isinstance(piece, MatrixPiece) and piece.transposed:
                        shape[-2:] = shape[-1], shape[-2]
                    self._source.check(name, *shape)

    def uses(self, name: str) -> bool:
        return bool(self._users.get(name)) or name in self._tied

    def may_use_later(self, name: str) -> bool:
        return any(
            layer.layer.prefix and name.startswith(layer.layer.prefix) and self._unannounced(layer)
            for layer in self._layers
        )

    @torch.inference_mode()
    def take(self, tensors: Mapping[str, Tensor], is_whole: bool) -> None:
        """Finds and checks the matrices that these tensors complete. With `is_whole`, none may lack its scales."""
        self._source.tensors.update(tensors)
        self._taken = list(tensors)
        matrices = self._matrices([*self._held, *tensors])
        self._ready = [(layer, name) for layer, name in matrices if self._is_ready(layer, name)]
        if is_whole and self._why_held:
            raise ModelError(next(iter(self._why_held.values())))
        for head, embedding in self._tied.items():
            self._check_tie(head, embedding)

    @property
    def ready(self) -> set[Written]:
        """What `take` found."""
        return {(layer.weights, name) for layer, name in self._ready}

    @torch.inference_mode()
    def write(self, undecided: Collection[str]) -> None:
        """Writes what `take` found. Of the tensors that it has no use for, it keeps the `undecided` ones."""
        source, earlier = self._source, self._held
        for layer, name in self._ready:
            for piece in layer.pieces[name]:
                load_piece(piece, source, layer.weights.scheme)
            layer.written.add(name)
        self._held = {name for name in (*earlier, *self._taken) if name in undecided or self._is_awaited(name)}
        for name in (*earlier, *self._taken):
            if name not in self._held:
                source.let_go(name)
            elif name not in earlier:
                source.tensors[name] = source.tensors[name].clone()  # its sender may reuse the memory

    def forget(self, names: Collection[str]) -> None:
        """As if these had never come."""
        for layer, name in self._matrices(names):
            layer.written.discard(name)
        for name in names:
            del self._source.tensors[name]
        self._held.difference_update(names)
        self._map(self._layers)

    def missing(self, announced_will_do: bool = False) -> list[str]:
        """What a whole model still needs."""
        missing = []
        for weights in self._models:
            layers = [layer for layer in self._layers if layer.weights is weights]
            lacking = [
                name
                for layer in layers
                for name in (self._unannounced(layer) if announced_will_do else self._unwritten(layer))
            ]
            is_begun = any(name in self._source.tensors for layer in layers for name in layer.matrix_of)
            is_owed = any(owner is weights for owner, _ in self.owed)
            missing += lacking if is_begun or is_owed or not weights.is_optional else []
        return missing

    def unfinished(self) -> list[str]:
        """Why each matrix is unwritten of which something has come."""
        return [
            self._why_held.get(name, f"{name} came without its values.")
            for layer, name in self._matrices(self._held)
            if name not in layer.written
        ]

    def replaced_tensors(self) -> list[Tensor]:
        """Those that every whole update writes."""
        layers = [layer for layer in self._layers if not layer.weights.is_optional]
        pieces = [piece for layer in layers for name in self._unwritten(layer) for piece in layer.pieces[name]]
        return [target for piece in pieces for target in targets_of(piece)]

    def _map(self, layers: Iterable[_Progress]) -> None:
        for layer in layers:
            for name in layer.matrix_of:
                self._users[name].remove(layer)
            self._source.asked_in_vain.clear()
            layer.pieces = {}
            for piece in layer.layer.pieces(self._source):
                layer.pieces.setdefault(piece.name, []).append(piece)
            for name in self._source.asked_in_vain:
                self._askers[name].add(layer)
            scheme = layer.weights.scheme
            encodings = [] if scheme is None or scheme.at_load else scheme.encodings
            layer.matrix_of = {
                part: name
                for name, [piece, *_] in layer.pieces.items()
                if isinstance(piece, MatrixPiece)
                for encoding in encodings
                for part in encoding.tensor_names(name)
            } | {name: name for name in layer.pieces}
            for name in layer.matrix_of:
                self._users[name].append(layer)

    def _matrices(self, names: Iterable[str]) -> list[tuple[_Progress, str]]:
        """Those that the tensors belong to."""
        pairs = ((layer, layer.matrix_of[name]) for name in names for layer in self._users.get(name, ()))
        return list(dict.fromkeys(pairs))

    def _unwritten(self, layer: _Progress) -> list[str]:
        unwritten = (name for name in layer.pieces if name not in layer.written)
        return [name for name in unwritten if not layer.weights.is_buffer(name) or (layer.weights, name) in self.owed]

    def _unannounced(self, layer: _Progress) -> list[str]:
        return [name for name in self._unwritten(layer) if not self._source.holds(name)]

    def _is_awaited(self, name: str) -> bool:
        return any(matrix not in layer.written for layer, matrix in self._matrices([name]))

    def _encoding(self, layer: _Progress, name: str) -> Encoding | None:
        scheme, is_matrix = layer.weights.scheme, isinstance(layer.pieces[name][0], MatrixPiece)
        return scheme.stored(name, self._source) if is_matrix and scheme is not None else None

    def _is_ready(self, layer: _Progress, name: str) -> bool:
        source, scheme = self._source, layer.weights.scheme
        if name in layer.written:
            return False
        if (encoding := self._encoding(layer, name)) is None:
            return source.is_at_hand(name)
        parts = [part for part in encoding.tensor_names(name) if layer.matrix_of[part] == name]  # not GPTQ's bias
        if not all(source.is_at_hand(part) for part in parts if part in source.tensors):
            return False
        try:
            for piece in layer.pieces[name]:
                if isinstance(piece, MatrixPiece) and all(piece.dimensions):
                    read_piece(piece, source, scheme)
        except ModelError as error:
            if source.had_last_answer:  # so a tensor is wrong, and not missing
                raise
            self._why_held[name] = str(error)
            return False
        self._why_held.pop(name, None)
        return True

    def _check_tie(self, head: str, embedding: str) -> None:
        """Whichever of the two came first is already in the embedding."""
        source = self._source
        names = [name for name in (head, embedding) if source.is_at_hand(name)]
        for layer in self._users.get(embedding, ()) if head in source.tensors else ():
            [piece] = layer.pieces[embedding]
            [target] = targets_of(piece)
            copies = [source.read(name, *piece.dimensions).to(target.dtype) for name in names]
            copies += [target] if layer.written else []
            if not all(torch.equal(copies[0], other) for other in copies[1:]):
                raise ModelError(
                    f"{head} differs from {embedding}, but the two are one matrix in this engine. Start it from a "
                    "checkpoint that has both."
                )
