"""Pictures, and the parts that bring them in each API."""

import base64
import io
import re

import numpy as np
from PIL import Image

from tests.text.toy_model import TAGS, TEMPLATE, write_toy_model

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"


def noise(width=56, height=56, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def responses_part(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def messages_part(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def text_part(text):
    return {"type": "text", "text": text}


# Of 4, 6 and 8 tokens.
SMALL, WIDE, TALL = saved(noise(56, 56)), saved(noise(84, 56)), saved(noise(56, 112))


def write_seeing_toy(folder, template=TEMPLATE):
    """A scripted engine takes pictures for it. Its tokeniser does not call their tokens special."""
    return write_toy_model(folder, template, tags=[*TAGS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])


def abridged(prompt):
    """With [4] for a picture of four tokens."""
    picture = r"<\|vision_start\|>((?:<\|image_pad\|>)+)<\|vision_end\|>"
    return re.sub(picture, lambda match: f"[{match[1].count('<')}]", prompt)
