"""Whether constraints cost accuracy: calls beside free decoding with a parser, and a value after a thought.

python -m benchmarks.accuracy calls BFCL.jsonl
python -m benchmarks.accuracy maths GSM8K.jsonl
python -m benchmarks.accuracy waiting
"""

import argparse
import json
import re
from collections import Counter, defaultdict
from functools import partial
from itertools import permutations, zip_longest
from pathlib import Path

import jsonschema

import unspool
from benchmarks.timing import STEP_COST_COLUMNS, hardware, step_cost, table

MODEL = "ibm-granite/granite-4.0-350m"
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
BATCH = 24


def read_rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def in_batches(rows):
    """Few enough that the second contender finds its prompts in the prefix cache."""
    return (rows[start : start + BATCH] for start in range(0, len(rows), BATCH))


def parse_calls(text):
    """The usual parser for JSON between tags. None stands for a call that it cannot read."""
    calls = []
    for written in re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", text, re.DOTALL):
        try:
            call = json.loads(written)
            calls.append({"name": call["name"], "arguments": dict(call["arguments"])})
        except (ValueError, KeyError, TypeError):
            calls.append(None)
    return calls


def is_well_formed(call, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if call is None or call["name"] not in schemas:
        return False
    return jsonschema.Draft202012Validator(schemas[call["name"]]).is_valid(call["arguments"])


def matches(value, wanted):
    """As the leaderboard compares: strings without case and punctuation, and for each key a list of right values."""
    if isinstance(wanted, dict) and isinstance(value, dict):
        options = {key: each if isinstance(each, list) else [each] for key, each in wanted.items()}
        is_right = (any(matches(value.get(key, ""), each) for each in options[key]) for key in options)
        return value.keys() <= options.keys() and all(is_right)
    if isinstance(wanted, list) and isinstance(value, list):
        return len(value) == len(wanted) and all(map(matches, value, wanted))
    if isinstance(wanted, str) and isinstance(value, str):
        return re.sub(r"[ ,./_*^-]", "", value.lower()) == re.sub(r"[ ,./_*^-]", "", wanted.lower())
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool)


def are_right(calls, answer):
    def is_right(call, wanted):
        return call is not None and call["name"] == wanted["name"] and matches(call["arguments"], wanted["arguments"])

    return len(calls) == len(answer) and any(all(map(is_right, order, answer)) for order in permutations(calls))


def calls(engine, path, count):
    """`count` requests of each category, spread evenly over it."""
    categories = defaultdict(list)
    for row in read_rows(path):
        categories[row["id"].rpartition("_")[0]].append(row)
    tally = {category: Counter() for category in categories}
    samples = [rows[:: max(1, len(rows) // count)][:count] for rows in categories.values()]
    rows = [row for rows in zip_longest(*samples) for row in rows if row]
    for batch in in_batches(rows):
        prompts = [engine.encode(row["messages"], tools=row["tools"]) for row in batch]
        free = engine.generate_batch(prompts, max_tokens=400, temperature=0)
        requests = [unspool.Request(row["messages"], tools=row["tools"]) for row in batch]
        held = engine.generate_batch(requests, max_tokens=400, temperature=0)
        for row, text, result in zip(batch, (result.text for result in free), held, strict=True):
            counts = tally[row["id"].rpartition("_")[0]]
            counts["requests"] += 1
            ours = [None] if result.error else result.value or []
            for name, made in (("free", parse_calls(text)), ("unspool", ours)):
                counts[f"{name}: right"] += are_right(made, row["answer"])
                counts[f"{name}: malformed"] += not all(is_well_formed(call, row["tools"]) for call in made)
            if are_right(parse_calls(text), row["answer"]) != are_right(ours, row["answer"]):
                print(f"{row['id']} differs: {text!r} and {result.text or result.error!r}", flush=True)
        print(f"so far: { {category: dict(counts) for category, counts in tally.items()} }", flush=True)
    tally["all"] = sum(tally.values(), Counter())
    columns = ["requests", "free: right", "unspool: right", "free: malformed", "unspool: malformed"]
    return table(["Category", *columns], ([name, *(counts[c] for c in columns)] for name, counts in tally.items()))


def last_number(text):
    numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def maths(engine, path, count):
    schema = unspool.JsonSchema(SCHEMA | {"additionalProperties": False})
    contenders = {
        "Free, its last number": {"max_tokens": 256},
        "Schema": {"constraint": schema, "max_tokens": 64},
        "Schema, `reasoning=256`": {"constraint": schema, "reasoning": 256, "max_tokens": 320},
    }
    rows, right, valid = read_rows(path)[:count], Counter(), Counter()
    for batch in in_batches(rows):
        prompts = [[{"role": "user", "content": row["question"]}] for row in batch]
        for name, options in contenders.items():
            for row, result in zip(batch, engine.generate_batch(prompts, temperature=0, **options), strict=True):
                if "constraint" in options:
                    value = json.loads(result.content)
                    valid[name] += jsonschema.Draft202012Validator(SCHEMA).is_valid(value)
                    right[name] += value["answer"] == row["answer"]
                else:
                    right[name] += last_number(result.text) == row["answer"]
        print(f"so far, right: {dict(right)}; valid: {dict(valid)}", flush=True)
    return table(["Answer", f"Right of {len(rows)}", "Valid"], ([n, right[n], valid.get(n)] for n in contenders))


def waiting(engine, count):
    """The same tokens of thought, with and without a schema behind them."""
    prompt = [{"role": "user", "content": "Write a long story about a lighthouse."}]
    write = partial(engine.generate, prompt, temperature=0, speculate=False)
    free = partial(write, max_tokens=count + 1)
    behind = partial(write, constraint=unspool.JsonSchema(SCHEMA), reasoning=count + 30, max_tokens=count + 99)
    return table(STEP_COST_COLUMNS, [step_cost(engine.backend, free, behind, count, repeats=9)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["calls", "maths", "waiting"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--count", type=int, default=60, help="problems, requests of each category, or tokens")
    arguments = parser.parse_args()
    if (arguments.data is None) != (arguments.task == "waiting"):
        parser.error("calls and maths take a file, and waiting takes none")
    with unspool.load(arguments.model) as engine:
        print(f"{arguments.model}, {engine.info.precision}, on {hardware()}", flush=True)
        if arguments.task == "waiting":
            print(waiting(engine, arguments.count))
        else:
            print({"calls": calls, "maths": maths}[arguments.task](engine, arguments.data, arguments.count))


if __name__ == "__main__":
    main()
