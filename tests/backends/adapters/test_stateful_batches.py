"""`from_stateful(batch_axis=)`, against the same modules run one sequence at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unspool
from tests.support.toys import assert_no_leak
from unspool import InputError, Request
from unspool.backends import from_stateful
from unspool.testing import check_backend

VOCAB, WIDTH = 20, 4
EMBED, MIX, HEAD = (
    np.random.default_rng(seed).standard_normal(shape)
    for seed, shape in enumerate([(VOCAB, WIDTH), (WIDTH, WIDTH), (WIDTH, VOCAB)])
)


class Rnn:
    """Its weights are attributes too, and their first size is that of a batch of four."""

    axis = 0

    def __init__(self):
        self.mix = MIX.copy()
        self.reset()

    def reset(self):
        self.hidden = np.zeros((1, WIDTH))

    def absorb(self, inputs):
        self.hidden[:] = np.tanh(inputs + 0.4 * self.hidden @ self.mix)
        return self.hidden @ HEAD

    def step(self, ids):
        return np.stack([self.absorb(EMBED[column]) for column in ids.T], axis=1)


class Lazy(Rnn):
    """Makes its state and a constant at the first step, in an object of its own, and counts its steps."""

    def reset(self):
        self.cache, self.steps = None, 0

    def absorb(self, inputs):
        self.cache = self.cache or SimpleNamespace(past=[np.zeros_like(inputs)], mix=MIX * 0.4)
        self.steps += 1
        self.cache.past.append(np.tanh(inputs + sum(self.cache.past) @ self.cache.mix / self.steps))
        return self.cache.past[-1] @ HEAD


class Gru(torch.nn.Module):
    axis = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = torch.nn.Embedding(VOCAB, 8), torch.nn.Linear(8, VOCAB)
        self.gru = torch.nn.GRU(8, 8, num_layers=2, batch_first=True)
        self.register_buffer("hidden", torch.zeros(2, 1, 8))

    def reset(self):
        self.hidden = torch.zeros(2, 1, 8)

    def step(self, ids):
        outputs, self.hidden = self.gru(self.embed(ids), self.hidden)
        return 9 * self.head(outputs)


def wrap(model, shapes=None, **settings):
    def step(ids):
        if shapes is not None:
            shapes.append(tuple(ids.shape))
        return model.step(ids)

    return from_stateful(model, step, model.reset, VOCAB, **settings)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [Rnn, Lazy, Gru])
def test_a_batch_gives_what_each_sequence_gives_alone(kind):
    check_backend(wrap(kind(), batch_axis=kind.axis))
    requests = [Request([3, token], max_tokens=2 + token) for token in range(4)]
    requests += [Request([5, 1, 9], beams=4, n=4), Request([7], n=3, seed=0), Request([1, 2, 3, 4], window=3)]
    outputs, shapes = [], []
    for backend in (wrap(kind()), wrap(kind(), shapes, batch_axis=kind.axis)):
        with unspool.load(backend) as engine:
            results = engine.generate_batch(requests, max_tokens=7, logprobs=0) + engine.score([1], [[2, 3], [4, 5, 6]])
            outputs.append([each for result in results for each in result.candidates or [result]])
            assert_no_leak(engine)
    assert len(outputs[0]) == 14 and max(shapes)[0] >= 4
    for alone, batched in zip(*outputs, strict=True):
        assert batched.error is None and batched.tokens == alone.tokens
        assert batched.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_sequences_that_go_on_together_take_one_call_a_step_and_stay_joined():
    model, shapes, buffers = Rnn(), [], []
    backend = from_stateful(
        model, lambda ids: (buffers.append(model.hidden), model.step(ids))[1], model.reset, VOCAB, batch_axis=0
    )
    prompts = [[token, 1, 2] for token in range(8)]
    with unspool.load(backend) as engine, unspool.load(wrap(Rnn(), shapes, batch_axis=0)) as counted:
        engine.generate_batch(prompts, max_tokens=5)
        counted.generate([1], max_tokens=1)
        shapes.clear()
        counted.generate_batch(prompts, max_tokens=5)
    assert shapes == [(8, 3), *[(8, 1)] * 4]
    assert all(buffer is buffers[-1] for buffer in buffers[-5:]) and model.hidden.shape == (1, WIDTH)


def test_what_reset_makes_of_a_context_stays_with_its_sequence():
    model = Rnn()

    def reset(mood, gain):
        model.hidden, model.mix = np.full((1, WIDTH), mood), MIX * gain

    requests = [Request([3], context={"mood": mood, "gain": gain}) for mood in (-3.0, 3.0) for gain in (1, -2)]
    backends = [from_stateful(model, model.step, reset, VOCAB, batch_axis=axis) for axis in (None, 0)]
    alone, batched = (
        [result.score for result in unspool.load(backend).generate_batch(requests, max_tokens=6, logprobs=0)]
        for backend in backends
    )
    assert batched == pytest.approx(alone, abs=1e-4) and len(set(alone)) == 4


@pytest.mark.parametrize("keep", [np.int64, lambda speaker: torch.eye(2)[speaker]])
def test_sequences_that_differ_only_in_a_constant_are_not_joined(keep):
    model = Gru()

    def reset(speaker):
        model.reset()
        model.speaker = keep(speaker)

    def step(ids):
        return model.step(ids) + 99 * (torch.arange(VOCAB) == int(torch.as_tensor(model.speaker).flatten()[-1]))

    with unspool.load(from_stateful(model, step, reset, VOCAB, batch_axis=1)) as engine:
        results = engine.generate_batch([Request([3], context={"speaker": each}) for each in (0, 1)], max_tokens=2)
    assert [result.tokens for result in results] == [[0, 0], [1, 1]]


class MixesRows(Rnn):
    def absorb(self, inputs):
        return super().absorb(inputs.mean(axis=0))


@pytest.mark.parametrize(("model", "cause"), [(Gru, "a batch of 2 gave RuntimeError"), (MixesRows, "other logits")])
def test_a_module_that_does_not_batch_on_that_axis_is_refused(model, cause):
    with unspool.load(wrap(model(), batch_axis=0)) as engine:
        for _ in range(2):
            with pytest.raises(InputError, match=f"batch_axis=0.*{cause}"):
                engine.generate([1, 2, 3])
        assert_no_leak(engine)
