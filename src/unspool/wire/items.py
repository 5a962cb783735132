"""Reads the objects inside a body, such as messages and their parts. Keys that nobody asks for are passed over."""

from collections.abc import Iterable
from typing import Any, TypeVar

from unspool.wire.failures import WireError

Json = dict[str, Any]
T = TypeVar("T")
_KINDS: dict[type, str] = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class Item:
    """A JSON object that knows its place, so that a refusal can name it."""

    def __init__(self, fields: Any, where: str) -> None:
        if not isinstance(fields, dict):
            raise WireError(f"{where} must be an object", param=where)
        self.fields: Json = fields
        self.where = where

    def need(self, name: str, kind: type[T]) -> T:
        value = self.fields.get(name)
        if not isinstance(value, kind):
            raise self.wrong(name, f"must be {_KINDS[kind]}")
        return value

    def get(self, name: str, kind: type[T]) -> T | None:
        return None if self.fields.get(name) is None else self.need(name, kind)

    def one_of(self, name: str, choices: Iterable[str], default: str | None = None) -> str:
        value, allowed = self.fields.get(name) or default, list(choices)
        if not isinstance(value, str) or value not in allowed:
            given = f"; {value[:80]} is not supported" if isinstance(value, str) else ""
            raise self.wrong(name, f"must be one of {', '.join(allowed)}{given}")
        return value

    def child(self, name: str) -> "Item":
        return Item(self.fields.get(name), f"{self.where}.{name}")

    def children(self, name: str) -> list["Item"]:
        return items_of(self.get(name, list) or [], f"{self.where}.{name}")

    def parts(self, name: str, text_type: str = "text") -> list["Item"]:
        """Content, in which a string stands for one part of text."""
        content = self.fields.get(name)
        if isinstance(content, str):
            return [Item({"type": text_type, "text": content}, f"{self.where}.{name}")]
        if not isinstance(content, list):
            raise self.wrong(name, "must be a string or a list of parts")
        return self.children(name)

    def only(self, *names: str) -> Json:
        return {name: self.fields[name] for name in names if self.fields.get(name) is not None}

    def wrong(self, name: str, complaint: str) -> WireError:
        return WireError(f"{self.where}.{name} {complaint}", param=f"{self.where}.{name}", code="invalid_value")


def items_of(values: list[Any], where: str) -> list[Item]:
    return [Item(value, f"{where}[{position}]") for position, value in enumerate(values)]
