"""The two ends of a model. Both cut the vocabulary over the attention group, so they can share one matrix."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from tokenloom.core.slices import Slice
from tokenloom.kernels.batch import Batch
from tokenloom.kernels.matrix import Matrix
from tokenloom.kernels.op import Cost
from tokenloom.layers.base import Layer, Site, StepSize
from tokenloom.layers.linear import Linear
from tokenloom.layers.norm import RMSNorm
from tokenloom.layers.pieces import MatrixPiece, Piece
from tokenloom.parallel.placement import Call, Group, ModuleSpec, Partial, Replicate, Shard


class Embedding(Layer):
    """The token embedding, cut over the vocabulary. A rank gives zeros for the tokens that others hold."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION), output_placement=Partial(Group.ATTENTION))

    def __init__(self, site: Site, vocab_size: int, hidden_size: int, multiplier: float = 1.0) -> None:
        super().__init__()
        self.vocabulary = site.channels(vocab_size, Group.ATTENTION)
        self.weight = site.parameter(len(self.vocabulary), hidden_size)
        self._multiplier = multiplier
        self.add_adapters: Callable[[Tensor, Tensor], None] | None = None  # (token ids, rows), under --enable-lora

    def forward(self, token_ids: Tensor) -> Tensor:
        own = self.vocabulary.own
        if len(own) == self.vocabulary.total:
            rows = self.weight.index_select(0, token_ids)
        elif not own:
            rows = self.weight.new_zeros(len(token_ids), self.weight.shape[1])
        else:
            nearest = token_ids.clamp(own.start, own.stop - 1)
            rows = self.weight.index_select(0, nearest - own.start) * (nearest == token_ids)[:, None]
        if self.add_adapters is not None:
            self.add_adapters(token_ids, rows)
        return rows if self._multiplier == 1 else rows.mul_(self._multiplier)

    def pieces(self, name: str) -> Iterator[Piece]:
        yield MatrixPiece(f"{name}.weight", (self.vocabulary, Slice.whole(self.weight.shape[1])), Matrix(self.weight))

    def cost(self, work: StepSize) -> Cost:
        return Cost(stored_bytes=work.rows * self.weight.shape[1] * self.weight.element_size())


class Head(Linear):
    """The LM head. With `tied` it shares the embedding's matrix, unless the checkpoint has one of its own for it."""

    spec = ModuleSpec(
        input_placement=Replicate(Group.ATTENTION),
        output_placement=Shard(Group.ATTENTION, over_vocabulary=True),
        call=Call.FUSED,
        piecewise_safe=True,
    )

    def __init__(self, site: Site, embedding: Embedding, *, tied: bool, multiplier: float = 1.0) -> None:
        super().__init__(site, embedding.weight.shape[1], embedding.vocabulary, multiplier=multiplier)
        self.vocabulary_widths = [len(own) for own in site.channel_cuts(embedding.vocabulary.total, Group.ATTENTION)]
        self._tied_to = [embedding] if tied else []  # in a list, or it would count as a child
        self.is_tied = False

    @property
    def tied_to(self) -> Embedding | None:
        """The embedding that the config ties it to."""
        return next(iter(self._tied_to), None)

    def tie(self) -> None:
        """In place of `allocate`."""
        [embedding] = self._tied_to
        self._bind(Matrix(embedding.weight))
        self.is_tied = True

    def forward(  # type: ignore[override]
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        return super().forward(x, norm)

    def pieces(self, name: str) -> Iterator[Piece]:
        return iter(()) if self.is_tied else super().pieces(name)

    def cost(self, work: StepSize) -> Cost:
        return super().cost(StepSize(work.requests, 1))


class SoftCappedHead(Head):
    """An LM head whose logits are bounded: cap * tanh(logits / cap)."""

    spec = replace(Head.spec, declared_by=None)

    def __init__(self, site: Site, embedding: Embedding, *, tied: bool, multiplier: float, cap: float) -> None:
        super().__init__(site, embedding, tied=tied, multiplier=multiplier / cap)
        self._cap = cap

    def forward(  # type: ignore[override]
        self, x: Tensor, batch: Batch, norm: RMSNorm | None, residual: Tensor | None
    ) -> Tensor:
        return super().forward(x, batch, norm, residual).tanh_().mul_(self._cap)


class NoHead(Layer):
    """Stands where the LM head would, in a model that only pools."""

    spec = ModuleSpec(input_placement=Replicate(Group.ATTENTION))

    def forward(self, x: Tensor) -> Tensor:
        return x
