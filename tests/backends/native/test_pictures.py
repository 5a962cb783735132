"""Pictures on the native back end: against transformers, with the same bits, and with the cache that they keep."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unspool
from tests.backends.native.towers import CONFIGS, IMAGE, picture, reference, save, turn
from tests.checkpoint.lora.adapters import write_adapter
from unspool.backends.images import Tile
from unspool.backends.native.encoders import tower

SETTINGS = {"max_tokens": 6, "ignore_eos": True, "logit_bias": {IMAGE: -100}, "logprobs": 0}
FIRST = [turn("Here is some text that comes before it.", picture(31, 20), "What?")]
SECOND = [*FIRST, turn("A cat.", role="assistant"), turn(picture(9, 40, 1), picture(3, 3, 2), "And these?")]
FAMILIES = ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"]


@pytest.fixture
def pieces(monkeypatch):
    """The tile of each piece of work on a picture."""
    seen, work = [], Tile.work
    monkeypatch.setattr(Tile, "work", lambda tile: (seen.append(tile.key), work(tile)))
    return seen


def assert_like_transformers(engine, model, processor, chat):
    result = engine.generate(chat, **SETTINGS)
    prompt, logprobs = reference(model, processor, chat, result.tokens)
    assert engine.encode(chat) == prompt
    assert_allclose(result.logprobs, logprobs[range(6), result.tokens], atol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("kind", CONFIGS)
def test_each_family_equals_transformers(tmp_path, kind, published):
    model, processor = save(tmp_path, kind, save_original_format=published)
    with unspool.load(tmp_path, precision="exact", backend="native") as engine:
        for chat in (FIRST, SECOND):
            assert_like_transformers(engine, model, processor, chat)


def test_a_processor_of_ones_own_gives_the_settings(tmp_path):
    model, processor = save(tmp_path, "idefics3")
    processor.image_processor.do_image_splitting = False
    with unspool.load(tmp_path, precision="exact", backend="native", tokenizer=processor) as engine:
        assert_like_transformers(engine, model, processor, FIRST)


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_large_picture_has_the_same_bits_in_smaller_pieces(tmp_path, monkeypatch, pieces, precision):
    _, processor = save(tmp_path, "qwen3_vl")
    processor.image_processor.size.longest_edge = 3000
    chat = [turn(picture(52, 44))]
    with unspool.load(tmp_path, precision=precision, tokenizer=processor) as engine:
        whole, count = engine.logits([chat]), len(pieces)
        monkeypatch.setattr(tower, "_PIECE_ROWS", 100)
        monkeypatch.setattr(tower, "_PIECE_SCORES", 40_000)
        assert_array_equal(engine.logits([chat], cache_salt="again"), whole)
        assert len(pieces) > 5 * count


@pytest.mark.sweep
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_same_bits_in_any_batch_with_any_cuts_and_from_the_cache(tmp_path, kind):
    save(tmp_path, kind)
    other = [turn("Here is some text that comes before it.", picture(31, 20, 5), "What?")]
    chats = [FIRST, other, SECOND, [turn("No picture.")]]
    with unspool.load(tmp_path, threads=1) as engine:
        alone = [engine.generate(chat, **SETTINGS, cache_salt=str(n), speculate=0) for n, chat in enumerate(chats)]
    assert alone[0].logprobs != alone[1].logprobs
    with unspool.load(tmp_path, threads=3) as engine:
        engine.backend._cost.step_tokens = lambda depth: 3
        for _ in range(2):
            results = engine.generate_batch(chats, **SETTINGS, speculate=3)
            assert [result.logprobs for result in results] == [result.logprobs for result in alone]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_new_picture_keeps_the_cache_before_it(tmp_path, kind, pieces):
    save(tmp_path, kind)
    with unspool.load(tmp_path) as engine:
        first = engine.generate(FIRST, **SETTINGS)
        earlier = set(pieces)
        pieces.clear()
        engine.generate([turn(FIRST[0]["content"][0]["text"], picture(31, 20), "Why?")], **SETTINGS)
        assert not pieces
        second = engine.generate(SECOND, **SETTINGS)
        assert second.stats.cached_tokens >= first.stats.prompt_tokens - 4
        assert pieces
        assert earlier.isdisjoint(pieces)
        pieces.clear()
        assert engine.generate(FIRST, **SETTINGS, cache_salt="other").stats.cached_tokens == 0
        assert len(set(pieces)) == len(earlier)


def test_requests_that_run_together_compute_a_picture_once(tmp_path, pieces):
    save(tmp_path, "gemma3")
    with unspool.load(tmp_path) as engine:
        engine.generate([turn(picture(9, 9))], max_tokens=1)
        alone = len(pieces)
        engine.generate_batch([[turn(lead, picture(9, 9, 1))] for lead in "abc"], max_tokens=1)
        assert len(pieces) == 2 * alone


def test_other_requests_go_on_and_a_failing_picture_harms_none(tmp_path, monkeypatch):
    save(tmp_path, "idefics3")
    with unspool.load(tmp_path) as engine:
        started, answered = threading.Event(), threading.Event()

        def endless(tile):
            started.set()
            if answered.is_set():
                raise MemoryError

        with monkeypatch.context() as patch:
            patch.setattr(Tile, "work", endless)
            stream = engine.stream(FIRST, **SETTINGS)
            started.wait()
            assert len(engine.generate([turn("Hi")], **SETTINGS).tokens) == 6
            answered.set()
            with pytest.raises(unspool.UnspoolError, match="the vision tower"):
                list(stream)
        assert len(engine.generate(FIRST, **SETTINGS).tokens) == 6


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_constraints_beams_guidance_and_scores(tmp_path, kind):
    model, processor = save(tmp_path, kind)
    with unspool.load(tmp_path, precision="exact") as engine:
        result = engine.generate(FIRST, constraint=unspool.Choice(["cat", "dog"]), beams=2)
        assert result.value in ("cat", "dog")
        guided = engine.generate(FIRST, negative_prompt=[turn(picture(8, 8, 3))], guidance_scale=3, **SETTINGS)
        ours, theirs = (reference(model, processor, chat, [9])[1][0] for chat in (FIRST, [turn(picture(8, 8, 3))]))
        assert guided.tokens[0] == np.argmax((3 * ours - 2 * theirs)[:IMAGE])
        steered = engine.generate(FIRST, steer={0: np.ones(72)}, hidden_states=[1], **SETTINGS)
        plain = engine.generate(FIRST, hidden_states=[1], **SETTINGS)
        assert_allclose(steered.trace[0].hidden_states[1], plain.trace[0].hidden_states[1] + 1, atol=1e-4)
        assert engine.score(FIRST, [[9]])[0].score == pytest.approx(ours[9], abs=1e-3)


@pytest.mark.slow
def test_it_needs_no_torch(tmp_path):
    save(tmp_path, "qwen3_5")
    picture(20, 20).save(tmp_path / "picture.png")
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import unspool
chat = [{"role": "user", "content": [{"type": "image", "image": sys.argv[1] + "/picture.png"}]}]
print(len(unspool.load(sys.argv[1]).generate(chat, max_tokens=3, ignore_eos=True).tokens))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE).stdout.strip() == b"3"


@pytest.mark.slow
@pytest.mark.parametrize(("modules", "on_torch"), [(r".*text_model.*q_proj", False), (["q_proj"], True)])
def test_an_adapter_sends_pictures_to_torch_only_if_it_changes_the_tower(tmp_path, modules, on_torch):
    model, processor = save(tmp_path / "model", "idefics3")
    adapted = write_adapter(model, tmp_path / "lora", target_modules=modules)
    with unspool.load(tmp_path / "model", adapter=tmp_path / "lora", precision="exact") as engine:
        assert_like_transformers(engine, adapted, processor, FIRST)
        assert (engine.backend._other is not None) == on_torch


def test_a_setting_that_is_not_implemented_is_named(tmp_path):
    save(tmp_path, "gemma3")
    settings = json.loads((tmp_path / "processor_config.json").read_text())
    settings["image_processor"]["do_pan_and_scan"] = True
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    with unspool.load(tmp_path, backend="native") as engine, pytest.raises(unspool.InputError, match="do_pan_and_scan"):
        engine.generate(FIRST)
