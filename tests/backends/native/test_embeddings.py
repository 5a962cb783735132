"""`embed` and `rerank`, against transformers."""

import asyncio
import json
import random
import threading

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import unspool
from tests.backends.native.checkpoints import INSTRUCTION_SETS, write
from tests.backends.native.encoders import KINDS, WORDS, add_modules, save, states, write_json
from unspool.errors import InputError, PromptTooLongError
from unspool.results import Stats

CLASSIFIER = transformers.AutoModelForSequenceClassification


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS[7:], k=words))


TEXTS = [text(words, words) for words in (5, 0, 1, 290, 40, 17)] + ["a [PAD] b"]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", KINDS)
def test_every_pooling_equals_transformers(tmp_path, kind):
    model, tokenizer = save(tmp_path, kind)
    add_modules(tmp_path, {"pooling_mode": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]})
    expected = []
    for rows in (states(model, tokenizer.encode(each).ids) for each in TEXTS):
        weighted = np.average(rows, 0, np.arange(len(rows)) + 1)
        expected.append([*rows[0], *rows.max(0), *rows.mean(0), *rows.sum(0) / len(rows) ** 0.5, *weighted, *rows[-1]])
    with unspool.load(tmp_path, precision="exact") as engine:
        vectors = engine.embed(TEXTS)
    assert vectors.dtype == np.float32
    assert_allclose(vectors, expected, atol=1e-3)


def test_a_decoders_last_token_with_a_prompt_and_fewer_dimensions(tmp_path):
    model, tokenizer = save(tmp_path, "qwen3", max_position_embeddings=900)
    add_modules(tmp_path, {"pooling_mode_lasttoken": True}, "Normalize")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "q r ", "document": ""}})
    texts = [*TEXTS, text(800)]  # The last takes several steps.
    expected = np.array([states(model, tokenizer.encode("q r " + each).ids)[-1] for each in texts])
    with unspool.load(tmp_path, precision="exact") as engine:
        assert_allclose(engine.embed(texts, prompt_name="query"), unit(expected), atol=1e-4)
        assert_allclose(engine.embed(texts, prompt_name="query", dimensions=9), unit(expected[:, :9]), atol=1e-4)
        assert engine.backend.used_bytes() == 0
        with pytest.raises(InputError, match="prompts are: query, document"):
            engine.embed(texts, prompt_name="passage")
        too_few = engine.backend.bytes_needed(400)
    with unspool.load(tmp_path, precision="exact", cache_bytes=too_few) as engine:
        assert len(engine.embed(TEXTS[:1])) == 1
        with pytest.raises(InputError, match=r"text 0 needs .* cache_bytes"):
            engine.embed(texts[-1:])


def test_a_dense_module_and_a_default_prompt_that_is_not_pooled(tmp_path):
    model, tokenizer = save(tmp_path)
    add_modules(tmp_path, {"pooling_mode_mean_tokens": True, "include_prompt": False}, "Dense", "Normalize")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"x": "q r "}, "default_prompt_name": "x"})
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    write_json(tmp_path / "2_Dense" / "config.json", {"activation_function": "torch.nn.modules.activation.Tanh"})
    weights = np.random.RandomState(0).normal(0, 0.2, (10, 73)).astype(np.float32)
    dense = {"linear.weight": weights[:, 1:].copy(), "linear.bias": weights[:, 0].copy()}
    save_file(dense, tmp_path / "2_Dense" / "model.safetensors")
    mean = states(model, tokenizer.encode("q r a b").ids)[3:].mean(0)
    with unspool.load(tmp_path, precision="exact") as engine:
        assert_allclose(engine.embed(["A b"])[0], unit(np.tanh(weights @ [1, *mean])), atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "exact"])
@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_the_same_bits_in_any_batch(tmp_path, kind, precision, monkeypatch):
    save(tmp_path, kind)
    add_modules(tmp_path, {"pooling_mode": "mean"}, "Normalize")
    with unspool.load(tmp_path, precision=precision, threads=1) as engine:
        alone = np.concatenate([engine.embed([each]) for each in TEXTS])
    for name in set(INSTRUCTION_SETS) - {"portable"}:
        monkeypatch.setenv("UNSPOOL_ISA", name)
        with unspool.load(tmp_path, precision=precision, threads=3) as engine:
            assert_array_equal(engine.embed(TEXTS[::-1] * 3), np.tile(alone[::-1], (3, 1)))
            assert_array_equal(asyncio.run(engine.aembed(TEXTS)), alone)


def test_long_text_is_refused_or_cut_between_its_markers(tmp_path):
    save(tmp_path)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 5})
    with unspool.load(tmp_path) as engine:
        assert engine.info.context_length == 5
        for long in ("a b c d", "a b c " + "x " * 100_000 + "b c d"):
            with pytest.raises(PromptTooLongError, match="text 1 has"):
                engine.embed(["a", long])
            assert_array_equal(engine.embed([long], truncate="keep_start"), engine.embed(["a b c"]))
            assert_array_equal(engine.embed([long], truncate="keep_end"), engine.embed(["b c d"]))
        stats = Stats()
        by_text, by_ids = engine.embed(["a b", engine.encode("a b")], stats=stats)
        assert_array_equal(by_text, by_ids)
        assert stats.prompt_tokens == 8
        assert engine.embed([]).shape == (0, 72)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_rerank_equals_transformers(tmp_path, kind):
    model, tokenizer = save(tmp_path, kind, CLASSIFIER, num_labels=1)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 24})
    tokenizer.enable_truncation(24)
    documents = [text(words, words) for words in (1, 9, 11, 12, 15, 23)]
    with unspool.load(tmp_path, precision="exact") as engine, torch.no_grad():
        for query in (text(3), text(12), text(20)):
            pairs = [tokenizer.encode(query, document) for document in documents]
            logits = [model(torch.tensor([p.ids]), token_type_ids=torch.tensor([p.type_ids])).logits for p in pairs]
            scores = engine.rerank(query, documents, truncate="keep_start")
            assert_allclose(scores, torch.cat(logits).sigmoid()[:, 0], atol=1e-4)
        with pytest.raises(PromptTooLongError, match="document 5 with the query has"):
            engine.rerank("a", documents)
        assert_array_equal(*engine.rerank("a", ["b [SEP] c", "b [ SEP ] c"]))
        with pytest.raises(InputError, match="cannot embed: it is made to rerank"):
            engine.embed(["a"])


def test_a_call_that_does_not_fit_the_model_or_has_bad_arguments(tmp_path):
    save(tmp_path)
    with unspool.load(tmp_path) as engine, unspool.load(write(tmp_path / "llama")) as generator:
        for call, message in [
            (lambda: engine.generate("a"), "cannot generate: it is made to embed"),
            (lambda: engine.generate_batch(["a"]), "cannot generate"),
            (lambda: engine.score("a", ["b"]), "cannot generate"),
            (lambda: engine.logits(["a"]), "cannot generate"),
            (lambda: engine.classify(["a"], ["b", "c"]), "cannot generate"),
            (lambda: engine.rerank("a", ["b"]), "cannot rerank"),
            (lambda: generator.embed([[1]]), "cannot embed: it is made to generate"),
            (lambda: engine.embed("a"), "must be a list"),
            (lambda: engine.embed(["a", None]), "text 1"),
            (lambda: engine.embed([[]]), "text 0 is empty"),
            (lambda: engine.embed([[99]]), "text 0 holds id 99"),
            (lambda: engine.embed(["a", "\ud800"]), "lone surrogate"),
            (lambda: engine.embed(["a"], dimensions=73), "dimensions"),
            (lambda: engine.embed(["a"], truncate="yes"), "truncate"),
            (lambda: unspool.load(tmp_path, backend="torch"), "only natively"),
        ]:
            with pytest.raises(InputError, match=message):
                call()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"num_hidden_layers": 1}, r"has the tensor encoder\.layer\.1"),
        ("config.json", {"hidden_size": 36}, "config.json implies"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is 'median'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, file, change, message):
    save(tmp_path)
    add_modules(tmp_path, {"pooling_mode": "mean"})
    write_json(tmp_path / file, json.loads((tmp_path / file).read_text()) | change)
    with pytest.raises(InputError, match=message):
        unspool.load(tmp_path)


def test_weights_that_are_not_finite_fail_the_call(tmp_path):
    save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][WORDS.index("z")] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with unspool.load(tmp_path) as engine:
        with pytest.raises(unspool.UnspoolError, match="NaN"):
            engine.embed(["z"])
        assert np.isfinite(engine.embed(["a"])).all()


def test_a_cancelled_call_stops(tmp_path):
    save(tmp_path)
    with unspool.load(tmp_path) as engine:
        forward, seen, started, cancelled = engine.backend.forward, [], threading.Event(), threading.Event()

        def held(feeds):
            seen.extend(feeds)
            started.set()
            cancelled.wait()
            return forward(feeds)

        async def cancel():
            call = asyncio.create_task(engine.aembed([text(200)] * 50))
            await asyncio.to_thread(started.wait)
            call.cancel()
            await asyncio.wait([call])
            cancelled.set()

        engine.backend.forward = held
        asyncio.run(cancel())
        engine.embed(["a"])
        assert len(seen) < 15


@pytest.mark.download
def test_real_models_embed_and_rerank():
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants.",
    ]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with unspool.load(name) as engine:
        model = transformers.AutoModel.from_pretrained(name)
        expected = unit(np.array([states(model, engine.encode(each)).mean(0) for each in documents]))
        assert (engine.embed(documents) * expected).sum(1).min() > 0.999
        assert engine.info.context_length == 256
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    with unspool.load(name) as engine, torch.no_grad():
        inputs = transformers.AutoTokenizer.from_pretrained(name)(
            [query] * 2, documents, padding=True, return_tensors="pt"
        )
        assert_allclose(
            engine.rerank(query, documents), CLASSIFIER.from_pretrained(name)(**inputs).logits[:, 0], atol=0.15
        )


def test_the_compiled_encoder_checks_its_arguments(tmp_path):
    save(tmp_path)
    with unspool.load(tmp_path) as engine:
        compiled, rows = engine.backend.inner._compiled, np.zeros((4, 72), np.float32)
        pages = np.zeros(compiled.page_bytes(20), np.uint8)
        for call in [
            lambda: compiled.add_rows(3, np.zeros(4, np.int32), rows),
            lambda: compiled.add_rows(0, np.zeros(3, np.int32), rows),
            lambda: compiled.add_rows(1, np.full(4, 2, np.int32), rows),
            lambda: compiled.project(1, rows),
            lambda: compiled.project(0, rows[:, :9]),
            lambda: compiled.run(rows, [3], 0, 1),
            lambda: compiled.run(rows, [5, -1], 0, 1),
            lambda: compiled.run(rows, [4], 0, 5),
            lambda: compiled.run(rows, [4], 0, 1, None, (pages, 17, 20, False)),
            lambda: compiled.run(rows, [4], 0, 1, None, (pages, 0, 40, False)),
        ]:
            with pytest.raises(InputError):
                call()
    with pytest.raises(InputError, match="shut down"):
        compiled.run(rows, [4], 0, 1)
