"""The table that the CUDA kernels read, followed on the CPU by a plain stand-in for them."""

import ctypes
import sys
from types import SimpleNamespace

import pytest
import torch

import unspool.backends.torch
from tests.backends.torch.tiny import DEVICE, plain_logits, tiny
from unspool.backends import Feed
from unspool.testing import check_backend

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py runs the kernels themselves")


def at_address(address, capacity, like):
    """A buffer as the kernels see it: [heads, capacity, width]."""
    _, heads, _, width = like.shape
    memory = (ctypes.c_float * (heads * capacity * width)).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).view(heads, capacity, width)


def attend(query, key, value, table, layer, first_visible, scaling, softcap, sinks):
    outputs = []
    for token, (_, position, capacity, *addresses) in enumerate(table.tolist()):
        keys = at_address(addresses[2 * layer], capacity, key)
        values = at_address(addresses[2 * layer + 1], capacity, value)
        keys[:, position], values[:, position] = key[0, :, token], value[0, :, token]
        seen = slice(0 if first_visible is None else int(first_visible[token]), position + 1)
        queries = query[0, :, token].unflatten(0, (len(keys), -1))
        outputs.append(((queries @ keys[:, seen].mT * scaling).softmax(-1) @ values[:, seen]).flatten(0, 1))
    return torch.stack(outputs)[None]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gemma3_text", "deepseek_v3"])
def test_each_row_leads_to_its_sequences_keys_and_values(model_type, monkeypatch):
    tables = []
    kernels = SimpleNamespace(attend=lambda *arguments: (tables.append(arguments[3]), attend(*arguments))[1])
    monkeypatch.setattr(unspool.backends.torch, "kernels", kernels, raising=False)
    monkeypatch.setitem(sys.modules, "unspool.backends.torch.kernels", kernels)
    model = tiny(model_type)
    backend = unspool.backends.torch.load(model)
    backend.forward([Feed(backend.open(None), [1])])
    backend._plain._uses_kernels = True
    check_backend(backend, reference=lambda tokens: plain_logits(model, tokens), length=12)
    assert tables and all(table.is_contiguous() for table in tables)
