"""The weight map: for each of a checkpoint's tensors, which slices of it go to which parameters, and how."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor, nn

from tokenloom.kernels.matrix import Format, Matrix
from tokenloom.layers.base import Layer
from tokenloom.layers.embedding import Head
from tokenloom.layers.linear import Linear
from tokenloom.layers.pieces import MatrixPiece, Piece, TensorPiece, whole_parameters
from tokenloom.loading.cache_scales import load_cache_scales
from tokenloom.loading.experts import ExpertLayout
from tokenloom.moe.bank import Bank
from tokenloom.moe.layer import MoE
from tokenloom.quant.repack import copy_matrix, read_matrix
from tokenloom.quant.scheme import Scheme
from tokenloom.quant.source import TensorSource

logger = logging.getLogger(__name__)

NamedModules = Sequence[tuple[str, nn.Module]]  # each under its name in the checkpoint

NEVER_NEEDED = re.compile(
    r"rotary_emb\.|ple_embedding\.(layer_multipliers|ngram_heads_)"  # tables that follow from the config
    r"|\.(input|output|activation|q|prob)_(global_scale|scale|zero_point)$"  # activations are scaled as they come
    r"|\.(k|v|kv)_(scale|zero_point)$"  # for a KV cache in fp8
)


def allocate_weights(modules: NamedModules, scheme: Scheme | None, source: TensorSource | None) -> list[str]:
    """Gives every matrix its format and its storage, once. Without a source, the config alone decides.

    Matrices that run as one need one format. If theirs differ, all are kept dequantised, and the result names one.
    """
    mixed = []

    def common_format(names: Sequence[str]) -> Format | None:
        formats = {None if scheme is None else scheme.format_of(name, source) for name in names}
        if len(formats) > 1:
            mixed.append(names[0])
        return formats.pop() if len(formats) == 1 else None

    for name, module in modules:
        match module:
            case Head() if module.tied_to is not None and not _has_own_head(modules, name, module, source):
                module.tie()
            case Linear():
                module.allocate(common_format([f"{part}.weight" for part in dict.fromkeys(module.part_names(name))]))
            case MoE():
                layout = ExpertLayout(module, name, source)
                module.allocate(common_format(layout.routed_matrices()), common_format(layout.shared_matrices()))
    return mixed


def _has_own_head(modules: NamedModules, name: str, head: Head, source: TensorSource | None) -> bool:
    """As in transformers, a saved head that differs from the embedding wins over the config's tie."""
    embedding = head.tied_to
    saved = [f"{name}.weight", *(f"{key}.weight" for key, module in modules if module is embedding)]
    if embedding is None or source is None or not source.holds(saved[0]):
        return False
    if not source.is_plain(saved[0]):
        return True
    if not all(map(source.is_plain, saved)):
        return False
    return not torch.equal(*(source.read(key, embedding.vocabulary, embedding.weight.shape[1]) for key in saved))


def tied_heads(modules: NamedModules) -> dict[nn.Module | None, str]:
    """For each embedding that a head shares, the name of the head's matrix."""
    return {module.tied_to: f"{name}.weight" for name, module in modules if isinstance(module, Head) and module.is_tied}


def pieces_of(
    name: str, module: nn.Module, tied: Mapping[nn.Module | None, str], source: TensorSource
) -> Iterator[Piece]:
    """A tied head has no pieces. Its name stands for the embedding, in a checkpoint that keeps only the head."""
    if isinstance(module, MoE):
        yield from ExpertLayout(module, name, source).pieces()
    elif not isinstance(module, Bank):  # its MoE layer's pieces fill it
        pieces = module.pieces(name) if isinstance(module, Layer) else whole_parameters(module, name)
        if module in tied and tied[module] in source and not source.holds(f"{name}.weight"):
            pieces = (replace(piece, name=tied[module]) for piece in pieces)
        yield from pieces


def read_piece(piece: MatrixPiece, source: TensorSource, scheme: Scheme | None) -> Matrix:
    """In its target's format."""
    format, dtype = piece.target.format, piece.target.values.dtype
    matrix = read_matrix(source, scheme, piece.name, piece.dimensions, format, dtype, transposed=piece.transposed)
    return matrix if piece.reorder_rows is None else matrix.map(piece.reorder_rows)


def _read_tensor(piece: TensorPiece, source: TensorSource) -> Tensor:
    if piece.fp8_scale is None or piece.name not in source or source.is_plain(piece.name):
        return source.read(piece.name, *piece.dimensions, mean=piece.mean, std=piece.std)
    values = source.read(piece.name, *piece.dimensions, dtypes=[torch.float8_e4m3fn])
    scale = source.read(piece.fp8_scale, *[1] * len(source.header(piece.fp8_scale).shape))
    return values.to(piece.target.dtype).mul_(scale.item())


def load_piece(piece: Piece, source: TensorSource, scheme: Scheme | None) -> None:
    if not isinstance(piece, MatrixPiece):
        part = _read_tensor(piece, source)
        piece.target.copy_(part if piece.transform is None else piece.transform(part))
    elif all(piece.dimensions):
        copy_matrix(piece.target, read_piece(piece, source, scheme))


class WeightMap:
    """One rank's map for modules that are allocated. The source's names choose among the ways to store a model.

    Loading writes in place, so a later load of other weights keeps every address that a CUDA graph has captured.
    """

    def __init__(self, modules: NamedModules, scheme: Scheme | None, source: TensorSource) -> None:
        self._scheme, self._source = scheme, source
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        self._tied = tied_heads(modules)
        for name, module in modules:
            for piece in pieces_of(name, module, self._tied, source):
                self.pieces[piece.name].append(piece)

    @torch.no_grad()
    def load(self, show_progress: bool = False) -> None:
        console = Console(stderr=True)
        columns = ("Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
        is_shown = show_progress and console.is_terminal
        pieces = [(piece, _size(piece) if is_shown else 0) for pieces in self.pieces.values() for piece in pieces]
        with Progress(*columns, console=console, transient=True, disable=not is_shown) as bar:
            task = bar.add_task("", total=sum(size for _, size in pieces))
            for piece, size in pieces:
                load_piece(piece, self._source, self._scheme)
                if is_shown:
                    bar.advance(task, size)

    def unused(self) -> list[str]:
        """The source's tensors that nothing on this rank is read from."""
        used = {*self.pieces, *self._tied.values()}
        for name, [piece, *_] in self.pieces.items():
            if isinstance(piece, TensorPiece) and piece.fp8_scale is not None:
                used.add(piece.fp8_scale)
            if self._scheme is not None and (encoding := self._scheme.stored(name, self._source)) is not None:
                used.update(encoding.tensor_names(name))
        return sorted(name for name in self._source if name not in used and not NEVER_NEEDED.search(name))


def load_weights(
    modules: NamedModules, scheme: Scheme | None, source: TensorSource, show_progress: bool = False
) -> WeightMap:
    """Allocates the weights of modules that were just built, and fills them."""
    if mixed := allocate_weights(modules, scheme, source):
        logger.warning(
            "%d groups of matrices that run as one differ in format, and are kept dequantised, such as %s.",
            len(mixed),
            mixed[0],
        )
    weight_map = WeightMap(modules, scheme, source)
    weight_map.load(show_progress)
    load_cache_scales(modules, source)
    return weight_map


def targets_of(piece: Piece) -> list[Tensor]:
    return list(piece.target.tensors.values()) if isinstance(piece, MatrixPiece) else [piece.target]


def _size(piece: Piece) -> int:
    return sum(target.nbytes for target in targets_of(piece))
