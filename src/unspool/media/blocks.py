"""The text, images and videos that a media constraint returns, and how they become picture files."""

import os
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unspool.errors import InputError
from unspool.media.vocab import bounded_number, read_palette

Decoder: TypeAlias = Callable[[NDArray[np.int64]], Any]
"""From one grid of codes to grey or RGB pixels, with channels first or last: integers to 255, or floats to 1."""

_MOST_PIXELS = 1 << 27


@dataclass
class TextBlock:
    kind: Literal["text"] = field(default="text", init=False)
    tokens: list[int]
    text: str | None = None
    """None where the model has no tokenizer."""


class _VisualBlock:
    codes: NDArray[np.int64]
    _palette: ArrayLike | None

    def __post_init__(self, palette: ArrayLike | None) -> None:
        self.codes = np.asarray(self.codes)
        self._palette = palette  # Not a field, so that it stays out of a result's JSON.

    def __eq__(self: Any, other: object) -> bool:
        if not isinstance(other, type(self)):
            return False
        return all(np.array_equal(getattr(self, each.name), getattr(other, each.name)) for each in fields(self))

    def pixels(self, *, palette: ArrayLike | None = None, decoder: Decoder | None = None) -> NDArray[np.uint8]:
        """RGB bytes, [height, width, 3], after a leading axis of frames for a video."""
        if decoder is not None:
            if palette is not None:
                raise InputError("give a palette or a decoder, not both")
            frames = [_as_rgb(decoder(grid)) for grid in self.codes.reshape(-1, *self.codes.shape[-2:])]
            return np.stack(frames) if self.codes.ndim == 3 else frames[0]
        palette = self._palette if palette is None else palette
        if palette is None:
            raise InputError("codes become pixels only with a palette or a decoder, and the vocabulary has no palette")
        colours = read_palette(palette)
        if self.codes.max() >= len(colours):
            raise InputError(f"the palette has {len(colours)} colours, so none for code {self.codes.max()}")
        return colours[self.codes]


@dataclass(eq=False)
class ImageBlock(_VisualBlock):
    kind: Literal["image"] = field(default="image", init=False)
    codes: NDArray[np.int64]
    """[height, width], counted from 0: places in the codebook, not token ids."""
    palette: InitVar[ArrayLike | None] = None

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        palette: ArrayLike | None = None,
        decoder: Decoder | None = None,
        scale: int = 1,
    ) -> None:
        """Write a PNG, or another format that the suffix names, with each pixel `scale` times as wide."""
        (picture,) = _enlarged(self.pixels(palette=palette, decoder=decoder)[None], scale)
        try:
            picture.save(path)
        except (ValueError, KeyError) as error:
            raise InputError(f"cannot save an image as {path} ({error}); use a name that ends in .png") from error


@dataclass(eq=False)
class VideoBlock(_VisualBlock):
    kind: Literal["video"] = field(default="video", init=False)
    codes: NDArray[np.int64]
    """[frames, height, width]."""
    timestamps: list[int]
    palette: InitVar[ArrayLike | None] = None

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        palette: ArrayLike | None = None,
        decoder: Decoder | None = None,
        scale: int = 1,
        fps: float = 5.0,
    ) -> None:
        """Write a looping GIF. An animated .png keeps more than 256 colours a frame."""
        if Path(path).suffix.lower() not in (".gif", ".png"):
            raise InputError(f"cannot save a video as {path}; use a name that ends in .gif or .png")
        if not 0.1 <= fps <= 100:  # A GIF counts time in hundredths of a second.
            raise InputError(f"fps must be from 0.1 to 100, not {fps!r}")
        first, *rest = _enlarged(self.pixels(palette=palette, decoder=decoder), scale)
        first.save(path, save_all=True, append_images=rest, duration=round(1000 / fps), loop=0)


Block: TypeAlias = TextBlock | ImageBlock | VideoBlock


def _as_rgb(decoded: Any) -> NDArray[np.uint8]:
    if hasattr(decoded, "detach"):  # A tensor may need gradients, lie on a GPU or be bfloat16.
        decoded = decoded.detach().cpu()
        decoded = decoded.float() if decoded.is_floating_point() else decoded
    pixels = np.asarray(decoded.convert("RGB") if hasattr(decoded, "convert") else decoded)
    shape = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:  # A batch of one.
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and len(pixels) in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] not in ((1,), (3,)) or not pixels.size or pixels.dtype.kind not in "iuf":
        raise InputError(
            f"the decoder must give numbers [height, width], [height, width, 3] or [3, height, width], not {shape}"
        )
    full = 1 if pixels.dtype.kind == "f" else 255
    # Learned decoders overshoot a little, which is clipped. More than that means another range, such as -1 to 1.
    if not (pixels.min() >= -full / 2 and pixels.max() <= full * 1.5):
        raise InputError(f"the decoder's pixels run from {pixels.min():g} to {pixels.max():g}, not from 0 to {full}")
    levels: NDArray[np.uint8] = np.clip(np.rint(pixels * (255 / full)), 0, 255).astype(np.uint8)
    return np.repeat(levels, 3 // levels.shape[2], axis=2)


def _enlarged(frames: NDArray[np.uint8], scale: int) -> list[Any]:
    from PIL import Image

    scale = bounded_number("scale", scale, least=1)
    height, width = frames.shape[1] * scale, frames.shape[2] * scale
    if scale > 1 and len(frames) * height * width > _MOST_PIXELS:
        raise InputError(f"scale={scale} would make pictures of {width} x {height} pixels; it is a factor, not a size")
    return [Image.fromarray(frame).resize((width, height), Image.Resampling.NEAREST) for frame in frames]
