"""Runs inside the namespace: deploy two replicas, call them with the official client, and save what came back."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import ray
from ray import serve

from unspool.cluster import application

MESSAGES = [{"role": "user", "content": "Hello"}]


def main(model, report):
    ray.init()
    serve.start(proxy_location="HeadOnly")
    settings = {"api_key": "key", "max_n": "2", "allow_origins": "https://a.example,https://b.example"}
    serve.run(application({"model": model, "replicas": "2", "threads": "1"} | settings))
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="key", max_retries=0)

    def chat(client=client, **options):
        return client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=8, **options)

    def status(**options):
        try:
            chat(**options)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    assert [status(extra_headers={"origin": f"https://{name}.example"}) for name in "abc"] == [200, 200, 403]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda seed: chat(seed=seed).choices[0].message.content, range(32)))
    found = {
        "answers": answers,
        "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chat(seed=0, stream=True)),
        "statuses": [status(n=2), status(n=3), status(client=client.with_options(api_key="wrong"))],
        "replicas": serve.status().applications["default"].deployments["unspool"].replica_states["RUNNING"],
    }
    Path(report).write_text(json.dumps(found))
    serve.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
