"""The native back end's states as bytes, for the prefix cache on disk."""

import hashlib
import platform
from pathlib import Path
from typing import Any

from unspool import _native
from unspool.backends.native.long_rope import LongRopeModel, LongRopeState
from unspool.backends.native.model import Model, describe
from unspool.backends.native.packing.checksums import checksums
from unspool.backends.native.packing.store import Packed
from unspool.backends.state_codec import StatePart


def identity(model: Model, packed: Packed, *settings: object) -> bytes:
    """All that a state's bits depend on. The packed tensors stand for the checkpoint, adapter and calibration."""
    end = max(offset + size for offset, size, _ in packed.tensors.values())  # What follows names the checkpoint's path.
    weights = _native.checksum(packed.data[:end]), sorted(packed.tensors.items())
    # Another build may lay its pages out differently, and another C library may round differently.
    # Only glibc tells its version. On macOS and Windows, the library comes with the system.
    code = checksums([Path(_native.__file__)]), platform.libc_ver()[1] or platform.version()
    return hashlib.blake2b(ascii((describe(model), model.long_rope, weights, code, settings)).encode()).digest()


class NativeCodec:
    block = _native.PART_POSITIONS

    def __init__(self, model: Any, identity: bytes) -> None:
        self._model = model
        self.identity = identity

    def parts(self, length: int) -> list[StatePart]:
        return list(map(StatePart._make, self._model.parts(length)))

    def saving(self, state: Any) -> _native.Transfer | None:
        # The state of a request with an image belongs to another back end.
        return self._model.saving(state) if isinstance(state, _native.State) else None

    def restoring(self, length: int) -> _native.Transfer:
        transfer: _native.Transfer = self._model.restoring(length)
        return transfer

    def finish(self, transfer: _native.Transfer, tokens: list[int]) -> Any:
        return transfer.finish()


class LongRopeCodec(NativeCodec):
    """The same tokens have other keys in a long sequence than in a short one, so the two share no parts."""

    _model: LongRopeModel

    def parts(self, length: int) -> list[StatePart]:
        side = int(self._model.for_length(length) is not self._model.for_length(0))
        return [StatePart(2 * group + side, *rest) for group, *rest in self._model.for_length(length).parts(length)]

    def saving(self, state: Any) -> _native.Transfer | None:
        # The beginning of a long prompt already has the long angles, which its length does not tell.
        if isinstance(state, LongRopeState) and state.model is self._model.for_length(state.length):
            return state.model.saving(state.inner)
        return None

    def restoring(self, length: int) -> _native.Transfer:
        return self._model.for_length(length).restoring(length)

    def finish(self, transfer: _native.Transfer, tokens: list[int]) -> Any:
        inner = transfer.finish()
        return None if inner is None else LongRopeState(self._model.for_length(len(tokens)), inner, list(tokens))
