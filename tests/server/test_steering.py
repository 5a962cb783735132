"""`steer` and `hidden_states` as fields of a request."""

import numpy as np
import pytest

import unspool
from tests.backends.native.checkpoints import write


def test_steering_and_hidden_states_are_the_librarys(start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    with unspool.load(write(tmp_path / "model")) as engine:
        direction, server = np.linspace(-9, 9, engine.backend.hidden_size), start_server(engine)
        expected = engine.generate([1, 2], max_tokens=4, steer={0: direction}, hidden_states=[-1])
        body = {"prompt": [1, 2], "max_tokens": 4, "temperature": 0, "steer": {"0": direction.tolist()}}
        body |= {"hidden_states": [-1], "trace": True}
        [choice] = server.post("/v1/completions", body)[1]["choices"]
        assert choice["tokens"] == expected.tokens != engine.generate([1, 2], max_tokens=4).tokens
        assert choice["trace"][3]["hidden_states"]["-1"] == pytest.approx(expected.trace[3].hidden_states[-1])
        for wrong, cause in (
            ({"trace": False}, "trace"),
            ({"max_tokens": 10**6}, "at most"),
            ({"steer": {"0": []}}, "0"),
        ):
            status, reply = server.post("/v1/completions", body | wrong)
            assert status == 400 and cause in reply["error"]["message"]
