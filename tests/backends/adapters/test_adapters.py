"""Each adapter against a plain loop over the user's own model."""

import collections
import copy
import dataclasses
import logging
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import unspool
from unspool.backends import from_function, from_recurrent, from_stateful
from unspool.testing import check_backend

VOCAB, WIDTH = 20, 8
PROMPTS = [[3], [5, 1, 9, 9, 2], [7, 4, 0, 11, 13, 2, 8, 19, 6]]
EMBED, MIX, HEAD = (
    np.random.default_rng(seed).standard_normal(shape)
    for seed, shape in enumerate([(VOCAB, WIDTH), (WIDTH, WIDTH), (WIDTH, VOCAB)])
)
Pair = collections.namedtuple("Pair", "hidden steps")


def cell(token, hidden):
    return np.tanh(EMBED[token] + 0.4 * hidden @ MIX)


def every_row(tokens):
    hidden = np.zeros(WIDTH)
    return np.array([(hidden := cell(token, hidden)) @ HEAD for token in tokens])


def last_row(tokens):
    return every_row(tokens)[-1]


def greedy(next_logits, prompt, count, window=None):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(next_logits(tokens[-window:] if window else tokens).argmax()))
    return tokens[len(prompt) :]


def beam_search(next_logits, prompt, count, width):
    beams = [(0.0, [])]
    for _ in range(count):
        rows = [torch.as_tensor(next_logits(prompt + tokens)).log_softmax(0).tolist() for _, tokens in beams]
        grown = [(s + row[t], [*tokens, t]) for (s, tokens), row in zip(beams, rows, strict=True) for t in range(VOCAB)]
        beams = sorted(grown, reverse=True)[:width]
    return beams


@dataclasses.dataclass
class Nested:
    layers: list


def step_in_place(token, state):
    pair = state.layers[0]["pair"]
    pair.hidden[:] = cell(token, pair.hidden)
    pair.steps.append(token)
    return pair.hidden @ HEAD, state


def step_batch(tokens, state):
    hidden = torch.tensor(cell(tokens.numpy(), state["hidden"][0].numpy()))
    return hidden @ torch.tensor(HEAD), {"hidden": hidden[None]}


class Block:
    def __init__(self):
        self.hidden = np.zeros(WIDTH)


class NumpyModel:
    def __init__(self):
        self.blocks, self.head = [Block()], HEAD
        self.lock, self.log = threading.Lock(), logging.getLogger("model")

    def step(self, ids):
        rows = []
        for token in ids[0]:
            self.blocks[0].hidden[:] = cell(token, self.blocks[0].hidden)
            rows.append(self.blocks[0].hidden @ self.head)
        return np.array([rows])

    def reset(self):
        self.blocks[0].hidden.fill(0)


def stateful(**settings):
    model = NumpyModel()
    return from_stateful(model, step=model.step, reset=model.reset, vocab_size=VOCAB, **settings)


def plain_step(token, hidden):
    return cell(token, hidden) @ HEAD, cell(token, hidden)


BACKENDS = {
    "last row": lambda: from_function(last_row, vocab_size=VOCAB),
    "every row": lambda: from_function(every_row, vocab_size=VOCAB),
    "torch rows": lambda: from_function(lambda tokens: torch.tensor(every_row(tokens))[None], vocab_size=VOCAB),
    "step": lambda: from_recurrent(plain_step, lambda: np.zeros(WIDTH), vocab_size=VOCAB, prefix_cache=True),
    "nested": lambda: from_recurrent(step_in_place, Nested([{"pair": Pair(np.zeros(WIDTH), [])}]), vocab_size=VOCAB),
    "batched": lambda: from_recurrent(step_batch, {"hidden": torch.zeros(1, 1, WIDTH)}, VOCAB, batch_axis=1),
    "stateful": stateful,
    "stateful, shared weights": lambda: stateful(shared=["head"]),
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]()


@pytest.mark.sweep
def test_keeps_the_protocol(backend):
    check_backend(backend, reference=last_row)


@pytest.mark.sweep
def test_batches_beams_windows_and_scores_equal_plain_loops(backend):
    with unspool.load(backend) as engine:
        for window in (None, 3):
            results = engine.generate_batch(PROMPTS, max_tokens=8, window=window)
            assert [result.tokens for result in results] == [greedy(last_row, each, 8, window) for each in PROMPTS]
        for prompt, result in zip(PROMPTS, engine.generate_batch(PROMPTS, max_tokens=5, beams=3, n=3), strict=True):
            scores, beams = zip(*beam_search(last_row, prompt, 5, 3), strict=True)
            assert [candidate.tokens for candidate in result.candidates] == list(beams)
            assert [candidate.score for candidate in result.candidates] == pytest.approx(scores, abs=1e-4)
            assert [each.score for each in engine.score(prompt, beams)] == pytest.approx(scores, abs=1e-4)


def test_recurrent_state_is_reused_only_when_asked():
    for prefix_cache, cached in ((True, 5), (False, 0)):
        engine = unspool.load(from_recurrent(plain_step, np.zeros(WIDTH), VOCAB, prefix_cache=prefix_cache))
        engine.generate(PROMPTS[1], max_tokens=1)
        result = engine.generate(PROMPTS[1] + PROMPTS[2], max_tokens=4)
        assert (result.stats.cached_tokens, result.tokens) == (cached, greedy(last_row, PROMPTS[1] + PROMPTS[2], 4))


def test_batched_steps_share_a_call():
    sizes = []

    def step(tokens, state):
        sizes.append(len(tokens))
        return step_batch(tokens, state)

    backend = from_recurrent(step, {"hidden": torch.zeros(1, 1, WIDTH)}, VOCAB, batch_axis=1)
    unspool.load(backend).generate_batch([[1], [2, 3], [4]], max_tokens=3)
    assert sizes == [3, 1, 3, 3]


class LinearAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.dropout = torch.nn.Dropout(0.5)
        self.register_buffer("attn_S", torch.zeros(WIDTH, WIDTH))
        self.attn_z = torch.zeros(WIDTH)

    def forward(self, inputs):
        queries, keys, values = self.project(inputs).chunk(3, -1)
        outputs = []
        for query, key, value in zip(queries.exp(), keys.exp(), values, strict=True):
            self.attn_S.data.add_(torch.outer(key, value))
            self.attn_z = self.attn_z + key
            outputs.append(query @ self.attn_S / (query @ self.attn_z))
        return inputs + self.dropout(torch.stack(outputs))


class Thinker(torch.nn.Module):
    """Its thought moves once a call, so its logits depend on where the input is cut."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(VOCAB, WIDTH)
        self.blocks = torch.nn.ModuleList([LinearAttention(), LinearAttention()])
        self.head = torch.nn.Linear(WIDTH, VOCAB)

    def reset_thought(self, batch_size):
        self.thought = torch.zeros(batch_size, WIDTH)

    def tick_chunk(self, ids):
        hidden = self.embed(ids[0]) + self.thought
        for block in self.blocks:
            hidden = block(hidden)
        self.thought = torch.tanh(self.thought + hidden.mean(0))
        return self.head(hidden)[None]


def clear(model):
    model.reset_thought(1)
    for block in model.blocks:
        block.attn_S.zero_()
        block.attn_z.zero_()


def thinker_logits(whole):
    """A plain loop that feeds the first `whole` tokens at once, and the rest one by one."""
    model = Thinker().eval()

    @torch.no_grad()
    def next_logits(tokens):
        clear(model)
        chunks = [tokens[:whole], *([token] for token in tokens[whole:])]
        return [model.tick_chunk(torch.tensor([chunk])) for chunk in chunks][-1][0, -1]

    return next_logits


def wrap(model):
    return from_stateful(model, step=model.tick_chunk, reset=lambda: clear(model), vocab_size=VOCAB)


@pytest.mark.slow
def test_each_mode_equals_a_plain_loop_on_a_model_that_depends_on_its_cuts():
    backend = wrap(Thinker())
    check_backend(backend)
    backend.step_tokens = 4
    with unspool.load(backend) as engine:
        carried = [result.tokens for result in engine.generate_batch(PROMPTS, max_tokens=12)]
        windowed = [result.tokens for result in engine.generate_batch(PROMPTS, max_tokens=12, window=12)]
        searched = engine.generate(PROMPTS[1], max_tokens=4, beams=3)
    assert carried == [greedy(thinker_logits(len(prompt)), prompt, 12) for prompt in PROMPTS]
    assert windowed == [greedy(thinker_logits(12), prompt, 12, window=12) for prompt in PROMPTS]
    assert carried != windowed
    assert searched.tokens == beam_search(thinker_logits(len(PROMPTS[1])), PROMPTS[1], 4, 3)[0][1]


def test_the_owners_state_survives():
    model = Thinker()
    model.reset_thought(1)
    model.tick_chunk(torch.tensor([[1, 2, 3]]))  # This leaves autograd history in its attributes.
    weights, thought, sums = copy.deepcopy(model.state_dict()), model.thought, model.blocks[1].attn_z.clone()
    result = unspool.load(wrap(model)).generate(PROMPTS[1], max_tokens=6)
    assert result.tokens == greedy(thinker_logits(len(PROMPTS[1])), PROMPTS[1], 6)
    assert model.training
    assert model.thought is thought
    assert torch.equal(model.blocks[1].attn_z, sums)
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())


def test_a_torch_module_gets_a_tensor():
    module = torch.nn.Embedding(VOCAB, VOCAB)
    result = unspool.load(from_function(module, vocab_size=VOCAB)).generate([3], max_tokens=4)
    assert result.tokens == greedy(lambda tokens: module.weight[tokens[-1]], [3], 4)


def biased_stateful():
    model = NumpyModel()
    return from_stateful(model, lambda ids, bias: model.step(ids) + bias, model.reset, VOCAB)


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_function(lambda tokens, context: last_row(tokens) + context["bias"], VOCAB),
        lambda: from_function(lambda tokens, bias: last_row(tokens) + bias, VOCAB),
        lambda: from_recurrent(lambda token, state: (state, state), lambda bias: bias, VOCAB, prefix_cache=True),
        lambda: from_recurrent(
            lambda ids, state, bias: (state + bias, state), np.zeros((1, VOCAB)), VOCAB, batch_axis=0
        ),
        biased_stateful,
    ],
)
def test_context_reaches_the_model(make):
    items = [unspool.Request([1, 2], context={"bias": 99 * np.eye(VOCAB)[token]}) for token in (4, 17)]
    with unspool.load(make()) as engine:
        for _ in range(2):
            assert [result.tokens for result in engine.generate_batch(items, max_tokens=2)] == [[4, 4], [17, 17]]


def test_context_that_nothing_takes_or_that_is_missing_is_refused():
    with pytest.raises(unspool.InputError, match=r"context has \['bias'\]"):
        unspool.load(from_function(last_row, VOCAB)).generate([1], context={"bias": 1})
    with pytest.raises(unspool.InputError, match="bias"):
        unspool.load(biased_stateful()).generate([1])


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (from_function(lambda tokens: np.zeros(19), VOCAB), r"shape \[20\], \[3, 20\] or \[1, 3, 20\].*shape \[19\]"),
        (from_function(lambda tokens: np.zeros((2, VOCAB)), VOCAB), r"returned shape \[2, 20\]"),
        (from_function(lambda tokens: None, VOCAB), "returned a NoneType"),
        (from_recurrent(lambda token, state: (state, state), np.zeros(4), VOCAB), r"shape \[20\].*shape \[4\]"),
        (from_recurrent(lambda token, state: state, np.zeros(VOCAB), VOCAB), r"must return \(logits, state\)"),
        (from_recurrent(lambda ids, state: (state, state), np.zeros((1, 4)), VOCAB, batch_axis=0), r"shape \[1, 20\]"),
    ],
)
def test_logits_of_the_wrong_shape_name_the_expected_one(backend, message):
    with pytest.raises(unspool.InputError, match=message):
        unspool.load(backend).generate([1, 2, 3])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_function(last_row, 0), "vocab_size"),
        (lambda: from_function("gpt2", VOCAB), "must be callable"),
        (lambda: from_recurrent(last_row, None, VOCAB), r"step\(token, state\)"),
        (lambda: from_stateful(last_row, last_row, dict, VOCAB), "attributes of its own"),
        (lambda: stateful(shared=["haed"]), "haed"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(unspool.InputError, match=message):
        make()


def test_adapters_and_checks_do_not_import_torch():
    code = "import sys, unspool.backends, unspool.testing; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_is_short_and_runs(capsys):
    path = Path(__file__).parents[3] / "examples" / "own_model.py"
    assert len(path.read_text().splitlines()) < 20
    runpy.run_path(str(path))
    assert len(capsys.readouterr().out.splitlines()) == 3
