"""Gemma 3, whose pictures are squares of a fixed size, and Gemma 4, whose pictures fill a budget of tokens."""

import math
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from tokenloom.media.families.base import Outline, Positive, ProcessorSettings, Run

_TOKEN_IDS = {f"{name}_token_id": (f"{name}_token_index", f"{name}_token_id") for name in ("image", "boi", "eoi")}


class Square(msgspec.Struct, frozen=True):
    height: Positive = 224
    width: Positive = 224


class Gemma3Settings(ProcessorSettings, frozen=True, kw_only=True):
    """With pan and scan, crops of an oblong picture follow the whole."""

    processor_class = "Gemma3ImageProcessorPil"
    adjustable = (
        "do_pan_and_scan",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_ratio_to_activate",
    )
    fixed = ("size",)
    of_config: ClassVar = _TOKEN_IDS | {"image_seq_length": ("mm_tokens_per_image",)}
    usual_max_tokens = 5 * 256

    image_token_id: int = 262_144
    boi_token_id: int = 255_999
    eoi_token_id: int = 256_000
    image_seq_length: Positive = 256
    size: Square = Square()
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Positive = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @property
    def placeholder_id(self) -> int:
        return self.boi_token_id

    @property
    def max_tokens(self) -> int:
        return self.image_seq_length * (1 + self.pan_and_scan_max_num_crops if self.do_pan_and_scan else 1)

    def outline(self, width: int, height: int) -> Outline:
        square: list[int | str | Run] = [self.boi_token_id, Run(self.image_seq_length), self.eoi_token_id]
        crops = self._crops(max(width, height), min(width, height))
        if not crops:
            return Outline(square, before="\n\n", after="\n\n")
        parts = [*square, "\n\n and here are some crops to help you see better \n\n", *square]
        return Outline(parts + ["\n\n \n\n", *square] * (crops - 1), 0, "Here is the original image \n\n", "\n\n")

    def _crops(self, longer: int, shorter: int) -> int:
        smallest = self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or longer / shorter < self.pan_and_scan_min_ratio_to_activate:
            return 0
        squares = min(math.floor(longer / shorter + 0.5), longer // smallest)
        crops = min(max(2, squares), self.pan_and_scan_max_num_crops)
        length = math.ceil(longer / crops)
        if min(length, shorter) < smallest:
            return 0
        if length * (crops - 1) >= longer:
            raise ValueError("pan_and_scan_min_crop_size is so small that a crop would be empty")
        return crops


class Gemma4Settings(ProcessorSettings, frozen=True, kw_only=True):
    processor_class = "Gemma4ImageProcessorPil"
    adjustable = ("max_soft_tokens",)
    fixed = ("patch_size", "pooling_kernel_size")
    of_config: ClassVar = _TOKEN_IDS
    usual_max_tokens = 1120

    image_token_id: int = 258_880
    boi_token_id: int = 255_999
    eoi_token_id: int = 258_882
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3

    @property
    def max_tokens(self) -> int:
        return self.max_soft_tokens

    def outline(self, width: int, height: int) -> Outline:
        side, budget = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        zoom = math.sqrt(budget * side**2 / (width * height))
        columns, rows = (math.floor(zoom * length / side) for length in (width, height))
        tokens = columns * rows or min(max(width, height) // min(width, height), budget)  # a thin one gets one line
        return Outline([self.boi_token_id, Run(tokens), self.eoi_token_id])
