"""Mistral 3: a picture shrinks to a longest side, and a marker ends each row of its tokens."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from tokenloom.media.families.base import Edge, Outline, Positive, ProcessorSettings, Run, stretched


class PixtralSettings(ProcessorSettings, frozen=True, kw_only=True):
    processor_class = "PixtralImageProcessorPil"
    adjustable = ("size",)
    of_config: ClassVar = {
        "image_token_id": ("image_token_index", "image_token_id"),
        "patch_size": ("vision_config.patch_size",),
        "spatial_merge_size": ("spatial_merge_size",),
    }

    image_token_id: int = 10
    size: Edge = Edge(1024)
    patch_size: Positive = 14
    spatial_merge_size: Positive = 2
    image_break_token: str = "[IMG_BREAK]"
    image_end_token: str = "[IMG_END]"

    @classmethod
    def respelled(cls, settings: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        patch = settings.get("patch_size")
        return {**settings, "patch_size": patch.get("height")} if isinstance(patch, Mapping) else dict(settings)

    @property
    def _token_side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    @property
    def processor_kwargs(self) -> dict[str, Any]:
        return super().processor_kwargs | {"patch_size": self._token_side}

    @property
    def max_tokens(self) -> int:
        return math.ceil(self.size.longest_edge / self._token_side) ** 2

    def accepted_size(self, width: int, height: int) -> tuple[int, int]:
        is_lost = not all(self._shrunk(width, height))
        return stretched(width, height, max(1, self.size.longest_edge // 2)) if is_lost else (width, height)

    def outline(self, width: int, height: int) -> Outline:
        columns, rows = (math.ceil(length / self._token_side) for length in self._shrunk(width, height))
        if not columns * rows:
            raise ValueError("at this longest_edge, nothing is left of it")
        parts: list[int | str | Run] = [Run(columns), self.image_break_token]
        return Outline([*parts * (rows - 1), Run(columns), self.image_end_token])

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        excess = max(1.0, max(width, height) / self.size.longest_edge)
        return math.floor(width / excess), math.floor(height / excess)
