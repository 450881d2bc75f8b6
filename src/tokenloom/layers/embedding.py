"""The two ends of a model. Both cut the vocabulary over the attention group, so they can share one matrix."""

import torch
from torch import Tensor, nn

from tokenloom.kernels.batch import Batch
from tokenloom.kernels.op import Cost
from tokenloom.layers.base import Layer, Site, StepSize, Weights
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Partial, Replicate, Shard


class Embedding(Layer):
    """A rank gives zeros for the tokens that others hold."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), output_placement=Partial(Group.ATTENTION))

    def __init__(self, site: Site, vocab_size: int, hidden_size: int, multiplier: float = 1.0) -> None:
        super().__init__()
        self.vocabulary = site.channels(vocab_size, Group.ATTENTION)
        self.weight = site.parameter(len(self.vocabulary), hidden_size)
        self.stand_in: str | None = None  # the name of a tied matrix, for checkpoints that keep only that one
        self._multiplier = multiplier

    def forward(self, token_ids: Tensor) -> Tensor:
        own = self.vocabulary.own
        if len(own) == self.vocabulary.total:
            rows = self.weight.index_select(0, token_ids)
        elif not own:
            rows = self.weight.new_zeros(len(token_ids), self.weight.shape[1])
        else:
            nearest = token_ids.clamp(own.start, own.stop - 1)
            rows = self.weight.index_select(0, nearest - own.start) * (nearest == token_ids)[:, None]
        return rows if self._multiplier == 1 else rows.mul_(self._multiplier)

    def load(self, weights: Weights, name: str) -> None:
        self.source = f"{name}.weight"
        if self.source not in weights and self.stand_in is not None and self.stand_in in weights:
            self.source = self.stand_in
        hidden_size = self.weight.shape[1]
        self.weight.copy_(weights.read(self.source, self.vocabulary, hidden_size, std=hidden_size**-0.5))

    def cost(self, work: StepSize) -> Cost:
        return Cost(stored_bytes=work.rows * self.weight.shape[1] * self.weight.element_size())


class Head(Linear):
    spec = ModuleSpec(
        input_placement=Replicate(Group.ATTENTION),
        output_placement=Shard(Group.ATTENTION, over_vocabulary=True),
        call=Call.FUSED,
        piecewise_safe=True,
    )

    def __init__(self, site: Site, embedding: Embedding, *, tied: bool, multiplier: float = 1.0) -> None:
        super().__init__(site, embedding.weight.shape[1], embedding.vocabulary, multiplier=multiplier, quantize=False)
        self.vocabulary_widths = [len(own) for own in site.channel_cuts(embedding.vocabulary.total, Group.ATTENTION)]
        self._tied_to = [embedding] if tied else []  # in a list, or it would count as a child
        if tied:
            self.weight = embedding.weight
            embedding.stand_in = "lm_head.weight"

    def forward(  # type: ignore[override]
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        return super().forward(x, norm)

    def load(self, weights: Weights, name: str) -> None:
        for embedding in self._tied_to:
            if f"{name}.weight" not in weights:
                return
            # As in transformers, a saved head that differs from the embedding wins over the config.
            saved = (f"{name}.weight", embedding.source)
            if torch.equal(*(weights.read(key, embedding.vocabulary, self.weight.shape[1]) for key in saved)):
                return
            self.weight = nn.Parameter(torch.empty_like(self.weight), requires_grad=False)
        super().load(weights, name)

    def cost(self, work: StepSize) -> Cost:
        return super().cost(StepSize(work.requests, 1))
