"""Forks share pages until they write, and the accounts are right."""

import pytest

from tests.native.checkpoints import LLAMA, load, random_tokens, write
from unspool.backends.protocol import Feed


@pytest.fixture
def backend(tmp_path):
    return load(write(tmp_path / "model"), "int8")


def filled(backend, length):
    state = backend.open(None)
    backend.forward([Feed(state, random_tokens(length), 0)])
    return state


def test_a_page_holds_sixteen_positions_as_float16(backend):
    layers, heads, padded_size = LLAMA["num_hidden_layers"], LLAMA["num_key_value_heads"], 16
    assert backend.bytes_needed(1) == backend.bytes_needed(16) == layers * heads * 2 * 16 * padded_size * 2
    assert backend.bytes_needed(17) == 2 * backend.bytes_needed(16)
    assert backend.bytes_needed(0) == 0


@pytest.mark.parametrize("shared", [0, 1, 16, 17, 32, 40])
@pytest.mark.parametrize("more", [1, 15, 40])
def test_a_fork_costs_nothing_until_it_writes_and_then_what_was_promised(backend, shared, more):
    parent = filled(backend, 40)
    before = backend.used_bytes()
    child = backend.fork(parent, shared)
    assert (child.length, backend.used_bytes()) == (shared, before)
    backend.forward([Feed(child, [7] * more)])
    assert backend.used_bytes() - before == backend.bytes_needed(shared + more, shared)
    backend.close(parent)
    assert backend.used_bytes() == backend.bytes_needed(child.length)
    backend.close(child)
    assert backend.used_bytes() == 0


def test_a_fork_past_the_end_is_whole(backend):
    assert backend.fork(filled(backend, 5), 2**40).length == 5


def test_a_dropped_state_frees_its_pages(backend):
    state = filled(backend, 100)
    assert backend.used_bytes() == backend.bytes_needed(100)
    del state
    assert backend.used_bytes() == 0


def test_pages_of_several_slabs_are_distinct_and_come_back(backend):
    parent = filled(backend, 3)
    children = [backend.fork(parent, 3) for _ in range(1500)]
    backend.forward([Feed(child, [index % 7], 0) for index, child in enumerate(children)])
    assert backend.used_bytes() == 1501 * backend.bytes_needed(1) > 4 * 2**20
    rows = backend.forward([Feed(child, [9]) for child in children])
    assert all((row == rows[index % 7]).all() for index, row in enumerate(rows))
    assert (rows[0] != rows[1]).any()
    children.clear()
    assert backend.used_bytes() == backend.bytes_needed(1)
