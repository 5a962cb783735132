"""/v1/embeddings and /v1/rerank."""

import http.client
import json
import shutil
import threading

import numpy as np
import openai
import pytest
import torch
import transformers
from openai.types import CreateEmbeddingResponse

import unspool
from examples import ask_documents
from tests.backends.native.encoders import WORDS, add_modules, states
from tests.server.conftest import served
from tests.server.test_lifetime import eventually, metrics
from tests.support.models import SMOL
from unspool.server import Limits
from unspool.wire import GENERATIONS

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["a b c", "z", "q r s t u v"]
LONG = "a " * 300 + "b " * 300


def ids(text):
    return [WORDS.index(word) for word in f"[CLS] {text} [SEP]".split()]


def vectors(reply):
    return np.array([item.embedding for item in reply.data], np.float32)


def server_of(name):
    @pytest.fixture(scope="module")
    def fixture(folders):
        engine = unspool.load(folders[name], precision="exact")
        with engine, served(engine, model=name, limits=Limits(texts=200)) as server:
            yield server

    return fixture


embedder, reranker = server_of("embed"), server_of("rerank")


@pytest.mark.parametrize("dimensions", [72, 10])
def test_embeddings_are_those_of_transformers_in_each_format(embedder, folders, dimensions):
    model = transformers.AutoModel.from_pretrained(folders["embed"])
    means = np.array([states(model, ids(text)).mean(axis=0)[:dimensions] for text in TEXTS])
    body = {"model": "any", "input": TEXTS, "dimensions": dimensions, "user": "me"}
    packed = embedder.client.embeddings.create(**body)  # The client asks for base64.
    plain = CreateEmbeddingResponse.model_validate(embedder.post(EMBEDDINGS, body)[1], strict=True)
    np.testing.assert_allclose(vectors(packed), means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)
    assert np.array_equal(vectors(packed), vectors(plain))
    assert [item.index for item in plain.data] == [0, 1, 2]
    assert (plain.model, plain.usage.prompt_tokens, plain.usage.total_tokens) == ("embed", 16, 16)


def test_each_form_of_input_gives_the_same_bits(embedder):
    def embed(given):
        return vectors(embedder.client.embeddings.create(model="embed", input=given))

    own = embedder.post("/tokenize", {"prompt": TEXTS[0]})[1]["tokens"]
    for given in TEXTS[0], own, [own]:
        assert np.array_equal(embed(given), embed(TEXTS)[:1])


def test_ids_that_may_be_of_another_vocabulary_are_refused(embedder):
    for given in [9, 10], [ids("a"), [9906, 1917]], [ids("a")[:-1]]:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            embedder.client.embeddings.create(model="embed", input=given)
    reply = embedder.post(EMBEDDINGS, {"input": [9, 10], "check_tokens": False})[1]
    assert reply["data"][0]["embedding"] == embedder.engine.embed([[9, 10]])[0].tolist()


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder, reranker, serve_several):
    status, reply = embedder.post(EMBEDDINGS, {"input": ["a", LONG]})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded") and "text 1" in reply["error"][
        "message"
    ]
    for keep, kept in {"keep_start": "a " * 300, "keep_end": "b " * 300}.items():
        assert embedder.post(EMBEDDINGS, {"input": LONG, "truncate": keep}) == embedder.post(
            EMBEDDINGS, {"input": kept}
        )
    body = {"query": "a", "documents": [LONG]}
    assert reranker.post(RERANK, body)[1]["error"]["code"] == "context_length_exceeded"
    assert reranker.post(RERANK, body | {"truncate": "keep_start"})[1]["usage"]["total_tokens"] == 302
    assert serve_several("rerank", "--truncate", "keep_start").post(RERANK, body)[0] == 200


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank"])
def test_documents_come_in_the_order_of_transformers_scores(reranker, folders, path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders["rerank"])
    scores = []
    for text in TEXTS:
        pair = torch.tensor([ids(f"x y [SEP] {text}")])
        scores.append(
            model(pair, token_type_ids=(torch.arange(pair.shape[1]) >= 4).long()[None]).logits.sigmoid().item()
        )
    expected = [
        {"index": index, "relevance_score": pytest.approx(scores[index], abs=1e-5), "document": {"text": TEXTS[index]}}
        for index in np.argsort(scores)[::-1]
    ]
    body = {"query": "x y", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]}
    assert reranker.post(path, body)[1]["results"] == reranker.post(path, body | {"top_n": 9})[1]["results"] == expected
    [best] = reranker.post(path, body | {"top_n": 1, "return_documents": False})[1]["results"]
    assert best.keys() == {"index", "relevance_score"} and best["index"] == expected[0]["index"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {}, "input is required"),
        (EMBEDDINGS, {"input": []}, "input has 0 texts"),
        (EMBEDDINGS, {"input": ["a"] * 201}, "1 to 200"),
        (EMBEDDINGS, {"input": ["a", [5]]}, "input: "),
        (EMBEDDINGS, {"input": [0, 999, 2]}, "999"),
        (EMBEDDINGS, {"input": [[]], "check_tokens": False}, "empty"),
        (EMBEDDINGS, {"input": "a", "dimensions": 73}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBEDDINGS, {"input": "a", "prompt_name": "query"}, "prompt_name"),
        (RERANK, {"query": "a", "documents": []}, "documents has 0 texts"),
        (RERANK, {"query": "a", "documents": [{"title": "b"}]}, "documents"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
    ],
)
def test_bad_bodies_are_refused_with_their_cause(embedder, reranker, path, body, cause):
    status, reply = (embedder if path == EMBEDDINGS else reranker).post(path, body)
    assert status == 400 and cause in reply["error"]["message"], reply


def test_a_salt_is_refused_only_by_a_model_whose_cache_it_would_not_divide(embedder, folders, tmp_path):
    body = {"input": "a", "cache_salt": "mine"}
    assert embedder.post(EMBEDDINGS, body)[0] == 200
    add_modules(shutil.copytree(folders["base"], tmp_path / "decoder"), {"pooling_mode_lasttoken": True})
    with unspool.load(tmp_path / "decoder") as engine, served(engine) as server:
        status, reply = server.post(EMBEDDINGS, body)
        assert (status, reply["error"]["param"]) == (400, "cache_salt")
        assert server.post(EMBEDDINGS, {"input": "a"})[0] == 200


def test_the_wrong_kind_of_model_is_refused_before_it_is_loaded(serve_several):
    server = serve_several("a embed")
    asked = dict.fromkeys([*GENERATIONS, "/v1/classify"], ("embed", "cannot generate: it is made to embed; use 'a'"))
    asked |= {EMBEDDINGS: ("a", "cannot embed: it is made to generate; use 'embed'"), RERANK: ("embed", "--model")}
    for path, (model, cause) in asked.items():
        status, reply = server.post(path, {"model": model})
        assert status == 400 and cause in reply["error"]["message"]
    assert {card.status for card in server.client.models.list()} == {"unloaded"}


def test_a_client_that_leaves_stops_the_work(embedder, monkeypatch):
    backend, texts, resume = embedder.engine.backend, [], threading.Event()
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda feeds: texts.extend(feeds) or (resume.wait(30) and forward(feeds)))
    connection = http.client.HTTPConnection("127.0.0.1", embedder.port)
    connection.request("POST", EMBEDDINGS, json.dumps({"input": ["a " * 200] * 200}))
    eventually(lambda: texts)
    connection.close()
    eventually(lambda: ("unspool_requests_total", EMBEDDINGS, "499") in metrics(embedder))
    resume.set()
    embedder.wait_for(0)
    assert len(texts) < 20
    before = metrics(embedder).get(("unspool_tokens_total", "prompt"), 0)
    assert embedder.post(EMBEDDINGS, {"input": TEXTS})[0] == 200
    assert metrics(embedder)["unspool_tokens_total", "prompt"] == before + 16


def test_the_example_answers_with_a_quote_from_the_right_file(serve, tmp_path):
    models = {
        "embed": "sentence-transformers/all-MiniLM-L6-v2",
        "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
        "chat": SMOL,
    }
    server = serve(*(word for name in models for word in ("--name", name, "--model", models[name])), several=True)
    documents = {
        "stock.txt": "\n\n".join(f"Crate {number} holds figs." for number in range(30)),
        "office.txt": "The kitchen is cleaned on Fridays.\n\nWe are in Oslo. The office opens\nat half past eight.\n",
        "travel.txt": "Book trains through the portal. " * 100,
    }
    for name, text in documents.items():
        (tmp_path / name).write_text(text)
    files = [str(tmp_path / name) for name in documents]
    quote, file = ask_documents.ask("When does the office open?", files, server.url + "/v1")
    assert file == files[1] and "half past eight" in quote and quote in documents["office.txt"]
