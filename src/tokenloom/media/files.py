"""Picture files: checks them once, in the front end, and decodes them to upright RGB. No torch."""

import collections
import contextlib
import hashlib
import io
import threading
from collections.abc import Iterator

import msgspec
import numpy as np
from PIL import ExifTags, Image

from tokenloom.core.errors import InvalidRequestError, one_line

MAX_BYTES = 50 * 2**20
MAX_PIXELS = 80_000_000
MAX_PROMPT_BYTES = 256 * 2**20  # of all of a prompt's pictures
MAX_PROMPT_PIXELS = 2_500_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # the JPEG reader also opens MPO, which phones write
_RAW_FORMAT = "PPM"  # for pictures that come decoded
_REMEMBERED_FILES = 2**16
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAP_SIDES = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}


class PictureFile(msgspec.Struct, frozen=True):
    """A picture that is known to decode."""

    data: bytes
    digest: bytes  # SHA-256 of `data`
    width: int  # once upright
    height: int


class UncheckedFile(msgspec.Struct, frozen=True):
    """A file of which only the header has been read."""

    data: bytes
    digest: bytes
    width: int  # as it is stored
    height: int


class FileChecker:
    """Checks picture files, and remembers the good ones: a conversation sends its pictures again in every turn."""

    def __init__(self) -> None:
        self._sizes: collections.OrderedDict[bytes, tuple[int, int]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def read_header(self, data: bytes) -> UncheckedFile:
        """The cheap checks: of the format, the limits and the checksums."""
        check_bytes(len(data))
        digest = hashlib.sha256(data).digest()
        with self._lock:
            size = self._sizes.get(digest)
        if size is None:
            with _opened(data) as image:
                size = image.size
                image.verify()
        return UncheckedFile(data, digest, *size)

    def check(self, file: UncheckedFile) -> PictureFile:
        """A trial decoding finds the damage that is left, so that none reaches the engine."""
        with self._lock:
            size = self._sizes.get(file.digest)
        if size is None:
            with _opened(file.data) as image:
                width, height = image.size
                image.draft(None, (1, 1))  # a JPEG is then read whole, but decoded at an eighth of its size
                image.load()
                size = (height, width) if _turn(image) in _SWAP_SIDES else (width, height)
        with self._lock:
            self._sizes[file.digest] = size
            self._sizes.move_to_end(file.digest)
            if len(self._sizes) > _REMEMBERED_FILES:
                self._sizes.popitem(last=False)
        return PictureFile(file.data, file.digest, *size)


def from_image(image: Image.Image) -> PictureFile:
    """A Pillow image as a file. It is not compressed, which would take longer than sending it."""
    check_pixels(*image.size)
    buffer = io.BytesIO()
    try:
        upright = _upright_rgb(image)
        upright.save(buffer, _RAW_FORMAT)
    except Exception as error:  # an image that was only opened is decoded here
        raise _damaged(error) from None
    data = buffer.getvalue()
    return PictureFile(data, hashlib.sha256(data).digest(), *upright.size)


def decode(data: bytes) -> Image.Image:
    """A `PictureFile`'s pixels: upright, in RGB, and on white where it is transparent. Of an animation, its start."""
    return _upright_rgb(Image.open(io.BytesIO(data), formats=(*_FORMATS, _RAW_FORMAT)))


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InvalidRequestError(f"The picture is larger than the limit of {MAX_BYTES // 2**20} MiB.")


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InvalidRequestError(f"The picture has {width} x {height} pixels, and must have 1 to {MAX_PIXELS:,}.")


def check_prompt_bytes(count: int) -> None:
    if count > MAX_PROMPT_BYTES:
        raise InvalidRequestError(f"A prompt's pictures may have {MAX_PROMPT_BYTES // 2**20} MiB in all.")


def check_prompt_pixels(count: int) -> None:
    if count > MAX_PROMPT_PIXELS:
        raise InvalidRequestError(f"A prompt's pictures may have {MAX_PROMPT_PIXELS:,} pixels in all.")


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """A user's file. Whatever Pillow raises within the block is the file's fault."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(*image.size)
        yield image
    except InvalidRequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequestError(f"The picture has more pixels than the limit of {MAX_PIXELS:,}.") from None
    except Image.UnidentifiedImageError:
        message = (
            f"The picture is not a PNG, JPEG, WebP or GIF file, or its header is damaged: it starts {data[:12]!r}."
        )
        raise InvalidRequestError(message if data else "The picture is empty.") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise _damaged(error) from None


def _damaged(error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"The picture is damaged: {one_line(error).rstrip('.')}.")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What makes a picture upright. Viewers show one with damaged EXIF data as it is stored."""
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    turn = _turn(image)
    if image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or a processor might turn it again
    return image if turn is None else image.transpose(turn)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips 16-bit grey, which leaves nearly every pixel white."""
    values = np.asarray(image)
    if image.mode == "I" and values.max() < 2**8:  # whole numbers of no stated depth
        return image
    grey = (values.clip(0, 2**16 - 1) >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
