"""The parts that can run without a cluster. Nothing here starts Ray."""

import warnings
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from tests.batch.jobs import shared_model
from unspool import InputError, UnspoolWarning

pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.serve._private.config")


def test_another_kind_of_cpu_is_reported_at_once_and_only_once():
    from unspool.cluster.dataset import _in_order

    answers = [
        ("avx2", {3: b"c"}),
        ("avx2", {1: b"a"}),
        ("avx512", {4: b"d"}),
        ("avx2", {5: b"e"}),
        ("avx512", {6: b"f"}),
    ]
    records = _in_order(answers, bytes([1, 0, 1, 1, 1, 1]))
    with warnings.catch_warnings(action="error"):
        assert [next(records), next(records)] == [b"a", b"c"]
        with pytest.warns(UnspoolWarning, match="some workers run avx512"):
            assert next(records) == b"d"
        assert list(records) == [b"e", b"f"]


def test_a_chunk_may_start_once_more_than_it_may_be_retried():
    from unspool.cluster.dataset import Attempts

    attempts = Attempts(retries=1)
    assert [attempts.may_start(row) for row in (1, 1, 5, 1)] == [True, True, True, False]


@pytest.fixture
def local_replica(monkeypatch, tmp_path_factory):
    """Builds the application's replica in this process, where Serve would build it in an actor."""
    from unspool.cluster import application, replicas

    def deployment(**_):
        return lambda kind: SimpleNamespace(bind=kind)

    monkeypatch.setattr(replicas, "serve", SimpleNamespace(deployment=deployment, ingress=lambda: lambda kind: kind))
    monkeypatch.setattr(replicas, "log_to_stderr", lambda: None)
    return lambda arguments: application({"model": shared_model(tmp_path_factory.getbasetemp())} | arguments)


@pytest.mark.parametrize(("arguments", "reason"), [({}, "length"), ({"closed_as_length": "false"}, "stop")])
def test_a_replica_reports_a_closed_value_as_it_was_told_to(local_replica, arguments, reason):
    replica = local_replica(arguments)
    body = {"prompt": "a", "regex": "a+b", "max_tokens": 4}
    with replica._engine as engine, TestClient(replica.__serve_build_asgi_app__()) as client:
        body["logit_bias"] = {str(engine.encode("a")[-1]): 100}
        [choice] = client.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["closed"], choice["finish_reason"]) == ("aaab", True, reason)


def test_a_word_that_is_neither_true_nor_false_is_refused(local_replica):
    with pytest.raises(InputError, match="closed_as_length"):
        local_replica({"closed_as_length": "no"})
