"""Media through the engine, under random logits."""

import itertools
import json
import os
from collections import Counter

import numpy as np
import pytest

import unspool
from tests.media.layouts import EOS, LAYOUTS, SIZE, VOCABS, obeys, parse, plain
from tests.support.models import ToyBackend
from unspool import media
from unspool.errors import InputError
from unspool.media import Image, Interleaved, MediaVocab, Text, Video
from unspool.results import to_json

GENERATIONS = int(os.environ.get("UNSPOOL_MEDIA_GENERATIONS", "1000"))
TAGGED, ROWS = VOCABS["tagged"], VOCABS["rows"]
STRATEGIES = [
    {},
    {"temperature": 1.0},
    {"temperature": 2.0, "n": 2},
    {"temperature": 1.0, "top_k": 3, "repetition_penalty": 1.5, "no_repeat_ngram": 2},
    {"temperature": 1.0, "guidance_scale": 3, "negative_prompt": [2]},
    {"temperature": 1.0, "guidance_scale": 5, "negative_prompt": [2], "guidance_on": "visual", "logprobs": 0},
    {"temperature": 1.0, "logit_bias": {EOS: 50}},
    {"temperature": 1.0, "logit_bias": {10: 50, 13: 50, 15: 50}, "ignore_eos": True},
    {"beams": 2, "n": 2},
]


@pytest.fixture
def engine():
    with unspool.load(ToyBackend(SIZE), eos_tokens=[EOS]) as engine:
        yield engine


def random_request(rng):
    """A layout's name, a constraint's name and arguments, and the part of a block that the prompt ends in."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    name = pick(*LAYOUTS, "tagged", "rows", "scattered")
    vocab = VOCABS[name]
    kind = pick(
        "Text", "Image", "Image", *["Interleaved"] * bool(vocab.image_start), *["Video"] * 2 * bool(vocab.video_start)
    )
    settings = {"then": pick("stop", "text")} if kind != "Text" else {}
    if kind in ("Video", "Interleaved") and vocab.video_start:
        settings |= {"frames": pick(None, None, 1, 2, 4), "first_timestamp": pick(None, None, 0, 2)}
        settings |= {"max_timestamp": pick(None, None, 1, 2)}
    if kind == "Text" or pick(True, False):
        return name, kind, settings, []
    grids = rng.integers(5, size=(settings.get("frames") or 1, vocab.height, vocab.width))
    if kind == "Image" or not vocab.video_start or (kind == "Interleaved" and pick(True, False)):
        block = vocab.image_tokens(grids[0])
    else:
        block = vocab.video_tokens(grids, first_timestamp=min(settings["first_timestamp"] or 0, 4 - len(grids)))
    begun = block[: rng.integers(len(block))]
    if not vocab.image_start:
        settings["codes_done"] = sum(token in LAYOUTS[name]["codes"] for token in begun)
    return name, kind, settings, begun


def shortest(layout, kind, settings, begun):
    """The fewest tokens that a valid output has, by arithmetic; None if the settings contradict each other."""
    size = {name: np.size(layout.get(name, ())) for name in [*LAYOUTS["rows"]]}
    grid, frames = layout["height"] * (layout["width"] + size["row_end"]), settings.get("frames") or 1
    if (settings.get("first_timestamp") or 0) + frames - 1 > (settings.get("max_timestamp") or 3):
        return None
    if kind == "Video" or 13 in begun:
        frame = size["frame_start"] + 1 + grid + size["frame_end"]
        return size["video_start"] + frames * frame + size["video_end"] - len(begun)
    return size["image_start"] + grid + size["image_end"] - len(begun) if kind == "Image" or begun else 0


@pytest.mark.slow
def test_every_generation_is_well_formed_or_refused_before_the_model_runs(engine):
    rng, tally = np.random.default_rng(0), Counter()
    while tally["generations"] < GENERATIONS:
        name, kind, settings, begun = random_request(rng)
        layout, limit = LAYOUTS[name], None if rng.random() < 0.03 else int(rng.integers(1, rng.choice([12, 45])))
        options = {"max_tokens": limit, "seed": tally["generations"], **STRATEGIES[rng.integers(len(STRATEGIES))]}
        options["max_tokens"] = limit = limit or (
            None if settings.get("then") == "stop" and kind != "Interleaved" else 60
        )
        prompt = [*rng.integers(1, 3, size=6).tolist(), *begun]
        engine.backend.feeds.clear()
        if (least := shortest(layout, kind, settings, begun)) is None or least > (limit or least):
            with pytest.raises(InputError, match="past max_timestamp" if least is None else f"={least} would do"):
                engine.generate(prompt, constraint=getattr(media, kind)(VOCABS[name], **settings), **options)
            assert not engine.backend.feeds
            tally["refused"] += 1
            continue
        result = engine.generate(prompt, constraint=getattr(media, kind)(VOCABS[name], **settings), **options)
        for candidate in result.candidates:
            tokens = candidate.tokens[:-1] if candidate.tokens[-1] == EOS else candidate.tokens
            blocks, case = parse(layout, begun + tokens), (name, kind, settings, begun, options, tokens)
            assert blocks is not None and obeys(blocks, kind, settings), case
            assert plain(candidate.value) == blocks, case
            assert len(candidate.tokens) <= (limit or len(candidate.tokens)), case
            tally.update(["generations", kind, candidate.finish_reason, "resumed" if begun else "fresh"])
            tally["second video"] += [block[0] for block in blocks].count("video") > 1
    print(dict(tally))
    assert len(tally) == 12 and all(tally.values())


def test_tags_cost_no_model_call_and_the_head_computes_only_codes(engine):
    result = engine.generate([1], constraint=Video(ROWS, frames=2, first_timestamp=1), speculate=False)
    assert (result.finish_reason, len(result.tokens)) == ("stop", 24)
    assert (result.stats.model_calls, result.stats.forced_tokens) == (12, 12)
    assert [feed.vocab.tolist() for call in engine.backend.feeds for feed in call] == [list(range(30, 36))] * 12


def test_greedy_codes_are_the_models_best(engine):
    tokens = engine.generate([1], constraint=Image(ROWS)).tokens
    best = [30 + engine.backend.logits([1, *tokens[:step]])[30:36].argmax() for step in (1, 2, 3, 5, 6, 7)]
    assert tokens == [10, *best[:3], 12, *best[3:], 12, 11]


def test_the_repetition_penalty_touches_text_only(engine):
    def run(penalty):
        options = {"repetition_penalty": penalty, "max_tokens": 60, "ignore_eos": True}
        return engine.generate([1], constraint=Video(ROWS, frames=4, then="text"), **options).value

    (video, text), (penalised_video, penalised_text) = run(1), run(50)
    assert video == penalised_video and text != penalised_text


def test_a_prompt_that_holds_the_last_code_needs_no_model_call(engine):
    grid = [[0, 1], [2, 3]]
    for name, held_back in (("tagged", 1), ("emu3", 3), ("janus", 0), ("llamagen", 0)):
        block = VOCABS[name].image_tokens(grid)
        cut = len(block) - held_back
        result = engine.generate([1, *block[:cut]], constraint=Image(VOCABS[name], codes_done=4))
        assert (result.tokens, result.finish_reason, result.value[0].codes.tolist()) == (block[cut:], "stop", grid)
    assert not engine.backend.feeds


def test_a_video_that_the_limit_ends_is_closed(engine):
    wants_more = {"logit_bias": {15: 100}, "constraint": Video(TAGGED, first_timestamp=0)}
    cut, whole = engine.generate([1], max_tokens=20, **wants_more), engine.generate([1], **wants_more)
    assert (cut.finish_reason, cut.value[0].timestamps) == ("closed", [0, 1])
    assert (whole.finish_reason, whole.value[0].timestamps) == ("stop", [0, 1, 2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}])
@pytest.mark.parametrize("constraint", [Interleaved(TAGGED), Video(TAGGED), Video(VOCABS["scattered"], then="text")])
def test_closed_means_that_the_limit_changed_the_output(engine, constraint, sampling):
    reasons = Counter()
    for seed, limit in itertools.product(range(25), (9, 16)):
        options = {"constraint": constraint, "seed": seed, "logit_bias": {EOS: 1}, **sampling}
        tight, free = (engine.generate([1 + seed % 2] * (1 + seed), max_tokens=n, **options) for n in (limit, 200))
        if tight.finish_reason != "length":
            assert (tight.finish_reason == "closed") == (tight.tokens != free.tokens[: len(tight.tokens)])
        reasons[tight.finish_reason] += 1
    assert reasons["closed"] and reasons["stop"]


@pytest.mark.parametrize("strategy", [{}, {"beams": 2}])
def test_a_block_that_does_not_fit_closes_the_output_only_if_it_is_wanted(engine, strategy):
    def reason(constraint, limit, bias):
        return engine.generate([1], constraint=constraint, max_tokens=limit, logit_bias=bias, **strategy).finish_reason

    assert reason(Interleaved(TAGGED), 5, {EOS: 50}) == reason(Video(TAGGED, None, 0), 15, {14: 50}) == "stop"
    assert reason(Interleaved(TAGGED), 5, {EOS: 50, 10: 99}) == reason(Video(TAGGED, None, 0), 15, {15: 50}) == "closed"
    assert reason(Video(TAGGED, None, 0), 15, {14: -np.inf}) == "closed"


def test_text_that_the_limit_ends_is_cut_as_usual(engine):
    result = engine.generate([1], constraint=Image(TAGGED, then="text"), max_tokens=9, ignore_eos=True)
    assert (result.finish_reason, result.value[1].tokens) == ("length", result.tokens[6:])


def test_a_block_must_fit_the_context():
    with unspool.load(ToyBackend(SIZE, context_length=8)) as engine:
        assert len(engine.generate([1, 1], constraint=Image(TAGGED)).tokens) == 6
        with pytest.raises(InputError, match="room for only 5"):
            engine.generate([1, 1, 1], constraint=Image(TAGGED))


def test_a_stream_gives_each_block_once_as_it_ends(engine):
    options = {"constraint": Interleaved(TAGGED), "temperature": 3, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    chunks = list(engine.stream([1], **options))
    blocks = [block for chunk in chunks for block in chunk.value or ()]
    assert blocks == chunks[-1].result.value == engine.generate([1], **options).value
    assert {block.kind for block in blocks} == {"text", "image", "video"}


def test_blocks_become_json(engine):
    result = engine.generate([1], constraint=Video(TAGGED, frames=1, first_timestamp=2))
    expected = [{"kind": "video", "codes": result.value[0].codes.tolist(), "timestamps": [2]}]
    assert json.loads(json.dumps(to_json(result)))["value"] == expected


def test_text_around_an_image_on_the_native_back_end(smol):
    vocab = MediaVocab(height=2, width=2, text=range(17, 48000), codes=range(48000, 49000), image_start=3, image_end=4)
    constraint = Image(vocab, then="text")
    result = smol.generate("Count: 1, 2,", constraint=constraint, max_tokens=14, min_tokens=14)
    image, text = result.value
    assert result.tokens[:6] == vocab.image_tokens(image.codes)
    assert result.text == text.text == smol.decode(result.tokens[6:])
    whole_rows = smol.generate("Count: 1, 2,", constraint=constraint, max_tokens=14, min_tokens=14, logprobs=0)
    assert whole_rows.tokens == result.tokens
    stopped = smol.generate("Count: 1, 2,", constraint=Text(vocab), stop="5")
    assert stopped.text == stopped.value[0].text == " 3, 4, "


def test_interleaved_may_stop_after_its_first_block(engine):
    options = {"prefix": [1, 2], "logit_bias": {10: 50}, "ignore_eos": True}
    result = engine.generate([1], constraint=Interleaved(TAGGED, then="stop"), **options)
    assert ([block.kind for block in result.value], result.finish_reason) == (["text", "image"], "stop")
    assert len(engine.generate([1], constraint=Interleaved(TAGGED), **options).value) > 2
