"""The rank's half of an image processor: from a picture's file to the tower's input, by transformers' own classes."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tokenloom.core.pictures import PictureInfo
from tokenloom.media import files
from tokenloom.media.processor import settings_of


class Preprocessor:
    """Safe to share between threads."""

    def __init__(self, info: PictureInfo, dtype: torch.dtype) -> None:
        import transformers

        self._settings, self._dtype = settings_of(info), dtype
        self._processor_class = getattr(transformers, self._settings.processor_class)

    def __call__(self, data: bytes, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        return self.of_image(files.decode(data), kwargs)

    def of_image(self, image: Image.Image, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        settings = self._settings.adjusted(kwargs)
        if (size := settings.accepted_size(*image.size)) != image.size:
            image = image.resize(size, Image.Resampling.BICUBIC)
        inputs = self._processor_class(**settings.processor_kwargs)(images=[image], return_tensors="pt")
        return {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in inputs.items()}
