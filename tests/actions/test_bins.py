"""BinCodec against OpenVLA's arithmetic."""

import numpy as np
import pytest

from unspool.actions import ActionChunk, BinCodec
from unspool.errors import InputError

VOCABULARY = 32000
EDGES = np.linspace(-1, 1, 256)


def openvla_chunk(dims):
    return ActionChunk(BinCodec(), 1, fps=5, dims=dims, token_ids=range(VOCABULARY - 1, VOCABULARY - 257, -1))


def test_ids_and_values_are_openvlas():
    values = np.concatenate([EDGES, np.nextafter(EDGES[1:], -2), np.random.default_rng(0).uniform(-1, 1, 500)])
    chunk = openvla_chunk(len(values))
    tokens = np.array(chunk.encode([values]))
    assert np.array_equal(tokens, VOCABULARY - np.digitize(values, EDGES))
    centres = (EDGES[:-1] + EDGES[1:]) / 2
    assert np.array_equal(chunk.parse(tokens)[0], centres[np.clip(VOCABULARY - tokens - 1, 0, 254)])


def test_a_stray_text_id_raises_instead_of_giving_full_scale():
    with pytest.raises(InputError, match="not an action id"):
        openvla_chunk(2).parse([31900, 450])


def test_each_axis_has_its_range():
    codec = BinCodec(11, low=[0.1, -30], high=[0.7, 10])
    actions = np.array([[0.1, 10], [0.7, -30], [0.33, 1]])
    assert (np.abs(codec.decode(codec.encode(actions)) - actions) <= np.array([0.03, 2]) + 1e-12).all()
    with pytest.raises(InputError, match=r"frame 0, axis 1: 10\.5 is outside the bins' range, -30 to 10"):
        codec.encode([[0.5, 10.5]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BinCodec().encode([[1.001]]), "outside"),
        (lambda: BinCodec().encode([[np.nan]]), "NaN"),
        (lambda: BinCodec(dims=7).encode([[0.0]]), "1 axes, but 7"),
        (lambda: BinCodec(dims=7).decode([1] * 6), "not whole frames"),
        (lambda: BinCodec(1), "at least 2"),
        (lambda: BinCodec(low=[0, 1], high=1), "axis 1"),
        (lambda: BinCodec(low=[0, 0], high=[1, 1], dims=3), "has 2 axes"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()
