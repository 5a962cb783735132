"""`from_cached`, `from_function(batched=True)` and `load(module)`, against the same model without a cache."""

import inspect
import warnings

import numpy as np
import pytest
import torch

import unspool
from examples import own_workspace
from tests.backends.adapters import home_made
from tests.backends.adapters.home_made import ROOM, VOCAB, Hidden, Preallocated, Transformer, Usual, uncached
from tests.backends.adapters.test_adapters import PROMPTS, greedy
from tests.support.toys import Listed, assert_no_leak
from unspool import InputError, Request, UnspoolWarning
from unspool.backends import from_cached, from_function, from_recurrent, from_stateful
from unspool.testing import check_backend

BACKENDS = {
    "preallocated": lambda: from_cached(Transformer(), Preallocated, VOCAB, prefix_cache=True),
    "growing": lambda: from_cached(Transformer(), home_made.Growing, VOCAB),
    "folded": lambda: from_cached(Transformer(), home_made.Folded, VOCAB),
    "a list a row": lambda: from_cached(Transformer(), home_made.ListPerRow, VOCAB),
    "late": lambda: from_cached(Transformer(), home_made.LateArchive, VOCAB),
    "select": lambda: from_cached(Transformer(), Hidden, VOCAB, select=Hidden.select, prefix_cache=True),
    "no chunks": lambda: from_cached(Transformer(masks_chunks=False), Preallocated, VOCAB, prefix_cache=True),
    "function": lambda: from_function(Transformer(), VOCAB, batched=True),
    "module": Usual,
    "module with tuples": lambda: Usual("tuple"),
    "module with transformers' cache": lambda: Usual("fills a cache"),
}
EIGHT = [[token, 1, 2] for token in range(8)]


def outputs(results):
    assert [result.error for result in results] == [None] * len(results)
    candidates = [each for result in results for each in result.candidates]
    return [each.tokens for each in candidates], np.concatenate([each.logprobs for each in candidates])


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:some sequences cannot share")
@pytest.mark.parametrize("kind", BACKENDS)
def test_every_strategy_gives_what_the_uncached_model_gives(kind):
    requests = [Request(prompt, max_tokens=4 + 3 * index) for index, prompt in enumerate(PROMPTS + EIGHT[:3])]
    requests += [
        Request(PROMPTS[2], beams=3, n=3),
        Request(PROMPTS[1], n=3, seed=0),
        Request(PROMPTS[1], particles=3, seed=0, constraint=Listed([[1, 2, 3, 4], [1, 5, 6], [7, 8, 9, 9]])),
        Request(PROMPTS[1], guidance_scale=2.0, negative_prompt=[4, 4]),
        Request([1, 2] * 4, speculate=3),
        Request(PROMPTS[2], window=4),
        Request(PROMPTS[2] + [3, 4] * 10, prefix=[5, 6, 7]),
    ]

    def run(engine):
        results = engine.generate_batch(requests, max_tokens=8, logprobs=0)
        results += engine.generate_batch(requests[-1:], max_tokens=8, logprobs=0)
        return outputs(results + engine.score(PROMPTS[1], [[2, 3], [4, 5, 6, 7] * 5]))

    with unspool.load(BACKENDS[kind]()) as engine, unspool.load(from_function(uncached, VOCAB)) as plain:
        (tokens, logprobs), (expected, expected_logprobs) = run(engine), run(plain)
        assert_no_leak(engine)
        with engine.borrow_backend() as backend:
            check_backend(backend, reference=uncached)
    assert tokens == expected and tokens[1] == greedy(uncached, PROMPTS[1], 7)
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


def test_it_makes_the_calls_of_a_loop_written_by_hand():
    model, caches = Transformer(), []
    backend = from_cached(lambda ids, cache: (caches.append(cache), model(ids, cache))[1], Preallocated, VOCAB)
    with unspool.load(backend) as engine, unspool.load(from_function(model, VOCAB, batched=True)) as function:

        def calls(prompts, on=engine, **options):
            model.shapes.clear()
            outputs(on.generate_batch(prompts, max_tokens=4, logprobs=0, **options))
            return model.shapes

        assert len(calls(EIGHT)) == 4 + 6  # The first request checks the model.
        assert calls(EIGHT) == [(8, 3), *[(8, 1)] * 3]
        assert all(cache is caches[-1] for cache in caches[-3:])
        assert calls([[9, *prompt * 14] for prompt in EIGHT] * 2) == [(16, 43), *[(16, 1)] * 3]
        assert calls(EIGHT[:1], n=8) == [(1, 3), *[(8, 1)] * 3]
        assert calls(EIGHT[:2], beams=4) == [(2, 3), *[(8, 1)] * 3]
        assert calls(EIGHT[:1], guidance_scale=2, negative_prompt=[5, 5, 5]) == [(2, 3), *[(2, 1)] * 3]
        # The first prompts that the prefix cache serves have the model's cuts tried.
        assert calls([[*prompt, 19, 19] for prompt in EIGHT])[11:] == [(8, 2), *[(8, 1)] * 3]
        assert calls([[*prompt, 18, 18] for prompt in EIGHT]) == [(8, 2), *[(8, 1)] * 3]
        calls(EIGHT, function)
        assert calls(EIGHT, function) == [(8, length) for length in range(3, 7)]
    assert model.training


def test_a_longer_prompt_reuses_a_row_unless_told_not_to():
    for prefix_cache, fed in (None, 9), (True, 9), (False, 12):
        model = Transformer()
        with unspool.load(from_cached(model, Preallocated, VOCAB, prefix_cache=prefix_cache)) as engine:
            engine.generate_batch(EIGHT, max_tokens=1)
            result = engine.generate(EIGHT[5] + PROMPTS[2], max_tokens=2)
        assert model.shapes[-2:] == [(1, fed), (1, 1)] and result.stats.cached_tokens == 12 - fed
        assert result.tokens == greedy(uncached, EIGHT[5] + PROMPTS[2], 2)


SCALE = 1.0


class NumpyModel:
    shift = 0.0

    def __init__(self):
        self.embed, self.calls = np.random.default_rng(0).normal(size=(VOCAB, VOCAB)), 0

    def step(self, ids, cache):
        self.calls += 1
        sums = cache["sum"] + np.tanh(SCALE * self.embed[ids] + self.shift).cumsum(1)
        cache["sum"] = sums[:, -1:]
        return sums


@pytest.mark.parametrize("change", ["nothing", "array", "global", "class", "tensor", "closure"])
def test_the_prefix_cache_is_emptied_by_a_change_in_what_the_step_names(change, monkeypatch):
    plain, model, settings = NumpyModel(), Transformer(), {"scale": 1.0}
    changes = {
        "nothing": lambda: None,
        "array": lambda: plain.embed[2].fill(3),
        "global": lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        "class": lambda: monkeypatch.setattr(NumpyModel, "shift", 1.0),
        "tensor": lambda: model.embed.weight.data[2, 5].add_(3),
        "closure": lambda: settings.update(scale=2.0),
    }

    def load():
        if change in ("tensor", "closure"):
            return unspool.load(from_cached(lambda i, c: settings["scale"] * model(i, c), Preallocated, VOCAB))
        return unspool.load(from_cached(plain.step, lambda rows: {"sum": np.zeros((rows, 1, VOCAB))}, VOCAB))

    with load() as engine, load() as fresh:
        engine.generate([1, 2, 3], max_tokens=1)
        assert engine.generate([1, 2, 3, 9], max_tokens=1).stats.cached_tokens == 3
        changes[change]()
        result, expected = (each.generate([1, 2, 3, 4, 5], max_tokens=2, logprobs=0) for each in (engine, fresh))
    assert result.stats.cached_tokens == (3 if change == "nothing" else 0)
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_step_that_a_setting_makes_depend_on_its_cuts_gets_whole_prompts():
    model = Transformer()
    backend = from_cached(lambda ids, cache, power: model(ids, cache) * ids.shape[1] ** power, Preallocated, VOCAB)
    with unspool.load(backend) as engine:
        for power, fed in (0, 2), (1, 5):
            engine.generate([1, 2, 3], max_tokens=1, context={"power": power})
            result = engine.generate([1, 2, 3, 4, 5], max_tokens=1, context={"power": power})
            assert (model.shapes[-1], result.stats.cached_tokens) == ((1, fed), 5 - fed)


class Compressing(home_made.Growing):
    """It forgets its oldest keys when `drops(calls, new tokens, length)` says so, which no short sequence shows."""

    def __init__(self, drops):
        self.pieces, self.drops, self.calls = {}, drops, 0

    def extend(self, layer, new):
        whole = super().extend(layer, new)
        self.calls += layer == 0 and self.drops is DROPS["after many steps"]
        if self.drops(self.calls, new.shape[1], whole.shape[1]):
            self.pieces[layer] = [whole[:, -8:].transpose(0, 1)]
        return whole


DROPS = {
    "never": lambda calls, new, length: False,
    "after a long prompt": lambda calls, new, length: new == length > 14,
    "after any long call": lambda calls, new, length: new > 14,
    "while it decodes": lambda calls, new, length: new == 1 and length > 20,
    "after many steps": lambda calls, new, length: calls == 9,
}


@pytest.mark.parametrize("context_length", [None, ROOM])
@pytest.mark.parametrize("when", DROPS)
def test_a_cache_that_is_compressed_only_at_long_lengths_gives_what_a_loop_by_hand_gives(when, context_length):
    model, tokens = Transformer().eval(), np.random.default_rng(0).integers(VOCAB, size=40).tolist()

    @torch.no_grad()
    def by_hand(prompt, output):
        cache = Compressing(DROPS[when])
        rows = [model(torch.tensor([ids]), cache)[0, -1] for ids in [prompt, *([token] for token in output[:-1])]]
        return [float(row.log_softmax(0)[token]) for row, token in zip(rows, output, strict=True)]

    def load():
        new_cache = lambda rows: Compressing(DROPS[when])  # noqa: E731
        return unspool.load(from_cached(model, new_cache, VOCAB, context_length=context_length))

    with load() as engine:
        prompt, cached = tokens[:3], []
        for new_tokens, more in (1, 1), (10, 2), (2, 9), (3, 0):
            result = engine.generate(prompt, max_tokens=new_tokens, logprobs=0)
            assert result.logprobs == pytest.approx(by_hand(prompt, result.tokens), abs=1e-4)
            cached.append(result.stats.cached_tokens)
            prompt = prompt + result.tokens + tokens[:more]
        assert_no_leak(engine)
    assert when != "never" or cached == [0, 3, 14, 18]
    with load() as engine:
        for length in 12, 18:
            (result,) = engine.score(tokens[:length], [tokens[length : length + 4]])
            assert result.logprobs == pytest.approx(by_hand(tokens[:length], result.tokens), abs=1e-4)


def test_with_a_context_length_a_growing_chat_has_its_cuts_tried_once_for_each_doubling():
    model, prompt, calls = Transformer(), [1] * 12, []
    with unspool.load(from_cached(model, Preallocated, VOCAB, context_length=ROOM)) as engine:
        for _ in range(5):
            model.shapes.clear()
            prompt = [*prompt, *engine.generate(prompt, max_tokens=1).tokens, 2]
            calls.append(list(model.shapes))
    assert calls[2:] == [[(1, 2)]] * 3


def test_a_step_that_returns_only_the_last_logits_has_its_chunks_tried_too():
    model = Transformer(masks_chunks=False)
    expected = float(torch.tensor(uncached([1, 2, 3, 4, 5])).log_softmax(0).max())
    with unspool.load(from_cached(lambda ids, cache: model(ids, cache)[:, -1], Preallocated, VOCAB)) as engine:
        engine.generate([1, 2], max_tokens=1)
        result = engine.generate([1, 2, 3, 4, 5], max_tokens=1, logprobs=0)
    assert result.logprobs == pytest.approx([expected], abs=1e-4)


def test_a_module_runs_prompts_of_any_length_together_and_is_watched():
    module = Usual()
    with unspool.load(module) as engine:
        engine.generate([1], max_tokens=1)
        for prompts in PROMPTS, [prompt + [1] * index for index, prompt in enumerate(PROMPTS, 1)]:
            module.shapes.clear()
            engine.generate_batch(prompts, max_tokens=3)
            assert module.shapes == [(3, len(prompts[2])), (3, 1), (3, 1)]
        # The short prompt's padding would pass the end of the context.
        short, _ = engine.generate_batch([[3], [4] * (ROOM - 3)], max_tokens=9)
        assert short.tokens == greedy(uncached, [3], 9)
        assert engine.generate(PROMPTS[1] + [9], max_tokens=1).stats.cached_tokens == len(PROMPTS[1])
        with torch.no_grad():
            module.head.bias[7] += 99
        result = engine.generate(PROMPTS[1] + [9, 9], max_tokens=1)
    assert (result.tokens, result.stats.cached_tokens) == ([7], 0)


def test_prompts_that_extend_one_cached_prompt_stay_together():
    module, prompts = Usual(), [[1, 2, 3] + [4] * length for length in (1, 2, 3)]
    with unspool.load(module) as engine:
        engine.generate([1, 2, 3], max_tokens=1)
        module.shapes.clear()
        results = engine.generate_batch(prompts, max_tokens=2)
        assert module.shapes == [(3, 6), (3, 1)] and not any(result.stats.cached_tokens for result in results)
        assert [result.tokens for result in results] == [greedy(uncached, prompt, 2) for prompt in prompts]
        results = engine.generate_batch([[1, 2, 3, 5], [1, 2, 3, 6]], max_tokens=1)
        assert module.shapes[2:] == [(2, 1)] and [result.stats.cached_tokens for result in results] == [3, 3]


def test_a_forward_replaced_after_loading_gets_the_calls_of_generate():
    module = Usual()
    with unspool.load(module) as engine:
        engine.generate([1, 2, 3], max_tokens=1)
        forward = module.head.forward
        module.head.forward = lambda hidden: forward(hidden)
        for prompt in [1, 2, 3], [1, 2, 3, 4]:
            engine.score(prompt, [[5, 6, 7]])
            assert module.shapes[-3:] == [(1, len(prompt)), (1, 1), (1, 1)]


@pytest.mark.parametrize("kind", [dict, lambda **values: type("Config", (), values)()])
def test_a_modules_config_may_be_a_dict_or_a_class(kind):
    module = Usual()
    module.config = kind(eos_token_id=3, block_size=ROOM)
    with unspool.load(module) as engine:
        assert (engine.info.eos_tokens, engine.info.context_length) == ((3,), ROOM)


def test_load_says_why_a_module_has_no_prefix_cache():
    cut, opaque = Usual(), Usual()
    cut.masks_chunks, opaque.noise = False, torch.Generator()
    for module, cause in (cut, "cut into other calls"), (opaque, "would go unseen"):
        with pytest.warns(UnspoolWarning, match=cause), unspool.load(module) as engine:
            engine.generate([1, 2, 3], max_tokens=1)
            result = engine.generate([1, 2, 3, 4, 5], max_tokens=2)
        assert (result.tokens, result.stats.cached_tokens) == (greedy(uncached, [1, 2, 3, 4, 5], 2), 0)


def test_a_state_that_starts_with_one_array_twice_joins_running_ones_unharmed():
    zeros, embed = np.zeros((1, VOCAB)), np.random.default_rng(0).normal(size=(VOCAB, VOCAB))

    def step(token, state):
        cell = state[1] + embed[token] * (1 + state[0])
        return np.tanh(cell), (np.tanh(cell), cell)

    requests = [Request([1 + index, 2], max_tokens=length) for index, length in enumerate([2, 12, 5])]
    backends = (from_recurrent(step, (zeros, zeros), VOCAB, batch_axis=axis) for axis in (0, None))
    joined, alone = (unspool.load(each, max_sequences=2).generate_batch(requests, logprobs=0) for each in backends)
    assert outputs(joined)[1] == pytest.approx(outputs(alone)[1], abs=1e-5)


def test_a_module_that_ignores_its_mask_is_not_padded():
    with pytest.warns(UnspoolWarning, match="padding"), unspool.load(Usual(reads_mask=False)) as engine:
        results = engine.generate_batch(PROMPTS, max_tokens=4)
    assert [result.tokens for result in results] == [greedy(uncached, prompt, 4) for prompt in PROMPTS]
    with pytest.raises(InputError, match="wrap it with from_cached"):
        unspool.load(Transformer())


def faulty(fault):
    model, outside = Transformer(), {}
    steps = {
        "mixes rows": lambda ids, cache: (logits := model(ids, cache)) + logits.mean(0),
        "one row only": lambda ids, cache: model(ids, cache).view(1, ids.shape[1], VOCAB),
        "returns a cache": lambda ids, cache: (model(ids, cache), [cache]),
        "depends on cuts": lambda ids, cache: model(ids, cache) * ids.shape[1],
        "state outside": lambda ids, cache: model(ids, outside["cache"]),
    }
    if fault == "function":
        return from_function(lambda ids: steps["mixes rows"](ids, None), VOCAB, batched=True)
    if fault == "state outside":
        return from_cached(steps[fault], lambda rows: outside.update(cache=Preallocated(rows)), VOCAB)
    if fault == "counter outside":

        def step(ids, cache):
            outside["position"] += ids.shape[1]
            return model(ids) + model.position.weight[outside["position"], 0]

        return from_cached(step, lambda rows: outside.update(position=0), VOCAB)
    if fault == "noted size":
        return from_cached(lambda ids, shape: model(ids).view(*shape, -1, VOCAB), lambda rows: (rows,), VOCAB)
    if fault == "wrong select":
        return from_cached(model, Hidden, VOCAB, select=lambda cache, rows: cache.select([0] * len(rows)))
    return from_cached(steps.get(fault, model), Preallocated if fault in steps else Hidden, VOCAB, prefix_cache=True)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("mixes rows", r"other logits than alone after its prompt: they differ by \d"),
        ("function", "fn must treat the rows.*other logits"),
        ("one row only", "a batch of 2 gave RuntimeError"),
        ("returns a cache", "change the cache in place"),
        ("depends on cuts", "prefix_cache=True needs"),
        ("state outside", "keep all its state in the cache"),
        ("counter outside", "keep all its state in the cache"),
        ("noted size", "selecting rows of the cache gave"),
        ("wrong select", "after its row was selected"),
        ("no select", r"pass select\(cache, rows\)"),
    ],
)
def test_a_model_that_a_batch_would_change_is_refused(fault, cause):
    with unspool.load(faulty(fault)) as engine:
        for _ in range(2):
            with pytest.raises(InputError, match=cause):
                engine.generate([1, 2, 3], max_tokens=2)
        assert_no_leak(engine)


def test_rounding_in_16_bits_is_not_taken_for_a_fault():
    model = Transformer().bfloat16()
    with unspool.load(from_cached(model, home_made.Growing, VOCAB)) as engine:
        assert all(len(result.tokens) == 3 for result in engine.generate_batch(EIGHT, max_tokens=3))


def traced(ids):
    ids = np.asarray(ids).reshape(len(ids), -1)
    return np.eye(VOCAB)[(ids[:, -1] + 1) % VOCAB], {"last": ids[:, -1], "pair": torch.tensor(ids[:, [-1, -1]])}


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_cached(lambda ids, cache: traced(ids), lambda rows: None, VOCAB),
        lambda: from_function(lambda tokens: traced([tokens]), VOCAB),
        lambda: from_function(lambda ids: (np.eye(VOCAB)[(ids + 1) % VOCAB], traced(ids)[1]), VOCAB, batched=True),
        lambda: from_recurrent(lambda ids, state: (traced(ids), state), None, VOCAB, batch_axis=0),
        lambda: from_stateful(Hidden(1), traced, lambda: None, VOCAB, batch_axis=0),
    ],
)
def test_each_token_gets_the_trace_of_the_step_that_predicted_it(make):
    options = [{"constraint": Listed([[4, 8, 8, 3], [6, 8, 8, 3]])}, {}, {"beams": 2, "n": 2}, {"prefix": [9, 9]}]
    with unspool.load(make()) as engine:
        results = engine.generate_batch([Request([1, 2], **each) for each in options], max_tokens=5)
        results += engine.score([1, 2], [[7, 3, 5]])
    for candidate in (each for result in results for each in result.candidates):
        before = [2, *candidate.tokens[:-1]]
        assert [(entry.last, entry.pair.tolist()) for entry in candidate.trace] == [(t, [t, t]) for t in before]


@pytest.mark.parametrize(("traces", "cause"), [({"source": [0]}, "uses itself"), ({"x": [0] * 5}, "one a sequence")])
def test_a_trace_that_cannot_be_used_is_refused(traces, cause):
    with pytest.raises(InputError, match=cause):
        unspool.load(from_function(lambda ids: (traced(ids)[0], traces), VOCAB, batched=True)).generate([1])


def test_requests_with_equal_contexts_share_calls():
    model = Transformer()
    backend = from_cached(lambda ids, cache, bias: model(ids, cache) + bias, Preallocated, VOCAB)
    requests = [Request(prompt, context={"bias": 99 * torch.eye(VOCAB)[prompt[0] % 2]}) for prompt in EIGHT]
    with unspool.load(backend) as engine:
        assert [result.tokens for result in engine.generate_batch(requests, max_tokens=2)] == [[0, 0], [1, 1]] * 4
    assert model.shapes[-4:] == [(4, 3), (4, 3), (4, 1), (4, 1)]


def test_a_stateful_cache_that_starts_as_none_batches_or_says_why_not():
    model = Transformer()

    def step(ids):
        model.cache = model.cache or home_made.Folded(len(ids))
        return model(ids, model.cache)

    backend = from_stateful(model, step, lambda: setattr(model, "cache", None), VOCAB, batch_axis=0, shared=["shapes"])
    with unspool.load(backend) as engine:
        prompts = [prompt * 14 for prompt in EIGHT] * 2
        with warnings.catch_warnings(action="error"):
            results = engine.generate_batch(prompts, max_tokens=3)
        assert model.shapes[-3:] == [(16, 42), (16, 1), (16, 1)]
        assert [result.tokens for result in results] == [greedy(uncached, prompt, 3) for prompt in prompts]
        with pytest.warns(UnspoolWarning, match=r"cannot share a call.*'cache\.layers'"):
            engine.generate_batch(PROMPTS, max_tokens=3)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("codebooks", [2, 4])
def test_codebooks_are_not_read_as_positions(codebooks, batched):
    def fn(tokens):
        return np.zeros((len(tokens), codebooks, VOCAB) if batched else (codebooks, VOCAB))

    with pytest.raises(InputError, match="codebooks"):
        unspool.load(from_function(fn, VOCAB, batched=batched)).generate([1] * codebooks, max_tokens=1)


@pytest.mark.parametrize("shape", [(3, VOCAB), (1, 3, VOCAB)])
def test_a_stateful_models_codebooks_are_refused_even_if_it_gets_only_one_call(shape):
    model = NumpyModel()
    backend = from_stateful(model, lambda ids: (setattr(model, "calls", 1), np.zeros(shape))[1], lambda: None, VOCAB)
    with pytest.raises(InputError, match="codebooks"):
        unspool.load(backend).generate([1, 2, 3], max_tokens=1)


def test_the_workspace_example_equals_its_loop_by_hand_in_as_many_calls(capsys, monkeypatch):
    assert len(inspect.getsource(own_workspace.adapt).splitlines()) < 15
    own_workspace.main()
    verdict, *beams = capsys.readouterr().out.splitlines()
    assert verdict.endswith("True") and len(set(beams)) == 3 and all(beam[3] == "-" for beam in beams)

    model, calls = own_workspace.WorkspaceModel(own_workspace.Characters.vocab_size), []
    step = model.step
    monkeypatch.setattr(model, "step", lambda *arguments: (calls.append(1), step(*arguments))[1])
    with own_workspace.adapt(model) as engine:
        engine.generate([1], max_tokens=1)
        for settings in (
            {"budget": 0},
            {"budget": 3},
            {"budget": 3, "forced": [own_workspace.WRITE, own_workspace.READ]},
        ):
            expected = own_workspace.by_hand(model, EIGHT, 10, **settings)
            calls.clear()
            results = engine.generate_batch(EIGHT, max_tokens=10, context=settings)
            assert list(map(own_workspace.as_by_hand, results)) == expected and len(calls) == 10


def test_without_a_context_length_a_long_chat_costs_no_more_than_without_the_prefix_cache():
    fed, logits = [], np.eye(10, dtype=np.float32)

    def step(ids, cache):
        fed.append(ids.size)
        sums = cache["sum"] + ids.cumsum(1)
        cache["sum"] = sums[:, -1:]
        return logits[sums % 10]

    def chat(engine, first):
        prompt, costs = [first] * 300, []
        for _ in range(5):
            fed.clear()
            tokens = engine.generate(prompt, max_tokens=1).tokens
            assert tokens == [sum(prompt) % 10]
            costs.append(sum(fed))
            fed.clear()
            prompt = [*prompt, *tokens, *[1] * 9]
        return costs

    with unspool.load(from_cached(step, lambda rows: {"sum": np.zeros((rows, 1), int)}, 10)) as engine:
        assert chat(engine, 1)[2:] == [320, 330, 340]
        assert chat(engine, 2)[2:] == [10, 10, 10]  # One trial serves every chat that is no longer.
