"""One request's tools, compiled for its dialect."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from unspool.constraints import JsonSchema
from unspool.constraints.matcher import TextState
from unspool.constraints.protocol import Setup
from unspool.conversation.alphabet import Alphabet
from unspool.conversation.calls import CallRules, Calls
from unspool.conversation.definitions import Offer
from unspool.conversation.dialect import CallFormat, Json, Keyed
from unspool.conversation.syntax import Syntax
from unspool.conversation.transducer import Thread, Transducer, Written, push
from unspool.errors import InputError


class _Arguments(JsonSchema):
    _padded = False  # What stands around the arguments belongs to the call's own syntax.


class Toolset:
    def __init__(self, offer: Offer, form: CallFormat) -> None:
        self.required = offer.required
        self._form = form if offer.parallel else replace(form, between=None)
        # Other notations are translated into JSON of the fixed layout.
        whitespace = isinstance(form.arguments, Json)
        sorts_keys = isinstance(form.arguments, Keyed) and form.arguments.sorts_keys
        self._schemas: dict[str, JsonSchema] = {}
        self._shortest: dict[str, bytes] = {}
        for tool in offer.callable:
            with _blaming(tool.name):
                self._schemas[tool.name] = _Arguments(_sorted(tool.schema) if sorts_keys else tool.schema, whitespace)

    def start(self, alphabet: Alphabet, setup: Setup, spaces: Sequence[str]) -> Calls:
        """The place before the first call, which one of `spaces` may precede."""

        @cache
        def fresh(tool: str) -> TextState:
            state = self._schemas[tool].start(replace(setup, prefix=()))
            assert isinstance(state, TextState)
            return state

        # Here, so that a faulty schema is refused at once and the loop compiles nothing.
        for tool in self._schemas:
            with _blaming(tool):
                if tool not in self._shortest:
                    if (tokens := fresh(tool).finish()) is None:
                        raise InputError("found no arguments that satisfy them")
                    self._shortest[tool] = alphabet.vocabulary.join(tokens)

        form = self._form
        by_cost = sorted(self._schemas, key=lambda tool: len(tool) + len(self._shortest[tool]))
        rules = CallRules(
            alphabet,
            Transducer(fresh, self._shortest.__getitem__),
            alphabet.encode(form.marker),
            after_json=(alphabet.encode(form.closing), alphabet.encode(form.between or "")),
            content_follows=form.content_follows,
        )
        return Calls(rules, [Thread(push(Syntax(form, alphabet).calls(by_cost, spaces), None), Written())])

    def value(self, calls: Sequence[tuple[str, bytes]], setup: Setup) -> list[dict[str, Any]]:
        """The validator has the last word, as for any schema."""
        return [{"name": tool, "arguments": self._schemas[tool]._value(json.decode(), setup)} for tool, json in calls]


@contextmanager
def _blaming(tool: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"the parameters of the tool {tool}: {error}") from None


def _sorted(schema: Any, depth: int = 0) -> Any:
    """Required keys are written in the schema's order, so that must be the order in which the model has learnt them."""
    if depth > 200:  # Far too deep for a schema, which says so when it is compiled.
        return schema
    if isinstance(schema, list):
        return [_sorted(item, depth + 1) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: _sorted(schema[key], depth + 1) for key in sorted(schema, key=lambda key: str(key).lower())}
