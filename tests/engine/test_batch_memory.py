"""A batch holds the pictures and the contexts of its running rows, however many rows it has."""

import copy
import gc
import weakref

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from tests.support.toys import Letters, assert_no_leak, toy_engine


def watch_contexts(engine, monkeypatch, key=lambda context: context):
    """How many of the contexts that the back end has been shown are alive, each time that it is shown another."""
    alive, counts, prepare = [], [], engine.backend.prepare

    def watched(prompt, context):
        alive.append(weakref.ref(key(context)))
        counts.append(sum(reference() is not None for reference in alive))
        return prepare(prompt, context)

    monkeypatch.setattr(engine.backend, "prepare", watched)
    return counts


@pytest.fixture
def no_collector():
    """Memory that waits for the cycle collector is not free."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_contexts_are_copied_as_their_rows_come_up(monkeypatch):
    rows = [unspool.Request([1 + row % 15], context={"audio": np.full(3, row)}) for row in range(60)]
    rows[7] = unspool.Request([10**6])
    options = {"max_tokens": 3, "ignore_eos": True}
    with toy_engine(ToyBackend(Letters.vocab_size, cuts="after_prompt"), max_sequences=2) as engine:
        expected = [engine.generate_batch([row], **options)[0].tokens for row in rows]
        engine.backend.feeds = type("Forgetful", (list,), {"append": lambda *_: None})()
        counts = watch_contexts(engine, monkeypatch, lambda context: context["audio"])
        results = engine.generate_batch(rows, **options)
        assert [result.tokens for result in results] == expected
        assert [row for row, result in enumerate(results) if result.error] == [7]
        assert len(counts) == 59 and max(counts) <= 8
        assert_no_leak(engine)


@pytest.mark.slow
@pytest.mark.usefixtures("no_collector")
def test_neither_the_batch_nor_the_prefix_cache_holds_every_picture(monkeypatch):
    from tests.backends.torch.test_images import picture, user
    from tests.backends.torch.vision import vision_model, vision_processor

    chats = [[user(picture(seed), "What?")] for seed in range(40)]
    model = copy.deepcopy(vision_model("llava"))
    with unspool.load(model, tokenizer=vision_processor("llava"), max_sequences=2) as engine:
        counts = watch_contexts(engine, monkeypatch)
        results = engine.generate_batch(chats, max_tokens=2)
        assert len(engine.logits(chats)) == 40
        assert len(counts) == 80 and max(counts) <= 16
        assert engine.generate(chats[-1], max_tokens=2).stats.cached_tokens > 0
        assert engine.generate(chats[0], max_tokens=2).tokens == results[0].tokens
