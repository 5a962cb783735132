"""The FAST codec: a cosine transform along time, rounded, read as text and cut up by byte-level BPE."""

import math
import os
import re
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer

from unspool.actions import checks
from unspool.actions.checks import Floats
from unspool.actions.codec import ChunkShape, Codec
from unspool.actions.storage import read_json
from unspool.actions.tiling import Tiling
from unspool.errors import InputError, whole_number
from unspool.files import blaming
from unspool.text.tokenizer import BYTE_LEVEL

_LAST_CHARACTER = 0x7FF
"""The last that takes two bytes."""
_MAX_IDS = 1 << 20
_LEGAL = re.compile(rb"([\x80-\xbf])?(?:[\x00-\x7f]|[\xc2-\xdf][\x80-\xbf])*[\xc2-\xdf]?")


class FastCodec(Codec):
    """Physical Intelligence's FAST tokenizer. Make one with `FastCodec.load`."""

    _streams = False
    # A token may end inside a character, so the unit is half a coefficient: the phase says that a lead byte is pending.
    _units_per_cell = 2

    def __init__(self, tokenizer: Any, scale: float, min_token: int, bounds: tuple[Floats, Floats], dims: int | None):
        self._tokenizer, self._scale, self._min_token = tokenizer, scale, min_token
        self._middle, self._half_range = (bounds[0] + bounds[1]) / 2, (bounds[1] - bounds[0]) / 2
        self.dims = len(bounds[0]) if bounds[0].ndim else dims
        self._bytes = _token_bytes(tokenizer.get_vocab())
        matches = [_LEGAL.fullmatch(piece) if piece else None for piece in self._bytes]
        self._tiling = Tiling(
            [-1 if match is None else int(match[1] is not None) for match in matches],
            [sum(2 if byte < 0x80 else 1 for byte in piece) for piece in self._bytes],
            period=2,
        )

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, low: ArrayLike = -1.0, high: ArrayLike = 1.0) -> Self:
        """Read `tokenizer.json` and `processor_config.json`. Actions from `low` to `high` are FAST's -1 to 1."""
        bounds = checks.value_range(low, high)
        config_file, tokenizer_file = Path(folder, "processor_config.json"), Path(folder, "tokenizer.json")
        for file in (config_file, tokenizer_file):
            if not file.is_file():
                raise InputError(f"{folder} is not a FAST tokenizer's folder: it has no {file.name}")
        config = read_json(config_file)
        scale, min_token = (config.get(key) if isinstance(config, dict) else None for key in ("scale", "min_token"))
        is_scale = isinstance(scale, int | float) and 1e-30 < scale < 1e30
        if scale is None or not is_scale or not isinstance(min_token, int) or abs(min_token) >= 1 << 30:
            raise InputError(f"{config_file} is damaged: it needs a positive scale and a whole min_token")
        with blaming(f"{tokenizer_file} is damaged", Exception):
            tokenizer = Tokenizer.from_str(tokenizer_file.read_text(encoding="utf-8-sig"))
        if type(tokenizer.pre_tokenizer).__name__ != "ByteLevel" or not tokenizer.get_vocab():
            raise InputError(f"{tokenizer_file} is not a byte-level BPE vocabulary, as FAST's is")
        if (highest := max(tokenizer.get_vocab().values())) >= _MAX_IDS:
            raise InputError(f"{tokenizer_file} is damaged: it has the id {highest}")
        dims = config.get("action_dim")
        if dims is not None:
            dims = whole_number("action_dim", dims, least=1)
        return cls(tokenizer, scale, min_token, bounds, dims)

    def _content(self) -> dict[str, Any]:
        numbers = [float(self._scale), self._min_token, self._middle.tolist(), self._half_range.tolist()]
        return {"numbers": numbers, "tokens": [piece.hex() for piece in self._bytes]}

    def _horizon(self, steps: int, fps: float | None) -> int:
        # Tokens that are a whole frequency short would decode without complaint, to other motion.
        raise InputError("horizon is missing: FAST needs it to tell a whole chunk from a truncated one")

    def _encode(self, actions: Floats, shape: ChunkShape, start: Floats) -> list[int]:
        coefficients = np.around(_dct((actions - self._middle) / self._half_range) * self._scale)
        characters = coefficients - self._min_token
        if len(outside := np.argwhere(~((characters >= 0) & (characters <= _LAST_CHARACTER)))):
            frequency, axis = outside[0]
            raise InputError(
                f"axis {axis} is past FAST's limit: its coefficient {frequency} is {coefficients[frequency, axis]:g}, "
                f"outside {self._min_token} to {self._min_token + _LAST_CHARACTER}. Scale the actions to [-1, 1] "
                "(low= and high= do so), or use shorter chunks"
            )
        text = "".join(map(chr, characters.astype(np.int64).ravel().tolist()))
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        # BPE drops a byte that its vocabulary lacks, and says nothing.
        if b"".join(self._bytes[token] for token in tokens) != text.encode():
            raise InputError("these actions have a coefficient that this FAST vocabulary cannot spell")
        return tokens

    def _decode(self, tokens: list[int], shape: ChunkShape, start: Floats) -> Floats:
        text = b"".join([self._bytes[token] for token in tokens]).decode()
        characters = np.frombuffer(text.encode("utf-32-le"), dtype="<i4").reshape(shape.steps, shape.dims)
        return _inverse_dct((characters + self._min_token) / self._scale) * self._half_range + self._middle


def _token_bytes(vocabulary: dict[str, int]) -> list[bytes]:
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for spelling, token in vocabulary.items():
        # A refitted FAST has entries that are not in byte-level letters, and that its encoder never gives.
        if all(letter in BYTE_LEVEL for letter in spelling):
            pieces[token] = bytes(BYTE_LEVEL[letter] for letter in spelling)
    return pieces


def _twiddles(length: int) -> Any:
    """What turns the Fourier transform of a mirrored signal into its orthonormal DCT-II."""
    twiddles = np.exp(-0.5j * np.pi * np.arange(length) / length) / math.sqrt(2 * length)
    twiddles[0] /= math.sqrt(2)
    return twiddles[:, None]


def _dct(values: Floats) -> Floats:
    spectrum = np.fft.rfft(np.concatenate([values, values[::-1]]), axis=0)[: len(values)]
    return np.asarray((spectrum * _twiddles(len(values))).real)


def _inverse_dct(coefficients: Floats) -> Floats:
    length = len(coefficients)
    return np.fft.irfft(coefficients / _twiddles(length), n=2 * length, axis=0)[:length]
