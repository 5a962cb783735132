"""Read the image of a message as a viewer would show it, within limits."""

import base64
import hashlib
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from unspool.errors import InputError
from unspool.text.messages import Image

MOST_BYTES = 32 * 2**20
MOST_PIXELS = 64_000_000
MOST_ELONGATED = 200
"""The longer side over the shorter. Many processors scale the shorter side up, which makes a thin strip huge."""
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""Pillow knows more, and hands some of those to other programs."""
_NEW_SUBFILE_TYPE, _THUMBNAIL_OR_MASK, _MOST_TIFF_FRAMES = 254, 0b101, 64


class Picture:
    """An image whose content is known, and which is decoded only on demand."""

    def __init__(self, image: Image, number: int) -> None:
        source = image.source
        self.name = f"image {number} ({source})" if isinstance(source, Path) else f"image {number}"
        try:
            self._content = self._read(source)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from error
        if isinstance(self._content, bytes):
            self.key = hashlib.sha256(self._content).digest()
        else:
            self.key = hashlib.sha256(repr(self._content.size).encode() + self._content.tobytes()).digest()

    def decode(self) -> Any:
        """An upright PIL image in RGB."""
        if not isinstance(self._content, bytes):
            return self._content
        from PIL import Image as Pillow
        from PIL import UnidentifiedImageError

        try:
            with Pillow.open(io.BytesIO(self._content), formats=_FORMATS) as opened:
                if opened.format == "TIFF" and _has_further_pages(opened):
                    raise InputError(f"{self.name} is a TIFF file with several pages; pass each as an image of its own")
                return self._as_shown(opened)
        except InputError:
            raise
        except Pillow.DecompressionBombError:
            raise InputError(f"{self.name} has more than {MOST_PIXELS:,} pixels; scale it down") from None
        except UnidentifiedImageError:
            raise InputError(f"{self.name} is broken, or is none of {', '.join(_FORMATS)}") from None
        except Exception as error:  # Each of Pillow's decoders has errors of its own.
            raise InputError(f"{self.name} is broken: {error}") from error

    def _read(self, source: Any) -> Any:
        """The bytes of a file, or a copy of the pixels of a PIL image."""
        if isinstance(source, str):
            header, _, payload = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise InputError(f"{self.name} must have the form data:image/png;base64,...")
            self._check_bytes(len(payload) * 3 // 4)
            return base64.urlsafe_b64decode(unquote(payload) + "==")  # This takes both alphabets.
        if isinstance(source, Path):
            path = source.expanduser()
            self._check_bytes(path.stat().st_size)
            if not path.is_file():  # A pipe could be read only once, and a device may never end.
                raise InputError(f"{self.name} is not a file")
            return path.read_bytes()
        return self._as_shown(source)

    def _check_bytes(self, size: int) -> None:
        if size > MOST_BYTES:
            raise InputError(f"{self.name} has {size:,} bytes, and the most is {MOST_BYTES:,}; scale it down")

    def _as_shown(self, image: Any) -> Any:
        from PIL import Image as Pillow
        from PIL import ImageOps

        # The size is in the header, so nothing has been decoded yet.
        width, height = image.size
        size = f"{self.name} is {width} by {height} pixels"
        if width * height > MOST_PIXELS:
            raise InputError(f"{size}, and the most is {MOST_PIXELS:,} in all; scale it down")
        if not width * height or max(width, height) > MOST_ELONGATED * min(width, height):
            raise InputError(f"{size}, but one side may be at most {MOST_ELONGATED} times the other")
        if image.mode in ("I", "F"):
            raise InputError(f"{self.name} has 32-bit values with no set range; convert it to 8 bits")

        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # `convert` would clip nearly all of it to white.
            image = Pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Pillow.alpha_composite(Pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _has_further_pages(tiff: Any) -> bool:
    """A frame whose NewSubfileType marks it as a thumbnail or a mask is no page."""
    from PIL import ImageSequence

    frames: Iterator[Any] = islice(ImageSequence.Iterator(tiff), 1, _MOST_TIFF_FRAMES)
    found = any(not frame.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK for frame in frames)
    tiff.seek(0)
    return found
