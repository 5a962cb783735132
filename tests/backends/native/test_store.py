"""Packed weights are kept on disk, and rebuilt whenever they cannot be trusted."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

from tests.backends.native.checkpoints import all_logits, load, random_tensors, write
from tests.backends.native.configs import GPT_OSS, LLAMA, QWEN3_5
from unspool import _native
from unspool.backends.native.families import read_model
from unspool.backends.native.model import describe
from unspool.backends.native.packing import checksums, layout, packer, store
from unspool.backends.protocol import Feed
from unspool.cli import main
from unspool.errors import InputError, UnspoolWarning

FIXTURE = Path(__file__).parents[2] / "fixtures" / f"packed_weights.v{store.VERSION}"
FIXTURE_CONFIG = LLAMA | {"vocab_size": 16, "hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


def logits(folder, precision="int8", threads=1):
    return all_logits(load(folder, precision, threads), [1, 2, 3])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_second_load_packs_nothing(folder, cache, monkeypatch, precision):
    first = logits(folder, precision)
    assert len(list(cache.iterdir())) == 1
    monkeypatch.delattr(packer, "Packer")
    assert_array_equal(logits(folder, precision), first)


@pytest.mark.slow
@pytest.mark.parametrize("config", [LLAMA, GPT_OSS], ids=["llama", "experts"])
def test_packing_is_the_same_on_any_thread_count(tmp_path, cache, config):
    folder, files = write(tmp_path / "model", config), []
    for threads in (1, 3):
        load(folder, "int4", threads).shutdown()
        files.append(next(cache.iterdir()).read_bytes())
        shutil.rmtree(cache)
    assert files[0] == files[1]


@pytest.mark.parametrize("config", [LLAMA, GPT_OSS, QWEN3_5], ids=["llama", "experts", "hybrid"])
def test_a_matrix_that_is_read_in_many_chunks(tmp_path, cache, monkeypatch, config):
    folder = write(tmp_path / "model", config | {"intermediate_size": 300})
    expected = logits(folder, "exact")
    shutil.rmtree(cache)
    monkeypatch.setattr(layout, "_CHUNK_WEIGHTS", 1)
    assert_array_equal(logits(folder, "exact", threads=3), expected)


@pytest.mark.sweep
@pytest.mark.parametrize("where", [0, 30_000, -300, -24, -16, -1])
@pytest.mark.parametrize("damage", ["flip", "cut"])
def test_a_damaged_file_is_rebuilt(folder, cache, where, damage):
    expected = logits(folder)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    damaged = bytearray(whole)
    damaged[where] ^= 1
    path.write_bytes(damaged if damage == "flip" else whole[:where])
    assert_array_equal(logits(folder), expected)
    assert path.read_bytes() == whole


def test_new_weights_of_the_same_size_and_time_are_noticed(folder, tmp_path):
    before, stat = load(folder, "int8"), (folder / "model.safetensors").stat()
    old = all_logits(before, [1, 2, 3])
    tensors = random_tensors(LLAMA, seed=1)
    write(folder, LLAMA, tensors)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_array_equal(logits(folder), logits(write(tmp_path / "fresh", LLAMA, tensors)))
    assert_array_equal(all_logits(before, [1, 2, 3]), old)


def during_packing(monkeypatch, action):
    """Call `action` once, when some matrices have been packed and others have not been read."""
    pack, calls = _native.pack, []

    def pack_and_act(*arguments):
        calls.append(None)
        if len(calls) == 3:
            action()
        return pack(*arguments)

    monkeypatch.setattr(_native, "pack", pack_and_act)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("writable", [True, False])
@pytest.mark.filterwarnings("ignore:cannot write the packed weights")
def test_weights_saved_during_packing_are_not_mixed_with_the_old(folder, tmp_path, monkeypatch, precision, writable):
    tensors = random_tensors(LLAMA, seed=1)
    expected = logits(write(tmp_path / "fresh", LLAMA, tensors), precision)
    if not writable:
        monkeypatch.setenv("UNSPOOL_CACHE", str(folder / "config.json" / "below a file"))
    during_packing(monkeypatch, lambda: write(folder, LLAMA, tensors))
    with pytest.raises(InputError, match="changed while"):
        load(folder, precision)
    assert_array_equal(logits(folder, precision), expected)


def test_two_packers_at_once_both_use_the_cache(folder, cache, monkeypatch):
    monkeypatch.setattr(store, "_HUGE_PAGE", 64)  # So that a tiny file is written bit by bit, as a real one is.
    monkeypatch.delattr(store, "_in_memory")
    other = []
    during_packing(monkeypatch, lambda: other.append(logits(folder)))
    assert_array_equal(logits(folder), other[0])
    assert len(list(cache.iterdir())) == 1


def test_a_disk_that_fills_up(folder, cache, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = logits(folder)
    shutil.rmtree(cache)
    during_packing(monkeypatch, fill)
    with pytest.warns(UnspoolWarning, match=f"packed weights of {folder} to {cache}.*No space left"):
        assert_array_equal(logits(folder), expected)
    assert not list(cache.iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["exact", "int8", "int4"])
def test_room_is_checked_before_anything_is_written(tmp_path, cache, monkeypatch, precision):
    folder = write(tmp_path / "model", LLAMA | {"hidden_size": 256, "intermediate_size": 256})
    expected = logits(folder, precision)
    (size,) = (path.stat().st_size for path in cache.iterdir())
    shutil.rmtree(cache)
    with monkeypatch.context() as patch, pytest.warns(UnspoolWarning, match="MB are free.*unspool cache"):
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size // 2))
        patch.setattr(store, "_in_file", None)
        assert_array_equal(logits(folder, precision), expected)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size))
    logits(folder, precision)
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("change", ["mode", "date", "copied over", "moved"])
def test_the_same_content_is_not_packed_again(folder, tmp_path, monkeypatch, change):
    expected, weights = logits(folder), folder / "model.safetensors"
    if change == "mode":
        weights.chmod(0o444)
    elif change == "date":
        os.utime(weights, (0, 0))
    elif change == "copied over":
        os.replace(shutil.copy(weights, tmp_path / "copy"), weights)
    else:
        folder = folder.rename(tmp_path / "elsewhere")
    monkeypatch.delattr(packer, "Packer")
    assert_array_equal(logits(folder), expected)
    monkeypatch.delattr(checksums, "_read_checksum")  # Nor is it read a second time.
    assert_array_equal(logits(folder), expected)


def test_a_moved_checkpoint_keeps_its_file_when_another_is_packed(folder, tmp_path, monkeypatch):
    expected, moved = logits(folder), folder.rename(tmp_path / "elsewhere")
    logits(moved)
    logits(write(tmp_path / "other", LLAMA | {"num_hidden_layers": 1}))
    monkeypatch.delattr(packer, "Packer")
    assert_array_equal(logits(moved), expected)


@pytest.mark.slow
def test_a_change_in_any_block_of_a_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_BLOCK", 100)
    found = set()
    for place in range(250):
        (tmp_path / str(place)).write_bytes(bytes(place) + b"1" + bytes(249 - place))
        found.update(checksums.checksums([tmp_path / str(place)]))
    assert len(found) == 250


def test_the_cache_command_lists_and_removes(folder, tmp_path, cache, capsys):
    def run(*words, status=0):
        with pytest.raises(SystemExit) as exit:
            main(["cache", *map(str, words)])
        assert exit.value.code == status
        return "".join(capsys.readouterr())

    assert "no packed weights" in run()
    other = write(tmp_path / "other", LLAMA, random_tensors(LLAMA, seed=1))
    for model, precision in ((folder, "exact"), (folder, "int8"), (other, "int8"), (other, "int4")):
        load(model, precision)
    (cache / "notes.txt").write_text("Somebody else's file.")
    (exact,) = cache.glob("*exact*")
    first = run().splitlines()[1].split()
    assert first[1:] == [f"{exact.stat().st_size / 1000:.1f}", "kB", "exact", str(folder)]

    assert "'nothing'" in run("remove", first[0], "nothing", status=2)
    assert "--all" in run("remove", status=2)
    assert len(list(cache.iterdir())) == 5
    run("remove", first[0])
    assert not exact.exists() and len(list(cache.iterdir())) == 4
    run("remove", f"{other}/")
    (left,) = cache.glob("*int*")
    assert str(folder) in run("list")
    left.write_bytes(b"cut")
    assert "(damaged)" in run()
    run("remove", "--all")
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]


@pytest.mark.skipif(os.name != "posix", reason="needs file locks")
def test_what_a_killed_packer_left_goes_at_the_next_packing(folder, cache):
    script = """
import os, sys
from unspool import _native
from unspool.backends.native.families import read_model
from unspool.backends.native.model import describe
from unspool.backends.native.packing import layout, packer, store
from unspool.backends.native.packing.packer import Packer
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends import native
from unspool.checkpoint import open_checkpoint
os.replace = lambda old, new, replace=os.replace: os._exit(9) if "packed" in str(new) else replace(old, new)
native.load(open_checkpoint(sys.argv[1]), "int8", 1)
"""
    assert subprocess.run([sys.executable, "-c", script, folder], timeout=120).returncode == 9
    assert [path.suffix for path in cache.iterdir()] == [".partial"]
    load(folder)
    assert [path.suffix for path in cache.iterdir()] == [f".v{store.VERSION}"]


def test_packing_deletes_earlier_versions_and_keeps_later_ones(folder, cache):
    load(folder, "int8")
    (path,) = cache.iterdir()
    earlier, later = (shutil.copy(path, path.with_suffix(f".v{store.VERSION + step}")) for step in (-1, 1))
    load(folder, "exact")
    assert (earlier.exists(), path.exists(), later.exists()) == (False, True, True)


def test_packing_under_a_stand_in_for_stderr(folder, monkeypatch):
    monkeypatch.setattr(sys, "stderr", object())  # Loggers that take its place often have no isatty.
    assert logits(folder).shape == (3, LLAMA["vocab_size"])


def test_a_new_config_is_noticed(folder, tmp_path):
    logits(folder)
    config = LLAMA | {"num_attention_heads": 3, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    assert_array_equal(logits(folder), logits(write(tmp_path / "fresh", config, random_tensors(LLAMA))))


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_cache_that_cannot_be_written(folder, monkeypatch, precision):
    expected = logits(folder, precision)
    monkeypatch.setenv("UNSPOOL_CACHE", str(folder / "config.json" / "below a file"))
    with pytest.warns(UnspoolWarning, match="cannot write the packed weights.*UNSPOOL_CACHE"):
        assert_array_equal(logits(folder, precision), expected)


def test_an_interrupted_packing_leaves_nothing(folder, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_native, "pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load(folder)
    assert not list(cache.iterdir())


def test_packing_clears_away_only_what_is_of_no_use(folder, tmp_path, cache):
    logits(write(tmp_path / "gone"))
    (orphan,) = cache.iterdir()
    logits(folder)
    (cache / "busy.partial").touch()
    (cache / "notes.txt").write_text("Somebody else's file, long enough to have a trailer.")
    (cache / "abandoned.partial").touch()
    os.utime(cache / "abandoned.partial", (0, 0))
    shutil.rmtree(tmp_path / "gone")
    before = set(cache.iterdir())
    logits(folder, "exact")
    assert before - set(cache.iterdir()) == {orphan, cache / "abandoned.partial"}


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_while_packing(folder, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    load(folder)
    assert ("Packing" in capsys.readouterr().err) == terminal
    load(folder)
    assert capsys.readouterr() == ("", "")


def test_a_saved_file_of_this_version_still_means_the_same(tmp_path):
    """If this fails, the layout has changed: raise store.VERSION and save FIXTURE_CONFIG's int4 file anew."""
    with FIXTURE.open("rb") as file:
        packed = store._open(FIXTURE, store._read_index(file)["fingerprint"])
    model = _native.Model(describe(read_model(FIXTURE_CONFIG)), *packed, "portable", _native.Pool(1))
    saved = model.forward([Feed(model.open(), [1, 2, 3], 3)])[0]
    assert saved == pytest.approx(logits(write(tmp_path / "model", FIXTURE_CONFIG), "exact"), abs=0.6)


def test_a_folder_without_locks_is_packed_into_and_keeps_others_unfinished_files(folder, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    cache.mkdir(parents=True, exist_ok=True)
    (cache / "busy.partial").write_bytes(b"half")
    load(folder)
    assert sorted(path.suffix for path in cache.iterdir()) == [".partial", f".v{store.VERSION}"]
