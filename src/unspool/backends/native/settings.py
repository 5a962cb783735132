"""Typed reading of a config's values, refusing by name what cannot be used."""

from collections.abc import Mapping
from typing import Any


class UnsupportedError(Exception):
    """The checkpoint needs something that the native back end lacks; the message names it."""


class Settings:
    """A config, or one of its sections. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self._prefix = prefix

    def refuse(self, key: str, why: str) -> UnsupportedError:
        value = f"is {self.values[key]!r:.80}" if key in self.values else "is missing"
        return UnsupportedError(f"{self._prefix}{key} {value}, but {why}")

    def refuse_nulls(self, *keys: str) -> None:
        """For keys whose default would be a guess, which no tensor's shape could contradict."""
        for key in keys:
            if key in self.values and self.values[key] is None:
                raise self.refuse(key, "it must have a value or be left out")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**30) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"it must be an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.refuse(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False, None):
            raise self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, choices: Mapping[str, Any] | tuple[str, ...], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, f"only these are implemented: {', '.join(choices)}")
        return value
