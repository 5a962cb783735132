"""Sets of numbers: which JSON texts belong, and the shortest completion of one that has begun."""

import json
import math
import re
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, reduce

MAX_NUMBER_CHARACTERS = 400
MAX_EXACT_INTEGER = 2**53

_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?P<fraction>\.\d+)?(?:[eE](?P<exponent>[+-]?\d{1,3}))?")
_PLAIN_START = re.compile(rb"(-?)(\d*)(\.?)(\d*)")
_EXPONENT_START = re.compile(rb"(-?\d+(?:\.\d*)?)(?:[eE]([+-]?\d*))?")
_EXPONENTS = sorted((b"%s%d" % (sign, size) for size in range(330) for sign in (b"", b"-")), key=len)


@dataclass(frozen=True)
class Numbers:
    """A number belongs only if both the decimal that is written and the float that a parser makes of it do."""

    low: tuple[float, bool] | None = None
    high: tuple[float, bool] | None = None
    """Each bound, and whether it is excluded."""
    integer: bool | None = None
    """False allows only numbers with a fraction. True allows no point, since typed readers refuse 1.0."""
    multiples: tuple[float, ...] = ()
    non_multiples: tuple[float, ...] = ()
    excluded: frozenset[float] = frozenset()
    digits_only: bool = False
    """In draft 4, a number with an exponent is no integer."""

    @cached_property
    def unbounded(self) -> bool:
        return self.low is None and self.high is None and self.step is None

    @cached_property
    def step(self) -> Fraction | None:
        """The least common multiple of all multiples."""
        return reduce(_common_multiple, map(exact, self.multiples)) if self.multiples else None

    def accepts(self, text: bytes) -> bool:
        if len(text) > MAX_NUMBER_CHARACTERS or not (parts := _NUMBER.fullmatch(text)):
            return False
        value = float(text) if parts.lastindex else int(text)
        if not math.isfinite(float(text)) or value in self.excluded:
            return False
        if self.integer and parts.lastindex:
            if self.digits_only or parts["fraction"] or b"-" in parts["exponent"] or abs(value) > MAX_EXACT_INTEGER:
                return False
        elif self.integer is False and value == int(value):
            return False
        if self.unbounded and not self.non_multiples:
            return True
        written = Fraction(text.decode())
        if self.step and (written % self.step or exact(value) % self.step):
            return False
        if self.step and parts["exponent"] and abs(written / self.step) > MAX_EXACT_INTEGER:
            return False  # Validators cannot divide such a number exactly.
        for bound, side in (self.low, 1), (self.high, -1):
            for number, edge in ((value, bound[0]), (written, exact(bound[0]))) if bound else ():
                if number * side < edge * side or (number == edge and bound and bound[1]):
                    return False
        return not any(_may_divide(multiple, value, written) for multiple in self.non_multiples)

    def completion(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        if (rest := self._plain_completion(begun, avoid)) is not None:
            return rest
        texts = (text for text in self._with_exponents(begun) if self._fits(text, avoid))
        return next((text[len(begun) :] for text in texts), None)

    def needs_exponent(self, begun: bytes) -> bool:
        """Whether the start of a number can become a member only by an exponent that is yet to be written."""
        return (bool(self.integer) or not self.unbounded) and self._plain_completion(begun, ()) is None

    def _fits(self, text: bytes, avoid: Collection[Hashable]) -> bool:
        return self.accepts(text) and not (avoid and json.loads(text) in avoid)

    def _plain_completion(self, begun: bytes, avoid: Collection[Hashable]) -> bytes | None:
        if self._fits(begun, avoid):
            return b""
        if not (parts := _PLAIN_START.fullmatch(begun)):
            return None
        sign, whole, point, fraction = (part.decode() for part in parts.groups())
        best = None
        for mark in ("", "-") if not begun else (sign,):
            for size, texts in self._tiers(mark, whole, bool(point), fraction, 100 + len(avoid)):
                if best is None or size < len(best):
                    best = next((text for text in texts if self._fits(text, avoid)), best)
                if best is not None and len(best) <= len(begun) + 1:
                    return best[len(begun) :]
        return None if best is None else best[len(begun) :]

    def _with_exponents(self, begun: bytes) -> Iterator[bytes]:
        """Numbers near the range that start with `begun` and have an exponent, the shortest first."""
        if not (parts := _EXPONENT_START.fullmatch(begun)):
            return
        low = self.low[0] if self.low else -math.inf
        high = self.high[0] if self.high else math.inf
        stem = begun if parts[2] is not None else begun + b"0" * begun.endswith(b".") + b"e"
        for rest in _EXPONENTS:
            if _NUMBER.fullmatch(text := stem + rest) and low <= float(text) <= high:
                yield text
        # A narrow range can need more digits before the exponent.
        for number in filter(math.isfinite, (low, high, (low + high) / 2)):
            yield from (text for digits in range(1, 17) if (text := b"%.*e" % (digits, number)).startswith(begun))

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
        places = max((len(str(exact(number).denominator)) for number in numbers), default=0)
        return max(len(fraction), places) + 3


def exact(number: float) -> Fraction:
    """The decimal that the schema's author wrote."""
    return Fraction(repr(number))


def _may_divide(multiple: float, value: float, written: Fraction) -> bool:
    """In decimal arithmetic, or in the floating point that some validators use."""
    rounded = float(value / multiple).is_integer() if isinstance(multiple, float) else value % multiple == 0
    return rounded or not (written % exact(multiple) and exact(value) % exact(multiple))


def _common_multiple(first: Fraction, second: Fraction) -> Fraction:
    return Fraction(math.lcm(first.numerator, second.numerator), math.gcd(first.denominator, second.denominator))


def _decimal(sign: str, units: int, places: int) -> bytes:
    digits = str(units).rjust(places + 1, "0")
    return (f"{sign}{digits[:-places]}.{digits[-places:]}" if places else sign + digits).encode()
