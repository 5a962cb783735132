"""Read the header of one GGUF file with the `gguf` package, trusting none of its counts and sizes."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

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
        _check_start(path)
        reader = _Reader(path)
        return Header(reader.metadata(), reader.table)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except (ValueError, LookupError, OverflowError) as error:
        raise damaged(path, str(error)[:200]) from None


def damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is truncated or damaged: {why}. Download or copy it again")


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(_START.size)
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


class _Reader(gguf.GGUFReader):
    """The package's reader believes every length, and makes two arrays for each token, which takes it seconds.

    This one checks each read against the file, and takes an array whole. It raises ValueError for damage.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.table: dict[str, tuple[str, tuple[int, ...], int, int]] = {}
        self._arrays: dict[int, list[Any]] = {}
        super().__init__(path)

    def metadata(self) -> dict[str, Any]:
        values = {}
        for key, field in self.fields.items():
            is_array = field.types == [gguf.GGUFValueType.ARRAY]
            values[key] = self._arrays[int(field.parts[-1][0])] if is_array else self._scalar(field)
        return values

    @staticmethod
    def _scalar(field: gguf.ReaderField) -> Any:
        if field.types == [gguf.GGUFValueType.STRING]:
            return field.parts[-1].tobytes().decode(errors="replace")
        value = field.parts[-1][0]
        return float(str(value)) if isinstance(value, np.float32) else value.item()  # 1e-05, not 9.99999974e-06.

    def _check_room(self, offset: int, size: int) -> None:
        if offset + size > min(len(self.data), _MOST_HEADER_BYTES):
            raise ValueError(f"it has {len(self.data)} bytes, and its header asks for {size} at byte {offset}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_room(offset, int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, np.dtype(dtype).newbyteorder("<"), int(count), offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ITEMS or kind == gguf.GGUFValueType.ARRAY:
            raise ValueError(f"its header has an array of {count} values of the type {kind.name}")
        if kind == gguf.GGUFValueType.STRING:
            self._arrays[orig_offs], end = self._strings(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            self._arrays[orig_offs], end = numbers.tolist(), start + numbers.nbytes
        return end - orig_offs, [np.array([orig_offs])], [0], [gguf.GGUFValueType.ARRAY]

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        """The strings, and where they end."""
        self._check_room(offset, count * _LENGTH.size)
        data, strings = self.data.data[:_MOST_HEADER_BYTES], []
        for _ in range(count):
            start = offset + _LENGTH.size
            if start > len(data) or (offset := start + _LENGTH.unpack_from(data, offset)[0]) > len(data):
                raise ValueError(f"it has {len(self.data)} bytes, and the text at byte {start} runs past them")
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        sizes = field.parts[3]
        if not 1 <= len(sizes) <= 4 or not sizes.all():
            raise ValueError(f"the tensor {field.name[:80]!r} has the impossible shape {sizes[:5].tolist()}")
        return field

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.data_offset = end = int(start_offs)
        for field in sorted(fields, key=lambda field: int(field.parts[5][0])):
            _, _, _, sizes, number, offset = (part.tolist() for part in field.parts)
            kind = self._tensor_type(field.name, number[0])
            block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if sizes[0] % block_weights or field.name in self.table:
                raise ValueError(
                    f"the tensor {field.name} is there twice, or its rows are not whole {kind.name} blocks"
                )
            # Tensors follow one another, so a gap or an overlap shows a wrong offset, shape or type.
            start = self.data_offset + offset[0]
            if start != end + -end % int(self.alignment):
                raise ValueError(f"the tensor {field.name} does not start where the one before it ends")
            end = start + math.prod(sizes) // block_weights * block_bytes
            self.table[field.name] = (kind.name, tuple(sizes[::-1]), start, end - start)
        if fields and end > len(self.data):
            raise ValueError(f"it has {len(self.data)} bytes, and its header describes {end}")

    def _tensor_type(self, name: str, number: int) -> gguf.GGMLQuantizationType:
        if number not in gguf.GGML_QUANT_SIZES:
            raise InputError(
                f"{name} in {self._path} has the unknown tensor type {number}; "
                "choose another quantisation, such as Q4_K_M or Q8_0"
            )
        return gguf.GGMLQuantizationType(number)
