"""Sets of strings and of numbers: which JSON texts belong, and the shortest way to end one that has begun."""

import json
import math
import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from unspool.constraints.patterns import characters
from unspool.constraints.patterns.automaton import Automaton, split_unfinished
from unspool.constraints.patterns.tree import JSON_ESCAPES, Condition

MAX_NUMBER_CHARACTERS = 400

_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?")
_NUMBER_START = re.compile(rb"(-?)(\d*)(\.?)(\d*)")
_STRING_BODY = re.compile(rb"(?:[^\\]++|\\u[0-9a-f]{4}|\\[^u])*+")


def to_text(value: Any) -> bytes:
    """A scalar as the grammar spells it."""
    return (f'"{value.translate(JSON_ESCAPES)}"' if isinstance(value, str) else json.dumps(value)).encode()


@dataclass(frozen=True)
class Strings:
    least: int
    most: int | None
    conditions: tuple[Condition, ...]
    excluded: frozenset[str]
    automaton: Automaton = field(compare=False)

    @property
    def unbounded(self) -> bool:
        return self.most is None and not (self.least or self.conditions or self.excluded)

    def accepts(self, text: bytes) -> bool:
        if text[:1] != b'"' or self.unbounded:
            return text[:1] == b'"'
        value = json.loads(text)
        fits = self.least <= len(value) and (self.most is None or len(value) <= self.most)
        return fits and value not in self.excluded and self.automaton.run(value).accepts

    def ending(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        if begun[:1] not in b'"':
            return None
        whole = _STRING_BODY.match(begun, 1)
        body, escape = (whole[0], begun[whole.end() :]) if whole else (b"", b"")
        written, tail, first = split_unfinished(body)
        if escape:
            first = characters.union((c, c) for c, spelt in JSON_ESCAPES.items() if spelt.encode().startswith(escape))
        value = json.loads(f'"{written}"') if "\\" in written else written
        taken = self.excluded.union(word for word in avoid if isinstance(word, str)) if avoid else self.excluded
        if (rest := self.automaton.ending(value, self.least, self.most, taken, first)) is None:
            return None
        return to_text(rest)[bool(begun) + len(tail) + len(escape) :]


@dataclass(frozen=True)
class Numbers:
    """A number must pass twice: as the decimal that is written, and as the float that a reader makes of it."""

    low: tuple[float, bool] | None = None
    high: tuple[float, bool] | None = None
    """Each bound, and whether it is excluded."""
    integer: bool | None = None
    """False allows only numbers with a fraction."""
    multiples: tuple[float, ...] = ()
    non_multiples: tuple[float, ...] = ()
    excluded: frozenset[float] = frozenset()
    decimal_multiples: tuple[float, ...] = ()
    """These need divide only the decimal."""

    @cached_property
    def unbounded(self) -> bool:
        return self.low is None and self.high is None and self.step is None

    @cached_property
    def step(self) -> Fraction | None:
        """The least common multiple of all multiples."""
        step = None
        for multiple in map(exact, self.multiples + self.decimal_multiples):
            step = multiple if step is None else _common_multiple(step, multiple)
        return step

    def accepts(self, text: bytes) -> bool:
        if len(text) > MAX_NUMBER_CHARACTERS or not (parts := _NUMBER.fullmatch(text)):
            return False
        if (parts.lastindex and self.integer) or not math.isfinite(float(text)):
            return False
        value = float(text) if parts.lastindex else int(text)
        if value in self.excluded or (self.integer is False and value == int(value)):
            return False
        if self.unbounded and not self.non_multiples:
            return True
        written = Fraction(text.decode())
        if (value == 0 and text[:1] == b"-") or (self.step and written % self.step):
            return False
        for bound, side in (self.low, 1), (self.high, -1):
            for number, edge in ((value, bound[0]), (written, exact(bound[0]))) if bound else ():
                if number * side < edge * side or (number == edge and bound and bound[1]):
                    return False
        return all(all(_divides(m, value, written)) for m in self.multiples) and not any(
            any(_divides(m, value, written)) for m in self.non_multiples
        )

    def ending(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        def fits(text: bytes) -> bool:
            return self.accepts(text) and not (avoid and json.loads(text) in avoid)

        if fits(begun):
            return b""
        if not (parts := _NUMBER_START.fullmatch(begun)):
            return next((digit for digit in (b"%d" % n for n in range(10)) if fits(begun + digit)), None)
        sign, whole, point, fraction = (part.decode() for part in parts.groups())
        best = None
        for mark in ("", "-") if not begun else (sign,):
            for size, texts in self._tiers(mark, whole, bool(point), fraction, 100 + len(avoid)):
                if best is None or size < len(best):
                    best = next((text for text in texts if fits(text)), best)
                if best is not None and len(best) <= len(begun) + 1:
                    return best[len(begun) :]
        return None if best is None else best[len(begun) :]

    def _tiers(
        self, sign: str, whole: str, point: bool, fraction: str, tries: int
    ) -> Iterator[tuple[int, Iterator[bytes]]]:
        """For each count of digits before and after the point: the text's length, and the first numbers in range."""
        near, far = (self.high, self.low) if sign else (self.low, self.high)
        floor = max(Fraction(0), exact(near[0]) * (-1 if sign else 1)) if near else Fraction(0)
        ceiling = exact(far[0]) * (-1 if sign else 1) if far else None
        decimals = [0] if self.integer and not point else range(max(len(fraction), point), self._decimals(fraction))
        tiers_left = 3 + len(str(math.ceil(self.step or 1))) + len(str(tries))
        for more in range(1) if point or whole == "0" else range(not whole, 310):
            start = Fraction(f"{whole}.{fraction}0") * 10**more if whole else Fraction(10 ** (more - 1) * (more > 1))
            stop = start + Fraction(10**more, 10 ** len(fraction)) if whole else Fraction(10**more)
            if (ceiling is not None and start > ceiling) or not tiers_left:
                return
            if stop <= floor:
                continue
            tiers_left -= 1
            for places in decimals:
                unit = Fraction(1, 10**places)
                step = _common_multiple(unit, self.step) if self.step else unit
                first, last = math.ceil(max(start, floor) / step), math.ceil(stop / step) - 1
                last = min(last, first + tries, last if ceiling is None else math.floor(ceiling / step))
                stride = int(step / unit)
                size = len(sign) + len(whole) + more + places + bool(places)
                yield size, (_decimal(sign, count * stride, places) for count in range(first, last + 1))

    def _decimals(self, fraction: str) -> int:
        """More places than any bound or multiple has would find nothing new."""
        numbers = [bound[0] for bound in (self.low, self.high) if bound] + [*self.multiples, *self.non_multiples]
        numbers += self.decimal_multiples
        places = max((len(str(exact(number).denominator)) for number in numbers), default=0)
        return max(len(fraction), places) + 3


def exact(number: float) -> Fraction:
    """The decimal that the schema's author wrote."""
    return Fraction(repr(number))


def _divides(multiple: float, value: float, written: Fraction) -> tuple[bool, bool]:
    """In exact arithmetic, and in the floating point of the jsonschema package, where 19.99 / 0.01 is not whole."""
    rounded = float(value / multiple).is_integer() if isinstance(multiple, float) else value % multiple == 0
    return written % exact(multiple) == 0, rounded


def _common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))


def _decimal(sign: str, units: int, places: int) -> bytes:
    digits = str(units).rjust(places + 1, "0")
    return (f"{sign}{digits[:-places]}.{digits[-places:]}" if places else sign + digits).encode()
