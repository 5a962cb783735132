"""What the docs show stays, and nothing is public by accident."""

import dataclasses

from tests.product.surface import MANUAL_WORDS, RECORD, exported, surface
from unspool.options import Options
from unspool.results import Chunk, EngineInfo, Result, Stats


def test_the_documented_surface_is_the_recorded_one():
    recorded, present = set(RECORD.read_text().splitlines()), dict(surface())
    assert not recorded - present.keys(), "a documented name, argument, flag or route is gone"
    shown = {item for item, is_shown in present.items() if is_shown}
    assert not shown - recorded, "the docs show something new; run python -m tests.product.surface"


def test_the_manual_lists_every_public_name():
    names = [path.rpartition(".")[2] for path, _ in exported()]
    names += [field.name for each in (Options, Result, Chunk, Stats, EngineInfo) for field in dataclasses.fields(each)]
    assert [name for name in names if name not in MANUAL_WORDS] == []
