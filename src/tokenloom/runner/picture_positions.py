"""Multi-axis rotary positions. Text has one position on all three axes, and a picture's tokens have their rows and
columns. So a picture takes up only as many positions as its longer side, and all text behind it lags."""

from collections.abc import Sequence

import numpy as np

from tokenloom.core.pictures import Picture


def rotary_offset(pictures: Sequence[Picture]) -> int:
    """A token's rotary position less its position, behind these pictures."""
    return sum(map(_offset, pictures))


def axis_positions(pictures: Sequence[Picture], positions: np.ndarray) -> np.ndarray:
    """[tokens, 3]: the time, row and column of a prompt's tokens at these positions, which ascend."""
    axes, offset = np.repeat(positions[:, None], 3, 1), 0
    for picture in pictures:
        first, after = np.searchsorted(positions, [picture.start, picture.end])
        rows, columns = np.divmod(positions[first:after] - picture.start, picture.columns)
        axes[first:after] = picture.start + offset + np.stack([np.zeros_like(rows), rows, columns], 1)
        axes[after:] += _offset(picture)
        offset += _offset(picture)
    return axes


def _offset(picture: Picture) -> int:
    tokens = picture.end - picture.start
    return max(tokens // picture.columns, picture.columns) - tokens
