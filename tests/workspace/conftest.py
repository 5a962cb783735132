from types import SimpleNamespace

import pytest
import torch

import unspool
from tests.workspace.backbone import Backbone
from tests.workspace.support import save_random
from unspool.workspace import attach


@pytest.fixture(autouse=True)
def one_torch_thread():
    """More threads only spin on tensors this small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def toy(tmp_path):
    backbone = Backbone()
    with unspool.load(backbone) as plain:
        model = save_random(tmp_path, plain)
        with attach(plain, tmp_path) as engine:
            reference = (model, backbone.states_of, backbone.weights)
            yield SimpleNamespace(backbone=backbone, plain=plain, engine=engine, model=model, reference=reference)
