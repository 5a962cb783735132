"""`probe` on models whose collapse is known by construction, and its command."""

import json

import numpy as np
import pytest

import unspool
from tests.support.models import GPT2
from unspool.backends import from_function
from unspool.cli import main

VOCAB = 64


def engine_for(next_token, generation_config=None):
    backend = from_function(lambda tokens: np.eye(VOCAB)[next_token(tokens) % VOCAB], vocab_size=VOCAB)
    backend.generation_config = generation_config or {}
    return unspool.load(backend)


@pytest.mark.parametrize(
    ("next_token", "verdict"),
    [
        (lambda tokens: tokens[-1] + 1, "healthy"),
        (lambda tokens: tokens[-1] + (len(tokens) <= 10), "carried collapses"),
        (lambda tokens: len(tokens), "window collapses"),
        (lambda tokens: 7, "both collapse"),
        (lambda tokens: (tokens[-1] + 1) % 3, "both collapse"),
    ],
)
def test_verdicts(next_token, verdict):
    report = unspool.probe(engine_for(next_token), window=10)
    assert report.verdict == verdict
    assert f"verdict: {verdict}" in str(report)


def test_figures():
    engine = engine_for(lambda tokens: tokens[-1] + (len(tokens) <= 10))
    (row,) = unspool.probe(engine, prompts=[[1, 2, 3]], window=10).rows
    assert row.carried.tokens == [*range(4, 12), *[11] * 32]
    assert (row.carried.distinct, row.carried.repeat_share, row.carried.collapsed) == (8, 32 / 39, True)
    assert (row.window.distinct, row.window.repeat_share, row.window.collapsed) == (40, 0, False)
    assert row.parts_at == 8


@pytest.mark.parametrize(("window", "slid"), [(41, True), (42, False)])
def test_a_window_that_never_slides_is_reported(window, slid):
    report = unspool.probe(engine_for(len), prompts=[[1, 2, 3]], window=window)
    assert (report.window_slid, report.rows[0].parts_at is not None) == (slid, slid)
    assert ("never slid" in str(report)) != slid


def test_the_models_defaults_do_not_hide_a_collapse():
    config = {"no_repeat_ngram_size": 1, "do_sample": True, "temperature": 9.0, "eos_token_id": 7, "min_length": 30}
    (row,) = unspool.probe(engine_for(lambda tokens: 7, config), prompts=[[1]]).rows
    assert (row.carried.tokens, row.window.tokens, row.parts_at) == ([7] * 40, [7] * 40, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "one"}, "list of prompts"),
        ({"prompts": []}, "at least one"),
        ({"prompts": [[VOCAB]]}, "64"),
        ({"window": 0}, "window"),
        ({"max_tokens": 2}, "max_tokens"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(unspool.InputError, match=message):
        unspool.probe(engine_for(len), **arguments)


@pytest.mark.download
def test_command(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["probe", "--model", GPT2, "--json", "--max-tokens", "12", "--window", "8", "The old bridge"])
    report = json.loads(capsys.readouterr().out)
    assert (stop.value.code, report["verdict"], report["window"]) == (0, "healthy", 8)
    assert report["rows"][0]["carried"]["tokens"][:6] == report["rows"][0]["window"]["tokens"][:6]
