"""Files as people save them give the same episodes, or an error that names the place."""

import tracemalloc

import numpy as np
import openpyxl
import pytest

from unspool.actions.recordings import Recording, read_recording, write_recording
from unspool.errors import InputError, UnspoolWarning

VALUES = np.array([[0.5, -1.25, 1], [0.75, -1.5, 1], [1.0, -1.75, 0]])
BODY = "0.5,-1.25,1\n0.75,-1.5,1\n1.0,-1.75,0\n"
PLAIN = "a,b,grip\n" + BODY


def read_text(tmp_path, text, columns=()):
    (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_recording([tmp_path / "data.csv"], columns)


def prefixed(*cells):
    return "".join(f"{cell},{line}\n" for cell, line in zip(cells, PLAIN.splitlines(), strict=True))


NAMED = {
    "plain": PLAIN,
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": PLAIN.replace("\n", "\r"),
    "utf-16 tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "accented title": "Déplacements\n\n" + PLAIN,
    "comments": "# run 7, arm 2\n" + PLAIN.replace("\n1.0", "\n# paused, 3 s\n1.0"),
    "a column named #": prefixed("#", 1, 2, 3),
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,grip\n"0,5","-1,25",1\n"0,75","-1,5",1\n1,"-1,75",0\n',
    "spaced decimal commas": PLAIN.replace(",", " ").replace(".", ","),
    "aligned": PLAIN.replace(",", "   ").replace("\n", " \n "),
    "savetxt header": "# " + PLAIN,
    "settings above": "robot,franka,\nfps,10,\n,,\n" + PLAIN,
    "units row": PLAIN.replace("grip\n", "grip\nrad,rad,-\n"),
    "empty rows and columns": PLAIN.replace("\n", ",,\n,,,,\n"),
    "repeated header": PLAIN.replace("\n1.0", "\na,b,grip\n1.0"),
    "pandas index": prefixed("", 0, 1, 2),
    "clock": prefixed("Time (s)", 0, 0.1, 0.2),
    "dates": prefixed("timestamp", *(f"2024-05-01 10:00:0{i}" for i in range(3))),
    "text column": prefixed("task", *['"pick; then pour, slowly"'] * 3),
    "text that starts with a digit": prefixed("task", "pour", '"2 cups, 1 jug"', "pour"),
    "ros header": prefixed("field.header.seq,field.header.stamp", "7,1600", "8,1700", "9,1800"),
    "rewards": prefixed("next.reward", 0, 0.5, 1),
    "starts like a zip": prefixed("PKG", "arm", "arm", "arm"),
    "booleans": PLAIN.replace(",1\n", ",TRUE\n").replace(",0\n", ",False\n"),
    "minus sign": PLAIN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", NAMED.values(), ids=NAMED)
def test_tables_with_a_header(tmp_path, text):
    recording = read_text(tmp_path, text)
    assert np.array_equal(recording.episodes, [VALUES])
    assert recording.names == ["a", "b", "grip"]


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        "0,1,2\n" + BODY,
        prefixed("", 0, 1, 2).replace("a,b,grip", "0,1,2"),
        "My run\n" + BODY.replace(",", " "),
        BODY.replace(",", ";").replace(".", ","),
        "action\n" + "".join(f'"[{line}]"\n' for line in BODY.splitlines()),
        "t,action\n" + "".join(f"{i},{row}\n" for i, row in enumerate(VALUES)),
    ],
)
def test_tables_without_a_name_for_each_axis(tmp_path, text):
    assert np.array_equal(read_text(tmp_path, text).episodes, [VALUES])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("0.5,", ","), "line 2, column a: the cell is empty"),
        (BODY.replace("0.5,", "n/a,"), "line 1, column 0: 'n/a' is not a number"),
        (PLAIN.replace("-1.5", "NaN"), "line 3, column b: 'NaN' is NaN"),
        (PLAIN.replace("0.75", "#DIV/0!"), "line 3, column a: '#DIV/0!' is not a number"),
        (PLAIN.replace("0.5,-1.25,1", "NA,NA,NA"), "line 2, column a: 'NA' is not a number"),
        ("1,,2\n2,,3\n3,,4", "line 1, column 1: the cell is empty, as is the whole column"),
        ("1;;;2\n2;;;3\n3;;;4", "line 1, column 1: the cell is empty"),
        ("a,,b\n1,,2\n2,,3", "line 2, column 1: the cell is empty"),
        ("1,n/a,2\n2,,3\n3,n/a,4", "line 1, column 1: 'n/a' is not a number"),
        ("a\nn/a\n1.5\n", "line 2, column a"),
        (PLAIN + "1.25", "line 5, column b: the cell is empty"),
        (PLAIN.replace("-1.5", "-1,5"), "line 3 has 4 columns"),
        ("a;b\n1,250;2\n3,500;4\n", "decimals or thousands"),
        ("a;b\n1,25;2\n3.5;4\n", "mixes decimal marks"),
        ('a,b,task\n1,2,"pick\n3,4,pour\n', "line 2: a quote"),
        ("a,b\n1 rad,2\n2 rad,3\n", "'1 rad' is not a number"),
        (prefixed("time", 0, 1, 0), "backwards at line 4"),
        (prefixed("episode", 0, 1, 0), "episode 0 are not together"),
        (PLAIN + "Exported by the logger\n", "line 5, column a: 'Exported by the logger' is not a number"),
        (prefixed("time", 0, 1, 2) + "Total,2.25,-4.5,2\n", "line 5 is a summary"),
        (prefixed("time", 0, "Subtotal", 2), "line 3 is a summary"),
        ("a;b\n1.250,5;2\n3,5;4\n", "groups thousands"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        (b"\x89HDF\0\0", "neither"),
    ],
)
def test_a_faulty_table_is_never_read_in_part(tmp_path, text, message):
    with pytest.raises(InputError, match=f"data.csv: .*{message}"):
        read_text(tmp_path, text)


def test_columns_are_chosen_by_name_or_number_and_the_rest_are_reported(tmp_path):
    text = prefixed("episode_index", 4, 4, 9)
    recording = read_text(tmp_path, text)
    assert [len(episode) for episode in recording.episodes] == [2, 1]
    assert "episode_index" in recording.notes[0]
    assert np.array_equal(read_text(tmp_path, text, ["Grip", "1-2"]).episodes[0], VALUES[:2, [2, 0, 1]])
    with pytest.raises(InputError, match="no column c: its columns are episode_index, a, b, grip"):
        read_text(tmp_path, text, ["c"])


def test_a_folder_is_read_in_natural_order_with_columns_matched_by_name(tmp_path):
    (tmp_path / "run10.csv").write_text("grip,a,b\n1,7.5,8.5\n")
    (tmp_path / "run9.csv").write_text(PLAIN)
    assert [episode.tolist() for episode in read_recording([tmp_path]).episodes] == [VALUES.tolist(), [[7.5, 8.5, 1]]]
    (tmp_path / "run11.csv").write_text("b,a,other\n1,7.5,8.5\n")
    with pytest.raises(InputError, match=r"run11\.csv: .*a, b, grip are expected"):
        read_recording([tmp_path])


TWO = np.stack([VALUES, VALUES + 1])
FLAT = TWO.reshape(6, 3)


@pytest.mark.parametrize(
    ("arrays", "columns"),
    [
        ({"arr_0": TWO}, ()),
        ({"arr_10": TWO[1], "arr_2": TWO[0]}, ()),
        ({"episode_0": TWO[0], "episode_1": TWO[1], "fps": 10}, ()),
        ({"actions": FLAT, "states": FLAT * 2, "episode_ends": [3, 6]}, ()),
        ({"q": FLAT, "episode_lengths": [3, 3], "info": np.array({}, dtype=object)}, ["q"]),
        ({"q": FLAT.astype(">f4"), "episode_index": [5, 5, 5, 2, 2, 2], "task": "pour"}, ()),
        ({"g": FLAT[:, 2].astype(np.uint8), "q": FLAT[:, :2], "episode_offsets": [0, 3, 6]}, ["q", "g"]),
        ({"g": TWO[:, :, 2], "q": TWO[:, :, :2]}, ["q", "g"]),
        ({"actions": FLAT, "terminals": np.arange(6) == 5, "timeouts": np.arange(6) == 2}, ()),
        ({"q": FLAT, "dones": [0.0, 1, 1, 0, 1, 1], "rewards": np.ones(6)}, ()),
        ({"actions": np.hstack([FLAT * 2, FLAT]), "states": FLAT, "episode_ends": [3, 6]}, ["3-4", "5"]),
    ],
)
def test_archives(tmp_path, arrays, columns):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    recording = read_recording([tmp_path / "data.npz"], columns)
    assert np.array_equal(recording.episodes, TWO)
    assert recording.fps == arrays.get("fps")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_camera_frames_in_an_archive_are_not_loaded(tmp_path, save):
    save(tmp_path / "data.npz", q=VALUES, camera=np.zeros((3, 1000, 1000, 3), np.uint8))
    tracemalloc.start()
    episodes = read_recording([tmp_path / "data.npz"]).episodes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(episodes, [VALUES]) and peak < 1_000_000
    with pytest.raises(InputError, match=r"camera must have the shape \(frames, axes\), not \(3, 1000"):
        read_recording([tmp_path / "data.npz"], ["camera"])


@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), ("0.000e+00", "1.000e+00")])
def test_a_done_column_ends_episodes(tmp_path, off, on):
    recording = read_text(tmp_path, prefixed("next.done", off, on, off))
    assert [episode.tolist() for episode in recording.episodes] == [VALUES[:2].tolist(), VALUES[2:].tolist()]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (TWO, TWO),
        (np.asfortranarray(VALUES, dtype=np.float16), [VALUES]),
        (VALUES[:, 0], [VALUES[:, :1]]),
    ],
)
def test_arrays(tmp_path, array, expected):
    np.save(tmp_path / "data.npy", array)
    assert np.array_equal(read_recording([tmp_path / "data.npy"]).episodes, expected)


def test_faulty_arrays_and_archives(tmp_path):
    def refused(name, message):
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            read_recording([tmp_path / name])

    np.save(tmp_path / "ragged.npy", np.array([VALUES, VALUES[:2]], dtype=object))
    refused("ragged.npy", "pickled")
    np.save(tmp_path / "records.npy", np.rec.fromarrays(VALUES.T, names="a,b,grip"))
    refused("records.npy", "no plain array of numbers")
    np.savez(tmp_path / "several.npz", q=VALUES, dq=VALUES)
    refused("several.npz", r"--columns: q \(3, 3\), dq")
    np.savez(tmp_path / "offsets.npz", q=VALUES, episode_ends=[2, 5])
    refused("offsets.npz", "does not divide")
    np.savez(tmp_path / "rates.npz", q=TWO, fps=[10, 30])
    refused("rates.npz", "fps runs from 10 to 30")
    np.save(tmp_path / "nan.npy", np.where(TWO == 2, np.nan, TWO))
    refused("nan.npy", "episode 1: NaN at frame 0, axis 2")
    for name in ("nan.npy", "several.npz"):
        data = (tmp_path / name).read_bytes()
        for length in range(8, len(data), 9):
            (tmp_path / "cut").write_bytes(data[:length])
            refused("cut", "damaged")


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.csv"])
@pytest.mark.parametrize("count", [1, 2])
def test_what_is_written_reads_back_to_the_bit(tmp_path, name, count):
    write_recording(tmp_path / name, Recording(list(TWO[:count] / 3), ["a", "b", "c"], 10.0))
    assert np.array_equal(read_recording([tmp_path / name]).episodes, TWO[:count] / 3)


def test_a_name_stays_text_in_a_spreadsheet(tmp_path):
    write_recording(tmp_path / "out.csv", Recording([VALUES], ["=1+1", "b", "c"]))
    assert (tmp_path / "out.csv").read_text().startswith("'=1+1,b,c\n0.5,-1.25,1.0")


@pytest.mark.parametrize("cell", ["", "n/a", "None"])
@pytest.mark.parametrize("text", ["a,b,gripper\n1,2,{0}\n3,4,{0}\n", "a;gripper;b\n1;{0};2\n3;{0};4\n"])
def test_a_column_with_no_values_is_an_error_unless_it_is_left_out(tmp_path, text, cell):
    with pytest.raises(InputError, match="line 2, column gripper"):
        read_text(tmp_path, text.format(cell))
    assert read_text(tmp_path, text.format(cell), ["a", "b"]).episodes[0].tolist() == [[1, 2], [3, 4]]


def test_a_legacy_encoding_is_read_or_asked_for(tmp_path):
    header = "épaule,coude °,pince\n"
    with pytest.warns(UnspoolWarning, match="cp1252"):
        assert read_text(tmp_path, (header + BODY * 20).encode("cp1252")).names == ["épaule", "coude °", "pince"]
    with pytest.raises(InputError, match="--encoding"):
        read_text(tmp_path, ("ось,b,c\n" + BODY).encode("cp1251"))
    assert read_recording([tmp_path / "data.csv"], encoding="cp1251").names == ["ось", "b", "c"]


@pytest.mark.parametrize("header", ["gripper_open,x,y", "a,b,gripper_open", "x,,y"])
@pytest.mark.parametrize("unnamed_first", [False, True])
def test_columns_with_other_names_are_never_matched_by_position(tmp_path, header, unnamed_first):
    if unnamed_first:
        np.save(tmp_path / "0.npy", VALUES)
    (tmp_path / "1.csv").write_text(PLAIN)
    (tmp_path / "2.csv").write_text(f"{header}\n{BODY}")
    with pytest.raises(InputError, match=r"2\.csv: .*a, b, grip are expected"):
        read_recording([tmp_path])


def test_a_workbook_is_read_from_the_sheet_with_the_numbers(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on run", 7])
    sheet = book.create_sheet("frames")
    for row in [["My run"], [], ["a", "b", "grip"], *(VALUES / 3).tolist()]:
        sheet.append([None, *row])
    book.save(tmp_path / "run.xlsx")
    recording = read_recording([tmp_path])
    assert recording.names == ["a", "b", "grip"]
    np.testing.assert_allclose(recording.episodes, [VALUES / 3], rtol=1e-15)


def test_each_sheet_with_the_same_header_is_an_episode_and_others_are_named(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on run", 7])
    for name, values in {"first": VALUES[:2], "second": VALUES}.items():
        sheet = book.create_sheet(name)
        for row in [["a", "b", "grip"], *values.tolist()]:
            sheet.append(row)
    book.save(tmp_path / "runs.xlsx")
    recording = read_recording([tmp_path])
    assert [episode.tolist() for episode in recording.episodes] == [VALUES[:2].tolist(), VALUES.tolist()]
    assert len(recording.notes) == 1 and "left out the sheet Sheet," in recording.notes[0]
    for row in (2, 3, 4):
        sheet.cell(row, 3, f"=A{row}")
    book.save(tmp_path / "runs.xlsx")
    with pytest.raises(InputError, match="line 2, column grip: '=A2' is not a number"):
        read_recording([tmp_path])


def test_merged_cells_label_an_episode_only_in_its_first_row(tmp_path):
    assert list(map(len, read_text(tmp_path, prefixed("episode", "x", "", "y")).episodes)) == [2, 1]
