"""Pictures as people send them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.media.samples import SMALL, noise, saved
from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.options import engine_options
from tokenloom.media import files
from tokenloom.media.sources import PictureSources

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


def load(*sources):
    return PictureSources(engine_options("model")).load(sources)


def pixels(source):
    [file] = load(source)
    image = files.decode(file.data)
    assert (image.mode, image.size) == ("RGB", (file.width, file.height))
    return np.asarray(image)


def png(width, height, rows, depth=8, colour=0, after_rows=()):
    """A file with valid checksums, whatever it holds."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", rows), *after_rows, (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [(40, 24), (1, 300), (300, 1), (1, 1)])
def test_each_format_gives_pillows_pixels(format, size):
    data = saved(noise(*size), format)
    assert np.array_equal(pixels(data), Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright(format, orientation):
    data = saved(noise(40, 24), format, exif=turned(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((24, 40) if orientation > 4 else (40, 24))
    assert np.array_equal(pixels(data), upright)
    assert np.array_equal(pixels(Image.open(io.BytesIO(data))), upright)


def test_exif_counts_behind_the_pixels_too_and_not_when_it_is_damaged():
    late = png(2, 1, zlib.compress(b"\0\1\2"), after_rows=[(b"eXIf", turned(6).tobytes()[6:])])
    assert pixels(late)[..., 0].tolist() == [[1], [2]]
    assert pixels(saved(noise(40, 24), "JPEG", exif=b"Exif\0\0nonsense")).shape == (24, 40, 3)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "MPO"])
def test_of_several_frames_the_first_is_taken(format):
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert np.allclose(pixels(saved(red, format, save_all=True, append_images=[blue])), (255, 0, 0), atol=3)


def test_what_is_transparent_turns_white():
    half = Image.new("RGBA", (2, 2), (0, 0, 200, 128))
    for format in ("PNG", "WEBP"):
        assert np.allclose(pixels(saved(half, format, lossless=True)), (127, 127, 227), atol=1)
    assert np.allclose(pixels(saved(Image.new("LA", (2, 2), (0, 128)))), 127, atol=1)
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 10, 20, 30])
    for format in ("PNG", "GIF"):
        assert pixels(saved(palette, format, transparency=0)).tolist() == [[[255, 255, 255], [10, 20, 30]]]
    assert pixels(saved(Image.new("RGB", (1, 1), (1, 2, 3)), transparency=(1, 2, 3))).tolist() == [[[255, 255, 255]]]


def test_other_colour_spaces_and_depths():
    assert np.allclose(pixels(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")), (255, 0, 0), atol=2)
    assert pixels(saved(Image.new("1", (1, 1), 1))).tolist() == [[[255, 255, 255]]]
    grey = Image.fromarray(np.array([[0, 200, 0x8080, 0xFFFF]], np.uint16))
    assert pixels(saved(grey))[0, :, 0].tolist() == [0, 0, 128, 255]
    assert pixels(saved(grey, transparency=200))[0, :, 0].tolist() == [0, 255, 128, 255]
    deep = png(1, 1, zlib.compress(b"\0" + struct.pack(">HHH", 0x1010, 0x8080, 0xFFFF)), depth=16, colour=2)
    assert pixels(deep).tolist() == [[[16, 128, 255]]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.001, 0.01, 0.5, 0.95])
def test_a_truncated_file_is_refused(format, kept):
    data = saved(noise(120, 120), format)
    with pytest.raises(InvalidRequestError, match="damaged"):
        load(data[: int(len(data) * kept)])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_whatever_passes_the_check_decodes_at_the_size_that_it_gave(format):
    data, random = saved(noise(16, 12), format, exif=turned(6)), np.random.default_rng(0)
    refused = 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        try:
            pixels(bytes(damaged))
        except InvalidRequestError:
            refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<svg/>", "not a PNG, JPEG, WebP or GIF"),
        *[(saved(noise(), format), "not a PNG, JPEG, WebP or GIF") for format in ("BMP", "TIFF", "PPM")],
        (SMALL[:100] + b"?" + SMALL[101:], "damaged"),
        *[(png(side, side, b""), "80,000,000") for side in (9000, 10_000, 100_000)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_any_of_the_prompts_is_decoded(data, cause, decodings):
    with pytest.raises(InvalidRequestError, match=f"Picture 2 of 2: .*{cause}"):
        load(SMALL, data)
    assert not decodings


def test_limits_on_bytes_and_on_a_prompts_pictures_together(monkeypatch, decodings):
    with pytest.raises(InvalidRequestError, match="50 MiB"):
        load(SMALL + bytes(files.MAX_BYTES))
    with pytest.raises(InvalidRequestError, match="pixels in all"):
        load(*[png(8000, 8000, b"")] * 40)
    monkeypatch.setattr(files, "MAX_PROMPT_BYTES", 2 * len(SMALL))
    with pytest.raises(InvalidRequestError, match="MiB in all"):
        load(SMALL, SMALL, SMALL)
    assert not decodings


def test_damage_behind_valid_checksums_is_found():
    with pytest.raises(InvalidRequestError, match="damaged"):
        load(png(4, 4, b"no compressed rows"))


def test_a_file_is_decoded_once_while_it_is_remembered(monkeypatch, decodings):
    monkeypatch.setattr(files, "_REMEMBERED_FILES", 2)
    sources = PictureSources(engine_options("model"))
    for width in (1, 2, 1, 3, 1, 2):
        sources.load([saved(noise(width, 1))] * 2)
    assert [width for width, _ in decodings] == [1, 2, 3, 2]


def test_arrays_and_paths_give_the_pixels_that_an_image_does(tmp_path):
    import torch

    image = noise(7, 5)
    image.save(path := tmp_path / "picture.png")
    array = np.array(image)
    first = array.transpose(2, 0, 1)
    for source in (image, path, array, first, array / 255, array.astype(float), array.astype(int), torch.tensor(first)):
        assert np.array_equal(pixels(source), array)
    for grey in (array[..., 0], array[..., :1], array[..., 0].astype(np.uint16) * 257):
        assert np.array_equal(pixels(grey), array[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((2, 64, 32)), "Embeddings"),
        (np.full((2, 2), np.nan), "0 to 255"),
        (np.full((2, 2), -1.0), "0 to 255"),
        (np.zeros((0, 2)), "pixels"),
        (Image.new("RGB", (0, 0)), "pixels"),
        (Image.open(io.BytesIO(SMALL[:200])), "damaged"),
        (5, "not int"),
    ],
)
def test_a_bad_object_is_refused(source, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        load(source)
