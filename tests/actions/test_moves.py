"""ActionCodec: tolerance, resampling, files and bad input."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.actions.support import START, TOLERANCE, fit_small, make_episodes
from unspool.actions import ActionCodec
from unspool.actions.merges import ShortestEncoder
from unspool.actions.storage import checksum
from unspool.errors import InputError, UnspoolWarning

FIXTURE = Path(__file__).parents[1] / "fixtures" / "codec_v1.json"
STILL = np.tile(START, (6, 1))


def round_trip(codec, actions, start, fps=15):
    return codec.decode(codec.encode(actions, fps=fps, start=start), fps=fps, start=start, horizon=len(actions))


def test_held_out_franka_episodes_keep_the_tolerance_in_a_quarter_of_the_tokens(franka, franka_codec):
    tokens = cells = 0
    for episode in franka[1]:
        ids = franka_codec.encode(episode[1:], fps=10, start=episode[0])
        decoded = franka_codec.decode(ids, fps=10, start=episode[0])
        assert np.abs(decoded - episode[1:])[:, :7].max() <= 0.004
        assert np.array_equal(decoded[:, 7], episode[1:, 7])
        assert franka_codec.grammar(len(decoded), fps=10).is_complete(ids)
        tokens, cells = tokens + len(ids), cells + decoded.size
    assert 4 * tokens <= cells


def test_new_episodes_keep_each_axis_tolerance(codec):
    for episode in make_episodes(10, seed=1):
        assert (np.abs(round_trip(codec, episode[1:], episode[0]) - episode[1:]) <= [0.01, 0.02, 0]).all()


def test_slow_motion_does_not_drift(codec):
    # Every move rounds to zero on its own, and every other position lies midway between two levels.
    actions = START + np.arange(1, 3001)[:, None] * [0.005, -0.01, 0]
    assert (np.abs(round_trip(codec, actions, START) - actions) <= TOLERANCE).all()


def test_a_continuous_absolute_axis_needs_no_start():
    values = np.random.default_rng(0).uniform(0, 0.08, (200, 1))
    codec = ActionCodec.fit([values], fps=10, tolerance=0.003, absolute=[0])
    assert np.abs(round_trip(codec, values, None, fps=10) - values).max() <= 0.003


def test_absolute_values_midway_between_even_levels_keep_the_tolerance():
    values = np.linspace(0, 1, 101)[:, None]
    codec = ActionCodec.fit([values], fps=10, tolerance=0.01, absolute=[0])
    assert np.abs(round_trip(codec, values, None, fps=10) - values).max() <= 0.01


def test_an_axis_that_never_moves_fits():
    codec = ActionCodec.fit([np.ones((9, 2))], fps=10, tolerance=0.1, absolute=[-1])
    assert np.array_equal(round_trip(codec, np.ones((4, 2)), [1, 1], fps=10), np.ones((4, 2)))


@pytest.mark.parametrize(("horizon", "fps"), [(10, 20), (11, 20), (11, 50), (1, 100), (7, 5), (30, 29.97), (9, 14)])
def test_resampling_gives_the_horizon_and_follows_a_straight_line(codec, horizon, fps):
    actions = START + np.arange(1, horizon + 1)[:, None] / fps * [0.6, -0.3, 0]
    decoded = round_trip(codec, actions, START, fps)
    assert decoded.shape == (horizon, 3)
    assert (np.abs(decoded - actions) <= [0.01, 0.02, 0]).all()


@pytest.mark.parametrize("fps", [7, 20, 50])
def test_a_resampled_gripper_switches_once_and_on_time(codec, fps):
    actions = np.tile(START, (40, 1))
    actions[17:, 2] = 0
    gripper = round_trip(codec, actions, START, fps)[:, 2]
    assert set(gripper) == {0, 1}
    assert (np.diff(gripper) <= 0).all()
    assert abs(gripper.sum() - 17) <= fps / 15


def test_a_codec_may_run_at_another_rate_than_its_episodes():
    codec = fit_small(fps=30, rate=10)
    assert codec.rate == 10
    assert codec.max_tokens_for_horizon(30, fps=30) == 10 * 3


def test_an_ambiguous_horizon_is_refused(codec):
    tokens = codec.encode(np.tile(START, (10, 1)), fps=20, start=START)
    with pytest.raises(InputError, match="pass horizon="):
        codec.decode(tokens, fps=20, start=START)
    assert len(codec.decode(tokens, fps=20, start=START, horizon=10)) == 10
    with warnings.catch_warnings(action="error"):
        assert len(codec.decode(tokens, fps=15, start=START)) == 8


def test_the_spelling_is_a_shortest_one():
    # Taking the longest token first would leave three single cells.
    tokens = [[0], [1], [0, 0, 0], [0, 0], [0, 1, 1, 1]]
    assert ShortestEncoder(tokens).encode([0, 0, 0, 1, 1, 1]) == [3, 4]


def test_of_the_shortest_encodings_the_one_with_longer_first_tokens_is_taken():
    random = np.random.default_rng(0)
    tokens = [[0], [1], [0, 1], [1, 0], [0, 0], [1, 1, 0], [0, 1, 1], [1, 0, 0, 1]]

    def every_encoding(cells):
        if not cells:
            return [[]]
        fitting = [id_ for id_, token in enumerate(tokens) if cells[: len(token)] == token]
        return [[id_, *rest] for id_ in fitting for rest in every_encoding(cells[len(tokens[id_]) :])]

    for cells in random.integers(2, size=(40, 9)).tolist():
        best = min(every_encoding(cells), key=lambda ids: (len(ids), [-len(tokens[id_]) for id_ in ids]))
        assert ShortestEncoder(tokens).encode(cells) == best


def test_a_codec_can_go_to_another_process(codec):
    assert pickle.loads(pickle.dumps(codec)).encode(STILL, fps=15, start=START) == codec.encode(
        STILL, fps=15, start=START
    )


def test_fitting_is_repeatable_and_bounded(codec, tmp_path):
    codec.save(tmp_path / "one.json")
    fit_small().save(tmp_path / "two.json")
    assert (tmp_path / "one.json").read_bytes() == (tmp_path / "two.json").read_bytes()
    assert codec.vocab_size == 200


@pytest.mark.parametrize("name", ["new/codec.json", "."])
def test_a_saved_codec_gives_the_same_tokens_and_bits(codec, tmp_path, name):
    codec.save(tmp_path / name)
    loaded = ActionCodec.load(tmp_path / name)
    start, *actions = make_episodes(1, seed=2)[0]
    assert loaded.encode(actions, fps=15, start=start) == codec.encode(actions, fps=15, start=start)
    assert np.array_equal(round_trip(loaded, actions, start), round_trip(codec, actions, start))


def test_version_1_files_keep_their_meaning():
    codec = ActionCodec.load(FIXTURE)
    assert (codec.rate, codec.names, codec.vocab_size) == (10, ["elbow", "grip"], 12)
    # Ids 0 to 4 move the elbow by -0.2 to 0.2, and 5 and 6 close and open the gripper.
    assert np.allclose(codec.decode([4, 6, 1, 5], fps=10, start=[1, 1]), [[1.2, 1], [1.1, 0]])
    merges = json.loads(FIXTURE.read_text())["content"]["merges"]
    whole = next(i for i, cells in enumerate(merges) if cells[0] < 5 and len(cells) % 2 == 0)
    assert np.array_equal(*(codec.decode(ids, fps=10, start=[1, 1]) for ids in ([7 + whole], merges[whole])))


def test_an_editor_may_reformat_the_file(tmp_path):
    text = json.dumps(json.loads(FIXTURE.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "codec.json").write_bytes(text.encode("utf-8-sig"))
    assert ActionCodec.load(tmp_path / "codec.json").vocab_size == 12


def test_any_cut_or_changed_byte_is_noticed(tmp_path):
    data = FIXTURE.read_bytes().rstrip()
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    for damaged in [*flipped, *(data[:length] for length in range(0, len(data), 7))]:
        (tmp_path / "codec.json").write_bytes(damaged)
        try:
            loaded = ActionCodec.load(tmp_path / "codec.json")
        except InputError as error:
            assert "codec.json" in str(error)
        else:  # Only a float's seventeenth digit can change without changing the number.
            assert loaded._content() == ActionCodec.load(FIXTURE)._content()


@pytest.mark.parametrize(
    "change", [{"merges": [[0, 0]]}, {"merges": [[0, 99]]}, {"merges": [[]]}, {"rate": 0}, {"axes": []}, {"axes": [{}]}]
)
def test_a_wrong_file_with_a_right_checksum_is_refused(tmp_path, change):
    document = json.loads(FIXTURE.read_text())
    document["content"] |= change
    document["sha256"] = checksum(document["content"])
    (tmp_path / "codec.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="damaged"):
        ActionCodec.load(tmp_path / "codec.json")


def test_a_later_version_is_named(tmp_path):
    (tmp_path / "codec.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | {"version": 4}))
    with pytest.raises(InputError, match="version 4"):
        ActionCodec.load(tmp_path / "codec.json")


def changed(frame, axis, value):
    actions = STILL.copy()
    actions[frame, axis] = value
    return actions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"actions": changed(3, 1, np.nan)}, "NaN at frame 3, axis 1"),
        ({"actions": changed(0, 0, np.inf)}, "infinity at frame 0, axis 0"),
        ({"actions": STILL[:, :2]}, "2 axes, but 3"),
        ({"actions": STILL[0]}, r"\(frames, axes\)"),
        ({"actions": STILL[:0]}, "at least one"),
        ({"actions": [["a"] * 3]}, "real numbers"),
        ({"actions": changed(4, 0, 0.8)}, "frame 4, axis 0: a move of 0.5 is past the codec's limit"),
        ({"actions": changed(4, 0, 1e308)}, "past the codec's limit"),
        ({"actions": changed(2, 2, 1.6)}, "frame 2, axis 2: 1.6 is outside the codec's range, 0 to 1"),
        ({"start": [0, 0, 0]}, "from start"),
        ({"start": None}, "start is missing"),
        ({"start": [0.3, -1]}, "each of the 3 axes"),
        ({"start": [0.3, np.nan, 1]}, "start: NaN"),
        ({"fps": None}, "fps is missing"),
        ({"fps": 0}, "positive"),
        ({"fps": 1e-300}, "steps"),
    ],
)
def test_encode_names_what_is_wrong(codec, arguments, message):
    with pytest.raises(InputError, match=message):
        codec.encode(**{"actions": STILL, "fps": 15, "start": START} | arguments)


def test_decode_refuses_all_but_an_exact_cover(codec):
    tokens = codec.encode(STILL, fps=15, start=START)
    for wrong, horizon, message in [
        ([*tokens, 0], None, "not whole frames"),
        ([], None, "not whole frames"),
        (tokens, 7, "18 values, but 7 frames of 3 axes need 21"),
        (tokens, 5, "need 15"),
        ([0, 0, 0], None, "token 1 .* cannot stand"),
        ([200], None, "outside the codec's 200 ids"),
        ([-1], None, "negative"),
        ([0.5], None, "whole numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            codec.decode(wrong, fps=15, start=START, horizon=horizon)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": []}, "no episodes"),
        ({"episodes": [STILL, STILL[:, :2]]}, "episode 1: 2 axes"),
        ({"episodes": [STILL, changed(5, 0, np.nan)]}, "episode 1: NaN at frame 5"),
        ({"episodes": [STILL[:1]]}, "two frames"),
        ({"fps": None}, "fps is missing"),
        ({"tolerance": None}, "tolerance is missing"),
        ({"tolerance": [0.1, 0, 0.1]}, "positive"),
        ({"tolerance": [0.1, 0.1]}, "each of the 3 axes"),
        ({"tolerance": 1e-300}, "vocab_size is 4096"),
        ({"absolute": [3]}, "0 to 2"),
        ({"absolute": [False, False, True]}, "0 to 2"),
        ({"max_move": 0.01}, "past max_move"),
        ({"names": ["a", "a", "b"]}, "different names"),
    ],
)
def test_fit_names_what_is_wrong(arguments, message):
    with pytest.raises(InputError, match=message):
        ActionCodec.fit(**{"episodes": make_episodes(2), "fps": 15, "tolerance": 0.01} | arguments)


def test_an_unfitted_codec_says_so():
    with pytest.raises(InputError, match="not fitted"):
        ActionCodec()


def test_a_masked_value_is_missing(codec):
    actions = np.ma.masked_array(np.tile(START, (2, 1)), mask=[[0, 0, 0], [0, 1, 0]])
    with pytest.raises(InputError, match="NaN at frame 1, axis 1"):
        codec.encode(actions, fps=15, start=START)


def test_a_path_that_ends_in_a_slash_is_a_folder(codec, tmp_path):
    codec.save(f"{tmp_path}/policy/")
    assert ActionCodec.load(tmp_path / "policy" / "action_codec.json").vocab_size == codec.vocab_size


def spinning(seed):
    """An angle that passes ±π again and again, and a position that goes far past π."""
    path = np.cumsum(np.random.default_rng(seed).uniform(-0.1, 0.3, (120, 2)), axis=0)
    return np.column_stack([np.angle(np.exp(1j * path[:, 0])), path[:, 1]])


@pytest.mark.parametrize(("rate", "bound"), [(15, 0.01), (10, 0.2)])
def test_an_angle_that_wraps_moves_the_short_way_round(tmp_path, rate, bound):
    options = {"fps": 15, "rate": rate, "tolerance": 0.01, "vocab_size": 150}
    ActionCodec.fit([spinning(0), spinning(1)], wrap=["yaw"], names=["yaw", "x"], **options).save(tmp_path)
    codec, episode = ActionCodec.load(tmp_path), spinning(2)
    assert json.loads((tmp_path / "action_codec.json").read_text())["version"] == 2
    for first in range(1, 100):
        actions = episode[first : first + 12]
        back = round_trip(codec, actions, episode[first - 1])
        assert np.abs(np.angle(np.exp(1j * (back - actions)[:, 0]))).max() <= bound
        assert np.abs(back - actions)[:, 1].max() <= bound and np.abs(back[:, 0]).max() <= np.pi


@pytest.mark.parametrize(("fitted_fps", "fps"), [(15, 20), (15, 10), (20, 20)])
def test_an_angle_that_is_seen_to_wrap_never_swings_through_zero(tmp_path, fitted_fps, fps):
    episode = spinning(0)
    with pytest.warns(UnspoolWarning, match="axis 0 jumps"):
        ActionCodec.fit([episode], fps=fitted_fps, rate=15, tolerance=0.01).save(tmp_path)
    assert json.loads((tmp_path / "action_codec.json").read_text())["version"] == 3
    back = round_trip(ActionCodec.load(tmp_path), episode[1:], episode[0], fps=fps)
    assert np.abs(np.angle(np.exp(1j * (back - episode[1:])[:, 0]))).max() < 0.3  # One frame moves up to that far.


def test_a_codec_of_version_3_keeps_the_meaning_of_its_tokens():
    path = Path(__file__).parents[1] / "fixtures" / "codec_v3.json"
    assert json.loads(path.read_text())["version"] == 3
    yaw = np.angle(np.exp(1j * (2.8 + 0.2 * np.arange(12))))[:, None]
    back = ActionCodec.load(path).decode([94, 31, 186, 186, 94], fps=10, start=yaw[0], horizon=11)
    assert np.abs(back - yaw[1:]).max() <= 0.05


def test_an_axis_that_is_not_named_in_wrap_keeps_its_tolerance_without_a_turn_to_spare():
    episode = spinning(0)
    gripper = np.where(np.arange(len(episode)) // 7 % 2, 3.0, -3.0)
    recording = np.column_stack([episode[:, 0], gripper])
    with pytest.warns(UnspoolWarning, match="jumps between"):
        codec = ActionCodec.fit([recording], fps=15, tolerance=[0.1, 0.5])
    assert (np.abs(round_trip(codec, recording[1:], recording[0]) - recording[1:]) <= [0.1, 0.5]).all()
    by_value = ActionCodec.fit([episode], fps=15, tolerance=0.01, absolute=[0])
    assert np.abs(round_trip(by_value, episode[1:], episode[0]) - episode[1:]).max() <= 0.01


def test_wrap_is_checked():
    options = {"fps": 15, "tolerance": 0.5}
    for wrong, cause in [({"wrap": 1}, "radians"), ({"wrap": 0, "absolute": 0}, "both"), ({"wrap": 2}, "wrap names")]:
        with pytest.raises(InputError, match=cause):
            ActionCodec.fit([spinning(0)], **options, **wrong)
