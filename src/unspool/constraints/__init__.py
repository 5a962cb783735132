"""Rules that an output must follow."""

from typing import Any

from unspool.constraints.choice import Choice
from unspool.constraints.grammar import Grammar
from unspool.constraints.json_schema import JsonSchema, parse_schema
from unspool.constraints.protocol import Constraint, ConstraintState, Setup
from unspool.constraints.quote import Quote, Quoted
from unspool.constraints.regex import Regex
from unspool.errors import InputError

__all__ = ["Choice", "Constraint", "ConstraintState", "Grammar", "JsonSchema", "Quote", "Quoted", "Regex", "Setup"]


def from_fields(
    schema: Any = None, regex: Any = None, choice: Any = None, grammar: Any = None, quote: Any = None
) -> Constraint | None:
    """The constraint that a request's fields name. They are data: a string is never opened as a path."""
    fields = {"schema": schema, "regex": regex, "choice": choice, "grammar": grammar, "quote": quote or None}
    given = [name for name, value in fields.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"give one constraint, not {' and '.join(given)}")
    if schema is not None:
        return JsonSchema(parse_schema(schema, "the schema") if isinstance(schema, str) else schema)
    if regex is not None:
        return Regex(regex)
    if choice is not None:
        return Choice(choice)
    if quote:
        return Quote(None if quote is True else quote)
    return None if grammar is None else Grammar(grammar)
