"""What is written for a pydantic type passes pydantic itself, where its own JSON Schema would allow more."""

import enum
import re
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from tests.constraints.drive import BYTES, reaches, setup_for, smallest_budget, wander
from unspool import JsonSchema, UnspoolError, UnspoolWarning


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: int


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


CODE = Field(pattern="^[A-Z]{2}$")
KEPT = pydantic.AfterValidator(lambda value: value)
Email = Annotated[str, pydantic.WithJsonSchema({"type": "string", "format": "email"})]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pydantic.HttpUrl, '"https://example.org:8080/a%20b?c=d#e"', '"a:"'),
        (pydantic.HttpUrl, '"http://10.0.0.1"', '"http://a.1"'),
        (pydantic.AnyUrl, '"s3://bucket/key"', '"http:"'),
        (pydantic.AnyUrl, '"mailto:a@example.org"', '"http://a:99999"'),
        (pydantic.FileUrl, '"file:///etc/hosts"', '"http://a"'),
        (pydantic.NaiveDatetime, '"2024-02-29T10:00:00"', '"2024-02-29T10:00:00Z"'),
        (Email, '"a.b@mail.example.org"', '"a@a"'),
        (Email, '"a@b-c.org"', f'"a@{"b" * 64}.org"'),
        (Annotated[Decimal, Field(max_digits=2, decimal_places=2)], "0.25", "0"),
        (Decimal, '"19.990"', '"abc"'),
        (Decimal, "19.99", '""'),
        (Annotated[Decimal, Field(gt=0)], "0.5", '"-1"'),
        (Annotated[Decimal, Field(ge=0, max_digits=5, decimal_places=2)], "19.99", "19.999"),
        (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "-999.99", "1000"),
        (Annotated[Decimal, Field(max_digits=3)], "1.25", "12.25"),
        (Annotated[Decimal, Field(multiple_of=Decimal("0.05"))], "1.15", "1.16"),
        (Annotated[int | float, Field(ge=1, le=5)], "4.5", "40"),
        (Annotated[int, pydantic.AfterValidator(abs), Field(gt=0, lt=9, multiple_of=4)], "8", "6"),
        (Annotated[str | list[int], Field(min_length=2)], "[1, 2]", "[1]"),
        (Annotated[Decimal | int, Field(ge=Decimal("1.5"))], "1.5", '"1"'),
        (Annotated[Decimal, pydantic.AfterValidator(abs), Field(max_digits=3, decimal_places=1)], "12.5", "1.25"),
        (Annotated[str, pydantic.BeforeValidator(str.strip), CODE], '"PT"', '"Portugal"'),
        (Annotated[str, KEPT, CODE], '"PT"', '"pt"'),
        (Annotated[str, KEPT, Field(pattern=re.compile("^a+$")), Field(max_length=2)], '"aa"', '"b"'),
        (Annotated[str, Field(pattern="^P"), KEPT, CODE], '"PT"', '"ES"'),
        (Annotated[str, pydantic.PlainValidator(lambda value: value), CODE], '"PT"', "1"),
        (Annotated[str | Literal["x"], CODE], '"PT"', '"x"'),
        (Annotated[str | int, CODE], '"PT"', "1"),
        (Annotated[str, KEPT, CODE] | None, "null", '"pt"'),
        (dict[Annotated[str, KEPT, CODE], int], '{"PT": 1}', '{"pt": 1}'),
        (dict[int, bool], '{"-12": true}', '{"a": true}'),
        (dict[Level, bool], '{"2": true}', '{"3": true}'),
        (dict[uuid.UUID, bool], f'{{"{uuid.NAMESPACE_URL}": true}}', '{"3": true}'),
        (dict[Annotated[str, Field(pattern="^[a-z]+$")], int], '{"a": 1}', '{"A": 1}'),
        (Annotated[Cat | Dog, Field(discriminator="kind")], '{"kind": "cat", "lives": 9}', '{"lives": 9}'),
    ],
)
def test_pydantic_accepts_what_is_written(kind, good, bad):
    constraint, adapter = JsonSchema(kind), pydantic.TypeAdapter(kind)
    assert reaches(constraint, good, BYTES)
    assert constraint.parse_with(setup_for(BYTES), list(good.encode())) == adapter.validate_json(good)
    assert not reaches(constraint, bad, BYTES)
    least = smallest_budget(constraint, BYTES)
    for seed, extra in enumerate([0, 1, 4, 12, 30, 30]):
        adapter.validate_json(bytes(wander(constraint, setup_for(BYTES, least + extra), seed)[0]))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[date, Field(ge=date(2030, 1, 1))], '"2030-01-01"', '"2029-12-31"'),
        (Annotated[date, KEPT, Field(ge=date(2030, 1, 1))], '"2030-01-01"', '"2029-12-31"'),
        (Annotated[date | None, Field(lt=date(2030, 1, 1))], "null", '"2030-01-01"'),
        (list[Annotated[datetime, Field(le=datetime(2030, 1, 1))]], '["2030-01-01 00:00"]', '["2030-01-01 00:01"]'),
        (Annotated[datetime, KEPT, Field(le=datetime(2030, 1, 1))], '"2030-01-01 00:00"', '"2030-01-01 00:01"'),
        (Annotated[time, Field(gt=time(9))], '"09:01"', '"09:00"'),
        (Annotated[timedelta, Field(ge=timedelta(days=1))], '"PT24H"', '"PT23H"'),
        (Annotated[timedelta, KEPT, Field(ge=timedelta(days=1))], '"PT24H"', '"PT23H"'),
        (Annotated[timedelta | None, KEPT, Field(le=timedelta(days=1))], '"PT2H"', '"P2D"'),
        (Annotated[str, Field(ge="5")], '"6"', '"40"'),
        (pydantic.PastDate, '"2000-01-01"', '"9000-01-01"'),
        (pydantic.FutureDatetime, '"9000-01-01 00:00"', '"2000-01-01 00:00"'),
        (dict[Annotated[int, Field(ge=3)], bool], '{"3": true}', '{"2": true}'),
    ],
)
def test_a_bound_that_cannot_be_enforced_warns_and_is_checked_at_the_end(kind, good, bad):
    with pytest.warns(UnspoolWarning, match="bound"):
        constraint = JsonSchema(kind)
    assert constraint.parse_with(setup_for(BYTES), list(good.encode())) == pydantic.TypeAdapter(kind).validate_json(
        good
    )
    with pytest.raises(UnspoolError, match="the output"):
        constraint.parse_with(setup_for(BYTES), list(bad.encode()))
