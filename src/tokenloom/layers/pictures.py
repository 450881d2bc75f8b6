"""Where pictures enter a decoder."""

import torch
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.layers.base import Site
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Partial, Replicate


class PictureEmbeddings(nn.Module):
    """At level 0, a picture's embeddings replace its tokens'. Those of a higher level (deepstack) are added to them.

    Only a group's first rank has the embeddings. The others give zeros, and the plan's sum brings them the result.
    """

    spec = ModuleSpec(
        input_placement=Replicate(Group.ATTENTION), output_placement=Partial(Group.ATTENTION), call=Call.WITH_BATCH
    )

    def __init__(self, site: Site, level: int) -> None:
        super().__init__()
        self._level, self._is_first = level, site.position_in(Group.ATTENTION) == 0

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if not self._is_first:
            return torch.zeros_like(x)
        if batch.pictures is None:
            return x
        rows, embeddings = batch.pictures
        assert embeddings is not None
        own = embeddings[:, self._level]
        return x.index_add_(0, rows, own) if self._level else x.index_copy_(0, rows, own)
