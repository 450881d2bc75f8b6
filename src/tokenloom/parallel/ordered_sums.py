"""Sums over ranks for `--batch-invariant`. A library orders an element's terms by its place and the tensor's size."""

from collections.abc import Sequence

from torch import Tensor

from tokenloom.parallel.collectives import Communicator, Reduction

_MOST_GATHERED_BYTES = 2**20  # above this, a second round costs less than sending every term to every rank


class OrderedSums(Communicator):
    """Adds the ranks' terms in rank order, in float32. Two terms have only one sum, so the library's will do."""

    def all_reduce(self, x: Tensor, reduction: Reduction = "sum") -> Tensor:
        if not self._has_an_order(x, reduction) or not x.numel():
            return super().all_reduce(x, reduction)
        if x.nbytes * self.size <= _MOST_GATHERED_BYTES:
            return x.copy_(_in_order(self.all_gather(x[None])))
        counts = [len(piece) for piece in x.flatten().tensor_split(self.size)]
        return x.copy_(self.all_gather(self.reduce_scatter(x.flatten(), counts), counts).view(x.shape))

    def reduce_scatter(self, x: Tensor, counts: Sequence[int] | None = None, reduction: Reduction = "sum") -> Tensor:
        if not self._has_an_order(x, reduction) or not x.numel():
            return super().reduce_scatter(x, counts, reduction)
        counts = counts or [len(x) // self.size] * self.size
        own = counts[self.rank]
        return _in_order(self.all_to_all(x, counts, [own] * self.size).view(self.size, own, *x.shape[1:]))

    def _has_an_order(self, x: Tensor, reduction: Reduction) -> bool:
        return self.size > 2 and reduction == "sum" and x.is_floating_point()


def _in_order(terms: Tensor) -> Tensor:
    total = terms[0].float()
    for term in terms[1:]:
        total += term
    return total.to(terms.dtype)
