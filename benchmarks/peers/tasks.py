"""The timed pieces of work. Each runs inside a worker, checks that the work was really done, and returns a rate."""

import json
import time

import numpy as np

from benchmarks.peers.runner import Job, Runner

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "occupation": {"type": "string"},
        "married": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "occupation", "married"],
    "additionalProperties": False,
}
INSTRUCTION = "Extract the person's name, age, city, occupation and whether they are married, as JSON."
PASSAGES = [
    "Mara Quintela, 34, teaches chemistry at a secondary school in Lisbon. She married her partner last spring.",
    "At 58, Tobias Lindqvist still works as a ferry captain. He lives alone in Gothenburg and has never married.",
    "Our next speaker is Priya Raman, a 41-year-old architect from Chennai, who is here today with her husband.",
    "Kwame Boateng moved to Toronto to become a nurse. He is single, and turned 27 in March.",
]
_JSON_TOKENS = 200
_RECOUNTED = 8
"""An engine that takes text may split the end of a prompt differently once it goes on."""


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """Seeded prompts that share no prefix. What a dense model costs does not depend on which tokens it reads."""
    prompts = np.random.default_rng(0).integers(100, vocab_size, (count, length))
    prompts[:, 0] = 100 + np.arange(count)
    return prompts.tolist()


def cold_seconds(runner: Runner, job: Job) -> float:
    runner.reset(job)
    start = time.perf_counter()
    outputs = runner.generate(job)
    elapsed = time.perf_counter() - start
    if (lengths := [len(tokens) for tokens in outputs]) != [job.new_tokens] * len(job.prompts):
        raise RuntimeError(f"asked for {job.new_tokens} tokens after each of {len(job.prompts)} prompts, got {lengths}")
    return elapsed


def output_rate(runner: Runner, job: Job) -> float:
    """New tokens over the whole time, the prompts' included."""
    return len(job.prompts) * job.new_tokens / cold_seconds(runner, job)


def prefill_rate(runner: Runner, job: Job) -> float:
    return len(job.prompts[0]) / cold_seconds(runner, job)


def decode_rate(runner: Runner, job: Job) -> float:
    return (job.new_tokens - 1) / runner.decode_seconds(job)


def extraction_rate(runner: Runner, prompts: list[list[int]]) -> float:
    """Valid objects a second, from a cold cache. Engines may spend different counts of tokens on an object."""
    import jsonschema

    runner.reset(Job([max(prompts, key=len)], _JSON_TOKENS))
    start = time.perf_counter()
    texts = runner.extract(prompts, SCHEMA, _JSON_TOKENS)
    elapsed = time.perf_counter() - start
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    return len(texts) / elapsed


def time_extension(runner: Runner, prompt: list[int], new_tokens: int) -> float:
    start = time.perf_counter()
    computed = runner.extend(prompt)
    elapsed = time.perf_counter() - start
    if abs(computed - new_tokens) > _RECOUNTED:
        raise RuntimeError(f"it computed {computed} tokens of a prompt that has {new_tokens} new ones")
    return elapsed


def expect_chats(runner: Runner, prompts: list[list[int]], max_tokens: int) -> None:
    runner.reset(Job([max(prompts, key=len)], max_tokens + 16))  # With room for drafts.


def time_answer(runner: Runner, prompt: list[int], max_tokens: int, end_token: int) -> tuple[int, float]:
    start = time.perf_counter()
    tokens = runner.answer(prompt, max_tokens, end_token)
    return len(tokens), time.perf_counter() - start
