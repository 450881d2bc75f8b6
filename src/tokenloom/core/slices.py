"""A rank's part of a tensor's dimension."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Slice:
    """The run `own` of a dimension of size `total`."""

    total: int
    own: range

    @classmethod
    def whole(cls, total: int) -> "Slice":
        return cls(total, range(total))

    @property
    def index(self) -> slice:
        return slice(self.own.start, self.own.stop)

    def times(self, factor: int) -> "Slice":
        return Slice(self.total * factor, range(self.own.start * factor, self.own.stop * factor))

    def blocks(self, size: int) -> "Slice":
        """The blocks of that size that it touches. The dimension's last block may be short."""
        return Slice(-(-self.total // size), range(self.own.start // size, -(-self.own.stop // size)))

    def widened(self, size: int) -> "Slice":
        """Out to the edges of the blocks of that size that it touches."""
        own = self.blocks(size).own
        return Slice(self.total, range(own.start * size, min(self.total, own.stop * size)))

    def shifted(self, by: int, total: int) -> "Slice":
        """The same run, further along in a dimension of another size, and cut off at its end."""
        return Slice(total, range(min(total, self.own.start + by), min(total, self.own.stop + by)))

    def __len__(self) -> int:
        return len(self.own)


def end_to_end(*parts: Slice) -> list[Slice]:
    """The same slices, once their dimensions are joined into one."""
    *starts, total = accumulate((part.total for part in parts), initial=0)
    return [part.shifted(start, total) for start, part in zip(starts, parts, strict=True)]
