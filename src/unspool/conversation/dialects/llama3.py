"""Llama 3.1 to 3.3. Unlike the template, the model often writes a marker before its call, or a type within it."""

from dataclasses import replace

from unspool.conversation.dialect import GAP, CallFormat, Dialect

RECOGNISED_BY = ["<|start_header_id|>", '"parameters": dictionary of argument name']
_MARKER = "<|python_tag|>"
_TYPE = f'"type":{GAP}"function",{GAP}'
_OPENINGS = [
    f'{marker}{{{GAP}{kind}"{key}":{GAP}"'
    for marker in ("", _MARKER + GAP)
    for kind, key in (("", "name"), (_TYPE, "name"), (_TYPE, "function"))
]
_MIDDLES = [f'",{GAP}"{key}":{GAP}' for key in ("parameters", "arguments")]
_CLOSING = GAP + "}"
_BETWEENS = tuple(
    f'{_CLOSING}{separator}{{{kind}"name": "'
    for separator in ("; ", ";", "\n")
    for kind in ("", '"type": "function", ')
)


def dialect(derived: Dialect) -> Dialect:
    if derived.calls is None:
        return derived
    variants = tuple(
        CallFormat(opening, middle, _BETWEENS[0], _CLOSING, other_betweens=_BETWEENS[1:])
        for opening in _OPENINGS
        for middle in _MIDDLES
    )
    calls = replace(derived.calls, variants=variants, other_markers=(_MARKER,))
    return replace(derived, calls=calls, ends=(*derived.ends, "<|eom_id|>"))
