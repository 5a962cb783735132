import os
from pathlib import Path

import pytest

import unspool
from tests.support.models import GPT2, SMOL

pytest_plugins = ["tests.support.tiers"]


@pytest.fixture(scope="session")
def data_folder():
    if not (folder := os.environ.get("UNSPOOL_TEST_DATA")):
        pytest.skip("UNSPOOL_TEST_DATA does not name the folder of public test data")
    return Path(folder)


def engine_fixture(model, **settings):
    @pytest.fixture(scope="session")
    def fixture(hub):
        with unspool.load(model, backend="native", **settings) as engine:
            yield engine

    return fixture


smol = engine_fixture(SMOL)
gpt2 = engine_fixture(GPT2)
smol_exact = engine_fixture(SMOL, precision="exact")
gpt2_exact = engine_fixture(GPT2, precision="exact")
