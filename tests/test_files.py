"""Files are replaced whole, or not at all."""

import os
import subprocess
import sys

import pytest

from unspool.files import write_whole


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
