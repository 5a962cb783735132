"""Each option is declared once, and every front door and page of the manual has it."""

import inspect
import re

import pytest
import typer

import unspool
from tests.product.surface import ROOT
from unspool.cli import build
from unspool.options import OPTIONS, Options, check_options
from unspool.wire.chat import ChatBody

PYTHON_OBJECTS = {"constraint", "logits_processors", "stop_when", "context", "negative_context"}
COMMANDS = typer.main.get_command(build()).commands


def names_in_tables(page):
    rows = [line for line in (ROOT / "docs" / page).read_text("utf-8").splitlines() if line.startswith("|")]
    return set(re.findall(r"`(\w+)", "\n".join(rows)))


def flags_of(command):
    return {parameter.name: parameter for parameter in COMMANDS[command].params}


@pytest.mark.parametrize("command", ["generate", "chat", "batch"])
def test_each_option_that_text_can_spell_is_a_flag_with_help(command):
    flags = flags_of(command)
    assert OPTIONS.keys() - flags.keys() <= PYTHON_OBJECTS | {"tools", "tool_choice", "routing"}
    assert [name for name in OPTIONS.keys() & flags.keys() if not flags[name].help] == []


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "serve", "probe"])
def test_each_argument_of_load_is_a_flag(command):
    assert inspect.signature(unspool.load).parameters.keys() <= flags_of(command).keys()


def test_each_option_that_json_can_spell_is_a_field():
    assert OPTIONS.keys() - ChatBody.model_fields.keys() == PYTHON_OBJECTS


def test_the_manual_has_a_row_for_each():
    assert {*OPTIONS, *inspect.signature(unspool.load).parameters} - names_in_tables("api.md") == set()
    assert OPTIONS.keys() - PYTHON_OBJECTS - names_in_tables("server.md") == set()


def test_each_default_passes_its_own_check():
    assert check_options(vars(Options())).keys() == OPTIONS.keys() - {"max_tokens"}
