"""The row operations for devices, against the compiled ones."""

import numpy as np
import pytest
import torch

import unspool
from tests.backends.torch.compare import PROMPTS
from tests.backends.torch.tiny import build
from unspool.backends.protocol import RowOps, Sampling
from unspool.backends.torch import load
from unspool.backends.torch.rows import TensorRowOps
from unspool.testing import check_backend

HOST, DEVICE = RowOps(), TensorRowOps()
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]
pytestmark = pytest.mark.parametrize("device", DEVICES)
SAMPLINGS = [
    Sampling(),
    Sampling(1e-40),
    Sampling(0.05),
    Sampling(1.0),
    Sampling(3.0, top_k=1),
    Sampling(1.5, top_k=7),
    Sampling(1.0, top_k=5000),
    Sampling(1.0, top_p=0.63),
    Sampling(1.0, top_p=1e-9),
    Sampling(2.0, min_p=0.2),
    Sampling(1.3, 40, 0.87, 0.05),
]


def rows(count):
    """Some have many ties, and some are mostly masked."""
    generator = np.random.default_rng(0)
    for index in range(count):
        row = generator.standard_normal(301, dtype=np.float32) * 2
        row = row.round() if index % 2 else row
        if index % 3 == 0:
            row[generator.random(301) < 0.98] = -np.inf
        yield row, int(generator.integers(2**64, dtype=np.uint64))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_same_key_draws_the_same_token(device, sampling):
    for row, key in rows(120):
        assert DEVICE.draw(torch.tensor(row, device=device), sampling, key) == HOST.draw(row, sampling, key)


@pytest.mark.parametrize("values", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3, [-np.inf, np.nan, -np.inf]])
def test_unusable_rows_are_reported_alike(device, values):
    row = np.array(values, np.float32)
    assert not np.isfinite(DEVICE.log_normaliser(torch.tensor(row, device=device)))
    for sampling in SAMPLINGS:
        assert DEVICE.draw(torch.tensor(row, device=device), sampling, 5) == HOST.draw(row, sampling, 5) < 0


def test_the_other_operations_agree(device):
    columns = np.array([0, 300, 17], np.int32)
    for row, key in rows(12):
        tensor = DEVICE.adopt(row, torch.zeros(1, device=device))
        bits = np.random.default_rng(key).integers(2**32, size=10, dtype=np.uint32)
        for operations, target in ((HOST, row), (DEVICE, tensor)):
            operations.keep(target, bits)
            operations.put(target, columns, np.array([1, 2, 3], np.float32))
            operations.put(target, columns[:1], -np.inf)
        assert np.array_equal(tensor.cpu().numpy(), row)
        assert np.array_equal(DEVICE.take(tensor, columns), HOST.take(row, columns))
        assert DEVICE.log_normaliser(tensor) == pytest.approx(HOST.log_normaliser(row), abs=1e-5)
        for count in (0, 1, 20, 400):
            assert DEVICE.top(tensor, count) == tuple(HOST.top(row, count))


def test_rows_that_are_reduced_together_keep_their_own_answers(device):
    expected = np.stack([row for row, _ in rows(6)])
    feeds = DEVICE.join(list(torch.tensor(expected, device=device).split([2, 0, 1, 3])))
    for row, tensor in zip(expected, [tensor for feed in feeds for tensor in feed], strict=True):
        assert DEVICE.draw(tensor, Sampling(), 0) == row.argmax()
        assert DEVICE.draw(tensor[:-50], Sampling(), 0) == row[:-50].argmax()
        assert DEVICE.log_normaliser(tensor) == pytest.approx(HOST.log_normaliser(row), abs=1e-5)
    DEVICE.put(feeds[0][1], np.array([7]), 100.0)
    assert DEVICE.draw(feeds[0][1], Sampling(), 0) == 7


def engine_with_tensor_rows(device):
    backend = load(build("llama"), device=device)
    backend.row_ops = DEVICE
    return unspool.load(backend)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "top_p": 0.9, "seed": 3, "n": 2},
        {"beams": 3, "n": 3, "repetition_penalty": 1.3, "no_repeat_ngram": 2},
        {"frequency_penalty": 0.5, "logit_bias": {7: 3.0}, "min_tokens": 4, "no_repeat_token": True},
        {"negative_prompt": [4], "guidance_scale": 2.0, "skip_best_first": True},
        {"logits_processors": [lambda tokens, logits: -logits]},
    ],
)
def test_the_loop_chooses_the_same_tokens_from_tensors(device, options):
    options = {"max_tokens": 8, "logprobs": 2, **options}
    expected = unspool.load(build("llama").cpu()).generate(PROMPTS[1], **options)
    result = engine_with_tensor_rows(device).generate(PROMPTS[1], **options)
    for ours, theirs in zip(result.candidates, expected.candidates, strict=True):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
        assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))


def test_back_end_keeps_the_protocol_with_tensor_rows(device):
    with engine_with_tensor_rows(device) as engine, engine.borrow_backend() as backend:
        check_backend(backend)
