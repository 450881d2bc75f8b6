"""The rank's half of an image processor: from a picture's file to the tower's input, by transformers' own classes."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tokenloom.core.pictures import PictureInfo
from tokenloom.media import files
from tokenloom.media.processor import settings_of

_WARM_UP_SIDE = 224  # whole tokens of 28 or 32 pixels, for a processor that does not resize


class Preprocessor:
    """Safe to share between threads."""

    def __init__(self, info: PictureInfo, dtype: torch.dtype) -> None:
        import transformers

        self._settings, self._dtype = settings_of(info), dtype
        self._processor_class = getattr(transformers, self._settings.processor_class)
        # To fail now, and not with each picture: transformers 5.17 wants torchvision for SmolVLM's.
        self._processor_class(**self._settings.processor_kwargs)

    def __call__(self, data: bytes, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._of_image(files.decode(data), kwargs)

    def for_warm_up(self) -> dict[str, Tensor]:
        return self._of_image(Image.new("RGB", (_WARM_UP_SIDE, _WARM_UP_SIDE)), {})

    def _of_image(self, image: Image.Image, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        settings = self._settings.adjusted(kwargs)
        if (size := settings.accepted_size(*image.size)) != image.size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        inputs = self._processor_class(**settings.processor_kwargs)(images=[image], return_tensors="pt")
        return {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in inputs.items()}
