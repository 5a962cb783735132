"""Describing, saving and loading a vocabulary."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.media.layouts import LAYOUTS, VOCABS
from unspool.errors import InputError
from unspool.media import MediaVocab

FIXTURE = Path(__file__).parents[1] / "fixtures" / "media_vocab_v1.json"
ROWS = VOCABS["rows"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_saving_loses_nothing(name, tmp_path):
    VOCABS[name].save(tmp_path / "model")
    assert MediaVocab.load(tmp_path / "model") == MediaVocab.load(tmp_path / "model/media_vocab.json") == VOCABS[name]


def test_version_1_still_opens():
    assert MediaVocab.load(FIXTURE) == MediaVocab(**LAYOUTS["scattered"], palette=[0, 60, 120, 180, 255])


def test_a_file_from_a_windows_editor_opens(tmp_path):
    file = tmp_path / "layout.json"
    file.write_bytes(b'\xef\xbb\xbf{"version": 1,\r\n"height": 2.0, "width": 2, "codes": [[30, 36]], "row_end": 7}\r\n')
    assert MediaVocab.load(file) == MediaVocab(height=2, width=2, codes=range(30, 36), row_end=7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2"),
        ({"colours": 3}, "colours"),
        ({"codes": [[0, 10**12]]}, "an id in codes"),
        ({"codes": None}, "codes"),
        ({"height": "8"}, "height"),
    ],
)
def test_a_damaged_file_is_named(change, message, tmp_path):
    (tmp_path / "media_vocab.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | change))
    with pytest.raises(InputError, match=f"media_vocab.json.*{message}"):
        MediaVocab.load(tmp_path)


def test_a_folder_without_a_vocabulary_is_named(tmp_path):
    with pytest.raises(InputError, match=r"media_vocab\.json.*No such file"):
        MediaVocab.load(tmp_path)


def test_ids_keep_their_order_however_they_are_written():
    vocab = MediaVocab(height=1, width=3, codes=[range(9, 6, -1), 2, np.int64(3)])
    assert vocab == MediaVocab(height=1, width=3, codes=np.array([9, 8, 7, 2, 3]))
    assert vocab.image_tokens([[0, 2, 4]]) == [9, 7, 3]


def test_codes_become_tokens():
    grid = [[0, 1, 2], [3, 4, 5]]
    assert ROWS.image_tokens(grid) == [10, 30, 31, 32, 12, 33, 34, 35, 12, 11]
    assert ROWS.image_tokens(grid[:1]) == [10, 30, 31, 32, 12]
    assert ROWS.image_tokens([0, 1]) == [10, 30, 31]
    assert ROWS.image_tokens([]) == [10]
    rows = [30, 31, 32, 12, 33, 34, 35, 12]
    assert ROWS.video_tokens([grid] * 2, first_timestamp=1) == [13, 15, 21, *rows, 16, 15, 22, *rows, 16, 14]
    assert ROWS.video_tokens([grid], close=False) == [13, 15, 20, *rows, 16]


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda: ROWS.image_tokens([30]), "0 to 5, not 30"),
        (lambda: ROWS.image_tokens([-1]), "not -1"),
        (lambda: ROWS.image_tokens([0.5]), "not 0.5"),
        (lambda: ROWS.image_tokens(np.zeros((3, 2))), "2 x 3"),
        (lambda: ROWS.image_tokens(np.zeros(7)), "2 x 3"),
        (lambda: ROWS.video_tokens(np.zeros((2, 3))), "frames, 2, 3"),
        (lambda: ROWS.video_tokens(np.zeros((2, 2, 3)), first_timestamp=3), "timestamp 4"),
    ],
)
def test_wrong_codes_are_refused(encode, message):
    with pytest.raises(InputError, match=message):
        encode()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"height": 0}, "height"),
        ({"codes": []}, "at least one"),
        ({"codes": [range(100, 1 << 20)] * 3}, "codes has 3145428 ids"),
        ({"height": 1 << 22, "row_end": [12] * 9}, "with row_end"),
        ({"palette": [10**400] * 6}, "array of numbers"),
        ({"codes": 512}, "must be a range"),
        ({"codes": [30, 31, 30]}, "id 30 is in codes twice"),
        ({"codes": range(-1, 0)}, "an id in codes"),
        ({"codes": range(5, 9)}, "id 5 is in both text and codes"),
        ({"timestamps": [35]}, "both codes and timestamps"),
        ({"row_end": 30}, "id 30 of row_end"),
        ({"image_start": "<image>"}, "an id in image_start"),
        ({"image_start": 1}, "id 1 opens a block"),
        ({"video_start": [10, 1]}, "id 10 opens a block"),
        ({"video_end": 15}, "different ids"),
        ({"timestamps": ()}, "video also needs timestamps"),
        ({"palette": [0, 255]}, "2 colours for 6 codes"),
        ({"palette": np.linspace(0, 1, 6)}, "whole numbers from 0 to 255"),
    ],
)
def test_an_ambiguous_or_wrong_layout_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        MediaVocab(**LAYOUTS["tagged"] | change)
