"""Validates what a Lark grammar's %json blocks wrote. llguidance admits some invalid values, such as 2023-02-29."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise

from unspool.constraints.json_schema import schema_text
from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Setup
from unspool.constraints.schema.effort import Effort
from unspool.constraints.schema.reader import read
from unspool.constraints.schema.rules import Rule
from unspool.constraints.schema.validator import read_valid
from unspool.errors import InputError, warn


class JsonBlocks:
    def __init__(self, lark: str, words: Sequence[re.Match[str]]) -> None:
        """Rewrite the grammar, so that each block stands in a rule of its own that captures its text."""
        self._rules: dict[str, Rule] = {}
        effort = Effort()
        for before, word in reversed(list(pairwise(words))):
            if word["block"] != "json":
                continue
            schema, end = json.JSONDecoder().raw_decode(lark, word.end())
            name, text = f"unspool_json_{len(self._rules)}", schema_text(schema, "a %json block")
            try:
                self._rules[name] = read(schema, effort)
            except RecursionError:
                raise InputError("a %json block is nested too deeply") from None
            # A max_tokens= would not apply through another rule, and a finished text does not need it.
            head = lark[: before.start("options")] + ":" if before["options"] else lark[: word.start("block") - 1]
            lark = f"{head} {name}{lark[end:]}\n{name}[capture]: %json {text}\n"
        if effort.met_quote:
            raise InputError("a %json block cannot enforce x-quote; use JsonSchema")
        if effort.notes:
            warn(f"in a %json block, {next(iter(effort.notes))}; unspool checks a block only once it is finished")
        self._lark = lark

    def validate(self, tokens: Sequence[int], setup: Setup) -> None:
        for name, text in _Replay(self._lark, setup).captures(tokens):
            if name in self._rules:
                read_valid(self._rules[name], text.decode())


class _Replay(TextState):
    forces = False  # Forced text would escape the count of another rule's max_tokens=.

    def captures(self, tokens: Sequence[int]) -> list[tuple[str, bytes]]:
        """Take a whole output, and give the name and the text of each rule in it that has the option `capture`."""
        for token in tokens:
            self.advance(token)
        self._ask(lambda matcher: matcher.try_consume_tokens([self.vocabulary.size]) == 1)  # Ends the last lexeme.
        return self._matcher.get_captures()
