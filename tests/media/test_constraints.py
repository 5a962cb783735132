"""The media constraints alone, with no engine."""

import itertools

import numpy as np
import pytest

from tests.media.layouts import EOS, LAYOUTS, SIZE, VOCABS, obeys, parse, plain, setup_for
from unspool import media
from unspool.errors import InputError
from unspool.media import Image, Interleaved, MediaVocab, Text, Video
from unspool.testing import check_constraint

TAGGED, ROWS, EMU3, JANUS, LLAMAGEN = (VOCABS[name] for name in ("tagged", "rows", "emu3", "janus", "llamagen"))
FRAME = [[0, 1], [2, 3]]
TINY = {
    "text": [1],
    "codes": [2],
    "timestamps": [3, 4, 5],
    "height": 1,
    "width": 1,
    "image_start": 6,
    "image_end": 7,
    "video_start": 8,
    "video_end": 9,
}


def after(constraint, tokens, **setup):
    state = constraint.start(setup_for(**setup))
    for token in tokens:
        assert token in state.allowed()
        state.advance(token)
    return state


def every_output(state, tokens, budget):
    if state.complete:
        yield tokens
    else:
        assert len(tokens) < budget and len(state.allowed()), f"stuck after {tokens}"
    for token in state.allowed().ids.tolist() if len(tokens) < budget else ():
        twin = state.copy()
        twin.advance(token)
        yield from every_output(twin, (*tokens, token), budget)


@pytest.fixture(scope="module")
def well_formed():
    """Every sequence of up to 9 tokens that the parser takes, grown from all runs of timestamps, in any order."""
    runs = [run for count in range(4) for run in itertools.product([3, 4, 5], repeat=count)]
    pieces = [(1,), (6, 2, 7), *((8, *(token for stamp in run for token in (stamp, 2)), 9) for run in runs)]
    sequences = [()]
    for sequence in sequences:
        sequences += [sequence + p for p in pieces if len(sequence + p) <= 9 and parse(TINY, p) is not None]
    return {sequence: parse(TINY, sequence) for sequence in sequences}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Text", {}),
        ("Image", {}),
        ("Image", {"then": "text"}),
        ("Video", {}),
        ("Video", {"frames": 2}),
        ("Video", {"frames": 3, "then": "text"}),
        ("Video", {"first_timestamp": 1}),
        ("Video", {"max_timestamp": 1, "then": "text"}),
        ("Video", {"frames": 1, "max_timestamp": 0}),
        ("Interleaved", {}),
        ("Interleaved", {"videos": False}),
        ("Interleaved", {"images": False, "frames": 2}),
        ("Interleaved", {"first_timestamp": 2}),
    ],
)
def test_exactly_the_valid_outputs_within_the_budget_are_reachable(well_formed, kind, settings):
    constraint = getattr(media, kind)(MediaVocab(**TINY), **settings)
    for budget in range(1, 10):
        valid = {s for s, blocks in well_formed.items() if len(s) <= budget and obeys(blocks, kind, settings)}
        if valid:
            assert set(every_output(after(constraint, [], budget=budget), (), budget)) == valid
        else:
            with pytest.raises(InputError, match="would do"):
                constraint.start(setup_for(budget=budget))


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if "image_start" in layout])
def test_a_block_resumes_from_every_cut(name):
    vocab = VOCABS[name]
    grids = np.random.default_rng(0).integers(5, size=(3, vocab.height, vocab.width))
    cases = [(Image(vocab), vocab.image_tokens(grids[0]))]
    if vocab.video_start:
        cases.append((Video(vocab, frames=3), vocab.video_tokens(grids, first_timestamp=1)))
    for constraint, block in cases:
        for cut in range(1, len(block)):
            setup = setup_for([1, *block, 2, *block[:cut]], budget=len(block) - cut)
            assert constraint.default_max_tokens(setup) == len(block) - cut
            assert list(constraint.negative_suffix(setup)) == block[:cut]
            assert after(constraint, block[cut:], prompt=setup.prompt, budget=setup.budget).complete
            assert plain(constraint.parse_with(setup, block[cut:])) == parse(LAYOUTS[name], block)


@pytest.mark.parametrize("name", ["llamagen", "untagged rows"])
def test_an_image_without_an_opener_resumes_by_count(name):
    vocab = VOCABS[name]
    block = vocab.image_tokens(FRAME)
    for cut in range(len(block) + 1):
        constraint = Image(vocab, codes_done=sum(token >= 30 for token in block[:cut]))
        setup = setup_for([35, *block[:cut]])  # The class id before the image looks like a code.
        assert list(constraint.negative_suffix(setup)) == block[:cut]
        assert constraint.parse_with(setup, block[cut:])[0].codes.tolist() == FRAME


@pytest.mark.parametrize(
    ("constraint", "prompt"),
    [
        (Image(EMU3), [1]),
        (Image(LLAMAGEN, codes_done=1, then="text"), [1, 30]),
        (Video(ROWS), [13, 15, 21, 30]),
        (Video(VOCABS["scattered"], frames=2, then="text"), [1]),
        (Text(TAGGED), [1]),
        (Interleaved(TAGGED), [1, 10]),
    ],
)
def test_the_constraint_protocol_is_kept(constraint, prompt):
    check_constraint(constraint, vocab_size=SIZE, eos_tokens=[EOS], prompt=prompt, max_tokens=30, walks=10)


def test_the_last_code_is_already_there():
    assert after(Image(EMU3), [], prompt=EMU3.image_tokens(FRAME)[:-3]).forced() == [12, 16, 11]
    whole = JANUS.image_tokens(FRAME)
    state = after(Image(JANUS), [], prompt=whole)
    assert state.complete and len(state.allowed()) == 0
    assert state.partial()[0].codes.tolist() == FRAME
    assert after(Image(JANUS, codes_done=0), [], prompt=whole).forced() == [10]
    assert after(Text(JANUS), [], prompt=whole).allowed().ids.tolist() == [1, 2, 3, 4, 5]


def test_closed_blocks_in_the_prompt_may_have_any_shape():
    other_size = [10, 4, 3, 4, 17, 30, 12, 16, 11, 1]
    assert after(Image(EMU3), [], prompt=other_size).forced() == [10, 2, 3, 2, 17]
    longer = TAGGED.video_tokens([FRAME] * 3, first_timestamp=1)
    assert after(Video(TAGGED, frames=1, first_timestamp=0), [], prompt=longer).forced() == [13, 15, 20]


def test_all_structure_up_to_the_next_choice_is_forced():
    video = Video(ROWS, frames=2)
    assert after(video, []).forced() == [13, 15]
    assert after(video, [13, 15]).allowed().ids.tolist() == [20, 21, 22]
    state = after(video, [13, 15, 22, 30, 30, 30, 12, 30, 30, 30])
    assert state.forced() == state.forced() == [12, 16, 15, 23]
    assert not state.visual


def test_only_codes_are_visual_and_their_set_is_built_once():
    state, seen = after(Interleaved(ROWS), []), []
    for token in [1, *ROWS.image_tokens(np.zeros((2, 3))), *ROWS.video_tokens(np.ones((2, 2, 3))), 1]:
        assert state.visual == (token >= 30)
        seen += [state.allowed()] * state.visual
        state.advance(token)
    assert all(allowed is after(Image(ROWS), [10]).allowed() for allowed in seen)
    assert after(Image(LLAMAGEN), []).visual


def test_withheld_tokens_are_those_that_only_the_budget_rules_out():
    one_frame = TAGGED.video_tokens([FRAME], close=False)
    assert after(Video(TAGGED), one_frame, budget=16).withheld() == []
    assert after(Video(TAGGED), one_frame, budget=15).withheld() == [15]
    assert after(Video(TAGGED, max_timestamp=0), one_frame, budget=9).withheld() == []
    assert after(Image(TAGGED), TAGGED.image_tokens(FRAME), budget=6).withheld() == []
    assert [after(Interleaved(TAGGED), [1] * n, budget=10).withheld() for n in (1, 2, 5)] == [[], [13], [10, 13]]


def test_default_limits_hold_the_longest_block():
    assert Image(TAGGED).default_max_tokens(setup_for()) == 6
    assert Video(TAGGED).default_max_tokens(setup_for()) == 2 + 4 * 7
    assert Video(TAGGED, first_timestamp=1, max_timestamp=2).default_max_tokens(setup_for()) == 2 + 2 * 7
    assert Video(TAGGED).default_max_tokens(setup_for([13, 15, 22])) == 5 + 7 + 1
    assert Image(TAGGED, then="text").default_max_tokens(setup_for()) == 6 + 256
    assert Interleaved(TAGGED).default_max_tokens(setup_for()) == 2 * 30 + 256
    assert Text(TAGGED).default_max_tokens(setup_for()) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Image("folder"), "must be a MediaVocab"),
        (lambda: Image(TAGGED, then="video"), "then must be"),
        (lambda: Image(TAGGED, codes_done=5), "an image has 4 codes"),
        (lambda: Image(TAGGED, codes_done=-1), "codes_done"),
        (lambda: Video(EMU3), "no video"),
        (lambda: Video(TAGGED, frames=0), "frames"),
        (lambda: Video(TAGGED, frames=1.5), "frames"),
        (lambda: Video(TAGGED, frames=5), "past max_timestamp=3"),
        (lambda: Video(TAGGED, frames=2, first_timestamp=3), "reaches timestamp 4"),
        (lambda: Video(TAGGED, first_timestamp=2, max_timestamp=1), "past max_timestamp=1"),
        (lambda: Video(TAGGED, max_timestamp=4), "largest is 3"),
        (lambda: Interleaved(TAGGED, frames=5), "past max_timestamp=3"),
        (lambda: Interleaved(EMU3, frames=2), "no video"),
        (lambda: Interleaved(LLAMAGEN), "opener"),
        (lambda: Interleaved(TAGGED, images=False, videos=False), "allowed"),
        (lambda: Text(MediaVocab(codes=range(4), height=1, width=1)), "no text"),
    ],
)
def test_impossible_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("constraint", "setup", "message"),
    [
        (Image(TAGGED), {"budget": 5}, "max_tokens=6 would do"),
        (Video(TAGGED, frames=3), {"budget": 22}, "max_tokens=23 would do"),
        (Interleaved(TAGGED), {"prompt": [10, 30], "budget": 3}, "max_tokens=4 would do"),
        (Image(TAGGED), {"size": 35}, "codes has id 35"),
        (Image(MediaVocab(codes=range(2, 4), height=1, width=1, image_start=4)), {"size": 4, "eos": ()}, "tag id 4"),
        (Image(TAGGED), {"eos": [11]}, "id 11 is an end token"),
        (Image(TAGGED), {"eos": [31]}, "id 31 is an end token"),
        (Image(TAGGED), {"prompt": [10, 30, 1]}, "id 1 at index 2, where a visual code belongs"),
        (Image(TAGGED), {"prompt": [10, *[30] * 5]}, "where id 11 belongs"),
        (Image(TAGGED), {"prompt": [1, 30, 31]}, "no open block"),
        (Video(ROWS), {"prompt": [30, 12, 16]}, "no open block"),
        (Image(JANUS), {"prompt": [10, *[30] * 5]}, "no open block"),
        (Image(TAGGED), {"prompt": [13]}, "unfinished video"),
        (Text(TAGGED), {"prompt": [10, 30]}, "unfinished image"),
        (Image(TAGGED, codes_done=2), {"prompt": [10, 30]}, "after 1 codes"),
        (Image(LLAMAGEN), {"prompt": [1, 30]}, "give codes_done"),
        (Image(LLAMAGEN, codes_done=2), {"prompt": [1, 30]}, "does not end with that many"),
        (Video(TAGGED, frames=2), {"prompt": [13, 15, 23]}, "timestamp 3 at index 2"),
        (Video(TAGGED, first_timestamp=0), {"prompt": [13, 15, 21]}, "where timestamp 0 belongs"),
        (Video(TAGGED, frames=1), {"prompt": TAGGED.video_tokens([FRAME] * 2, close=False)}, "where id 14 belongs"),
    ],
)
def test_impossible_requests_are_refused_at_the_start(constraint, setup, message):
    with pytest.raises(InputError, match=message):
        constraint.start(setup_for(**setup))


def test_parse_agrees_with_the_independent_parser_on_damaged_outputs():
    rng = np.random.default_rng(0)
    whole = [1, *TAGGED.image_tokens(FRAME), 2, *TAGGED.video_tokens([FRAME] * 2)]
    refused = 0
    for _ in range(500):
        tokens, at = list(whole), rng.integers(len(whole))
        tokens[at : at + rng.integers(2)] = rng.integers(1, 40, size=rng.integers(2)).tolist()
        if (expected := parse(LAYOUTS["tagged"], tokens)) is not None:
            assert plain(Interleaved(TAGGED).parse(tokens)) == expected
            continue
        refused += 1
        with pytest.raises(InputError, match="the output"):
            Interleaved(TAGGED).parse(tokens)
    assert 100 < refused < 400
