"""FastCodec against a reference made of scipy and tokenizers."""

import json

import numpy as np
import pytest
from scipy.fft import dct, idct
from tokenizers import Tokenizer

from tests.actions.support import setup, walk, write_fast
from unspool.actions import ActionChunk, FastCodec
from unspool.errors import InputError


def reference_encode(tokenizer, actions):
    numbers = np.around(10 * dct(actions, axis=0, norm="ortho")).astype(int) + 354
    return tokenizer.encode("".join(chr(number) for number in numbers.flat)).ids


def reference_decode(tokenizer, tokens, shape):
    numbers = np.array([ord(letter) for letter in tokenizer.decode(tokens)]) - 354
    return idct(numbers.reshape(shape) / 10, axis=0, norm="ortho")


@pytest.fixture(scope="module")
def tokenizer(data_folder):
    return Tokenizer.from_file(str(data_folder / "fast" / "tokenizer.json"))


@pytest.mark.sweep
@pytest.mark.parametrize("horizon", [1, 2, 10, 50])
def test_real_motion_matches_the_reference_and_is_accepted(real_fast, tokenizer, franka, horizon):
    everything = np.concatenate(franka[1]).astype(np.float64)
    low, high = everything.min(axis=0), everything.max(axis=0)
    chunk = ActionChunk(real_fast, horizon, fps=10, dims=8, token_offset=0)
    for first in range(0, len(everything) - horizon, 97):
        actions = 2 * (everything[first : first + horizon] - low) / (high - low) - 1
        tokens = real_fast.encode(actions)
        assert tokens == reference_encode(tokenizer, actions)
        assert np.allclose(chunk.parse(tokens), reference_decode(tokenizer, tokens, actions.shape), rtol=0, atol=1e-12)


def test_random_walks_decode_as_in_the_reference(real_fast, tokenizer):
    rng = np.random.default_rng(0)
    chunk = ActionChunk(real_fast, 10, fps=10, dims=7, token_offset=0)
    for _ in range(200):
        tokens = list(walk(chunk.start(setup()), rng))
        assert "\ufffd" not in tokenizer.decode(tokens)
        assert np.allclose(chunk.parse(tokens), reference_decode(tokenizer, tokens, (10, 7)), rtol=0, atol=1e-11)


def test_the_real_vocabulary_has_one_id_for_a_zero(real_fast):
    assert real_fast.vocab_size == 2048
    assert real_fast.encode([[0.0]]) == [256]


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (16, 2)])
def test_a_small_vocabulary_matches_the_reference(small_fast, shape):
    actions = np.random.default_rng(0).uniform(-1, 1, shape)
    tokens = small_fast.encode(actions)
    assert tokens == reference_encode(small_fast._tokenizer, actions)
    decoded = small_fast.decode(tokens, horizon=shape[0], dims=shape[1])
    assert np.allclose(decoded, reference_decode(small_fast._tokenizer, tokens, shape), rtol=0, atol=1e-12)


def test_bounds_scale_the_actions(tmp_path):
    plain = write_fast(tmp_path, [bytes([byte]) for byte in range(256)])
    scaled = FastCodec.load(tmp_path, low=[0, -4], high=[2, 4])
    unit = np.random.default_rng(0).uniform(-1, 1, (5, 2))
    tokens = plain.encode(unit)
    assert scaled.encode(unit * [1, 4] + [1, 0]) == tokens
    assert np.allclose(scaled.decode(tokens, horizon=5), plain.decode(tokens, horizon=5, dims=2) * [1, 4] + [1, 0])


def test_a_wrong_count_raises_instead_of_giving_zeros(small_fast):
    for tokens, held in [([256] * 5, "5"), ([256] * 7, "7"), ([256] * 4, "4"), ([256] * 5 + [258], "6.5")]:
        with pytest.raises(InputError, match=f"hold {held} values, but 3 frames of 2 axes need 6"):
            small_fast.decode(tokens, horizon=3, dims=2)
    with pytest.raises(InputError, match="horizon is missing"):
        small_fast.decode([256] * 6, dims=2)
    with pytest.raises(InputError, match="dims is missing"):
        small_fast.decode([256] * 6, horizon=3)
    for broken in ([0xC5, 0xC5], [0xA2, 0xC5], [0xC0, 0x80], [262]):
        with pytest.raises(InputError, match="cannot stand"):
            small_fast.decode(broken, horizon=1, dims=1)


@pytest.mark.parametrize("value", [-35.5, 169.4])
def test_a_coefficient_past_the_limit_raises_instead_of_being_floored(small_fast, value):
    with pytest.raises(InputError, match="axis 1 is past FAST's limit"):
        small_fast.encode([[0, value]])


def test_a_byte_that_the_vocabulary_lacks_raises(tmp_path):
    with pytest.raises(InputError, match="cannot spell"):
        write_fast(tmp_path, [b"\xc5", b"\xa2"]).encode([[0.1]])


@pytest.mark.parametrize("name", ["tokenizer.json", "processor_config.json"])
def test_damaged_and_missing_files_are_named(tmp_path, name):
    write_fast(tmp_path, [b"a"])
    for text in ('{"scale": 1', "{}", "[]"):
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            FastCodec.load(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match=f"no {name}"):
        FastCodec.load(tmp_path)


def test_numbers_that_would_fill_the_memory_or_overflow_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"processor_config\.json is damaged"):
        write_fast(tmp_path, [b"a"], min_token=-(2**40))
    write_fast(tmp_path, [b"a"])
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["model"]["vocab"]["a"] = 2**21
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match=f"it has the id {2**21}"):
        FastCodec.load(tmp_path)
