"""Qwen2.5-VL and all later ones: a picture keeps its shape, within bounds on its pixels, and is one grid of tokens."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from tokenloom.media.families.base import Outline, Positive, ProcessorSettings, Run, stretched

_MAX_RATIO = 200
_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class PixelBounds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Despite their names, both count the pixels of the whole picture."""

    shortest_edge: Positive = 56 * 56
    longest_edge: Positive = 28 * 28 * 1280


class QwenSettings(ProcessorSettings, frozen=True, kw_only=True):
    processor_class = "Qwen2VLImageProcessorPil"
    adjustable = ("min_pixels", "max_pixels", "size", "do_resize")
    fixed = ("patch_size", "merge_size", "temporal_patch_size")
    of_config: ClassVar = {"image_token_id": ("image_token_id",)}
    around_token = ("<|vision_start|>", "<|vision_end|>")

    size: PixelBounds = PixelBounds()
    do_resize: bool = True
    patch_size: Positive = 14
    merge_size: Positive = 2
    temporal_patch_size: Positive = 2

    @classmethod
    def respelled(cls, settings: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        size = settings.get("size") or {}
        if isinstance(size, Mapping):
            size = {_BOUNDS.get(name, name): value for name, value in size.items() if value is not None}
            bounds = {edge: settings[name] for name, edge in _BOUNDS.items() if settings.get(name) is not None}
            size = earlier.get("size", {}) | size | bounds
        return {name: value for name, value in settings.items() if name not in _BOUNDS} | {"size": size}

    @property
    def _token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def max_tokens(self) -> int:
        """Rounding up can take a thin picture past the upper bound."""
        least, most = (pixels / self._token_side**2 for pixels in (self.size.shortest_edge, self.size.longest_edge))
        enlarged = least + math.sqrt(least * _MAX_RATIO) + math.sqrt(least) + 1
        return math.floor(max(most, math.sqrt(most * _MAX_RATIO), enlarged))

    def accepted_size(self, width: int, height: int) -> tuple[int, int]:
        return stretched(width, height, _MAX_RATIO) if self.do_resize else (width, height)

    def outline(self, width: int, height: int) -> Outline:
        side, pixels = self._token_side, width * height
        columns, rows = (round(length / side) for length in (width, height))
        if not self.do_resize:
            if width % side or height % side:
                raise ValueError(f"without do_resize, its sides must be multiples of {side}")
        elif columns * rows * side**2 > self.size.longest_edge:
            shrink = math.sqrt(pixels / self.size.longest_edge)
            columns, rows = (max(1, math.floor(length / shrink / side)) for length in (width, height))
        elif columns * rows * side**2 < self.size.shortest_edge:
            grow = math.sqrt(self.size.shortest_edge / pixels)
            columns, rows = (math.ceil(length * grow / side) for length in (width, height))
        return Outline([Run(columns * rows)], columns)
