"""A job's input file, which can be read any number of times in bounded memory."""

import codecs
import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, cast

from unspool.batch.json_rows import BLOCK, read_json_rows
from unspool.batch.rows import Row
from unspool.batch.table import read_table
from unspool.errors import InputError, warn
from unspool.files import WESTERN, encoding_of, naming

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_OTHER_FILES = {b"PK\x03\x04": "a zip archive or workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"PAR1\x15": "Parquet"}
_GARBLED = re.compile("[\x80-\xff]{4}")
"""Western text has single accents. Whole words of them are another script, read in the wrong encoding."""
UNDECODED = re.compile("[\udc80-\udcff]")
"""What the error handler "surrogateescape" puts in place of bytes that it cannot read."""


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str
    format: str
    encoding: str
    column: str

    def rows(self) -> Iterator[Row]:
        if self.format == "jsonl":
            return read_json_rows(self._lines, self.column, self.name)
        if self.format == "csv":
            return read_table(self._lines(), self.column, self.name)
        lines = ((line, text.removesuffix("\n")) for line, text in enumerate(self._lines(), 1) if text.strip())
        return (Row(number, line, number, text) for number, (line, text) in enumerate(lines, 1))

    def _lines(self, longest: int = -1) -> Iterator[str]:
        """A line of more than `longest` characters comes in pieces."""
        with _open_bytes(self.path, self.name) as file:
            text, starts_line = io.TextIOWrapper(file, self.encoding, "surrogateescape"), True
            try:
                while piece := text.readline(longest):
                    # Files that were joined have a mark at each start, and DOS ends a file with Ctrl-Z.
                    yield (piece.lstrip("\ufeff") if starts_line else piece).removesuffix("\x1a")
                    starts_line = piece.endswith("\n")
            except UnicodeError as error:
                raise InputError(f"{self.name} is not valid {self.encoding}: {error}") from error


@contextmanager
def open_source(
    path: Path, format: str | None = None, encoding: str | None = None, column: str = "prompt"
) -> Iterator[InputFile]:
    """`-` is standard input. It is copied to a temporary file, as is any pipe, since a job reads its input again."""
    name = "standard input" if str(path) == "-" else str(path)
    format = format or _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    with ExitStack() as stack:
        if str(path) == "-" or not path.is_file():
            pipe = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unspool-")), "input")
            with naming(path), path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        is_named = encoding is not None
        if encoding is None:
            with _open_bytes(path, name) as file:
                encoding = encoding_of(file)
        try:
            "".encode(codecs.lookup(encoding).name)  # The second step refuses codecs that are not for text.
        except LookupError:
            raise InputError(f"unknown encoding {encoding!r}") from None
        source = InputFile(path.absolute(), name, format or "lines", encoding, column)
        if not is_named:
            _check_is_text(source)
        yield source if format else _guess_format(source)


def _check_is_text(source: InputFile) -> None:
    """Refuse a file whose rows would be answered as nonsense."""
    with _open_bytes(source.path, source.name) as file:
        head = file.read(4096)
    for mark, kind in _OTHER_FILES.items():
        if head.startswith(mark):
            raise InputError(f"{source.name} is {kind}; save it as CSV, JSONL or plain text")
    if head.decode(source.encoding, "replace").count("\0") > len(head) / 100:
        raise InputError(f"{source.name} is not a text file; give CSV, JSONL or plain lines")
    if source.encoding == WESTERN:
        if any(map(_GARBLED.search, source._lines(BLOCK))):
            raise InputError(f"{source.name} is not UTF-8; name its encoding, as in --encoding cp1251")
        warn(f"{source.name} is not UTF-8, so it is read as cp1252; --encoding names another")


def _guess_format(source: InputFile) -> InputFile:
    """Without a telling suffix, a file is plain lines unless it starts like JSON or with the header of a table."""
    first = next((line.removesuffix("\n") for line in source._lines(BLOCK) if line.strip()), "")
    if re.match(r'\s*(\{\s*"|\[\s*\{|[\[{]\s*$)', first):
        return replace(source, format="jsonl")
    cells = [cell.strip(' "').lower() for cell in re.split(r"[,;\t|]", first)]
    is_header = source.column.lower() in cells and not any(cell.count(" ") > 2 for cell in cells)
    return replace(source, format="csv") if is_header else source


@contextmanager
def _open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(IO[bytes], unpacked)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}") from error
