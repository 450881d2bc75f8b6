"""Per-layer embeddings, as in the small Gemma 4 models: each token gives every layer a short input of its own.

Every rank holds these modules whole.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.ops.group_norm import GROUP_RMS_NORM, GroupNormCase
from tokenloom.layers.base import Site
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import MatrixPiece, Piece, TensorPiece
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Replicate


class PerLayerInputs(Linear):
    """Passes the embedding on, and leaves [tokens, layers, size] in the batch: a table's row plus a projection."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.WITH_BATCH, piecewise_safe=True)

    def __init__(self, site: Site, vocab_size: int, hidden_size: int, layers: int, size: int, eps: float) -> None:
        outputs = {"per_layer_model_projection": Slice.whole(layers * size)}
        super().__init__(site, hidden_size, outputs, multiplier=hidden_size**-0.5)
        self.table, self.gains = site.parameter(vocab_size, layers * size), site.parameter(size)
        self._size, self._eps, self._add = size, float(eps), site.kernels.plain(torch.add)
        self._norm = site.kernels.bind(
            GROUP_RMS_NORM, GroupNormCase(groups=layers, size=size, gains=False, dtype=site.dtype)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        projected = super().forward(x).unflatten(1, (-1, self._size))
        self._norm[x.shape[0]](projected, None, self._eps)
        rows = self.table.index_select(0, batch.token_ids).view(projected.shape)
        inputs = self._add(projected.mul_(self.gains), rows, alpha=self._size**0.5)
        batch.shared[PerLayerInputs] = inputs.mul_(0.5**0.5)
        return x

    def pieces(self, name: str) -> Iterator[Piece]:
        parent = name.rpartition(".")[0]
        yield from super().pieces(name)
        whole = [Slice.whole(size) for size in self.table.shape]
        yield MatrixPiece(f"{parent}.embed_tokens_per_layer.weight", whole, Matrix(self.table))
        yield TensorPiece(f"{parent}.per_layer_projection_norm.weight", self.gains.shape, self.gains, mean=1.0)


class PerLayerGate(Linear):
    """gelu(x @ weight.T) times the layer's own input."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), call=Call.FUSED, piecewise_safe=True)

    def __init__(self, site: Site, hidden_size: int, size: int, layer: int) -> None:
        super().__init__(site, hidden_size, size)
        self._layer, self._gelu = layer, site.kernels.plain(F.gelu)

    def forward(  # type: ignore[override]
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        assert residual is None
        gate = self._gelu(super().forward(x, norm), approximate="tanh")
        return gate.mul_(batch.shared[PerLayerInputs][:, self._layer])


class PerLayerProjection(Linear):
    """Back to the hidden size."""

    spec = ModuleSpec()
