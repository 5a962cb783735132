"""Runs inside the namespace: call the replicas that docs/ray.md has deployed, and save what came back."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from ray import serve

MESSAGES = [{"role": "user", "content": "Hello"}]
SEEDS = range(16)


def main(report):
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="secret", max_retries=0)

    def chat(client=client, **options):
        return client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=8, **options)

    def status(**options):
        try:
            chat(**options)
        except openai.APIStatusError as error:
            return error.status_code
        return 200

    def respond(**options):
        return client.responses.create(model="any", input="Hello", max_output_tokens=1, **options)

    first = respond()
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda seed: chat(seed=seed).choices[0].message.content, SEEDS))
        # So many requests at once reach both replicas, and only one of those has answered the first.
        continued = list(pool.map(lambda _: respond(previous_response_id=first.id), SEEDS))
    found = {
        "answers": answers,
        "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in chat(seed=0, stream=True)),
        "statuses": [status(n=4), status(n=5), status(client=client.with_options(api_key="wrong"))],
        "origins": [status(extra_headers={"origin": f"http://localhost:{port}"}) for port in (3000, 5173, 4000)],
        "continued": all(each.usage.input_tokens > first.usage.total_tokens for each in continued),
        "replicas": serve.status().applications["default"].deployments["unspool"].replica_states["RUNNING"],
    }
    Path(report).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
