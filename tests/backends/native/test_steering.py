"""`Feed.steer`: against forward hooks in transformers, and with the same bits in any batch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tests.backends.native.checkpoints import load, log_softmax, random_tokens, write
from tests.backends.native.configs import GEMMA4, LLAMA, LONGROPE, QWEN3_5
from tests.backends.native.test_against_transformers import open_reference
from unspool.backends import Feed
from unspool.errors import InputError


def vectors(backend, layers, seed=0):
    generator = np.random.RandomState(seed)
    return {layer: generator.normal(0, 3, backend.embedding_size).astype(np.float32) for layer in layers}


def hooked_logits(model, tokens, steer, first):
    def add(vector):
        return lambda module, inputs, output: torch.cat([output[:, :first], output[:, first:] + vector], 1)

    for layer, vector in steer.items():
        model.model.layers[layer].register_forward_hook(add(torch.from_numpy(vector)))
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("config", [LLAMA, GEMMA4, QWEN3_5, LONGROPE], ids=["llama", "gemma4", "hybrid", "long rope"])
def test_steering_equals_a_forward_hook(tmp_path, config):
    folder = write(tmp_path / "model", config)
    backend, tokens = load(folder), random_tokens(50)
    steer = vectors(backend, [0, config["num_hidden_layers"] - 1])
    state = backend.open(None)
    backend.forward([Feed(state, tokens[:35], steer=steer, steered=5)])
    (logits,) = backend.forward([Feed(backend.fork(state, 35), tokens[35:], 4, steer=steer, steered=15)])
    expected = hooked_logits(open_reference(folder), tokens, steer, 30)[-4:]
    assert_allclose(log_softmax(logits), log_softmax(expected), atol=1e-3)


def test_forks_share_a_first_token_only_under_equal_steering(tmp_path):
    backend = load(write(tmp_path / "model"), "int8", threads=2)
    parent = backend.open(None)
    backend.forward([Feed(parent, [1, 2, 3])])
    one, other = vectors(backend, [0]), vectors(backend, [0], seed=1)

    def feeds():
        settings = [(one, 2), (None, 0), (one, 2), (other, 2), (one, 1), (vectors(backend, [1]), 2)]
        return [Feed(backend.fork(parent, 3), [7, 8], steer=steer, steered=count) for steer, count in settings]

    together = backend.forward(feeds())
    assert len({logits.tobytes() for logits in together}) == 5
    for logits, feed in zip(together, feeds(), strict=True):
        assert_array_equal(logits, backend.forward([feed])[0])


def test_bad_steering_is_refused(tmp_path):
    backend = load(write(tmp_path / "model"))
    good = vectors(backend, [0])[0]
    for steer, count in [
        ({2: good}, 1),
        ({-1: good}, 1),
        ({0: good[1:]}, 1),
        ({0: "a"}, 1),
        ([good], 1),
        ({0: good}, 3),
    ]:
        with pytest.raises(InputError, match=r"a feed's steer(ed)? must"):
            backend.forward([Feed(backend.open(None), [1, 2], steer=steer, steered=count)])
