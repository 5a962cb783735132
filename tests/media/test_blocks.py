"""Blocks as picture files, read back with Pillow."""

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest

from unspool.errors import InputError
from unspool.media import Image, ImageBlock, MediaVocab, VideoBlock

COLOURS = np.array([[255, 0, 0], [0, 200, 0], [1, 2, 3]])
CODES = np.array([[0, 1, 2], [2, 2, 0]])


def test_an_image_is_saved_with_its_vocabularys_palette(tmp_path):
    vocab = MediaVocab(height=2, width=3, codes=range(7, 10), palette=COLOURS)
    (block,) = Image(vocab).parse((CODES + 7).ravel())
    block.save(tmp_path / "a.png", scale=2)
    with PIL.Image.open(tmp_path / "a.png") as saved:
        assert saved.format == "PNG"
        assert np.array_equal(saved, COLOURS[CODES].repeat(2, axis=0).repeat(2, axis=1))


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_a_video_is_saved_frame_by_frame(name, tmp_path):
    frames = np.stack([(CODES + k) % 3 for k in range(3)])
    VideoBlock(frames, [4, 5, 6]).save(tmp_path / name, palette=COLOURS, fps=4)
    with PIL.Image.open(tmp_path / name) as saved:
        assert np.array_equal([np.array(f.convert("RGB")) for f in PIL.ImageSequence.Iterator(saved)], COLOURS[frames])
        assert saved.info["duration"] == 250


@pytest.mark.parametrize(
    "decoder",
    [
        lambda codes: COLOURS[codes],
        lambda codes: COLOURS[codes] / 255,
        lambda codes: PIL.Image.fromarray(COLOURS[codes].astype(np.uint8)),
    ],
)
def test_a_decoder_gets_one_grid_at_a_time(decoder):
    assert np.array_equal(ImageBlock(CODES).pixels(decoder=decoder), COLOURS[CODES])
    assert np.array_equal(VideoBlock([CODES, CODES], [0, 1]).pixels(decoder=decoder), [COLOURS[CODES]] * 2)


def test_a_small_overshoot_is_clipped_and_grey_becomes_rgb():
    assert ImageBlock(CODES).pixels(decoder=lambda _: [[-0.1, 1.1]]).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "palette or a decoder"),
        ({"palette": COLOURS[:2]}, "none for code 2"),
        ({"palette": COLOURS, "decoder": np.copy}, "not both"),
        ({"palette": COLOURS, "scale": 0}, "scale"),
        ({"palette": COLOURS, "scale": 5000}, "15000 x 10000 pixels"),
        ({"decoder": lambda codes: np.zeros((4, 8, 8))}, "height, width, 3"),
        ({"decoder": lambda codes: codes - 1.0}, "from -1 to 1"),
        ({"decoder": lambda codes: codes * np.nan}, "nan"),
    ],
)
def test_a_picture_that_would_be_wrong_is_not_written(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ImageBlock(CODES).save(tmp_path / "a.png", **arguments)
    assert not list(tmp_path.iterdir())


def test_an_unknown_format_is_refused(tmp_path):
    for block in (ImageBlock(CODES, COLOURS), VideoBlock([CODES], [0], COLOURS)):
        with pytest.raises(InputError, match="ends in"):
            block.save(tmp_path / "a.mp4")


def test_blocks_compare_by_content():
    assert ImageBlock(CODES) == ImageBlock(CODES.copy()) != ImageBlock(CODES[::-1])
    assert VideoBlock([CODES], [0]) == VideoBlock([CODES], [0]) != VideoBlock([CODES], [1])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_decoder_may_give_channels_first(channels, batch):
    planes = np.arange(channels * 20, dtype=np.uint8).reshape(channels, 4, 5)
    pixels = ImageBlock(CODES).pixels(decoder=lambda _: planes.reshape(*batch, *planes.shape))
    assert np.array_equal(pixels, np.broadcast_to(np.moveaxis(planes, 0, 2), (4, 5, 3)))
