"""`unspool actions`, from files to files."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.actions.support import make_episodes, write_fast
from unspool.actions import ActionCodec
from unspool.actions.recordings import Recording, read_recording, write_recording
from unspool.actions.storage import write_document
from unspool.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIT = "fit data.csv -o codec.json --fps 15 --tolerance 0.01,0.02,0.5 --absolute grip"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_recording(Path("data.csv"), Recording(make_episodes(5), ["a", "b", "grip"]))

    def run(command, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["actions", *command.split()])
        report = capsys.readouterr().err
        assert stop.value.code == status, report
        return report

    return run


@pytest.mark.slow
def test_fit_encode_and_decode_keep_the_tolerance_and_report_it(run):
    assert "1 episode, 80 frames" in run(f"{FIT} --holdout 0.2")
    report = run("encode data.csv --codec codec.json --fps 15 --horizon 25 -o tokens.json")
    assert run("decode tokens.json --codec codec.json -o back.csv --reference data.csv --plot plot.png") in report
    back = read_recording([Path("back.csv")])
    errors = np.abs(np.array(back.episodes) - make_episodes(5)).max(axis=(0, 1))
    assert back.names == ["a", "b", "grip"]
    assert (errors <= [0.01, 0.02, 0]).all()
    chunks = [
        chunk for episode in json.loads(Path("tokens.json").read_text())["content"]["episodes"] for chunk in episode
    ]
    assert f"1,200 values in {sum(len(chunk['tokens']) for chunk in chunks)} tokens" in report
    assert f"{errors[1]:.4g}" in report
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_another_rate_is_reported_as_past_the_tolerance(run):
    assert "frames are past the tolerance" in run(f"{FIT} --rate 4")


def test_columns_in_another_order_give_the_same_tokens(run):
    run(FIT)
    write_recording(Path("other.csv"), Recording([e[:, ::-1] for e in make_episodes(5)], ["Grip", "b", "a"]))
    for name in ("data", "other"):
        run(f"encode {name}.csv --codec codec.json --fps 15 -o {name}.json")
    assert Path("other.json").read_text() == Path("data.json").read_text()


@pytest.mark.parametrize(("codec", "error"), [("bins", 5 / 255), ("fast", 0.7)])
def test_fast_and_bins(run, codec, error):
    write_fast(Path("fast"), [bytes([byte]) for byte in range(256)])
    run(f"encode data.csv --codec {codec} --low -5 --high 5 --horizon 10 -o tokens.json")
    run(f"decode tokens.json --codec {codec} --low -5 --high 5 -o back.npy")
    assert np.abs(np.load("back.npy") - make_episodes(5)).max() <= error + 1e-12
    assert "another codec" in run(f"decode tokens.json --codec {codec} -o back.npy", status=2)


@pytest.mark.parametrize(
    "text", ["[4, 6,\n 1, 5]", "[[4, 6, 1, 5]]", "\ufefftoken\r\n4\r\n6\r\n1\r\n5", "4.0 6 1 5e0", None]
)
def test_bare_ids(run, text):
    if text is None:
        np.save("ids.npy", [[4, 6, 1, 5]])
    else:
        Path("ids.txt").write_text(text, encoding="utf-8")
    ActionCodec.load(FIXTURES / "codec_v1.json").save("codec.json")
    run(f"decode ids.{'txt' if text else 'npy'} --codec codec.json --fps 10 --start 1,1 -o back.npy")
    assert np.allclose(np.load("back.npy"), [[1.2, 1], [1.1, 0]])


@pytest.mark.parametrize("first", ["NaN", "#N/A", "4.5"])
def test_a_faulty_first_id_is_not_taken_for_a_header(run, first):
    Path("ids.csv").write_text(f"token\n{first}\n6\n")
    error = run("decode ids.csv --codec bins --dims 1 -o back.npy", status=2)
    assert "4.5 is not a token id" in error if first == "4.5" else f"line 2, column token: {first!r}" in error


@pytest.mark.parametrize(
    "change",
    [
        {"episodes": []},
        {"episodes": [[]]},
        {"episodes": [[{"horizon": 1, "start": 1, "tokens": [1]}]]},
        {"names": ["only"]},
        {"fps": "10"},
    ],
)
def test_a_token_file_that_was_written_wrongly_is_refused(run, change):
    saved = json.loads((FIXTURES / "codec_tokens_v1.json").read_text())
    write_document(Path("tokens.json"), saved["format"], saved["content"] | change)
    assert "damaged" in run(f"decode tokens.json --codec {FIXTURES / 'codec_v1.json'} -o back.csv", status=2)


def test_version_1_token_files_keep_their_meaning(run):
    for name in ("codec_v1.json", "codec_tokens_v1.json"):
        Path(name).write_bytes((FIXTURES / name).read_bytes())
    run("decode codec_tokens_v1.json --codec codec_v1.json -o back.npy")
    assert np.allclose(np.load("back.npy"), [[1, 1], [1.1, 1], [1.2, 1], [1.2, 0], [1, 0]])


def test_a_codec_of_version_2_and_its_tokens_keep_their_meaning(run):
    run(f"decode {FIXTURES / 'codec_v2_tokens_v1.json'} --codec {FIXTURES / 'codec_v2.json'} -o back.npy")
    frames = np.arange(12)
    yaw = np.angle(np.exp(1j * (2.8 + 0.2 * frames)))
    assert np.allclose(np.load("back.npy"), np.column_stack([yaw, 0.2 * (frames // 6)]), atol=0.005)
    ActionCodec.load(FIXTURES / "codec_v2.json").save("again.json")
    assert Path("again.json").read_bytes() == (FIXTURES / "codec_v2.json").read_bytes()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data.csv -o out.json --tolerance 0.01", "--fps is missing"),
        ("fit rated.npz -o out.json --tolerance 0.01 --fps 20", "the file says 15"),
        ("fit data.csv -o out.json --fps 15 --tolerance tight", "--tolerance must be numbers"),
        ("fit data.csv -o out.json --fps 15 --tolerance 0.01 --absolute hand", "one of a, b, grip"),
        ("fit data.csv -o out.json --fps 15 --tolerance 0.01 --holdout 0.1", "leaves none out"),
        ("fit data.csv -o out.json --fps 15 --tolerance 0.01 --plot out.doc", "a plot must end in"),
        ("fit data.csv -o data.csv --fps 15 --tolerance 0.01", "would be overwritten"),
        ("fit . -o data.csv --fps 15 --tolerance 0.01", "would be overwritten"),
        ("fit data.csv -o out.json --fps 15 --tolerance 1,1e-6,1", "for axis b"),
        ("fit absent.csv -o out.json --fps 15 --tolerance 0.01", "no file absent.csv"),
        ("encode data.csv -o out.json --fps 15 --codec data.csv", "damaged"),
        ("encode data.csv -o out.json --codec bins", "outside the bins' range"),
        ("decode data.csv -o out.npy --codec bins --dims 3", "one row or one column"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(run, command, message):
    np.savez("rated.npz", actions=make_episodes(1)[0], fps=15)
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert message in run(command, status=2).splitlines()[-1]
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_held_out_move_past_the_limit_is_reported(run):
    episodes = make_episodes(4)
    episodes[1][40:, 1] += 2
    write_recording(Path("data.csv"), Recording(episodes, ["a", "b", "grip"]))
    report = run(f"{FIT} --holdout 0.5")
    assert "1 of 2 held-out episodes are past" in report and "episode 1: frame 40, axis 1 (b): a move of" in report
    assert "on the held-out episodes:\n1 episode," in report and ActionCodec.load("codec.json").dims == 3


def test_the_error_of_an_angle_is_measured_round_the_circle(run):
    np.save("yaw.npy", np.tile([3.0, 3.14, -3.14, -3.0, -3.14, 3.14], 9)[:, None])
    report = run("fit yaw.npy -o codec.json --fps 15 --tolerance 0.04 --wrap 0")
    assert float(report.split()[-3]) <= 0.04 and "past the tolerance" not in report


def test_a_codec_refuses_columns_with_other_names(run):
    run(FIT)
    write_recording(Path("other.csv"), Recording(make_episodes(5), ["gripper_open", "q0", "q1"]))
    assert "a, b, grip are expected" in run("encode other.csv --codec codec.json --fps 15 -o out.json", status=2)


def test_names_are_decoded_as_asked_and_printed_without_their_control_characters(run):
    body = "".join(f"{number},{number % 3},x\n" for number in range(9))
    Path("odd.csv").write_text('ось,"a\x1b[2J\nforged",note\x07\n' + body, "cp1251")
    report = run("fit odd.csv -o codec.json --fps 15 --tolerance 0.5 --encoding cp1251")
    assert "ось" in report and r"a\x1b[2J\nforged" in report and r"note\x07" in report
    assert "\x1b" not in report and "\x07" not in report
