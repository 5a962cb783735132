"""Shows that a change leaves every output as it was, on seeded mixes of features.

    python -m tests.product.same_tokens FILE [KIND ...]

The first run, before the change, writes FILE. Later runs compare with it, and list the requests that differ. The kind
"chats" downloads a model, and UNSPOOL_TEST_DATA adds real templates to "dialects".
"""

import json
import os
import random
import sys
import warnings
from pathlib import Path

import unspool
from benchmarks import random_constraints
from tests.actions.support import START, FifteenHertz, fit_small
from tests.conversation import test_dialects
from tests.conversation.support import HELLO, Stage
from tests.media.layouts import SIZE, VOCABS
from tests.product.test_features_in_pairs import TOYS, draw_conversation, draw_request
from tests.support.models import GRANITE, ToyBackend
from tests.support.toys import Letters, toy_engine
from unspool.actions import ActionChunk, BinCodec
from unspool.media import Image, Interleaved, Video

FIELDS = ("tokens", "text", "finish_reason", "stop_reason", "reasoning", "content", "tool_calls", "logprobs", "weight")
STRATEGIES = [{}, {}, {"temperature": 1.0, "n": 2}, {"beams": 3, "n": 2}, {"particles": 3}]


def outcome(run, *arguments, **options):
    """What a call gives, as plain data. Of an error, only the kind and the start of its message count."""
    try:
        result = run(*arguments, **options)
    except unspool.UnspoolError as error:
        return [isinstance(error, unspool.InputError), str(error)[:24]]
    if run.__name__ == "encode":
        return result
    if run.__name__ == "score":
        [result] = result
    candidates = [[getattr(each, name) for name in FIELDS] + [repr(each.value)] for each in result.candidates]
    return [*candidates, result.stats.reasoning_tokens, result.stats.prompt_tokens]


def toys():
    for seed in range(300):
        chance = random.Random(seed)
        prompt, options, _ = draw_request(chance, [chance.randrange(1, Letters.vocab_size) for _ in range(40)])
        with toy_engine(ToyBackend(Letters.vocab_size, seed, **chance.choice([*TOYS.values()]))) as engine:
            yield seed, outcome(engine.generate, prompt, **options)


def templates():
    yield from test_dialects.OURS.items()
    if folder := os.environ.get("UNSPOOL_TEST_DATA"):
        for name in (*test_dialects.SAMPLES, "gemma3"):
            yield name, Path(folder, "templates", f"{name}.jinja").read_text()


def dialects():
    """A model that babbles, and one that wants a proper turn which the limit may cut."""
    for name, source in templates():
        chance = random.Random(name)
        stage = Stage(source, chance.choice(["added", "added", "text", "special"]))
        for number in range(14):
            yield f"{name} {number}", outcome(stage.say, None, **draw_conversation(chance))
        for number in range(8 * (name != "gemma3")):
            calls = [("note", chance.choice(test_dialects.AWKWARD))] * chance.choice([0, 1, 1])
            thought = chance.choice([None, "Let me think.\n\nIs 1 < 2? é"])
            content = "" if calls else chance.choice(["It is sunny.", "Use `<tool_call>` for that."])
            line = test_dialects.written(stage, test_dialects.assistant(name, calls, content, thought), bool(thought))
            options = {
                "reasoning": chance.choice([bool(thought), None, 5]),
                "max_tokens": chance.choice([25, 60, 200]),
                "stop": chance.choice([[], [], ["sun", "é"]]),
                "seed": number,
            }
            yield f"{name} line {number}", outcome(stage.say, line, tools=test_dialects.TOOLS, **options)


def constraints():
    stage = Stage(test_dialects.OURS["tagged"])
    for seed in range(240):
        chance = random.Random(seed)
        case = chance.choice([*random_constraints.KINDS.values()])(chance)
        options = {"max_tokens": chance.choice([3, 8, 20, 40]), "seed": seed, **chance.choice(STRATEGIES)}
        options |= chance.choice([{}, {}, {}, {"ban": ["ab"]}, {"stop": ["b"]}, {"heal": True}])
        prompt = chance.choice([HELLO, "Let me th", [1 + seed]])

        def run(case=case, prompt=prompt, options=options):
            return stage.engine.generate(prompt, constraint=case.build(), **options)

        yield seed, outcome(run)


def prompts():
    """Long prompts and chats in a short context."""
    for seed in range(120):
        chance = random.Random(seed)
        if seed % 20 == 0:
            stage = Stage(chance.choice([*test_dialects.OURS.values()]))
            stage.model.context_length = 400
            engine = unspool.load(stage.model, tokenizer=stage.reference, defaults="none")
        texts = [f"{turn} " + "It is sunny in Oslo. " * chance.choice([1, 3, 12, 90]) for turn in range(9)]
        roles = ["system", *["user", "assistant"] * 4][chance.randrange(2) : chance.choice([2, 4, 8])]
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        prompt = chance.choice([chat, chat, "".join(texts[:2])])
        options = {"truncate": chance.choice([None, "keep_end", "keep_end", "keep_start"])}
        options |= chance.choice([{}, {}, {"max_prompt_tokens": 90}, {"window": 50}])
        yield f"score {seed}", outcome(engine.score, prompt, ["No"], **options)
        described = unspool.JsonSchema({"type": "string", "description": "The name of the town in the text."})
        options |= chance.choice([{}, {"prefix": "It i"}, {"constraint": described}, {"heal": True}])
        options |= chance.choice([{}, {"tools": test_dialects.STRICT}, {"reasoning": 8}])
        yield f"encode {seed}", outcome(engine.encode, prompt, **options)
        yield seed, outcome(engine.generate, prompt, max_tokens=chance.choice([12, 40]), seed=seed, **options)


def media_and_actions():
    codec = fit_small()
    chunks = [
        ActionChunk(codec, 10, fps=20, start=START, token_offset=500),
        ActionChunk(BinCodec(), 10, fps=20, dims=2, token_offset=100),
        ActionChunk(FifteenHertz(), 10, fps=20, start=[0, 0], token_offset=100, opening=[5], closing=[7, 2]),
    ]
    for seed in range(90):
        chance = random.Random(seed)
        is_media = seed % 2
        media = chance.choice([Image, Video, Interleaved])(VOCABS[chance.choice(["tagged", "rows", "scattered"])])
        options = {"max_tokens": chance.choice([5, 9, 14, 30]), "seed": seed, **chance.choice(STRATEGIES)}
        backend = ToyBackend(SIZE if is_media else 1100, seed)
        with unspool.load(backend, eos_tokens=[0 if is_media else 2]) as engine:
            yield (
                seed,
                outcome(engine.generate, [1], constraint=media if is_media else chance.choice(chunks), **options),
            )


def chats():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    requests = [
        {},
        {"tools": tools},
        {"tools": tools, "constraint": unspool.JsonSchema(city)},
        {"constraint": unspool.JsonSchema(city), "reasoning": 12},
        {"constraint": unspool.JsonSchema({"type": "number", "maximum": 1})},
        {"constraint": unspool.Choice(["Oslo", "The Hague", "Rome"])},
        {"constraint": unspool.Quote()},
        {"constraint": unspool.Regex(r"[A-Z]\w+ \d+")},
    ]
    chat = [{"role": "user", "content": "What is the weather in Oslo? The chance of snow was 3.2e-08."}]
    with unspool.load(GRANITE) as engine:
        for seed in range(32):
            chance = random.Random(seed)
            options = requests[seed % len(requests)] | chance.choice(STRATEGIES[: 4 if seed >= len(requests) else 1])
            yield seed, outcome(engine.generate, chat, max_tokens=chance.choice([24, 40]), seed=seed, **options)


KINDS = {kind.__name__: kind for kind in (toys, dialects, constraints, prompts, media_and_actions, chats)}


def main(path, *kinds):
    warnings.simplefilter("ignore", unspool.UnspoolWarning)
    found = {f"{kind} {name}": json.dumps(each) for kind in kinds or KINDS for name, each in KINDS[kind]()}
    if not Path(path).exists():
        Path(path).write_text(json.dumps(found, indent=0))
        print(f"recorded {len(found)} requests")
        return 0
    recorded = json.loads(Path(path).read_text())
    changed = [name for name in found if found[name] != recorded[name]]
    for name in changed:
        print(f"{name}\n  was {recorded[name]}\n  is  {found[name]}")
    print(f"{len(found) - len(changed)} of {len(found)} requests are the same")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
