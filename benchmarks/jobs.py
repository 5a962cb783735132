"""Whole jobs with default settings: how often the answers are right, and what a constraint changes or costs.

python -m benchmarks.jobs spellings SCHEMAS.jsonl       a scripted model wants a valid instance, in four spellings
python -m benchmarks.jobs extraction EXTRACTION.jsonl   free answers, the same under a schema, and with x-quote
python -m benchmarks.jobs layout EXTRACTION.jsonl       the time of the model's own layout over the fixed one's
python -m benchmarks.jobs labels LABELS.jsonl           classify beside Choice
python -m benchmarks.jobs labelling LABELS.jsonl        their time
python -m benchmarks.jobs quotes QUOTES.jsonl           free answers beside Quote
python -m benchmarks.jobs source TEXT.txt               how soon a long source is ready to be quoted
python -m benchmarks.jobs thought                       a model that thinks, with no options

The rows are from JSONSchemaBench (`schema`, `tests`), SNIPS (`text`, `fields`, `answer`), CLINC150 (`text`, `labels`,
`answer`) and XQuAD (`id`, which starts with the language, `text`, `question`, `answer`).
"""

import argparse
import json
import random
import re
import string
import tracemalloc
import warnings
from collections import Counter, defaultdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import jsonschema
import numpy as np

import unspool
from benchmarks.accuracy import read_rows
from benchmarks.spellings import SPELLINGS, Scripted
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table
from unspool.text.tokenizer import load_tokenizer

MODEL = "ibm-granite/granite-4.0-350m"


def chat(text):
    return [{"role": "user", "content": text}]


def spread(rows, count):
    return rows[:: max(1, len(rows) // count)][:count]


def share(part, whole):
    return f"{part} of {whole}"


def spellings(model, path, count):
    tokenizer, rng = load_tokenizer(model), random.Random(0)
    scripted = Scripted(tokenizer, tokenizer.vocab_size, tokenizer.eos_token)
    same, tried = Counter(), 0
    for row in spread(read_rows(path), count):
        values = [test["data"] for test in row["tests"] if test["valid"]]
        try:
            with warnings.catch_warnings(action="ignore"):
                constraint = unspool.JsonSchema(row["schema"])
        except unspool.InputError:
            continue
        tried += bool(values)
        for name, spell in SPELLINGS.items() if values else ():
            text = spell(values[0], row["schema"], rng)
            result = scripted.wants(text, constraint=constraint, max_tokens=len(text.encode()) + 200)
            same[name] += result.value == values[0]
            if result.value != values[0]:
                at = next((at for at, pair in enumerate(zip(text, result.text, strict=False)) if len(set(pair)) > 1), 0)
                print(f"{row['name']}, {name}: changed at {text[max(0, at - 40) : at]!a} | {text[at : at + 30]!a}")
    return table(["Spelling", "The same value"], ([name, share(same[name], tried)] for name in SPELLINGS))


def extraction_prompt(row):
    fields = ", ".join(row["fields"])
    return chat(
        f"Extract these fields from the request as a JSON object, leaving out any that it lacks: {fields}.\n\n"
        f"Request: {row['text']}"
    )


def extraction_schema(row, **more):
    field = {"type": ["string", "null"], **more}
    return {"type": "object", "properties": dict.fromkeys(row["fields"], field), "additionalProperties": False}


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def repeats_a_key(text):
    """Python's reader keeps the last of them. A constraint allows none, since readers disagree."""
    members = json.loads(text, object_pairs_hook=list)
    return len(members) > len(dict(members))


def slots(value):
    members = value.items() if isinstance(value, dict) else ()
    return {(field, str(words).lower()) for field, words in members if words not in (None, "", [], {})}


def slot_f1(values, rows):
    pairs = [(slots(value), slots(row["answer"])) for value, row in zip(values, rows, strict=True)]
    return 200 * sum(len(got & right) for got, right in pairs) / sum(len(got) + len(right) for got, right in pairs)


def extraction(engine, path, count):
    rows = spread(read_rows(path), count)

    def run(constraint_of, **options):
        requests = [unspool.Request(extraction_prompt(row), constraint=constraint_of(row)) for row in rows]
        return engine.generate_batch(requests, **options)

    # Only the free answers have a limit, since some never end.
    free = run(lambda row: None, max_tokens=400)
    held = run(lambda row: unspool.JsonSchema(extraction_schema(row)))
    quoted = run(lambda row: unspool.JsonSchema(extraction_schema(row, **{"x-quote": True})))
    answers = {
        "Free": [parsed(re.sub(r"(?s)^.*?(\{.*\}).*$", r"\1", result.text)) for result in free],
        "`JsonSchema`": [result.value for result in held],
        "With `x-quote`": [result.value for result in quoted],
    }
    lines = []
    for (name, values), results in zip(answers.items(), (free, held, quoted), strict=True):
        strings = [
            words in extraction_prompt(row)[0]["content"]
            for row, value in zip(rows, values, strict=True)
            for words in (value.values() if isinstance(value, dict) else ())
            if words and isinstance(words, str)
        ]
        tokens, failed = sum(len(result.tokens) for result in results), sum(bool(result.error) for result in results)
        lines.append([name, slot_f1(values, rows), share(sum(strings), len(strings)), tokens, failed])
    valid = [
        (before.text, after.value)
        for row, before, after in zip(rows, free, held, strict=True)
        if jsonschema.Draft202012Validator(extraction_schema(row)).is_valid(parsed(before.text))
    ]
    kept = [value == parsed(text) for text, value in valid if not repeats_a_key(text)]
    return (
        f"{table(['Answer', 'Slot F1', 'Verbatim', 'Tokens', 'Failed'], lines)}\n"
        f"Valid free answers that the schema leaves as they are: {share(sum(kept), len(kept))}; "
        f"{len(valid) - len(kept)} more repeat a key"
    )


def layout(engine, path, count):
    """Both sides are held to the same values by lifting their logits after the model's call, which costs them alike."""
    forward, line = engine.backend.forward, []

    def steered(feeds):
        ends = [feed.state.length + len(feed.tokens) - feed.prompt_length for feed in feeds]
        outputs = forward(feeds)
        for feed, end, logits in zip(feeds, ends, outputs, strict=True):
            for row, token in enumerate(line[end - feed.rows + 1 : end + 1] if feed.rows else ()):
                logits[row, token if feed.vocab is None else feed.vocab == token] += 100
        return outputs

    cases = {"own": [], "fixed": []}
    for row in spread(read_rows(path), count):
        prompt, schema = extraction_prompt(row), extraction_schema(row)
        own, fixed = unspool.JsonSchema(schema), unspool.JsonSchema(schema, whitespace=False)
        result = engine.generate(prompt, constraint=own, max_tokens=400)
        if result.finish_reason != "stop":
            continue
        cases["own"].append((prompt, own, result.tokens, result.value))
        tokens = engine.tokenizer.encode(json.dumps(result.value, ensure_ascii=False))
        cases["fixed"].append((prompt, fixed, tokens, result.value))
    counts = {}

    def job(name):
        engine.clear_cache()
        results = []
        for prompt, constraint, tokens, value in cases[name]:
            line[:] = tokens
            results.append(engine.generate(prompt, constraint=constraint))
            assert results[-1].value == value, (results[-1].text, value)
        counts[name] = [sum(len(each.tokens) for each in results), sum(each.stats.model_calls for each in results)]
        return sum(each.stats.seconds for each in results)

    with mock.patch.object(engine.backend, "forward", steered):
        times = alternate({name: partial(job, name) for name in cases}, repeats=3, warmups=0)
    lines = [[name, *counts[name], times[name], paired_ratio(times[name], times["fixed"])] for name in cases]
    return table(["Layout", "Tokens", "Model calls", "Seconds", "Over the fixed layout"], lines)


def by_labels(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row["labels"])].append(row)
    return groups.items()


def label_prompt(text, labels, *, text_first):
    question = f"Which of these labels fits the request best? {', '.join(labels)}"
    return chat(f"Request: {text}\n\n{question}" if text_first else f"{question}\n\nRequest: {text}")


def by_choice(engine, texts, labels, *, text_first):
    prompts = [label_prompt(text, labels, text_first=text_first) for text in texts]
    return engine.generate_batch(prompts, constraint=unspool.Choice(labels))


def labellers(engine):
    return {
        "`Choice`, the text first": partial(by_choice, engine, text_first=True),
        "`Choice`, the labels first": partial(by_choice, engine, text_first=False),
        "`classify`": lambda texts, labels: engine.classify(texts, labels),
    }


def labels(engine, path, count):
    rows, lines = spread(read_rows(path), count), []
    for name, label in labellers(engine).items():
        right = sum(
            result.value == row["answer"]
            for names, group in by_labels(rows)
            for row, result in zip(group, label([row["text"] for row in group], names), strict=True)
        )
        lines.append([name, share(right, len(rows)), 100 * right / len(rows)])
        print(lines[-1], flush=True)
    return table(["Method", "Right", "%"], lines)


def labelling(engine, path, count):
    """`count` different texts under the first row's labels, in one call."""
    rows = read_rows(path)
    texts = [row["text"] + "." * (number // len(rows)) for number, row in enumerate(islice(cycle(rows), count))]

    def job(label):
        engine.clear_cache()
        return seconds(lambda: label(texts, rows[0]["labels"]))

    contenders = {name: partial(job, label) for name, label in labellers(engine).items() if "labels first" not in name}
    times = alternate(contenders, repeats=1, warmups=0)
    first = next(iter(times.values()))
    return table(
        ["Method", "Seconds", "Ratio"], ([name, each, paired_ratio(each, first)] for name, each in times.items())
    )


def answer_words(text):
    """As SQuAD scores English, and with each Chinese character as a word, as MLQA does."""
    text = re.sub(rf"[{re.escape(string.punctuation)}，。、：；“”„（）《》！？]", "", text.lower())
    return re.sub(r"\b(a|an|the)\b", " ", re.sub("([\u4e00-\u9fff])", r" \1 ", text)).split()


def word_f1(answer, right):
    got, wanted = Counter(answer_words(answer)), Counter(answer_words(right))
    return 200 * (got & wanted).total() / max(1, got.total() + wanted.total())


def question_prompt(text, row):
    return f"{text}\n\nAnswer with a few words from the text: {row['question']}"


def quotes(engine, path, count):
    rows = spread(read_rows(path), count)
    scores, verbatim = defaultdict(lambda: defaultdict(list)), Counter()
    for row in rows:
        prompt = question_prompt(row["text"], row)
        contenders = {
            "Free": ({"max_tokens": 128}, row["text"]),
            "`Quote(text)`": ({"constraint": unspool.Quote(row["text"])}, row["text"]),
            "`Quote()`": ({"constraint": unspool.Quote()}, prompt),
        }
        for name, (options, source) in contenders.items():
            answer = engine.generate(chat(prompt), **options).text
            verbatim[name] += answer.strip() in source
            for language in ("all", row["id"].partition("-")[0]):
                scores[name][language].append(word_f1(answer, row["answer"]))
    lines = ([name, share(verbatim[name], len(rows)), *map(np.mean, own.values())] for name, own in scores.items())
    return table(["Answer", "Verbatim", *(f"F1, {language}" for language in scores["Free"])], lines)


def source(engine, path, count):
    """The time until a request's first token, for a short prompt and a source of its own. The first one is cold."""
    english = path.read_text("utf-8")
    chinese = "".join(chr(0x4E00 + hash((at // 2, len(word))) % 3000) for at, word in enumerate(english * 2))
    lines = []
    for name, text in (("English", english), ("Random Chinese", chinese)):
        for size in (100_000, 200_000):

            def first_token(text=text, size=size):
                engine.generate("A quote:", constraint=unspool.Quote(text[:size]), max_tokens=3)

            took = seconds(first_token)
            tracemalloc.start()
            first_token()
            lines.append([name, f"{size:,}", took, tracemalloc.get_traced_memory()[1] / 1e6])
            tracemalloc.stop()
    return table(["Source", "Characters", "Seconds", "Peak MB"], lines)


def thought(engine, path, count):
    questions = {
        "Is 91 prime?": "boolean",
        "What is 17 times 6?": "integer",
        "What is the capital of Australia?": "string",
    }
    requests = {}
    for question, kind in questions.items():
        schema = {"type": "object", "properties": {"answer": {"type": kind}}, "required": ["answer"]}
        requests[question, "no"] = unspool.Request(chat(question))
        requests[question, "yes"] = unspool.Request(chat(question), constraint=unspool.JsonSchema(schema))
    results = engine.generate_batch(requests.values())
    lines = (
        [
            *key,
            result.stats.reasoning_tokens,
            result.finish_reason,
            repr(result.value or result.error or result.content[-70:]),
        ]
        for key, result in zip(requests, results, strict=True)
    )
    return table(["Question", "Schema", "Tokens of thought", "Finish", "The value, or the answer's end"], lines)


JOBS = {job.__name__: job for job in (extraction, layout, labels, labelling, quotes, source, thought)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["spellings", *JOBS])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--count", type=int, default=100, help="how many rows, spread evenly over the file")
    arguments = parser.parse_args()
    if (arguments.data is None) != (arguments.job == "thought"):
        parser.error("thought takes no file, and every other job takes one")
    if arguments.job == "spellings":
        print(spellings(arguments.model, arguments.data, arguments.count))
        return
    with unspool.load(arguments.model) as engine:
        print(f"{arguments.model}, {engine.info.precision}, on {hardware()}", flush=True)
        print(JOBS[arguments.job](engine, arguments.data, arguments.count))


if __name__ == "__main__":
    main()
