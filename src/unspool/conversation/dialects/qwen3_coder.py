"""Qwen3-Coder, and the models that took its format. At times they leave out the <tool_call> around a call."""

from dataclasses import replace

from unspool.conversation.dialect import Dialect

RECOGNISED_BY = ["<tool_call>", "<function="]
_WRAPPER, _FUNCTION = "<tool_call>\n", "<function="


def dialect(derived: Dialect) -> Dialect:
    calls = derived.calls
    if calls is None or calls.between is None or calls.opening != _WRAPPER + _FUNCTION:
        return derived
    unopened, unclosed = calls.between.replace(_WRAPPER, ""), "</function>\n" + _FUNCTION
    bare = replace(calls, opening=_FUNCTION, closing="</function>", other_betweens=(unopened, unclosed))
    calls = replace(calls, other_betweens=(unopened,), variants=(bare,), draft_markers=(_FUNCTION,))
    return replace(derived, calls=calls)
