"""Models as people write them: where they keep their state, what they return, and how they name things."""

import functools
import threading
import time
import types

import numpy as np
import pytest
import torch

import unspool
from tests.backends.adapters.test_adapters import (
    HEAD,
    PROMPTS,
    VOCAB,
    WIDTH,
    Block,
    NumpyModel,
    beam_search,
    cell,
    every_row,
    greedy,
    last_row,
)
from unspool.backends import from_function, from_recurrent, from_stateful


def assert_like_plain_loops(backend):
    with unspool.load(backend) as engine:
        results = engine.generate_batch(PROMPTS, max_tokens=8)
        assert [result.error or result.tokens for result in results] == [greedy(last_row, each, 8) for each in PROMPTS]
        candidates = engine.generate(PROMPTS[1], max_tokens=5, beams=3, n=3).candidates
    scores, beams = zip(*beam_search(last_row, PROMPTS[1], 5, 3), strict=True)
    assert [each.tokens for each in candidates] == list(beams)
    assert [each.score for each in candidates] == pytest.approx(scores, abs=1e-4)


def absorb(token, hidden):
    """Change an array or tensor in place, and return logits."""
    hidden = np.asarray(hidden)
    hidden[:] = cell(int(token), hidden)
    return hidden @ HEAD


class CacheModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hidden", torch.zeros(WIDTH, dtype=torch.float64))


class CallableCache:
    def __init__(self):
        self.hidden = np.zeros(WIDTH)

    def __call__(self):
        return self.hidden


class Slotted:
    __slots__ = ("hidden",)


class InheritsSlots(Slotted):
    def __init__(self):
        self.hidden = np.zeros(WIDTH)


def wrap(model, find_state, reset):
    return from_stateful(model, lambda ids: np.array([absorb(token, find_state()) for token in ids[0]]), reset, VOCAB)


@pytest.mark.parametrize("cache", [CacheModule, CallableCache, lambda: types.SimpleNamespace(hidden=np.zeros(WIDTH))])
@pytest.mark.parametrize("holder", [torch.nn.Module, NumpyModel])
def test_a_cache_object_that_reset_makes_belongs_to_its_sequence(holder, cache):
    model = holder()
    assert_like_plain_loops(wrap(model, lambda: model.cache.hidden, lambda: setattr(model, "cache", cache())))
    assert not hasattr(model, "cache")


@pytest.mark.parametrize("cache", [CacheModule, CallableCache, InheritsSlots])
def test_a_cache_object_inside_a_recurrent_state_is_forked(cache):
    assert_like_plain_loops(
        from_recurrent(lambda token, state: (absorb(token, state[0].hidden), state), [cache()], VOCAB)
    )


@pytest.mark.parametrize("library", [np, torch])
def test_a_view_of_the_state_stays_a_view(library):
    model = NumpyModel()
    model.all_layers = library.ones((2, WIDTH), dtype=library.float64)
    model.blocks[0].hidden = model.all_layers[1]
    assert_like_plain_loops(wrap(model, lambda: model.blocks[0].hidden, lambda: model.all_layers.__imul__(0)))
    assert (model.all_layers == 1).all()


def test_mapped_weights_are_not_copied(tmp_path):
    np.save(tmp_path / "head.npy", HEAD)
    model, seen = NumpyModel(), []
    model.head = np.load(tmp_path / "head.npy", mmap_mode="r")
    assert_like_plain_loops(from_stateful(model, model.step, lambda: (model.reset(), seen.append(model.head)), VOCAB))
    assert all(head is model.head for head in seen)


@pytest.mark.parametrize("place", ["parameter", "closure", "another model"])
def test_state_that_cannot_be_swapped_is_refused(place):
    model, other, outside = torch.nn.Module(), CacheModule(), torch.zeros(WIDTH)
    model.hidden = torch.nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
    find = {"parameter": lambda: model.hidden.data, "closure": lambda: outside, "another model": lambda: other.hidden}
    with unspool.load(wrap(model, find[place], lambda: find[place]().zero_())) as engine:
        for _ in range(2):
            with pytest.raises(unspool.InputError, match="state outside the attributes"):
                engine.generate([1, 2], max_tokens=2)


@pytest.mark.parametrize("options", [{}, {"beams": 2}])
def test_state_that_lies_partly_outside_is_refused_as_soon_as_sequences_take_turns(options):
    model, outside = NumpyModel(), np.zeros(WIDTH)

    def step(ids):
        model.step(ids)
        return np.array([absorb(token, outside) for token in ids[0]])

    with unspool.load(from_stateful(model, step, lambda: (model.reset(), outside.fill(0)), VOCAB)) as engine:
        for prompt in PROMPTS:
            assert engine.generate(prompt, max_tokens=3).tokens == greedy(last_row, prompt, 3)
        results = engine.generate_batch(PROMPTS[:1] if options else PROMPTS, max_tokens=3, **options)
    assert all("state outside the attributes" in str(result.error) for result in results)


def test_step_sees_the_prompt_and_then_single_tokens_and_nothing_else():
    model, sizes = NumpyModel(), []
    backend = from_stateful(model, lambda ids: (sizes.append(ids.shape), model.step(ids))[1], model.reset, VOCAB)
    unspool.load(backend).generate(PROMPTS[1], max_tokens=3)
    assert sizes == [(1, 5), (1, 1), (1, 1)]


def test_a_model_without_state_that_renormalises_its_weights_is_not_taken_for_a_leak():
    model = torch.nn.Embedding(VOCAB, VOCAB, max_norm=1.0)
    result = unspool.load(from_stateful(model, model, lambda: None, VOCAB)).generate([1, 2], max_tokens=3)
    assert result.tokens == greedy(lambda tokens: model.weight[tokens[-1]], [1, 2], 3)


def test_a_model_that_draws_random_numbers_is_not_taken_for_a_leak():
    noise = np.random.default_rng(0)
    backend = from_stateful(Block(), lambda ids: noise.random(VOCAB), lambda: None, VOCAB)
    assert len(unspool.load(backend).generate([1, 2], max_tokens=3).tokens) == 3


def test_two_engines_take_turns_on_one_module():
    model, results = NumpyModel(), []
    own = vars(model)

    def step(ids):
        time.sleep(0.001)
        return model.step(ids)

    def decode(prompt):
        with unspool.load(from_stateful(model, step, model.reset, VOCAB)) as engine:
            results.append(engine.generate(prompt, max_tokens=20).tokens == greedy(last_row, prompt, 20))

    threads = [threading.Thread(target=decode, args=(prompt,)) for prompt in PROMPTS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 3
    assert vars(model) is own


@pytest.mark.parametrize(
    "function",
    [
        lambda context: last_row(context),
        lambda tokens: (torch.tensor(every_row(tokens))[None], None),
        lambda tokens: {"logits": every_row(tokens), "loss": None},
        lambda tokens: tuple(every_row(tokens)),
        lambda tokens: last_row(tokens).tolist(),
    ],
)
def test_usual_signatures_and_outputs(function):
    assert_like_plain_loops(from_function(function, VOCAB))


def test_a_reset_that_needs_an_argument_is_explained():
    model = NumpyModel()
    with pytest.raises(unspool.InputError, match=r"reset\(\).*batch_size.*lambda"):
        unspool.load(from_stateful(model, model.step, lambda batch_size: None, VOCAB)).generate([1])


def test_batched_states_may_start_empty_count_and_grow():
    calls = []

    def step(tokens, state):
        calls.append(len(tokens))
        past, count = state or (np.zeros((len(tokens), 0), int), 0)
        past = np.column_stack([past, tokens])
        assert past.shape[1] == count + 1
        return np.array([last_row(row) for row in past]), (past, count + 1)

    assert_like_plain_loops(from_recurrent(step, None, VOCAB, batch_axis=0))
    calls.clear()
    unspool.load(from_recurrent(step, None, VOCAB, batch_axis=0)).generate_batch([[1], [2], [3, 4]], max_tokens=3)
    assert sum(calls) == 10
    assert calls[0] == 3


def test_a_batched_state_may_be_an_object_but_needs_its_batch_axis():
    def step(tokens, state):
        hidden = cell(tokens, state.hidden if state else np.zeros(WIDTH))
        return hidden @ HEAD, types.SimpleNamespace(hidden=hidden)

    assert_like_plain_loops(from_recurrent(step, None, VOCAB, batch_axis=0))
    with pytest.raises(unspool.InputError, match="needs size 1 on batch_axis 1"):
        unspool.load(from_recurrent(step, None, VOCAB, batch_axis=1)).generate([1])


def test_a_torch_step_with_no_initial_state_gets_tensors():
    embed, gru = torch.nn.Embedding(VOCAB, VOCAB), torch.nn.GRU(VOCAB, VOCAB, batch_first=True)
    backend = from_recurrent(lambda ids, state: gru(embed(ids)[:, None], state), None, VOCAB, batch_axis=1)
    results = unspool.load(backend).generate_batch(PROMPTS, max_tokens=4)
    expected = [greedy(lambda tokens: gru(embed(torch.tensor(tokens)))[0][-1], each, 4) for each in PROMPTS]
    assert [result.tokens for result in results] == expected


class Holder:
    def __init__(self, models):
        self.models = models

    def next_logits(self, tokens):
        return self.models["policy"](torch.tensor(tokens))


@pytest.mark.parametrize(
    "make",
    [
        lambda model: from_function(model, VOCAB),
        lambda model: from_function(lambda tokens: model(torch.tensor(tokens)), VOCAB),
        lambda model: from_recurrent(lambda token, state: (model(torch.tensor(token)), state), None, VOCAB),
        lambda model: from_function(functools.partial(lambda tokens, net: net(torch.tensor(tokens)), net=model), VOCAB),
        lambda model: from_function(Holder({"policy": model}).next_logits, VOCAB),
    ],
)
def test_a_module_in_training_mode_gives_one_output_and_stays_in_that_mode(make):
    model = torch.nn.Sequential(torch.nn.Embedding(VOCAB, VOCAB), torch.nn.Dropout(0.5), torch.nn.Identity().eval())
    with unspool.load(make(model)) as engine:
        outputs = [engine.generate([1], max_tokens=12).tokens for _ in range(4)]
    assert outputs == [greedy(lambda tokens: model[0].weight[tokens[-1]], [1], 12)] * 4
    assert [module.training for module in model.modules()] == [True, True, True, False]
