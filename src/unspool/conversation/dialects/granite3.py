"""Granite 3.1 to 3.3. The template asks for a JSON list after a marker, and leaves earlier calls to the content."""

from dataclasses import replace

from unspool.conversation.dialect import GAP, CallFormat, Dialect

RECOGNISED_BY = ["<|tool_call|> followed by a JSON list"]
_CALLS = CallFormat('<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]")
_VARIANTS = tuple(
    CallFormat(
        opening=f'{marker}{GAP}[{GAP}{{{GAP}"name":{GAP}"',
        middle=f'",{GAP}"arguments":{GAP}',
        between=f'{GAP}}},{GAP}{{{GAP}"name":{GAP}"',
        closing=f"{GAP}}}{GAP}]",
    )
    for marker in ("<|tool_call|>", "<tool_call>")
)


def dialect(derived: Dialect) -> Dialect:
    calls = replace(_CALLS, variants=_VARIANTS, other_markers=("<tool_call>",))
    return derived if derived.calls else replace(derived, calls=calls, prints_calls=False)
