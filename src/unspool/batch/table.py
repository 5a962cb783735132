"""Read CSV as spreadsheets and people save it: any common separator, and titles above the header."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from unspool.batch.rows import OPTION_FIELDS, Row, row_from_fields
from unspool.errors import InputError
from unspool.options import Options

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"
_HEADER_SEARCH_LINES = 100
_LARGEST_CELL = 2**31 - 1
_DECIMAL = re.compile(r"[+-]?(\d*[.,]\d+|\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_FRACTIONAL_OPTIONS = {name for name, default in vars(Options()).items() if isinstance(default, float)}
_TEXT_OPTIONS = ("prefix", "negative_prompt", "regex", "grammar", "system")


def read_table(lines: Iterator[str], column: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(_LARGEST_CELL)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(map(str.strip, head)):
        return
    start, separator, header = _find_header(head, column, name)
    names = [_field_name(cell, column) for cell in header]
    if repeated := {field for field in names if field and names.count(field) > 1}:
        raise InputError(f"{name} has more than one column named {min(repeated)!r}")
    spaced = any(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(chain(head[start + 1 :], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 0
    while True:
        line = start + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # Where this row ends is unknown, and so is every row after it.
            raise InputError(
                f'{name}, line {line}: a quote is left open or has text after it ({error}); in quotes, write " as ""'
            ) from error
        is_header_again = len(names) > 1 and [_field_name(cell, column) for cell in cells] == names
        if is_header_again or not any(map(str.strip, cells)):
            continue
        number += 1
        given = {field: _value(field, cell, column) for field, cell in zip(names, cells, strict=False) if field}
        if any(map(str.strip, cells[len(names) - _unnamed_at_end(names) :])):
            fault = f"the row has more cells than the header has names; quote text that holds {separator!r}"
            yield Row(number, line, given.get("id") or number, cells, fault=fault)
        else:
            yield row_from_fields(number, line, given, column)


def _unnamed_at_end(names: list[str]) -> int:
    return next(count for count, field in enumerate(reversed(names)) if field)


def _find_header(head: list[str], column: str, name: str) -> tuple[int, str, list[str]]:
    """The first line with the prompts' column, its separator, and its cells."""
    lone = None
    for start, line in enumerate(head):
        splits = [(separator, next(csv.reader([line], delimiter=separator), [])) for separator in _SEPARATORS]
        fitting = [s for s in splits if {column, "messages"} & {_field_name(cell, column) for cell in s[1]}]
        if fitting:
            separator, cells = max(fitting, key=lambda split: len(split[1]))
            if sum(bool(cell.strip()) for cell in cells) > 1:
                return start, separator, cells
            if len(cells) == 1:  # Nothing marks the separator, and a comma in a prompt is just a comma.
                return lone or (start, _NO_SEPARATOR, cells)
            lone = lone or (start, separator, cells)  # Alone among empty cells, the name may be a title.
    if lone:
        return lone
    first = next(line for line in head if line.strip()).strip()[:100]
    raise InputError(
        f"{name} has no column named {column!r} (it starts with {first!r}); "
        "name the prompts' column with --column, or pass --format lines"
    )


def _field_name(cell: str, column: str) -> str:
    """Our own names are recognised in any case and spacing; the user's stay as they are."""
    written = cell.strip().strip('"').strip()
    plain = re.sub(r"[\s-]+", "_", written.lower())
    if written.lower() == column.lower():
        return column
    return plain if plain in OPTION_FIELDS or plain in ("id", "custom_id", "messages") else written


def _value(field: str, cell: str, column: str) -> Any:
    """Options are numbers, flags or JSON; everything else stays text."""
    text = cell.strip()
    if field == "stop" and cell and not text.startswith("["):
        return cell
    if not text:
        return None
    if field == column or field in _TEXT_OPTIONS:
        return cell
    if field not in OPTION_FIELDS and field != "messages":
        return text if field in ("id", "custom_id") else cell
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if field not in _FRACTIONAL_OPTIONS and _THOUSANDS.fullmatch(text):
        return text  # One, or a thousand? The option refuses it, and names it.
    if re.fullmatch(r"[+-]?\d{1,30}", text):
        return int(text)  # A seed may have more digits than a float holds.
    if _DECIMAL.fullmatch(text):
        return float(text.replace(",", "."))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
