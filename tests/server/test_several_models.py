"""Several models in one server: their names, their loading, and their one bound on memory."""

import asyncio
import json
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

import unspool
from tests.server.test_lifetime import eventually, metrics, send
from tests.support.models import ToyBackend
from unspool.errors import InputError
from unspool.server.models import Model, Models
from unspool.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from unspool.wire.failures import WireError
from unspool.wire.host import Host

ASK = {"prompt": "a b c", "max_tokens": 8, "temperature": 0}
MESSAGE = [{"role": "user", "content": "a b c"}]


def statuses(server):
    return {card["id"]: card["status"] for card in json.loads(server.fetch("/v1/models")[1])["data"]}


def complete(server, model):
    status, reply = server.post(COMPLETIONS, ASK | {"model": model})
    assert (status, reply.get("model")) == (200, model), reply
    return reply["choices"][0]["text"]


class Loads:
    """Stands before `unspool.load`. A load of `held` waits for `resume`."""

    def __init__(self, load):
        self.real, self.names, self.engines, self.held, self.resume = load, [], {}, None, threading.Event()

    def __call__(self, model, **flags):
        self.names.append(name := model.rpartition("/")[2])
        if name == self.held:
            assert self.resume.wait(30)
        engine = self.real(model, **flags)
        self.engines[name] = weakref.ref(engine)
        return engine


@pytest.fixture
def loads(monkeypatch):
    monkeypatch.setattr("unspool.load", loads := Loads(unspool.load))
    return loads


def test_each_name_gets_its_own_model_which_loads_at_its_first_request(serve_several, folders, loads):
    server = serve_several("embed a b")
    assert [(card.id, card.task, card.status) for card in server.client.models.list()] == [
        ("embed", "embed", "unloaded"),
        ("a", "generate", "unloaded"),
        ("b", "generate", "unloaded"),
    ]
    texts = {name: complete(server, name) for name in "bab"}
    assert loads.names == ["b", "a"] and texts["a"] != texts["b"]
    for name, text in texts.items():
        with loads.real(folders[name]) as engine:
            assert text == engine.generate(ASK["prompt"], max_tokens=8).text
    assert server.client.models.retrieve("b").context_length == 302
    assert server.post(COMPLETIONS, ASK)[1]["model"] == "a"
    assert server.post("/v1/embeddings", {"input": "a"})[1]["model"] == "embed"


def test_every_route_goes_to_the_model_that_is_named(serve_several, loads):
    server = serve_several("a b")
    for path in ROUTES:
        status, reply = server.post(path, {"model": "c"})
        assert (status, reply["error"]["message"]) == (404, "the model 'c' does not exist; this server has 'a', 'b'")
        assert server.post(path, {"model": ["a"]})[0] == 400
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("c")
    bodies = {
        CHAT: {"messages": MESSAGE, "max_tokens": 2},
        MESSAGES: {"messages": MESSAGE, "max_tokens": 2},
        RESPONSES: {"input": "a", "max_output_tokens": 2},
        f"{MESSAGES}/count_tokens": {"messages": MESSAGE},
        "/v1/classify": {"input": "a", "labels": ["b", "c"]},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [8]},
    }
    for path, body in bodies.items():
        status, reply = server.post(path, body | {"model": "b"})
        assert (status, reply.get("model", "b")) == (200, "b"), reply
    assert {event["model"] for event in server.events(CHAT, bodies[CHAT] | {"model": "b"})} == {"b"}
    assert loads.names == ["b"]


def test_the_models_share_one_pool_of_threads(serve_several, folders, loads, monkeypatch):
    server, pools, encoder = serve_several("a b embed"), [], unspool._native.Encoder
    monkeypatch.setattr("unspool._native.Encoder", lambda *given: pools.append(given[-1]) or encoder(*given))
    assert complete(server, "a") != complete(server, "b")
    assert server.post("/v1/embeddings", {"input": "a"})[0] == 200
    with loads.real(folders["a"]) as alone:
        assert pools[-1] is loads.engines["a"]().backend.pool is loads.engines["b"]().backend.pool
        assert alone.backend.pool is not pools[-1]


def test_the_log_and_the_metrics_name_the_model(serve_several, capfd):
    server = serve_several("a b")
    complete(server, "b")
    server.post(COMPLETIONS, ASK | {"model": "private words"})
    eventually(lambda: ("unspool_requests_total", "", COMPLETIONS, "404") in metrics(server))
    seen = metrics(server)
    assert seen["unspool_requests_total", "b", COMPLETIONS, "200"] == 1
    assert seen["unspool_tokens_total", "completion", "b"] == 8
    assert seen["unspool_weight_bytes", "b"] > seen["unspool_weight_bytes", "a"] == 0
    log = capfd.readouterr().err
    assert " model=b\n" in log and "loaded b in" in log and "private" not in log


def test_a_load_holds_up_no_other_model_and_outlasts_a_client_that_leaves(serve_several, loads):
    server, loads.held = serve_several("a b"), "b"
    with send(server.port, ASK | {"model": "b"}):
        eventually(lambda: statuses(server)["b"] == "loading")
    with ThreadPoolExecutor() as clients:
        waiting = [clients.submit(complete, server, "b") for _ in range(3)]
        complete(server, "a")
        assert not any(client.done() for client in waiting)
        loads.resume.set()
        assert len({client.result() for client in waiting}) == 1
    assert loads.names == ["b", "a"]


def test_an_idle_model_makes_room_and_its_stored_responses_stay(serve_several, loads):
    server = serve_several("a b", "--cache-bytes", 200_000, "--max-memory-bytes", 380_000)
    before = complete(server, "a")
    first = server.client.responses.create(model="a", input="a b", max_output_tokens=2)
    second = server.client.responses.create(model="b", input="c", max_output_tokens=2, previous_response_id=first.id)
    assert second.model == "b" and second.usage.input_tokens > first.usage.total_tokens
    assert statuses(server) == {"a": "unloaded", "b": "loaded"}
    assert loads.engines["a"]() is None
    assert complete(server, "a") == before


def test_reloading_a_model_does_not_pile_up_vocabularies(serve_several, loads):
    server, tokenizers = serve_several("a b", "--cache-bytes", 200_000, "--max-memory-bytes", 380_000), []
    for name in "ababab":
        assert server.post(COMPLETIONS, ASK | {"model": name, "regex": "[a-z ]+"})[0] == 200
        tokenizers.append(weakref.ref(loads.engines[name]().tokenizer))
    assert tokenizers[0]() is None  # The constraints keep the last four.


def test_a_model_that_fails_to_load_harms_no_other_and_is_tried_again(serve_several, folders, tmp_path):
    broken = shutil.copytree(folders["b"], tmp_path / "broken")
    whole = (broken / "model.safetensors").read_bytes()
    (broken / "model.safetensors").write_bytes(whole[:-1000])
    more = ["--model", broken, "--name", "broken", "--model", tmp_path / "missing", "--name", "missing"]
    server = serve_several("a", *more, "--cache-bytes", 200_000, "--max-memory-bytes", 380_000)
    complete(server, "a")
    for name, cause in {"broken": "model.safetensors", "missing": "no such folder"}.items():
        status, reply = server.post(COMPLETIONS, ASK | {"model": name})
        assert (status, reply["error"]["code"]) == (503, "model_not_loaded") and cause in reply["error"]["message"]
    assert statuses(server) == {"a": "loaded", "broken": "failed", "missing": "failed"}
    assert server.fetch("/health")[0] == 200
    (broken / "model.safetensors").write_bytes(whole)
    complete(server, "broken")


def test_an_engine_that_has_stopped_is_loaded_again(serve_several, loads):
    server = serve_several("a b")
    before = complete(server, "a")
    loads.engines["a"]().close()
    assert complete(server, "a") == before and loads.names == ["a", "a"]


def test_flags_for_decoding_do_not_stop_an_encoder(serve_several, tmp_path):
    server = serve_several("a b embed", "--cache-dir", tmp_path, "--draft-model", "none", "--precision", "int4")
    assert complete(server, "a") != complete(server, "b")
    assert server.post("/v1/embeddings", {"input": "a"})[0] == 200


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        *(("a b", (flag, "1"), f"{flag} suits only one") for flag in ("--adapter", "--draft-model", "--tokenizer")),
        *(("a b", (flag, "0"), f"{flag} suits only one") for flag in ("--revision", "--bos-token", "--stop-tokens")),
        ("a b", ("--name", "c"), "one --name for each --model"),
        ("a a", (), "two models are named 'a'"),
        ("a b", ("--cache-bytes", 9, "--max-memory-bytes", 9), "must be less than"),
        ("a", ("--max-memory-bytes", 9), "is for several models"),
    ],
)
def test_flags_that_cannot_hold_stop_the_command(serve_several, names, flags, cause):
    with pytest.raises(InputError, match=cause):
        serve_several(names, *flags)


class ToyLoader:
    """Its model's weights take `size` bytes, and each token of its cache one."""

    def __init__(self, size, estimate=None):
        self.flags, self.size, self.estimate, self.engines = {"cache_bytes": 100}, size, estimate or size, []

    def survey(self):
        return "generate", self.estimate

    def load(self, task):
        self.engines.append(unspool.load(ToyBackend(16, weight_bytes=self.size), **self.flags))
        return Host(self.engines[-1], "toy")


def run_toys(scenario, most_bytes, *loaders):
    async def main():
        with closing(Models([Model("toy", loader) for loader in loaders], most_bytes)) as models:
            async with asyncio.timeout(30):
                await scenario(models, *models.all)

    asyncio.run(main())


async def use(models, model, prompt=(1, 2, 3)):
    async with models.using(model) as host:
        await host.engine.agenerate(list(prompt), max_tokens=2)


def test_the_least_recently_used_gives_up_its_cache_and_only_then_its_weights():
    async def scenario(models, first, second, small, large):
        for model in first, second, first:
            await use(models, model, [1] * 60)
        await use(models, small)
        assert [model.host.engine.load_report().retired for model in (first, second)] == [1, 0]
        await use(models, large)
        assert [model.status for model in models.all] == ["loaded", "unloaded", "loaded", "loaded"]

    run_toys(scenario, 2300, ToyLoader(1000), ToyLoader(1000), ToyLoader(110), ToyLoader(900))


def test_a_model_in_use_stays_and_cannot_keep_another_out_for_ever():
    async def scenario(models, first, second, small):
        order = []

        async def noting(model):
            await use(models, model)
            order.append(model)

        await use(models, small)
        async with models.using(first) as host:
            await use(models, small)
            waiting = [asyncio.create_task(noting(second))]
            while first.is_open:
                await asyncio.sleep(0.001)
            waiting.append(asyncio.create_task(noting(first)))
            await use(models, small)
            await host.engine.agenerate([1], max_tokens=2)
            assert not order
        await asyncio.gather(*waiting)
        assert order == [second, first]

    run_toys(scenario, 1500, ToyLoader(1000), ToyLoader(1000), ToyLoader(10))


def test_a_client_that_leaves_while_it_waits_for_room_unloads_nothing():
    async def scenario(models, first, second):
        async with models.using(first):
            waiting = asyncio.create_task(use(models, second))
            while first.is_open:
                await asyncio.sleep(0.001)
            waiting.cancel()
            await use(models, first)
        assert [len(model.loader.engines) for model in models.all] == [1, 0]

    run_toys(scenario, 1500, ToyLoader(1000), ToyLoader(1000))


def test_weights_that_a_model_adds_later_are_counted():
    async def scenario(models, first, growing):
        await use(models, first)
        async with models.using(growing) as host:
            host.engine.backend.weight_bytes += 500
        await use(models, growing)
        assert [first.status, growing.status] == ["unloaded", "loaded"]

    run_toys(scenario, 1500, ToyLoader(600), ToyLoader(600))


def test_only_its_real_size_refuses_a_model():
    async def scenario(models, overestimated, huge):
        for _ in range(2):
            await use(models, overestimated)
            with pytest.raises(WireError, match="weights take 5000 bytes and its cache 100"):
                await use(models, huge)
        assert [engine.closed for engine in huge.loader.engines] == [True]
        assert len(overestimated.loader.engines) == 1

    run_toys(scenario, 1500, ToyLoader(1000, estimate=9000), ToyLoader(5000, estimate=10))


def test_under_random_requests_all_are_answered_within_the_bound(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)
    loaders = [ToyLoader(size, estimate) for size, estimate in [(900, 300), (700, 2000), (400, 400), (50, 50)]]

    async def client(models, chance):
        for _ in range(25):
            async with models.using(chance.choice(models.all)) as host:
                serving = [model.loader.size + 100 for model in models.all if model.users]
                assert sum(serving) <= 1500
                await host.engine.agenerate([chance.randrange(16) for _ in range(40)], max_tokens=2)

    async def scenario(models, *_):
        clients = [asyncio.create_task(client(models, random.Random(seed))) for seed in range(8)]
        for leaving in clients[:3]:
            await asyncio.sleep(0.02)
            leaving.cancel()
        await asyncio.gather(*clients[3:])
        assert sum(len(loader.engines) for loader in loaders) > 10
        assert sum(loader.size for loader in loaders for engine in loader.engines if not engine.closed) <= 1500

    run_toys(scenario, 1500, *loaders)
