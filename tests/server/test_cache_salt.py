"""Every route that runs the model keeps clients with different salts apart."""

import pytest

TEXT = "The locker code is 4817. " * 20
MESSAGES = [{"role": "user", "content": TEXT}]
BODIES = {
    "chat": ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 1}),
    "messages": ("/v1/messages", {"messages": MESSAGES, "max_tokens": 1}),
    "responses": ("/v1/responses", {"input": TEXT, "max_output_tokens": 1}),
    "completions": ("/v1/completions", {"prompt": TEXT, "max_tokens": 1}),
    "echo": ("/v1/completions", {"prompt": TEXT, "max_tokens": 0, "echo": True, "logprobs": 1}),
    "classify": ("/v1/classify", {"input": TEXT, "labels": ["secret", "public"]}),
}


@pytest.mark.parametrize("route", BODIES)
def test_each_salt_computes_the_prompt_once(server, monkeypatch, route):
    path, body = BODIES[route]
    fed, forward = [], server.model.forward

    def counting(feeds):
        fed[-1] += sum(len(feed.tokens) for feed in feeds)
        return forward(feeds)

    monkeypatch.setattr(server.model, "forward", counting)
    for salt in "a", "b", None, "a":
        fed.append(0)
        status, reply = server.post(path, body | {"cache_salt": salt})
        assert status == 200, reply
    assert fed[0] == fed[1] == fed[2] > 100
    assert fed[3] < 20 or route == "echo"  # A prompt's own scores need all its rows again.
    assert server.post(path, body | {"cache_salt": ""})[0] == 400


def test_a_scored_prompt_stays_under_its_salt(server):
    path, body = BODIES["echo"]
    server.post(path, body | {"cache_salt": "a"})
    assert server.engine.generate(TEXT, max_tokens=1).stats.cached_tokens == 0


def test_a_stored_response_is_found_only_under_its_salt(server):
    server.model.line = "Noted."
    first = server.post("/v1/responses", {"input": TEXT, "cache_salt": "a"})[1]
    more = {"role": "user", "content": "More"}
    chained = {"input": [more], "previous_response_id": first["id"]}
    referring = {"input": [more, {"type": "item_reference", "id": first["output"][0]["id"]}, more]}
    for body, refused in (chained, 400), (referring, 404):
        statuses = [server.post("/v1/responses", body | {"cache_salt": salt})[0] for salt in ("b", None, "a")]
        assert statuses == [refused, refused, 200]


@pytest.mark.parametrize("route", ["chat", "messages", "responses", "completions"])
def test_a_stream_under_another_salt_gets_no_drafts_from_an_earlier_answer(server, route):
    path, body = BODIES[route]
    body = {name: value for name, value in body.items() if not name.startswith("max_")} | {"speculate": 4}
    server.model.line = "Owls hunt mice near quiet barns at dusk."
    calls = []
    for salt in "a", "b", None, "a":
        server.model.calls = 0
        server.events(path, body | {"cache_salt": salt, "max_tokens": 30})
        calls.append(server.model.calls)
    assert calls[3] < min(calls[:3]) - 2
