"""Cached decoding against a pass with no cache."""

import numpy as np
import pytest
import torch

import unspool
from tests.workspace.backbone import VOCAB, Backbone
from tests.workspace.support import ROUTINGS, assert_matches, cache_free, prompt_of, ragged_batch, save_random
from unspool import Request
from unspool.backends.protocol import Feed
from unspool.testing import check_backend
from unspool.workspace import Routing, attach, evaluate, train
from unspool.workspace.bank import PAGE, Bank
from unspool.workspace.network import Network


def test_a_ragged_batch_with_different_routings_equals_a_cache_free_pass(toy):
    requests = ragged_batch()
    results = toy.engine.generate_batch(requests, logprobs=0)
    for request, result, routing in zip(requests, results, ROUTINGS, strict=True):
        assert_matches(result, request.prompt, *toy.reference, **routing)
    learned = [entry for result in results[:7] for entry in result.trace]
    assert {name for entry in learned for name in entry.actions} == {"read", "mix", "transform", "stop"}
    assert {entry.edits for entry in learned} == {0, 1, 2, 3, 4}


def test_the_bits_do_not_depend_on_the_batch_or_the_cache(toy):
    together = toy.engine.generate_batch(ragged_batch(), logprobs=2)
    for request, result in zip(ragged_batch(), together, strict=True):
        warm = toy.engine.generate(request, logprobs=2)
        toy.engine.clear_cache()
        assert result == warm == toy.engine.generate(request, logprobs=2)


@pytest.mark.parametrize("routing", [ROUTINGS[0], ROUTINGS[6], ROUTINGS[8]])
def test_beams_equal_a_search_with_no_cache(toy, routing):
    prompt, beams = prompt_of(PAGE - 3), [([], 0.0)]
    for _ in range(6):
        grown = []
        for tokens, score in beams:
            hidden = toy.backbone.states_of(prompt + tokens)
            row = cache_free(toy.model, hidden, toy.backbone.weights, len(prompt) - 1, **routing)[0][-1]
            grown += [([*tokens, token], score + row[token]) for token in range(VOCAB)]
        beams = sorted(grown, key=lambda beam: -beam[1])[:3]
    result = toy.engine.generate(prompt, beams=3, n=3, max_tokens=6, routing=Routing(**routing))
    assert [candidate.tokens for candidate in result.candidates] == [tokens for tokens, _ in beams]
    for candidate in result.candidates:
        assert_matches(candidate, prompt, *toy.reference, **routing)


@pytest.mark.parametrize("shared", [5, PAGE, PAGE + 1, 2 * PAGE + 9])
def test_a_prefix_made_at_budget_0_serves_a_request_that_reads_it(toy, shared):
    first, routing = prompt_of(80), {"actions": ["read", "mix", "read"]}
    toy.engine.generate(first, max_tokens=4, routing=Routing(budget=0))
    for prompt in ([*first[:shared], (first[shared] + 1) % VOCAB, 3, 4], first):
        result = toy.engine.generate(prompt, max_tokens=5, logprobs=0, routing=Routing(**routing))
        assert result.stats.cached_tokens >= shared
        assert_matches(result, prompt, *toy.reference, **routing)


@pytest.mark.parametrize(
    "routing", [{"budget": 0}, {"actions": []}, {"actions": ["stop", "mix"]}, {"lambda_cost": 1e9}]
)
def test_a_token_with_no_edit_has_the_backbones_bits(toy, routing):
    options = {"max_tokens": 10, "logprobs": VOCAB - 4, "seed": 0}
    edited = Request(prompt_of(5), routing=Routing(actions=["mix"]))
    result, other = toy.engine.generate_batch([Request(prompt_of(5), routing=Routing(**routing)), edited], **options)
    assert result == toy.plain.generate(prompt_of(5), **options) != other
    assert [entry.actions for entry in result.trace] == [[] if "budget" in routing else ["stop"]] * 10


def test_no_position_reads_the_future(toy):
    routing = Routing(actions=["read", "mix", "read"])
    tokens, others = prompt_of(40), prompt_of(40, 1)
    first, second = toy.engine.score([1], [tokens, tokens[:20] + others[20:]], routing=routing)
    assert first.logprobs[:20] == second.logprobs[:20]
    # The past is read, though: the backbone itself remembers three tokens only.
    changed = toy.engine.score([1], [others[:5] + tokens[5:]], routing=routing)[0]
    assert changed.logprobs[10:] != first.logprobs[10:]

    hidden = torch.randn(12, 32, requires_grad=True)
    start = toy.model.begin(hidden)
    toy.model.shift(start, toy.model.repeat(start, [0, 1, 0], 4))[7].sum().backward()
    assert hidden.grad.any(1).tolist() == [True] * 8 + [False] * 4


def test_work_is_done_only_where_it_is_wanted(toy, monkeypatch):
    rows, reads = {}, []
    linear, read = Network._linear, Bank.read

    def counted(self, name, values):
        rows[name] = rows.get(name, 0) + len(values)
        return linear(self, name, values)

    monkeypatch.setattr(Network, "_linear", counted)
    monkeypatch.setattr(Bank, "read", lambda self, length: (reads.append(length), read(self, length))[1])
    toy.engine.generate(prompt_of(50), max_tokens=3, routing=Routing(budget=0))
    assert (rows, reads) == ({"entry": 52}, [])

    rows.clear()
    routes = (["read", "stop", "mix"], ["mix"] * 4, ["stop"])
    requests = [Request(prompt_of(9, seed + 1), routing=Routing(actions=route)) for seed, route in enumerate(routes)]
    toy.engine.generate_batch(requests, max_tokens=1)
    assert (rows["start"], rows["read_in"], rows["mix_in"], reads) == (3, 1, 4, [9])
    assert "controller.inner" not in rows


def test_a_trace_replays(toy):
    first = toy.engine.generate([3, 4], max_tokens=12, logprobs=0, seed=0)
    replay = Routing(actions=lambda position: first.trace[position].actions)
    assert toy.engine.generate([3, 4], max_tokens=12, logprobs=0, seed=0, routing=replay) == first


def test_a_window_keeps_the_positions_of_the_new_tokens(toy):
    result = toy.engine.generate(
        prompt_of(9), max_tokens=8, window=4, routing=Routing(budget=lambda at: at % 3, actions=["mix"] * 4)
    )
    assert [entry.edits for entry in result.trace] == [0, 1, 2, 0, 1, 2, 0, 1]


def test_the_bank_counts_as_cache_and_is_freed(toy):
    backend, page_bytes = toy.engine.backend, PAGE * 2 * 8 * 4
    with toy.engine.borrow_backend():
        state = backend.open(None)
        backend.forward([Feed(state, prompt_of(PAGE + 2), rows=0)])
        assert backend.used_bytes() == backend.bytes_needed(PAGE + 2) == PAGE + 2 + 2 * page_bytes
        child = backend.fork(state, PAGE + 1)
        assert backend.used_bytes() - toy.backbone.used_bytes() == 2 * page_bytes
        backend.forward([Feed(child, [1])])
        assert backend.used_bytes() - toy.backbone.used_bytes() == 3 * page_bytes
        backend.close(state)
        backend.close(child)
        assert backend.used_bytes() == 0
    assert toy.engine.generate([1], max_tokens=3, beams=3).stats.cache_bytes >= page_bytes
    toy.engine.clear_cache()
    assert toy.engine.load_report().used_bytes == 0


def test_a_field_that_the_backbone_would_ignore_is_refused(toy):
    with toy.engine.borrow_backend() as backend, pytest.raises(unspool.InputError, match="a feed's positions"):
        backend.forward([Feed(None, [1], positions=[5])])


def test_a_request_whose_bank_cannot_fit_is_refused(tmp_path):
    with unspool.load(Backbone(), cache_bytes=3000) as plain:
        save_random(tmp_path, plain)
        assert len(plain.generate(prompt_of(40), max_tokens=2).tokens) == 2
        with attach(plain, tmp_path) as engine, pytest.raises(ValueError, match="cache_bytes"):
            engine.generate(prompt_of(40), max_tokens=2)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [{}, {"trims": False}, {"trims": False, "cuts": "fixed"}])
def test_it_keeps_the_back_end_protocol(tmp_path, settings):
    with unspool.load(Backbone(**settings)) as plain:
        save_random(tmp_path, plain)
        with attach(plain, tmp_path) as engine, engine.borrow_backend() as backend:
            assert backend.same_bits
            check_backend(backend, length=PAGE + 8)


def test_a_faulty_routing_function_fails_its_own_request_only(toy):
    faults = [
        Routing(budget=lambda at: 1 // (2 - at)),
        Routing(budget=lambda at: -1),
        Routing(actions=lambda at: ["x"]),
    ]
    *failed, sound = toy.engine.generate_batch([*(Request([1], routing=one) for one in faults), [1]], max_tokens=5)
    for result, cause in zip(failed, ["budget at position 2 raised ZeroDivisionError", "-1", "'x'"], strict=True):
        assert cause in str(result.error)
    assert sound.tokens == toy.engine.generate([1], max_tokens=5).tokens


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"budget": -1}, "budget"),
        ({"budget": 1.5}, "budget"),
        ({"budget": True}, "budget"),
        ({"actions": "read"}, "list of names"),
        ({"actions": ["think"]}, "unknown action 'think'"),
        ({"actions": [0]}, "unknown action 0"),
        ({"cost": [1, 2]}, "one number each"),
        ({"cost": {"stop": 1}}, "'stop'"),
        ({"cost": {"read": -1}}, "cost of read"),
        ({"lambda_cost": float("nan")}, "lambda_cost"),
        ({"kappa_risk": "1"}, "kappa_risk"),
    ],
)
def test_a_bad_routing_is_refused_by_name(arguments, cause):
    with pytest.raises(unspool.InputError, match=cause):
        Routing(**arguments)


def test_costs_may_be_given_by_name():
    assert Routing(cost={"mix": 3}) == Routing(cost=[1, 3, 1]) == Routing(cost=np.array([1, 3, 1]))


def test_routing_needs_a_workspace_and_a_routing(toy, tmp_path):
    with pytest.raises(unspool.InputError, match="needs a workspace"):
        toy.plain.generate([1], routing=Routing())
    with pytest.raises(unspool.InputError, match=r"must be an unspool\.workspace\.Routing"):
        toy.engine.generate([1], routing=2)
    with pytest.raises(unspool.InputError, match="has a workspace already"):
        attach(toy.engine, tmp_path)
    for function in (train, evaluate):
        with pytest.raises(unspool.InputError, match="has a workspace already"):
            function(toy.engine, prompt_of(40), tmp_path, window=8)
