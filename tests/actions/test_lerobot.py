"""LeRobot data sets, in the layouts of its versions 2 and 3."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.actions.support import make_episodes
from unspool.actions.recordings import read_recording
from unspool.errors import InputError

EPISODES = [episode.astype(np.float32) for episode in make_episodes(12, frames=16)]
NAMES = ["shoulder.pos", "elbow.pos", "gripper.pos"]


def frames_of(numbers, kind=None):
    actions = [frame for number in numbers for frame in EPISODES[number].tolist()]
    return pa.table(
        {
            "observation.image": [{"bytes": b"\x89PNG", "path": None}] * len(actions),
            "observation.state": [[-frame[0]] for frame in actions],
            "action": pa.array(actions, kind or pa.list_(pa.float32())),
            "frame_index": list(range(16)) * len(numbers),
            "episode_index": np.repeat(numbers, 16),
        }
    )


def write(root, tables, names=NAMES):
    (root / "meta" / "episodes").mkdir(parents=True)
    (root / "meta" / "info.json").write_text(json.dumps({"fps": 30, "features": {"action": {"names": names}}}))
    pq.write_table(pa.table({"length": [16]}), root / "meta" / "episodes" / "file-000.parquet")
    for number, table in enumerate(tables):
        (folder := root / "data" / f"chunk-{number // 5:03}").mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / f"file-{number:03}.parquet", row_group_size=20)
    return root


LAYOUTS = {
    "a file an episode": lambda: ([frames_of([number]) for number in range(12)], {"motors": NAMES}),
    "shared files": lambda: ([frames_of(range(at, at + 6), pa.list_(pa.float32(), 3)) for at in (0, 6)], NAMES),
    "shuffled": lambda: ([frames_of(range(12)).take(np.random.default_rng(0).permutation(192))], [NAMES]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_episodes_names_and_rate_come_from_the_data_set(tmp_path, layout):
    recording = read_recording([write(tmp_path, *LAYOUTS[layout]())])
    assert np.array_equal(recording.episodes, EPISODES)
    assert (recording.names, recording.fps) == (NAMES, 30)


def test_columns_are_the_files_own_or_the_actions_axes(tmp_path):
    file = write(tmp_path, [frames_of([0])]) / "data" / "chunk-000" / "file-000.parquet"
    for columns, names, values in [
        (["0-1"], NAMES[:2], EPISODES[0][:, :2]),
        (["gripper.pos"], NAMES[2:], EPISODES[0][:, 2:]),
        (["observation.state", "action"], ["observation.state", *NAMES], np.c_[-EPISODES[0][:, 0], EPISODES[0]]),
    ]:
        recording = read_recording([file], columns)
        assert (recording.names, recording.fps) == (names, 30) and np.array_equal(recording.episodes, [values])
    with pytest.raises(InputError, match=r"observation\.image must be"):
        read_recording([file], ["observation.image"])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"action": [[1.0], None]}, "row 1, column action: the cell is empty"),
        ({"action": [[1.0], [1.0, 2.0]]}, "row 1, column action: 2 numbers, not 1"),
        ({"action": [[1.0, 2.0], [1.0, None]]}, "NaN at frame 1, axis 1"),
        ({"action": [[[1.0]], [[2.0]]]}, "column action must be"),
        ({"action": pa.array([], pa.list_(pa.float32()))}, "at least one"),
        ({"joints": [[1.0]]}, "among joints"),
        (None, "Git LFS pointer"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(tmp_path, table, cause):
    (file := tmp_path / "episode.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    if table:
        pq.write_table(pa.table(table), file)
    with pytest.raises(InputError, match=f"episode.parquet.*{cause}"):
        read_recording([tmp_path])
