"""SmolLM3. Its template takes the tools under a name of its own, and leaves earlier calls to the content."""

from dataclasses import replace

from unspool.conversation.dialect import OWN_FORMAT, Dialect

RECOGNISED_BY = ["xml_tools", "<tool_call>"]


def dialect(derived: Dialect) -> Dialect:
    listed = replace(derived, lists_tools=True, tools_argument="xml_tools")
    return listed if derived.calls else replace(listed, calls=OWN_FORMAT, prints_calls=False)
