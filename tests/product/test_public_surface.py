"""What was released stays, and nothing is public by accident."""

import dataclasses

from tests.product.surface import RECORD, exported, is_documented, surface
from unspool.options import Options
from unspool.results import Chunk, EngineInfo, Result, Stats


def test_the_surface_is_the_recorded_one():
    recorded, present = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - present, "a released name, argument, flag or route is gone"
    assert not present - recorded, "if it is meant to be public, document it and run python -m tests.product.surface"


def test_the_manual_lists_every_public_name():
    names = [path.rpartition(".")[2] for path, _ in exported()]
    names += [field.name for each in (Options, Result, Chunk, Stats, EngineInfo) for field in dataclasses.fields(each)]
    assert [name for name in names if not is_documented(name)] == []
