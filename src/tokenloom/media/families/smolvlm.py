"""SmolVLM and Idefics3: a picture is cut into square tiles, which a small copy of the whole follows."""

import math
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from tokenloom.media.families.base import Edge, Outline, Positive, ProcessorSettings, Run, stretched

_AROUND = "<fake_token_around_image>"


class ScaledEdge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=2, le=4096)]


class SmolVLMSettings(ProcessorSettings, frozen=True, kw_only=True):
    processor_class = "Idefics3ImageProcessorPil"
    adjustable = ("size", "do_image_splitting")
    fixed = ("max_image_size",)
    of_config: ClassVar = {"image_token_id": ("image_token_id",)}

    image_token_id: int = 128_257
    size: ScaledEdge = ScaledEdge(4 * 364)
    max_image_size: Edge = Edge(364)  # of a tile
    do_image_splitting: bool = True
    image_seq_len: Positive = 169

    @property
    def max_tokens(self) -> int:
        return self.outline(1, 1).embeddings

    def outline(self, width: int, height: int) -> Outline:
        columns, rows = self._tiles(width, height) if self.do_image_splitting else (1, 1)
        tile, line_break = Run(self.image_seq_len), ""
        parts: list[int | str | Run] = []
        if columns * rows > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    parts += [f"{line_break}{_AROUND}<row_{row}_col_{column}>", tile]
                    line_break = "\n" if column == columns else ""
            line_break = "\n\n"
        return Outline([*parts, f"{line_break}{_AROUND}<global-img>", tile, _AROUND])

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """It is scaled twice: to `size`, with an even shorter side, and then up to whole tiles."""
        tile, longer = self.max_image_size.longest_edge, self.size.longest_edge
        shorter = _other_side(longer, width, height)
        shorter = max(1, shorter + shorter % 2)
        width, height = (longer, shorter) if width >= height else (shorter, longer)
        along = math.ceil(max(width, height) / tile)
        across = math.ceil(_other_side(along * tile, width, height) / tile)
        if not across:
            raise ValueError("at this longest_edge, nothing is left of it")
        return (along, across) if width >= height else (across, along)

    def accepted_size(self, width: int, height: int) -> tuple[int, int]:
        is_lost = not _other_side(self.size.longest_edge, width, height)
        return stretched(width, height, max(1, self.size.longest_edge // 2)) if is_lost else (width, height)


def _other_side(longer: int, width: int, height: int) -> int:
    """Of that shape, with this longer side. The order of the operations decides how it rounds."""
    return int(longer / (width / height) if width >= height else longer * (width / height))
