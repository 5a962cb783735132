"""A request's further model inputs: a private copy, and a key for their content."""

import copy
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from unspool.backends.adapters.arrays import is_tensor, raw_bytes
from unspool.errors import InputError


def private_copy(value: Any) -> Any:
    """The request runs later and on another thread, so the caller's arrays may have changed by then."""
    if isinstance(value, Mapping):
        return {key: private_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(private_copy, value))
    try:
        return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)
    except Exception as error:
        raise InputError(f"context holds a {type(value).__name__}, which cannot be copied: {error}") from error


def content_key(value: Any) -> bytes | None:
    """Equal only for equal content; None for an object whose content cannot be read."""
    digest = hashlib.blake2b(digest_size=24)
    return digest.digest() if _hash_into(value, digest) else None


def salted(key: bytes | None, salt: str | None) -> bytes | None:
    """A context's key under a request's `cache_salt`. It is longer than any key without one, so it equals none."""
    if key is None or salt is None:
        return key
    return hashlib.blake2b(ascii((key, salt)).encode()).digest() + key


def _hash_into(value: Any, digest: "hashlib.blake2b") -> bool:
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        digest.update(f"class {id(type(value))};".encode())
        value = vars(value)
    if isinstance(value, Mapping):
        digest.update(b"mapping")
        value = sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, list | tuple):
        digest.update(f"{type(value).__name__} {len(value)};".encode())
        return all(_hash_into(item, digest) for item in value)
    if is_tensor(value):
        digest.update(f"{value.dtype} {tuple(value.shape)};".encode())
        value = raw_bytes(value).cpu().numpy()
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape};".encode() + value.tobytes())
        return True
    if value is None or isinstance(value, bool | int | float | str | bytes):
        digest.update(f"{value!r};".encode())
        return True
    return False
