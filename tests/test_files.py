"""Bytes become text, and files are replaced, in one way for every reader and writer."""

import io
import os
import random
import subprocess
import sys
import warnings

import pytest

from unspool import InputError, UnspoolWarning
from unspool.files import decode_text, encoding_of, write_whole

WESTERN = ["é", "£5", "à la carte", "It’s “fine” – 5 €", "naïve\nGröße in m²\n", "¿Qué pasó?", "5°;6°\n1;2"]
AWKWARD = ["", "id,prompt\n", "\x1b[31mred\x1b[0m é", "a+AGE-b ~{ab~}", "GIF89a é", "one\x1a", "東京 🦉", "上"]
AWKWARD += ["<meta charset=cp1252> é", "<meta charset=cp1252>", "# coding: cp1252\né"]


@pytest.mark.parametrize("text", WESTERN + AWKWARD)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_it_is(text, encoding):
    with warnings.catch_warnings(action="error"):
        assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("lines", [1, 2, 700, 701])
def test_utf_16_without_a_mark(encoding, lines):
    text = "id,prompt\n" * lines + "1,Café\n2,東京\n"
    assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.parametrize("text", WESTERN)
@pytest.mark.parametrize("before", ["", "x" * 4095, "plain line\n" * 30_000], ids=["first", "across", "late"])
def test_the_first_accent_decides_wherever_it_is(text, before):
    assert decode_text((before + text).encode(), "it") == before + text
    with pytest.warns(UnspoolWarning, match="it is not UTF-8.*cp1252"):
        assert decode_text((before + text).encode("cp1252"), "it") == before + text


def test_utf_8_with_a_nul_is_utf_8():
    chance = random.Random(0)
    texts = ["id,prompt\n1,Café\0\n" + "2,plain words\n" * 20]
    for _ in range(1500):
        letters = chance.choices("abc ,\né£я東🦉", k=chance.choice([1, 3, 8, 20, 60, 3000]))
        letters.insert(chance.randint(0, len(letters)), "\0")
        texts.append("".join(letters))
    with warnings.catch_warnings(action="error"):
        assert [text for text in texts if decode_text(text.encode(), "it") != text] == []


def test_damaged_lines_do_not_garble_those_after_them():
    assert encoding_of(io.BytesIO(b"Caf\xe9\n" * 50 + "Café\n".encode() * 50)) == "utf-8"


def test_damage_is_named_by_its_line():
    with pytest.raises(InputError, match="it, line 3, is not valid utf-8"):
        decode_text("Café\n\n".encode() + b"\xff", "it")


def test_a_file_keeps_its_mode_and_its_links(tmp_path):
    real, link = tmp_path / "new" / "real", tmp_path / "link"
    write_whole(real, b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    write_whole(link, b"new")
    assert (real.read_bytes(), real.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o640, True)
    assert os.listdir(real.parent) == ["real"]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("size", [2000, 2_000_000])
def test_a_write_that_finds_no_room_names_the_file_and_leaves_the_old_one(tmp_path, size):
    script = """
import pathlib, resource, sys
from unspool.files import write_whole
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_whole(pathlib.Path(sys.argv[1]), bytes(int(sys.argv[2])))
"""
    (path := tmp_path / "kept").write_bytes(b"old")
    ended = subprocess.run([sys.executable, "-B", "-c", script, path, str(size)], capture_output=True, text=True)
    assert ended.stderr.endswith(f"File too large: '{path}'\n")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["kept"])
