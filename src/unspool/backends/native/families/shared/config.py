"""Typed reading of a config's values, refusing by name what cannot be used."""

from collections.abc import Collection, Mapping
from typing import Any


class UnsupportedError(Exception):
    """The checkpoint needs something that the native back end lacks; the message names it."""


class Config:
    """A config, or one of its sections. A null counts as absent, unless a method says otherwise."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, prefix: str = "") -> None:
        self.values = values
        self.defaults = defaults or {}
        self.prefix = prefix

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refuse(key, "it must be an object")
        return Config(values, prefix=f"{self.prefix}{key}.")

    def overriding(self, **values: Any) -> "Config":
        """For a family that is built as another, whose class in transformers does not read these keys."""
        return Config({**self.values, **values}, self.defaults, self.prefix)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.values, defaults, self.prefix)

    def either(self, *keys: str) -> str:
        """The first of a key's spellings that is there, or else the last."""
        return next((key for key in keys if self.values.get(key) is not None), keys[-1])

    def refuse(self, key: str, why: str) -> UnsupportedError:
        value = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return UnsupportedError(f"{self.prefix}{key} {value}, but {why}")

    def refuse_if_set(self, key: str, why: str) -> None:
        if self.get(key):
            raise self.refuse(key, why)

    def is_null(self, key: str) -> bool:
        return key in self.values and self.values[key] is None

    def refuse_null(self, key: str) -> None:
        """For a key whose default would be a guess: if it were wrong, no tensor's shape would show that."""
        if self.is_null(key):
            raise self.refuse(key, "it must have a value or be left out")

    def get(self, key: str, fallback: Any = None) -> Any:
        """The value, or else the family's default, or else `fallback`."""
        choices = (self.values.get(key), self.defaults.get(key), fallback)
        return next((value for value in choices if value is not None), None)

    def count(self, key: str, fallback: int | None = None, *, least: int = 1, most: int = 2**20) -> int:
        value = self.get(key, fallback)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"it must be an integer from {least} to {most}")
        return value

    def number(self, key: str, fallback: float | None = None) -> float:
        value = self.get(key, fallback)
        if not is_positive(value):
            raise self.refuse(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str, fallback: bool = False) -> bool:
        """A null is false, as it is in Python."""
        value = self.values.get(key, self.defaults.get(key, fallback))
        if value not in (True, False, None):
            raise self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], fallback: str | None = None) -> str:
        value = self.get(key, fallback)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, f"only these are implemented: {', '.join(choices)}")
        return value

    def indices(self, key: str, fallback: Collection[int] = ()) -> list[int]:
        values = self.get(key, list(fallback))
        if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
            raise self.refuse(key, "it must be a list of integers")
        return values


def is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30
