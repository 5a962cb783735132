"""Under `--offline`, a Hub model is out of reach even on a machine that has downloaded it."""

import subprocess
import sys

import pytest
import transformers

import unspool
from tests.support.models import SMOL

pytestmark = pytest.mark.skipif("not config.getoption('offline')", reason="checks --offline")


def test_a_load_fails_the_test_even_where_a_refusal_is_expected():
    with pytest.raises(pytest.fail.Exception, match=r"needs @pytest\.mark\.download"):
        unspool.load(SMOL)


def test_transformers_finds_nothing():
    with pytest.raises(OSError, match="cached files"):
        transformers.AutoConfig.from_pretrained(SMOL)


@pytest.mark.slow
def test_a_child_process_finds_nothing():
    done = subprocess.run([sys.executable, "-c", f"import unspool; unspool.load({SMOL!r})"], capture_output=True)
    assert b"the Hub did not give it" in done.stderr
