"""Where pictures come from: `data:` URLs, allowed hosts and folders, and a Python caller's own objects."""

import binascii
import contextlib
import os
import stat
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.core.options import EngineOptions
from tokenloom.media import files
from tokenloom.media.files import FileChecker, PictureFile

if TYPE_CHECKING:
    from tokenloom.media.web import Fetcher

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WEB_SCHEMES = ("http", "https")
_LONGEST_HEADER = 1024  # of a data: URL


class PictureSources:
    """Reads and checks a prompt's pictures. Safe to share between threads.

    A text is a URL, and the options say which are allowed. A path object is read wherever it leads, since no request
    over HTTP can hold one.
    """

    def __init__(self, options: EngineOptions) -> None:
        self._checker = FileChecker()
        self._fetcher: Fetcher | None = None
        self._folder: Path | None = None
        if options.allowed_media_domains:
            from tokenloom.media import web

            self._fetcher = web.Fetcher(options.allowed_media_domains)
        if options.allowed_local_media_path:
            self._folder = Path(options.allowed_local_media_path).expanduser().resolve()
            if not self._folder.is_dir():
                raise ConfigError(f"--allowed-local-media-path must be a folder, and {self._folder} is none.")

    def load(self, sources: Sequence[Any]) -> list[PictureFile]:
        """No picture is decoded before all have passed the cheap checks."""
        urls = {source for source in sources if _scheme(source) in _WEB_SCHEMES}
        fetched = self._fetcher.fetch(urls) if urls and self._fetcher else {}
        headers = []
        total_bytes = total_pixels = 0
        for index, source in enumerate(sources):
            with _naming(index, len(sources)):
                read = self._read(source, fetched)
                header = files.from_image(read) if isinstance(read, Image.Image) else self._checker.read_header(read)
            headers.append(header)
            total_bytes += 0 if isinstance(read, Image.Image) else len(read)
            total_pixels += header.width * header.height
            files.check_prompt_bytes(total_bytes)
            files.check_prompt_pixels(total_pixels)
        checked = []
        for index, header in enumerate(headers):
            with _naming(index, len(sources)):
                checked.append(header if isinstance(header, PictureFile) else self._checker.check(header))
        return checked

    def _read(self, source: Any, fetched: dict[str, bytes]) -> bytes | Image.Image:
        if isinstance(source, str):
            return self._read_url(source, fetched)
        if isinstance(source, Image.Image):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, os.PathLike):
            return _read_file(Path(source).expanduser())
        if hasattr(source, "__array__"):
            return _image_of_array(source)
        raise InvalidRequestError(
            f"A picture is a URL, or in Python a Pillow image, an array, bytes or a path, not {type(source).__name__}."
        )

    def _read_url(self, url: str, fetched: dict[str, bytes]) -> bytes:
        scheme = _scheme(url)
        if scheme == "data":
            return _read_data_url(url)
        if scheme == "file":
            return _read_file(self._allowed_path(url))
        if scheme in _WEB_SCHEMES:
            if self._fetcher is None:
                raise InvalidRequestError(
                    "Web addresses need --allowed-media-domains. Send the picture as a data: URL."
                )
            return fetched[url]
        raise InvalidRequestError(
            f"A picture needs a URL (data:image/png;base64,... or https://... or file://...), not {url[:30]!r}."
        )

    def _allowed_path(self, url: str) -> Path:
        """A path outside the folder gets the same answer whether or not it exists."""
        if self._folder is None:
            raise InvalidRequestError("file: URLs need --allowed-local-media-path. Send the picture as a data: URL.")
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            parts = urllib.parse.urlsplit(url)
            path = Path(os.fsdecode(urllib.parse.unquote_to_bytes(parts.path))).resolve()
            # Resolving stops at a loop of links, and leaves the links after it in place.
            if parts.netloc in ("", "localhost") and path.is_relative_to(self._folder) and path == path.resolve():
                return path
        raise InvalidRequestError(f"{url:.200} does not lie in the folder that --allowed-local-media-path names.")


def url_or_path(source: Any) -> Any:
    """For a caller on this machine, a text that is no URL names a file."""
    is_path = isinstance(source, str) and _scheme(source) not in ("data", "file", *_WEB_SCHEMES)
    return Path(source) if is_path else source


def _scheme(source: Any) -> str:
    """Empty for what is no URL."""
    scheme, colon, _ = source[:16].lstrip().partition(":") if isinstance(source, str) else ("", "", "")
    return scheme.lower() if colon else ""


@contextlib.contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"Picture {index + 1} of {count}: {error}" if count > 1 else str(error)) from None


def _read_data_url(url: str) -> bytes:
    """The file says what it is, since clients often state a wrong type of picture."""
    if (comma := url.find(",", 0, _LONGEST_HEADER)) < 0:
        raise InvalidRequestError("A data: URL needs a comma before its data, as in data:image/png;base64,iVBOR.")
    media_type, *parameters = (word.strip() for word in url[:comma].lower().partition(":")[2].split(";"))
    if media_type.startswith(("audio/", "video/")):
        raise InvalidRequestError(f"{media_type:.40} is not supported: Tokenloom reads no audio or video.")
    text = url[comma + 1 :]
    files.check_bytes(len(text) * 2 // 3)  # the least that it can hold, with room for line breaks
    try:
        if "base64" not in parameters:
            return urllib.parse.unquote_to_bytes(text)
        with contextlib.suppress(binascii.Error):
            return binascii.a2b_base64(text, strict_mode=True)
        # Wrapped in lines, escaped for a URL, in the URL-safe alphabet, or without padding.
        mended = urllib.parse.unquote_to_bytes(text).translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(mended + b"=" * (-len(mended) % 4), strict_mode=True)
    except ValueError:
        raise InvalidRequestError(f"The picture's data is not valid base64: it starts {text[:24]!r}.") from None


def _read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe might never end
            raise InvalidRequestError(f"The picture {path!s:.200} is not a file.")
        files.check_bytes(status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"The picture {path!s:.200} cannot be read: {error.strerror}.") from None


def _image_of_array(array: Any) -> Image.Image:
    """As in transformers, channels come first or last. Floats run from 0 to 1, or to 255 if any is above 1."""
    try:
        values = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    except TypeError as error:
        raise InvalidRequestError(f"The picture's array cannot be read: {error}.") from None
    shape = values.shape
    if values.ndim == 3 and shape[0] in (1, 3, 4) and shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))) or values.dtype.kind not in "biuf":
        raise InvalidRequestError(
            f"A picture's array holds numbers for height, width and 1, 3 or 4 channels, not {values.dtype} of shape "
            f"{shape}. Embeddings are not supported."
        )
    files.check_pixels(values.shape[1], values.shape[0])
    if values.dtype == np.uint16:
        values = values >> 8
    if not 0 <= values.min() <= values.max() <= 255:
        raise InvalidRequestError("A picture's array holds values from 0 to 255, or floats from 0 to 1.")
    if values.dtype.kind in "bf":
        values = np.rint(values * (255.0 if values.max() <= 1 else 1.0))
    return Image.fromarray(values.astype(np.uint8))
