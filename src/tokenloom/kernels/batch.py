"""Everything that one forward step needs to know, as one explicit argument."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from tokenloom.core.pages import NULL_PAGE

QUERY_TILE = 128


class Span(NamedTuple):
    """Consecutive prompt tokens of one request."""

    slot: int
    first_row: int
    first_position: int
    length: int


class StateIndices(NamedTuple):
    """For each request, the recurrent state that its tokens start from, and where the state after them is stored.

    The two may be the same. A source that differs from its target must be left as it is: it is a cached prefix.
    """

    sources: Tensor  # [requests] int32; NULL_PAGE stands for zeros, whatever is stored there
    targets: Tensor  # [requests] int32; padding writes to NULL_PAGE


class MultiAxisPositions(NamedTuple):
    """Multi-axis rotary (M-RoPE): each pair of channels turns by a token's time, its row or its column."""

    of_tokens: Tensor  # [tokens, pairs] int64
    of_blocks: Tensor | None  # for a block indexer: those of the first token of the block that ends with each token


@dataclass
class AttentionMetadata:
    """Some of a step's tokens, as one cache group sees them. Derived indexes are shared by the group's layers."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32, the row of `block_table` for each token
    block_table: Tensor  # [slots, pages] int32
    page_size: int
    window: int | None
    # [tokens] int32: each token's row of the rotary table, if that is not its position. It lags behind a picture.
    rotary_positions: Tensor | None = field(default=None, kw_only=True)
    multi_axis: MultiAxisPositions | None = field(default=None, kw_only=True)  # only in or just behind a picture

    @property
    def rotary_rows(self) -> Tensor:
        return self.positions if self.rotary_positions is None else self.rotary_positions

    @cached_property
    def slot_mapping(self) -> Tensor:
        """Where in the cache each token is written."""
        return self.locate(self.slots, self.positions)

    @cached_property
    def derived(self) -> dict[object, Any]:
        """A memo for indexes that one op or layer builds, so that the group's other layers reuse them."""
        return {}

    # The names that plug-in kernels were released with.
    page_table = property(attrgetter("block_table"))
    locations = property(attrgetter("slot_mapping"))

    def locate(self, slots: Tensor, positions: Tensor) -> Tensor:
        """The cache locations of these positions, by the block table."""
        pages = self.block_table[slots, positions // self.page_size]
        return pages.long() * self.page_size + positions % self.page_size

    def _state_indices(self, firsts: slice | Tensor, lasts: slice | Tensor) -> StateIndices:
        """In a group of states, a page's entry holds the state after the page's last computed token."""
        slots, before = self.slots[firsts], self.positions[firsts] - 1
        sources = self.block_table[slots, before // self.page_size].masked_fill_(before < 0, NULL_PAGE)
        return StateIndices(sources, self.block_table[slots, self.positions[lasts] // self.page_size])


@dataclass
class DecodeMetadata(AttentionMetadata):
    """`query_len` consecutive tokens of each request."""

    query_len: int = 1
    step = property(attrgetter("query_len"))  # as released

    @cached_property
    def state_indices(self) -> StateIndices:
        """The tokens that a step keeps all go to the state of its first."""
        return self._state_indices(slice(None, None, self.query_len), slice(None, None, self.query_len))


@dataclass
class PrefillMetadata(AttentionMetadata):
    """A chunk of each of some prompts."""

    spans: Sequence[Span]
    tiles: Tensor  # [tiles, 4] int32: `query_tiles(spans)` on the device
    bounds: Tensor | None = None  # for a group of states, [spans + 1] int32: each span's first row, then the end
    bidirectional: Sequence[Span] = ()  # the tokens of each of these also see each other, both ways
    bidirectional_in_window: bool = True  # false: even those that are further back than the window

    @cached_property
    def state_indices(self) -> StateIndices:
        assert self.bounds is not None
        return self._state_indices(self.bounds[:-1], self.bounds[1:] - 1)


def query_tiles(spans: Sequence[Span]) -> list[Span]:
    """The spans in pieces of at most QUERY_TILE rows, the longest context first, so that the chip drains evenly."""
    tiles = [
        Span(span.slot, span.first_row + at, span.first_position + at, min(QUERY_TILE, span.length - at))
        for span in spans
        for at in range(0, span.length, QUERY_TILE)
    ]
    return sorted(tiles, key=lambda tile: -tile.first_position)


# Ends one piece of a piecewise graph and begins the next. Each replay makes `call(batch, *tensors)` between the two,
# eagerly and with its own batch.
SplitPoint = Callable[[Callable[..., None], Sequence[Tensor]], None]


class PictureRows(NamedTuple):
    """The rows of a batch that stand for pictures."""

    rows: Tensor  # int64
    embeddings: Tensor | None  # [rows, 1 + deepstack layers, hidden size]; only a group's first rank has them


@dataclass
class Batch:
    """One attention group's tokens: those that decode first, then the prefill chunks."""

    token_ids: Tensor
    decode: Sequence[DecodeMetadata]  # one for each cache group, or none
    prefill: Sequence[PrefillMetadata]
    group_tokens: Sequence[int]  # the tokens of every data-parallel group, padding included
    token_mask: Tensor | None = None  # bool over all groups' tokens, false for padding; None where there is none
    target_hidden: Tensor | None = None  # for a drafter: the hidden state that each of the tokens was chosen from
    split_point: SplitPoint | None = None  # only while a piecewise graph is captured; there is then no metadata
    shared: dict[object, Any] = field(default_factory=dict)  # what a module leaves for later ones in the same pass
    pictures: PictureRows | None = None
