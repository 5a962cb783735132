"""Real JSON Schemas: how many are accepted, what stays reachable, and whether every output validates.

python -m benchmarks.schemas SCHEMAS.jsonl [--generate random|model]

Each line holds `name`, `schema` and `tests` (`valid`, `data`), as in JSONSchemaBench's MaskBench. A folder is read
as one draft of the JSON Schema Test Suite, such as its tests/draft2020-12, with the optional cases.
"""

import argparse
import json
import re
import time
import warnings
import zlib
from collections import Counter
from fractions import Fraction
from pathlib import Path

import jsonschema
import numpy as np
from referencing import Registry

import unspool
from benchmarks.timing import table
from unspool.backends import from_function
from unspool.constraints import Setup
from unspool.constraints.guide import Guide
from unspool.constraints.vocabulary import vocabulary_for
from unspool.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_rows(path):
    if Path(path).is_dir():
        files = {
            file.relative_to(path): file.read_text(encoding="utf-8") for file in sorted(Path(path).rglob("*.json"))
        }
        return [case | {"name": f"{name}: {case['description']}"} for name in files for case in json.loads(files[name])]
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def decimal_multiple(validator, step, value, schema):
    """The package divides floats, and so rejects 19.99 as a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def independent_validator(schema):
    """The jsonschema package, on the schema as it was written, with every format that it knows."""
    declared = jsonschema.validators.validator_for(schema, default=None)
    # Without $schema, the older style of tuples and dependencies gives the draft away.
    older = re.search(r'"items": \[|"dependencies": \{', json.dumps(schema))
    kind = declared or (jsonschema.Draft7Validator if older else jsonschema.Draft202012Validator)
    kind = jsonschema.validators.extend(kind, {"multipleOf": decimal_multiple})
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER, registry=Registry())


def setup_for(tokenizer, budget):
    return Setup((), tokenizer, (tokenizer.eos_token,), budget, tokenizer.vocab_size)


def smallest_budget(constraint, tokenizer):
    """The number that a refusal names."""
    try:
        Guide(constraint, setup_for(tokenizer, 0))
    except unspool.InputError as error:
        if found := re.search(r"max_tokens=(\d+) would do", str(error)):
            return int(found[1])
        raise
    return 0


def reaches(constraint, text, setup):
    """Whether a model that wants this text gets it through the masks, taking the longest token that is offered."""
    guide, vocabulary, rest = Guide(constraint, setup), vocabulary_for(setup), text.encode()
    while rest:
        starts = (vocabulary.ids.get(rest[:size]) for size in range(min(len(rest), 24), 0, -1))
        offered = (token for token in starts if token is not None and token in guide.allowed())
        if (token := next(filter(guide.try_advance, offered), None)) is None:
            return False
        rest = rest[len(vocabulary.pieces[token]) :]
    return guide.complete


def accept(rows, tokenizer, tally, log):
    """Yield each accepted row with its constraint and its smallest budget."""
    for row in rows:
        tally["schemas"] += 1
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                constraint = unspool.JsonSchema(row["schema"])
            least = smallest_budget(constraint, tokenizer)
        except unspool.InputError as error:
            log(f"refused {row['name']}: {error}")
            continue
        tally["accepted"] += 1
        tally["warned"] += bool(caught)
        yield row, constraint, least


def check_samples(row, constraint, least, tokenizer, tally, log):
    lengths = []
    for test in row["tests"]:
        kind, text = "valid" if test["valid"] else "invalid", json.dumps(test["data"], ensure_ascii=False)
        try:
            reached = reaches(constraint, text, setup_for(tokenizer, 1_000_000))
        except unspool.InputError as error:
            reached = False
            log(f"error in {row['name']}: {error}")
        tally[kind] += 1
        tally[f"{kind} reached"] += reached
        lengths += [len(tokenizer.encode(text))] * test["valid"]
        if reached != test["valid"]:
            log(f"{kind} sample {'reached' if reached else 'missed'} in {row['name']}: {text[:80]!a}")
    if lengths:
        tally["with a valid sample"] += 1
        tally["budget within sample"] += least <= min(lengths)


def random_engine(tokenizer):
    """Random logits. Short tokens get a lift, or nearly every output would be one long string."""
    size = tokenizer.vocab_size
    random = np.random.default_rng(0)
    short = np.array([len(tokenizer.decode([token]).strip()) <= 2 for token in range(size)])
    marks = np.array([bool(re.fullmatch(r'[ "\[\]{},:]+', tokenizer.decode([token]))) for token in range(size)])
    rows = random.standard_normal((256, size), dtype=np.float32) * 2
    rows += random.uniform(0, 5, (256, 1)).astype(np.float32) * short + random.uniform(0, 5, (256, 1)) * marks

    def logits(tokens):
        return rows[zlib.crc32(repr(list(tokens)).encode()) % len(rows)]

    return unspool.load(from_function(logits, vocab_size=size), tokenizer=tokenizer)


def check_outputs(engine, accepted, extras, prompt, tally, log):
    """Generate at the smallest budget plus each of `extras`, and validate the text independently."""
    cases = [(row, constraint, least + extra) for row, constraint, least in accepted for extra in extras]
    requests = [
        unspool.Request(prompt, constraint=constraint, max_tokens=max(budget, 1), seed=seed)
        for seed, (_, constraint, budget) in enumerate(cases)
    ]
    for (row, _, budget), result in zip(cases, engine.generate_batch(requests, temperature=1.0), strict=True):
        tally["outputs"] += 1
        tally["tokens"] += len(result.tokens)
        tally[result.finish_reason] += 1
        if result.error is not None:
            log(f"error in {row['name']} at {budget}: {result.error}")
        elif len(result.tokens) <= max(budget, 1) and independent_validator(row["schema"]).is_valid(
            json.loads(result.text)
        ):
            tally["valid outputs"] += 1
        else:
            log(f"INVALID output in {row['name']} at {budget}: {result.text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--generate", choices=["random", "model"], help="generate instead of checking the samples")
    parser.add_argument("--extra", type=int, nargs="+", default=[0, 1, 2, 5, 20, 100], help="tokens above the minimum")
    parser.add_argument("--every", type=int, default=1, help="take every nth schema")
    arguments = parser.parse_args()

    started, tally = time.process_time(), Counter()
    tokenizer = load_tokenizer(arguments.model)
    accepted = accept(read_rows(arguments.schemas)[:: arguments.every], tokenizer, tally, print)
    if arguments.generate is None:
        for case in accepted:
            check_samples(*case, tokenizer, tally, print)
        shares = [
            ("valid reached", "valid"),
            ("invalid reached", "invalid"),
            ("budget within sample", "with a valid sample"),
        ]
    else:
        real = arguments.generate == "model"
        prompt = "An example record, as JSON:\n"
        with unspool.load(arguments.model) if real else random_engine(tokenizer) as engine:
            while batch := [case for _, case in zip(range(16 if real else 4), accepted, strict=False)]:
                check_outputs(engine, batch, arguments.extra, prompt, tally, print)
        shares = [("valid outputs", "outputs"), ("closed", "outputs"), ("error", "outputs")]
    shares = [("accepted", "schemas"), ("warned", "accepted"), *shares]
    lines = [(part, tally[part], tally[whole], f"{tally[part] / max(tally[whole], 1):.1%}") for part, whole in shares]
    print(table(["", "count", "of", "share"], lines))
    print(f"{tally['tokens']:,} tokens generated; {time.process_time() - started:.0f} CPU seconds")


if __name__ == "__main__":
    main()
