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
