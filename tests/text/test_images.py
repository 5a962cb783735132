"""Reading the image of a message."""

import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from unspool import InputError
from unspool.text.images import MOST_BYTES, Picture
from unspool.text.messages import read_messages

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
IMAGE = PIL.Image.fromarray(PIXELS)


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def read(source):
    (message,) = read_messages([{"role": "user", "content": [{"type": "image", "image": source}]}])
    return np.asarray(Picture(message.images[0], 1).decode())


def png_that_claims(width, height):
    data = bytearray(saved(IMAGE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP", "GIF"])
def test_the_format_comes_from_the_content(kind, tmp_path):
    data = saved(IMAGE, kind, lossless=True)
    (tmp_path / "photo.jpg").write_bytes(data)
    np.testing.assert_array_equal(read(url(data)), PIXELS)
    np.testing.assert_array_equal(read(tmp_path / "photo.jpg"), PIXELS)


@pytest.mark.parametrize(
    "encode",
    [base64.urlsafe_b64encode, base64.encodebytes, lambda data: base64.b64encode(data).rstrip(b"=")],
    ids=["url-safe", "wrapped", "unpadded"],
)
def test_forms_of_base64(encode):
    np.testing.assert_array_equal(read("DATA:image/png;BASE64," + encode(saved(IMAGE)).decode()), PIXELS)


def test_a_photo_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read(url(saved(IMAGE, exif=exif))), np.rot90(PIXELS, -1))


def test_transparent_pixels_are_white_and_16_bits_are_scaled():
    assert (read(url(saved(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))))) == 255).all()
    assert (read(url(saved(PIL.Image.fromarray(np.full((4, 4), 0x8000, np.uint16))))) == 128).all()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://example.com/cat.png", "no other URL is ever fetched"),
        ("file:///cat.png", "no other URL is ever fetched"),
        ("missing.png", r"cannot read image 1 \(missing.png\): No such file"),
        (".", "is not a file"),
        ("data:image/png,abc", "must have the form data:image/png;base64"),
        ("data:image/png;base64,é", "cannot read image 1"),
        (url(b""), "is broken, or is none of PNG, JPEG"),
        (url(b"<svg/>"), "is broken, or is none of PNG, JPEG"),
        (url(saved(IMAGE, "EPS")), "is broken, or is none of PNG, JPEG"),
        (url(saved(IMAGE)[:100]), "is broken: image file is truncated"),
        (url(png_that_claims(9000, 8000)), "9000 by 8000 pixels, and the most is 64,000,000"),
        (url(png_that_claims(10_000, 10_000)), "64,000,000"),
        (url(png_that_claims(100_000, 100_000)), "more than 64,000,000 pixels"),
        (PIL.Image.new("RGB", (1, 500)), "at most 200 times the other"),
        (PIL.Image.new("RGB", (0, 0)), "0 by 0 pixels"),
        (PIL.Image.new("F", (4, 4)), "32-bit values"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "image",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_a_large_file_is_refused_unread(tmp_path):
    with open(tmp_path / "large.png", "wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(InputError, match="33,554,433 bytes"):
        read(tmp_path / "large.png")


def test_a_tiff_file_with_several_pages_is_refused_and_one_with_a_thumbnail_is_not():
    more = {"save_all": True, "append_images": [IMAGE.resize((3, 2))]}
    with pytest.raises(InputError, match="several pages"):
        read(url(saved(IMAGE, "TIFF", **more)))
    np.testing.assert_array_equal(read(url(saved(IMAGE, "TIFF", **more, tiffinfo={254: 1}))), PIXELS)
