"""A job's input file as rows: a table, JSON, or plain lines."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from unspool.batch.columns import Columns, plain_name
from unspool.batch.rows import Row, row_from_fields
from unspool.errors import InputError, first_line
from unspool.files import naming
from unspool.tables import DataFile, Formula, Record, cell_text, width_of

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_NO_ROW = re.compile(r"\s*($|//|#|```)")
_ID = re.compile(r'"(?:custom_)?id"\s*:\s*("[^"\\\x00-\x1f]*"|-?[1-9]\d{0,29}(?=\s*[,}]))')
_PIECE = 2**16


@dataclass(frozen=True)
class InputFile:
    file: DataFile
    columns: Columns
    format: str
    """csv for any table, jsonl or lines."""
    header: Record | None = None
    copies_data: bool = True
    """Whether rows carry the fields that the model does not see. A table as output takes them from the file."""

    def rows(self) -> Iterator[Row]:
        names = self.header and self.columns.field_names(self.header.cells, self.file.name)
        for number, (line, given) in enumerate(self.entries(), 1):
            if isinstance(given, _Broken):
                row_id = json.loads(match[1]) if (match := _ID.search(given)) else number
                yield Row(number, line, row_id, str(given), fault=f"not valid JSON ({given.reason})")
                continue
            fields = self.columns.fields(names, given) if names else given
            row = row_from_fields(number, line, fields, self.columns, is_table=bool(names))
            if names and (fault := self._fault_of_cells(names, given)):
                row = replace(row, fault=fault)
            yield row if self.copies_data else replace(row, extra={})

    def _fault_of_cells(self, names: list[str], cells: list[Any]) -> str | None:
        if self.file.kind == "text" and any(map(str.strip, cells[len(names) :])):
            return f"the row has more cells than the header has names; quote text that holds {self.file.separator!r}"
        for name, cell in zip(names, cells, strict=False):
            if isinstance(cell, Formula) and (self.columns.uses(name) or name in self.columns.options):
                return f"the formula in {name!r} was never computed; open the workbook in a spreadsheet and save it"
        return None

    def entries(self) -> Iterator[tuple[int, Any]]:
        """Each row's line, with its cells, its JSON value or its text."""
        if self.header is not None:
            start, header = self.header
            is_pasted = self.file.kind != "parquet" and len(header) > 1  # Joined files repeat their header.
            return (row for row in self.file.records() if row.line > start and not (is_pasted and row.cells == header))
        if self.format == "jsonl":
            return _json_entries(self.file, self.columns)
        lines = self.file.lines() if self.format == "lines" else ()  # A table without a header is empty.
        return ((line, text.removesuffix("\n")) for line, text in enumerate(lines, 1) if text.strip())


@contextmanager
def open_source(
    path: Path, format: str | None = None, encoding: str | None = None, columns: Columns | None = None, sheet: str = ""
) -> Iterator[InputFile]:
    """`-` is standard input. It is copied to a temporary file, as is any pipe, since a job reads its input again."""
    name, columns = "standard input" if str(path) == "-" else str(path), columns or Columns()
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with ExitStack() as stack:
        if str(path) == "-" or not path.is_file():
            pipe = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unspool-")), "input")
            with naming(path), path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        file = DataFile.open(path.absolute(), name, encoding)
        if file.kind == "text" and suffix in (".xlsx", ".parquet") and format is None:
            raise InputError(f"{name} is no {suffix} file, or only a Git LFS pointer; --format reads it as text")
        if sheet and file.kind != "xlsx":
            raise InputError(f"--sheet is for workbooks, and {name} is none")
        format = "csv" if file.kind != "text" else format or _FORMATS.get(suffix) or _guess_format(file, columns)
        if format == "lines" and columns != Columns():
            raise InputError("plain lines have no columns for --column, --template or --option-column")
        yield _find_table(file, columns, sheet) if format == "csv" else InputFile(file, columns, format)


def _guess_format(file: DataFile, columns: Columns) -> str:
    """A file is plain lines unless it starts like JSON or with a header, or a flag names a column."""
    first = next((line for line in file.lines(_PIECE) if line.strip()), "")
    if re.match(r'\s*(\{\s*"|\[\s*\{|[\[{]\s*$)', first):
        return "jsonl"
    cells = [plain_name(cell) for cell in re.split(r"[,;\t|]", first)]
    is_header = "prompt" in cells and not any(cell.count("_") > 2 for cell in cells)
    return "csv" if is_header or columns != Columns() else "lines"


def _find_table(file: DataFile, columns: Columns, sheet: str) -> InputFile:
    readings = file.readings()
    if file.kind == "text":  # A less regular separator counts only if it cuts the very first row into the columns.
        firsts = {other: row.cells for other in readings[1:] for row in other.head()[:1]}
        readings[1:] = [other for other, cells in firsts.items() if len(cells) > 1 and columns.are_in(cells)]
    sheets = [reading.sheet for reading in readings]
    if sheet and sheet not in sheets:
        raise InputError(f"{file.name} has no visible sheet named {sheet!r}, only {', '.join(map(repr, sheets))}")
    readings = [reading for reading in readings if sheet in ("", reading.sheet)]
    heads = {reading: head for reading in readings if (head := reading.head())}
    if not heads and file.kind == "text":
        return InputFile(file, columns, "csv")
    found = {reading: header for reading, head in heads.items() if (header := _find_header(head, columns))}
    if not found:
        records = [record for head in heads.values() for record in head]
        if late := next((record.line for record in records if columns.are_in(record.cells)), None):
            refusal = columns.refusal(file.name, records[0].cells)
            raise InputError(f"{refusal}; if line {late} is the header, remove the rows above it")
        tops = (record.cells for head in heads.values() for record in head[:5])
        raise columns.refusal(file.name, max(tops, key=_filled, default=[]))
    filled = [reading for reading, header in found.items() if header != heads[reading][-1]]
    if file.kind == "xlsx" and len(filled) > 1:
        names = ", ".join(repr(reading.sheet) for reading in filled)
        raise InputError(f"{file.name} has the columns on the sheets {names}; choose one with --sheet")
    file = (filled or list(found))[0]
    header = found[file]
    if file.kind == "text":
        # With one column, nothing marks the separator, and a comma in a prompt is just a comma.
        separator = file.separator if len(header.cells) > 1 else ""
        file = replace(file, separator=separator, spaced=any(cell.startswith(" ") for cell in header.cells[1:]))
        header = next((record for record in file.records() if record.line >= header.line), header)
    return InputFile(file, columns, "csv", header)


def _find_header(head: list[Record], columns: Columns) -> Record | None:
    """The first record that names the wanted columns, if only titles stand above it. Any other is a row of data."""
    for at, (line, cells) in enumerate(head):
        below = head[at + 1 : at + 2]
        is_title = width_of(cells) == 1 and any(width_of(row.cells) > 1 and columns.are_in(row.cells) for row in below)
        if is_title and len(cells) == 1:  # Or it heads a list whose first row is like "Prompt, polite service".
            is_title = all(len(row.cells) > 1 for row in head[at + 1 :]) and not str(below[0].cells[1]).startswith(" ")
        if is_title or not columns.are_in(cells):
            continue
        # A title is narrower than the table, and a row that names groups of columns is mostly empty.
        if all(width_of(row.cells) < width_of(cells) or 2 * _filled(row.cells) < _filled(cells) for row in head[:at]):
            return head[at]
        # Notes as wide as the table are set off by an empty row.
        is_set_off = line > head[at - 1].line + 1 + "".join(map(cell_text, head[at - 1].cells)).count("\n")
        is_named = width_of(cells) == 1 or columns.are_in(cells, exactly=True)
        if is_set_off and is_named and all(row.line == line + 1 for row in below):
            return head[at]
    return None


def _filled(cells: list[Any]) -> int:
    return sum(bool(cell_text(cell).strip()) for cell in cells)


class _Broken(str):
    """A line that is not JSON."""

    reason: str


def _json_entries(file: DataFile, columns: Columns) -> Iterator[tuple[int, Any]]:
    first, *more = [text.strip() for _, text in islice(_json_pieces(file, _PIECE), 2)] or [""]
    # A row of JSON Lines may be a list too: of token ids, or of messages.
    is_chat = re.match(r'\[\s*\{\s*"(role|content)"', first) and not columns.are_in(re.findall(r'"([^"]*)"\s*:', first))
    is_row = is_chat or re.match(r"\[\s*\d", first) or (more and first.endswith("]") and len(first) < _PIECE - 1)
    if first == "{" or (first.startswith("[") and not is_row):
        yield from _json_document(file, "" if first == "{" else "item")
        return
    for line, text in _json_pieces(file, -1):
        try:
            yield line, _DECODER.decode(text.strip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            broken = _Broken(text.strip())
            broken.reason = str(error).replace("line 1 ", "")
            yield line, broken


def _json_document(file: DataFile, prefix: str) -> Iterator[tuple[int, Any]]:
    """One array, or values that span lines. Each comes with the line on which it ends."""
    import ijson

    line = 0

    def blocks() -> Iterator[bytes]:
        nonlocal line
        held = ""
        for line, piece in _json_pieces(file, _PIECE):  # noqa: B007
            # Objects that stand in no array may have commas between them all the same.
            text = (held.replace(",", "") if piece == "{\n" and not prefix else held) + piece
            if sent := text.rstrip("], \t\n"):
                yield sent.encode(errors="surrogateescape")
            held = text[len(sent) :]
        yield re.sub(r",\s*(\]?)\s*$", r"\1", held).encode()  # The last row may have a comma too, which JSON forbids.

    try:
        for value in ijson.items(ijson.from_iter(blocks()), prefix, multiple_values=True, buf_size=8 * _PIECE):
            yield line, json.loads(json.dumps(value, default=float))  # ijson's own floats refuse the largest seeds.
    except (ijson.JSONError, ValueError, RecursionError) as error:
        raise InputError(f"{file.name}, line {line}, is not valid JSON ({first_line(error)})") from error


def _json_pieces(file: DataFile, longest: int) -> Iterator[tuple[int, str]]:
    """Leave out blank lines and comments. An array is often one line of any length, so it comes in pieces."""
    line, starts_line, skipping = 0, True, False
    for piece in file.lines(longest):
        if starts_line:
            line, skipping = line + 1, bool(_NO_ROW.match(piece))
        if not skipping:
            yield line, piece
        starts_line, skipping = piece.endswith("\n"), skipping and not piece.isspace()


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
