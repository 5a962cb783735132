"""Small results that are slow to derive from a model's files, kept so that later starts are quick."""

import contextlib
import ctypes
import hashlib
import json
import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

from unspool.files import replacing

VERSION = 5
"""Raise it whenever the same files would give another entry."""


def cache_folder() -> Path:
    """Where unspool keeps what it can rebuild."""
    if chosen := os.environ.get("UNSPOOL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unspool"


def file_stamp(path: Path) -> list[int]:
    """The change time catches a file that was replaced at the same size and modification time."""
    status = path.stat()
    changed = status.st_ctime_ns
    if sys.platform == "win32":  # There, st_ctime is the time of creation.
        import msvcrt

        basic_info = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, whose class is 0 and whose fourth field is ChangeTime.
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, basic_info, ctypes.sizeof(basic_info))
        changed = basic_info[3]
    return [status.st_size, status.st_mtime_ns, changed]


class CacheEntry:
    """Text about the file or folder `subject`, which holds for as long as `stamp` stays the same.

    On disk, the text follows a line of JSON with the subject, the stamp and a checksum.
    """

    def __init__(self, topic: str, subject: Path, stamp: object = None) -> None:
        self._subject, self._stamp = str(subject), ascii((VERSION, stamp))
        self._path = cache_folder() / "notes" / hashlib.sha256(ascii((topic, self._subject)).encode()).hexdigest()[:32]

    def get(self, derive: Callable[[], str]) -> str:
        """The cached text, or else what `derive` gives, which is then cached."""
        text = self.read()
        if text is None:
            text = derive()
            self.write(text)
        return text

    def read(self) -> str | None:
        """None if the entry is missing, stale or damaged."""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            label, text = file.readline(), file.read()
            if label == self._label(text):
                return text.decode()
        return None

    def write(self, text: str) -> None:
        data = text.encode()
        with contextlib.suppress(OSError):  # A read-only cache only costs start-up time.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            _prune(self._path.parent)
            with replacing(self._path) as file:
                file.write(self._label(data) + data)

    def _label(self, data: bytes) -> bytes:
        return json.dumps([self._subject, self._stamp, zlib.crc32(data)]).encode() + b"\n"


def _prune(folder: Path) -> None:
    """Delete the entries about what is gone."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            with path.open("rb") as file:
                subject = Path(json.loads(file.readline())[0])
            if not subject.exists():
                path.unlink()
