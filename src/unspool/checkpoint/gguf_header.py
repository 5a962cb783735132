"""Read the header of one GGUF file, trusting none of its counts and sizes.

The `gguf` package names the types. Its own reader trusts every length, and takes seconds over a vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from unspool.checkpoint.tensors import damaged
from unspool.errors import InputError

_START = struct.Struct("<4sIQQ")  # The magic, the version, and the counts of tensors and of keys.
_LENGTH = struct.Struct("<Q")
_LEAST_ENTRY_BYTES = 13  # A key with an empty name and one byte as its value.
# Far above any model's, and low enough that a damaged count in a file of gigabytes costs only a moment.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_HEADER_BYTES = 2**14, 2**22, 2**28
_FOREIGN = {
    b"PK\x03\x04": "it is a zip archive, such as torch writes; pass the folder of the model",
    b"vers": "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
    **dict.fromkeys((b"<!DO", b"<!do", b"<htm"), "it is a web page; download the file itself, not its page"),
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "it has the older GGML format; get a GGUF file of the model"),
}


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, tuple[str, tuple[int, ...], int, int]]
    """Each one's type, shape (with the contiguous axis last), offset in the file and size."""


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            tensors, keys = _read_counts(path, file.read(_START.size))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderParser(path, data).header(tensors, keys)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except InputError:
        raise
    except ValueError as error:
        raise damaged(path, str(error)[:200]) from None


def _read_counts(path: Path, start: bytes) -> tuple[int, int]:
    """The counts of tensors and of keys, from the first bytes of a file."""
    if start[:4] != b"GGUF"[: len(start)]:
        advice = _FOREIGN.get(start[:4], "pass a GGUF file, or the folder that holds a model's config.json")
        raise InputError(f"{path} is not a GGUF file: {advice}")
    if len(start) < _START.size:
        raise damaged(path, f"it has only {len(start)} bytes")
    _, version, tensors, keys = _START.unpack(start)
    if version not in (2, 3):
        kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of GGUF"
        raise InputError(f"{path} {kind}; only little-endian versions 2 and 3 are read, so convert the model again")
    size = path.stat().st_size
    if max(tensors, keys) > _MOST_ENTRIES or (tensors + keys) * _LEAST_ENTRY_BYTES > size:
        raise damaged(path, f"its {size} bytes claim to hold {tensors} tensors and {keys} keys")
    return tensors, keys


class _HeaderParser:
    """Reads on from the counts, and raises ValueError for damage."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data = path, data
        self._at, self._limit = _START.size, min(len(data), _MOST_HEADER_BYTES)

    def header(self, tensor_count: int, key_count: int) -> Header:
        metadata = {self._name(): self._value() for _ in range(key_count)}
        if len(metadata) != key_count:
            raise ValueError("its header has a key twice")
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")

        listed = sorted(self._tensor() for _ in range(tensor_count))
        first = end = self._at + -self._at % alignment
        tensors = {}
        for offset, name, kind, shape in listed:
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if shape[-1] % block_weights or name in tensors:
                raise ValueError(f"the tensor {name} is there twice, or its rows are not whole {kind.name} blocks")
            # Tensors follow one another, so a gap or an overlap shows a wrong offset, shape or type.
            start = first + offset
            if start != end + -end % alignment:
                raise ValueError(f"the tensor {name} does not start where the one before it ends")
            end = start + math.prod(shape) // block_weights * block_bytes
            tensors[name] = (kind.name, shape, start, end - start)
        if tensors and end > len(self._data):
            raise ValueError(f"it has {len(self._data)} bytes, and its header describes {end}")
        return Header(metadata, tensors)

    def _tensor(self) -> tuple[int, str, gguf.GGMLQuantizationType, tuple[int, ...]]:
        name, axes = self._name(), self._integer(4)
        sizes = np.frombuffer(self._take(8 * axes), "<u8")
        if not 1 <= axes <= 4 or not sizes.all():
            raise ValueError(f"the tensor {name[:80]!r} has the impossible shape {sizes[:5].tolist()}")
        kind, offset = self._integer(4), self._integer(8)
        if kind not in gguf.GGML_QUANT_SIZES:
            raise InputError(
                f"{name} in {self._path} has the unknown tensor type {kind}; "
                "choose another quantisation, such as Q4_K_M or Q8_0"
            )
        return offset, name, gguf.GGMLQuantizationType(kind), tuple(sizes[::-1].tolist())

    def _value(self) -> Any:
        kind = gguf.GGUFValueType(self._integer(4))
        if kind == gguf.GGUFValueType.ARRAY:
            return self._array(gguf.GGUFValueType(self._integer(4)), count=self._integer(8))
        [value] = self._array(kind, count=1)
        if kind == gguf.GGUFValueType.FLOAT32:
            return float(str(np.float32(value)))  # This gives 1e-05, and not 9.99999974e-06.
        return value

    def _array(self, kind: gguf.GGUFValueType, count: int) -> list[Any]:
        if count > _MOST_ITEMS or kind == gguf.GGUFValueType.ARRAY:
            raise ValueError(f"its header has an array of {count} values of the type {kind.name}")
        if kind == gguf.GGUFValueType.STRING:
            return self._strings(count)
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        numbers: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return numbers

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has up to a million of them, so this loop calls no method of ours."""
        data, at, limit, strings = self._data, self._at, self._limit, []
        for _ in range(count):
            start = at + _LENGTH.size
            if start > limit or (at := start + _LENGTH.unpack_from(data, at)[0]) > limit:
                raise ValueError(f"it has {len(data)} bytes, and the text at byte {start} runs past them")
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _name(self) -> str:
        return self._take(self._integer(8)).decode()

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at += size
        if self._at > self._limit:
            raise ValueError(f"it has {len(self._data)} bytes, and its header asks for {size} at byte {start}")
        return self._data[start : self._at]
