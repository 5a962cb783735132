"""Forks share pages until they write, and the accounts are right."""

import random

import pytest
from numpy.testing import assert_array_equal

from tests.backends.native.checkpoints import all_logits, load, random_tokens, write
from tests.backends.native.configs import FAMILIES, GEMMA3, LLAMA, QWEN3_5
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


@pytest.mark.sweep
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


@pytest.mark.slow
def test_windows_free_what_they_no_longer_see(tmp_path):
    config = GEMMA3 | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "max_position_embeddings": 8000}
    whole = load(write(tmp_path / "whole", config | {"sliding_window": 8000}), "int8")
    backend = load(write(tmp_path / "model", config | {"sliding_window": 1024}), "int8")
    state = filled(backend, 8000)
    layer_page = whole.bytes_needed(16) // 6
    assert backend.used_bytes() == (500 + 5 * 64) * layer_page
    assert backend.used_bytes() <= backend.bytes_needed(8000) < 0.4 * whole.bytes_needed(8000)
    assert [backend.fork(state, length).length for length in (8000, 7999, 7998, 4000)] == [8000, 7999, 0, 0]


@pytest.mark.parametrize("config", [GEMMA3, QWEN3_5], ids=["window", "recurrent"])
def test_drafts_can_be_taken_back_even_when_they_came_one_by_one(tmp_path, config):
    backend = load(write(tmp_path / "model", config))
    state = backend.open(None)
    backend.forward([Feed(state, random_tokens(102), tentative=2)])
    for _ in range(40):
        backend.forward([Feed(state, [7], tentative=1)])
    assert backend.fork(state, 100).length == 100
    backend.forward([Feed(state, [7])])
    assert backend.fork(state, 100).length == 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
def test_a_hybrid_keeps_any_count_of_its_drafts_without_feeding_them_again(tmp_path, family):
    backend, text = load(write(tmp_path / "model", FAMILIES[family]), "int8", 2), random_tokens(60)
    expected, state = all_logits(backend, text), filled(backend, 10)
    for kept in (0, 1, 4, 2, 3, 0, 4, 4, 1):
        start = state.length
        wrong = [(token + 1) % 203 for token in text[start + 1 + kept : start + 5]]
        [logits] = backend.forward([Feed(state, text[start : start + 1 + kept] + wrong, 5, tentative=4)])
        assert_array_equal(logits[: 1 + kept], expected[start : start + 1 + kept])
        state = backend.fork(state, start + 1 + kept)
        assert state.length == start + 1 + kept
    del state
    assert backend.used_bytes() == 0


def test_drafts_need_no_second_recurrent_state(tmp_path):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "layer_types": ["linear_attention"] * 3}
    backend = load(write(tmp_path / "model", QWEN3_5 | sizes))
    state = filled(backend, 40)
    one = backend.used_bytes()
    for _ in range(3):
        backend.forward([Feed(state, [7] * 4, tentative=3)])
        assert one < backend.used_bytes() < 1.2 * one
    backend.forward([Feed(state, [7])])
    assert backend.used_bytes() == one


def test_forks_share_a_recurrent_state_until_they_write(tmp_path):
    backend = load(write(tmp_path / "model", QWEN3_5 | {"layer_types": ["linear_attention"] * 3}))
    parent = filled(backend, 40)
    one = backend.used_bytes()
    children = [backend.fork(parent, 40) for _ in range(3)]
    assert backend.used_bytes() == one
    backend.forward([Feed(child, [7]) for child in children])
    assert backend.used_bytes() == 4 * one
    backend.forward([Feed(child, [7] * 50) for child in children])
    assert backend.used_bytes() == 4 * one


@pytest.mark.parametrize("family", ["gemma4_text", "phi3", "nemotron_h"])
def test_no_feed_takes_more_than_was_promised(tmp_path, family):
    backend, chooser = load(write(tmp_path / "model", FAMILIES[family])), random.Random(0)
    live = [backend.open(None)]
    for _ in range(150):
        state = chooser.choice(live)
        count = min(chooser.choice([1, 1, 3, 40]), 700 - state.length)
        feed = Feed(state, [7] * count, 0, tentative=chooser.randint(0, count))
        most = backend.used_bytes() + backend.bytes_to_feed(feed)
        backend.forward([feed])
        assert backend.used_bytes() <= most
        live.append(backend.fork(state, state.length - chooser.choice([0, 0, feed.tentative])))
        if len(live) > 4:
            backend.close(live.pop(chooser.randrange(len(live))))
