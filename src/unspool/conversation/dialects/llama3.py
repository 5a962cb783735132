"""Llama 3.1 to 3.3. Unlike the template, the model often writes a marker before its call, or a type within it."""

from dataclasses import replace

from unspool.conversation.dialect import GAP, CallFormat, Dialect

_TYPE = f'"type":{GAP}"function",{GAP}'
_OPENINGS = [
    f'{marker}{{{GAP}{kind}"{key}":{GAP}"'
    for marker in ("", "<|python_tag|>")
    for kind, key in (("", "name"), (_TYPE, "name"), (_TYPE, "function"))
]
_MIDDLES = [f'",{GAP}"{key}":{GAP}' for key in ("parameters", "arguments")]


def recognises(source: str) -> bool:
    return "<|start_header_id|>" in source and '"parameters": dictionary of argument name' in source


def dialect(derived: Dialect) -> Dialect:
    if derived.calls is None:
        return derived
    variants = [CallFormat(opening, middle, None, GAP + "}") for opening in _OPENINGS for middle in _MIDDLES]
    calls = replace(derived.calls, variants=tuple(variants))
    return replace(derived, calls=calls, ends=(*derived.ends, "<|eom_id|>"))
