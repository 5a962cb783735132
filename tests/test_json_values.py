"""The depth of JSON values, against a recursive count."""

from types import MappingProxyType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unspool.json_values import is_nested_beyond, levels, referenced

VALUES = st.recursive(st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10)


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@pytest.mark.slow
@given(VALUES, st.integers(0, 5))
def test_depth_counts_lists_and_objects_even_when_empty(value, limit):
    assert is_nested_beyond(value, limit) == (depth_of(value) > limit)


def test_levels_go_down_through_mappings_and_sequences():
    value = {"a": [1, ("b", {})], "c": MappingProxyType({"d": None})}
    assert list(levels([value])) == [[value], ["a", "c", *value.values()], [1, ("b", {}), "d", None], ["b", {}]]


def test_a_reference_is_followed_only_within_the_document():
    root = {"$defs": {"a/b~ c": {"const": 1}}}
    references = ["#/$defs/a~1b~0%20c", "#", "#/$defs/gone/more", "other.json#/$defs", None]
    assert [referenced(root, reference) for reference in references] == [{"const": 1}, root, None, None, None]


def test_a_reference_may_lead_into_a_list_or_to_an_anchor():
    town = {"$anchor": "town", "type": "string"}
    root = {"anyOf": [town]}
    assert [referenced(root, reference) for reference in ("#/anyOf/0", "#town", "#gone")] == [town, town, None]
