"""Which of a row's columns make its prompt, and which act as options."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from unspool.errors import InputError
from unspool.options import Options
from unspool.tables import cell_text

_PLACE = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")
_DECIMAL = re.compile(r"[+-]?(\d*[.,]\d+|\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_FRACTIONAL_OPTIONS = {name for name, default in vars(Options()).items() if isinstance(default, float)}
_TEXT_OPTIONS = ("prefix", "suffix", "negative_prompt", "regex", "grammar", "system", "cache_salt")


@dataclass(frozen=True)
class Columns:
    column: str | None = None
    template: str | None = None
    options: tuple[str, ...] = ()
    """The columns that act as the option of their name."""

    def __post_init__(self) -> None:
        if self.column is not None and self.template is not None:
            raise InputError("--column and --template both say where the prompt is; give one")
        if self.template is not None and len(self.pieces) == 1:
            raise InputError("--template names no column, so every prompt would be the same; write one as {name}")
        if not all(map(str.strip, self.wanted)):
            raise InputError("a column's name cannot be empty; in --template, {{ and }} are plain braces")

    @cached_property
    def pieces(self) -> list[str]:
        """The template's own text and the columns' names, in turns."""
        pieces = [""]
        for index, part in enumerate(_PLACE.split(self.template or "")):
            if index % 2 and part not in ("{{", "}}"):
                pieces += [part[1:-1], ""]
            else:
                pieces[-1] += part[0] if index % 2 else part
        return pieces

    @cached_property
    def wanted(self) -> list[str]:
        """The columns that make the prompt."""
        return self.pieces[1::2] or [self.column or "prompt"]

    @property
    def takes_messages(self) -> bool:
        return self.column is None and self.template is None

    def uses(self, name: str) -> bool:
        return plain_name(name) in map(plain_name, self.wanted)

    def may_be_option(self, field: str) -> bool:
        """For JSON rows. In a file that was not written for us, a plain word such as `system` is likely to be data."""
        is_ours = self.template is None and self.wanted == ["prompt"]
        return not self.uses(field) and (is_ours or "_" in field or field in self.options)

    def are_in(self, header: Iterable[Any], *, exactly: bool = False) -> bool:
        spelling = str.strip if exactly else plain_name
        names = {spelling(cell_text(cell)) for cell in header}
        return names.issuperset(map(spelling, self.wanted)) or (self.takes_messages and "messages" in names)

    def refusal(self, name: str, header: Iterable[Any]) -> InputError:
        names = [text for cell in header if (text := cell_text(cell).strip())]
        absent = [
            column for column in (*self.wanted, *self.options) if plain_name(column) not in map(plain_name, names)
        ]
        shown = ", ".join(repr(text[:40]) for text in names[:50]) or "none"
        advice = "--column or --template chooses" if self.template is None else "in --template, {{ is a plain brace"
        return InputError(
            f"{name} has no column named {(absent or self.wanted)[0]!r}; its columns are {shown} ({advice})"
        )

    def field_names(self, header: list[Any], name: str) -> list[str]:
        """A name that we look for is recognised in any case and spacing. Other names stay as they are."""
        ours = {plain_name(field): field for field in ("id", "custom_id", "messages", *self.wanted, *self.options)}
        if self.template is not None:
            ours["id"] = "id"  # However the template spells it, the column still gives each result its id.
        written = [cell_text(cell).strip() for cell in header]
        names = [ours.get(plain_name(text), text) for text in written]
        if not set(names).issuperset(self.options):
            raise self.refusal(name, header)
        if repeated := [field for field in (*self.wanted, *self.options) if names.count(field) > 1]:
            raise InputError(f"{name} has more than one column named {repeated[0]!r}")
        while not names[-1]:
            names.pop()
        return distinct(names)

    def fields(self, names: list[str], cells: list[Any]) -> dict[str, Any]:
        """A table's row as a JSON row would be, but without its empty cells."""
        fields = ((name, self._value(name, cell)) for name, cell in zip(names, cells, strict=False) if name)
        return {name: value for name, value in fields if value is not None}

    def fill(self, fields: Mapping[str, Any]) -> list[str]:
        """The template's pieces, with a cell's text in place of each name. It is never read as a template again."""
        cells = {plain_name(name): value for name, value in fields.items()}
        pieces = self.pieces.copy()
        pieces[1::2] = [cell_text(fields.get(name, cells.get(plain_name(name)))) for name in pieces[1::2]]
        return pieces

    def _value(self, name: str, cell: Any) -> Any:
        text = cell_text(cell)
        if name == "stop" and name in self.options and text and not text.lstrip().startswith("["):
            return text
        if not text.strip():
            return None
        if name in self.wanted:
            return cell if isinstance(cell, list) else text
        if name in self.options or (name == "messages" and self.takes_messages and text.lstrip().startswith("[")):
            return text if name in _TEXT_OPTIONS else _option_value(name, text.strip())
        if not isinstance(cell, str | int | float):
            return json.loads(json.dumps(cell, default=cell_text))
        return cell.strip() if name in ("id", "custom_id") and isinstance(cell, str) else cell


@lru_cache(1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).casefold().strip().strip('"').strip())


def distinct(names: Iterable[str]) -> list[str]:
    """A name that is taken gets a number: the second `label` is `label_2`."""
    result: dict[str | int, str] = {}
    for name in names:
        free, count = name, 1
        while name and free.casefold() in result:
            count += 1
            free = f"{name}_{count}"
        result[free.casefold() or len(result)] = free
    return list(result.values())


def _option_value(name: str, text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if name not in _FRACTIONAL_OPTIONS and _THOUSANDS.fullmatch(text):
        return text  # One, or a thousand? The option refuses it, and names it.
    if re.fullmatch(r"[+-]?\d{1,30}", text):
        return int(text)  # A seed may have more digits than a float holds.
    if _DECIMAL.fullmatch(text):
        return float(text.replace(",", "."))
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
