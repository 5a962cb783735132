"""LFM2 and LFM2.5-Instruct. The model writes a list of Python calls, which these templates leave to the content."""

from dataclasses import replace

from unspool.conversation.dialect import CallFormat, Dialect, Keyed, Notation

RECOGNISED_BY = ["List of tools: "]
_ARGUMENTS = Keyed("", "=", ", ", "", string=('"', '"'), escapes=True, nested=(Notation.PYTHON, Notation.JSON))
_CALLS = CallFormat("<|tool_call_start|>[", "(", "), ", ")]<|tool_call_end|>", _ARGUMENTS, content_follows=True)


def dialect(derived: Dialect) -> Dialect:
    return derived if derived.calls else replace(derived, calls=_CALLS, prints_calls=False)
