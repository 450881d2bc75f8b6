"""Chunked prefill: how much of a prompt one step takes."""

import math
from collections.abc import Sequence

from tokenloom.core.pictures import Picture
from tokenloom.scheduler.sequence import SequenceState

# Every running stream waits for the step's prompt tokens, and for the encoding of its pictures.
_TOKENS_BESIDE_DECODES = 4096
_PICTURE_TOKENS_BESIDE_DECODES = 1024
# With no stream waiting, attention may make a step this many times as long. Short chunks leave much of the chip idle.
_STRETCH_ALONE = 3
_TILE = 128  # tokens
_LEAST_ROUNDED = 512


def _in_whole_tiles(tokens: int) -> int:
    """A long step is a little shorter than it might be rather than ragged: the matrix kernels work in tiles."""
    return tokens - tokens % _TILE if tokens >= _LEAST_ROUNDED else tokens


class PrefillBudget:
    """What is left of one step for prompts. A token counts as more than one where attention makes it dear."""

    def __init__(self, step_tokens: int, decodes: int, beside_decodes: bool, costly_context: float) -> None:
        if beside_decodes:
            step_tokens = min(step_tokens, _in_whole_tiles(decodes + _TOKENS_BESIDE_DECODES))
        self.left = float(step_tokens - decodes)
        self._step_tokens, self._planned = step_tokens, decodes
        self._costly_context = costly_context
        self._stretch = 1 if beside_decodes else _STRETCH_ALONE
        self._most_picture_tokens = _PICTURE_TOKENS_BESIDE_DECODES if beside_decodes else math.inf
        self._picture_tokens = 0

    def token_cost(self, position: int) -> float:
        """The time that a token takes, in those of a prompt's first."""
        return 1 + position / self._costly_context

    def charge(self, position: int) -> float:
        """What a token takes of `left`."""
        return max(1.0, self.token_cost(position) / self._stretch)

    def chunk_end(self, sequence: SequenceState, start: int) -> int:
        """Where the chunk from `start` on ends. That is `start` itself if a picture there must wait."""
        affordable, end = self.left / self.charge(start), len(sequence.token_ids)
        if end - start > affordable:
            total = self._planned + max(1, int(affordable))
            if total >= _LEAST_ROUNDED:  # to the nearest tile, or one dear token would cost the step a whole one
                total = _in_whole_tiles(min(total + _TILE // 2, self._step_tokens))
            if total <= self._planned:  # it fills the tile that is begun
                total = min(total + _TILE, self._step_tokens)
            end = min(end, start + total - self._planned)
        end = sequence.states.chunk_end(start, end) if sequence.states else end
        return self._end_among_pictures(sequence.request.pictures, start, end)

    def spend(self, sequence: SequenceState, start: int, end: int) -> None:
        self.left -= (end - start) * self.charge(start)
        self._planned += end - start
        if self._planned >= _LEAST_ROUNDED and self._planned % _TILE == 0 and self.left < _TILE:
            self.left = 0.0  # or the next prompt would begin a tile that it cannot fill
        self._picture_tokens += sum(p.end - p.start for p in sequence.request.pictures if start <= p.start < end)

    def _end_among_pictures(self, pictures: Sequence[Picture], start: int, end: int) -> int:
        """A picture is encoded with its first token. One that is read both ways is never cut, whatever the budget."""
        encoded = self._picture_tokens
        for picture in pictures:
            if not start <= picture.start < end:
                continue
            if encoded and encoded + picture.end - picture.start > self._most_picture_tokens:
                return picture.start
            encoded += picture.end - picture.start
            if picture.is_bidirectional and end < picture.end:
                return picture.end if picture.start == start else picture.start
        return end
