"""How a layer says which slices of the model's tensors it holds. loading/weight_map.py does the reading."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor, nn

from tokenloom.core.slices import Slice
from tokenloom.kernels.matrix import Matrix


@dataclass(frozen=True)
class TensorPiece:
    """target = transform(the slice `dimensions` of the tensor `name`)."""

    name: str
    dimensions: Sequence[Slice | int]
    target: Tensor  # a parameter, or a view of one
    _: KW_ONLY
    transform: Callable[[Tensor], Tensor] | None = None
    fp8_scale: str | None = None  # the number that multiplies the tensor, in a checkpoint that holds it in e4m3
    mean: float = 0.0  # of dummy weights
    std: float = 0.02


@dataclass(frozen=True)
class MatrixPiece:
    """A slice of a matrix or of a stack of them, which the checkpoint and the target may each have in any format.

    A slice that is smaller than the target fills its first rows and columns.
    """

    name: str
    dimensions: Sequence[Slice]
    target: Matrix
    _: KW_ONLY
    transposed: bool = False  # unless it is quantised, the checkpoint has it as [..., columns, rows]
    reorder_rows: Callable[[Tensor], Tensor] | None = None


Piece = TensorPiece | MatrixPiece


def whole_parameters(module: nn.Module, name: str) -> Iterator[Piece]:
    """The module's own parameters, uncut, each under its own name."""
    for key, parameter in module.named_parameters(recurse=False):
        yield TensorPiece(f"{name}.{key}", parameter.shape, parameter)
