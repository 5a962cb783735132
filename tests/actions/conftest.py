"""Codecs and episodes that the action tests share."""

import numpy as np
import pytest

from tests.actions.support import fit_small, write_fast
from unspool.actions import ActionCodec, FastCodec


@pytest.fixture(scope="session")
def codec():
    return fit_small()


@pytest.fixture(scope="session")
def small_fast(tmp_path_factory):
    """Every byte, and some longer pieces that start or end inside a character."""
    zero = chr(354).encode()
    longer = [zero, zero * 4, zero + zero[:1], zero[1:] + zero, zero[1:] + zero[:1], b"A" + zero, b"\xe2\x82\xac"]
    return write_fast(tmp_path_factory.mktemp("fast"), [bytes([byte]) for byte in range(256)] + longer)


@pytest.fixture(scope="session")
def real_fast(data_folder):
    return FastCodec.load(data_folder / "fast")


@pytest.fixture(scope="session")
def franka(data_folder):
    """Training and held-out episodes of seven joints and a gripper, at 10 Hz."""
    with np.load(data_folder / "robot" / "lila_franka.npz") as data:
        episodes = np.split(np.column_stack([data["q"], data["gripper_open"]]), data["episode_offsets"][1:-1])
    return [episode for index, episode in enumerate(episodes) if index % 5 != 4], episodes[4::5]


@pytest.fixture(scope="session")
def franka_codec(franka):
    return ActionCodec.fit(franka[0], fps=10, tolerance=[0.004] * 7 + [0.5], absolute=[7])
