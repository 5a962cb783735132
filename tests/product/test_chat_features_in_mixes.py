"""Labels, quotes, free layout, the 8-bit cache, heads, the disk, steering and pictures, mixed with all else.

Requests share a crowded engine, and each must have the bits that it has alone: uncached, unspeculated and without a
head. UNSPOOL_TEST_ROUNDS raises the count.
"""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unspool
from tests.backends.native import towers
from tests.backends.native.configs import GEMMA4
from tests.backends.native.heads import head_tensors, write_pair
from tests.backends.native.towers import picture, turn
from tests.conversation.support import tokenizer_for
from tests.product.test_features_in_pairs import ROUNDS, TOYS
from tests.support.models import ToyBackend
from tests.support.toys import assert_no_leak, assert_stream_joins
from unspool.backends.native.families import read_shipped_head
from unspool.backends.native.packing import packer
from unspool.engine.prefix_cache import PrefixCache
from unspool.strategies.drafts.head import HeadDrafter

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)
PICTURE_MARKERS = ["<|image_pad|>", "<start_of_image>", "<image_soft_token>", "<end_of_image>"]
PICTURES = [picture(31, 20), picture(31, 20, seed=1), picture(9, 14, seed=2)]
ANSWER = "It is sunny."
WORDS = ["Oslo", "sunny", "think", "weather", "café", "42", "the", 'a "note"', "now."]
RECORD = {
    "type": "object",
    "properties": {
        "words": {"type": "string", "x-quote": True, "minLength": 1},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2},
        "done": {"type": "boolean"},
    },
    "required": ["words", "sizes"],
    "additionalProperties": False,
}
CONSTRAINTS = {
    "quote": unspool.Quote(),
    "record": unspool.JsonSchema(RECORD),
    "choice": unspool.Choice(["Oslo", "Oslo now", "sunny"]),
}
HOT = {"temperature": 8.0}
"""Drafts share the sampler's noise, so at this temperature even a random head is often right."""
STRATEGIES = [{}, HOT, HOT | {"n": 2}, {"temperature": 1.0, "top_k": 9}, {"beams": 2, "n": 2}, {"particles": 2}]

EVERYWHERE = {"labels", "quotes", "quoted fields", "free layout", "beams", "samples", "salts", "cached", "preemptions"}
NATIVE = EVERYWHERE | {"disk", "steering", "accepted drafts"}
KINDS = {
    "hybrid with a head and a tower": NATIVE | {"8-bit cache", "head", "pictures", "cached pictures"},
    "windows with a tower": NATIVE | {"pictures", "cached pictures"},
    "windows with an assistant": NATIVE | {"8-bit cache", "head"},
    "attention with a tower": NATIVE | {"8-bit cache", "pictures", "cached pictures"},
    "whole prompt": EVERYWHERE - {"cached"} | {"accepted drafts"},
}
"""For each model, what its rounds must be seen to exercise."""


def write_tower(folder, family, vocab_size, monkeypatch):
    text_config = towers.CONFIGS[family]["text_config"] | {"vocab_size": vocab_size}
    monkeypatch.setitem(towers.CONFIGS, family, towers.CONFIGS[family] | {"text_config": text_config})
    towers.save(folder, family)
    if family == "qwen3_5":
        tensors = load_file(folder / "model.safetensors") | head_tensors(read_shipped_head(text_config))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def open_engines(kind, folder, monkeypatch):
    """An engine whose back end has the head, if there is one, and another without."""
    tokenizer = tokenizer_for(TEMPLATE.replace("PICTURE", PICTURE_MARKERS[kind == "windows with a tower"]))
    tokenizer.add_tokens(PICTURE_MARKERS, special_tokens=True)
    size, assistant = len(tokenizer), None
    settings = {"tokenizer": tokenizer, "eos_tokens": [0], "defaults": "none"}
    if kind in TOYS:
        return [unspool.load(ToyBackend(size, memory=3, **TOYS[kind]), **settings) for _ in range(2)]
    if "assistant" in kind:
        folder, assistant = write_pair(folder, GEMMA4 | {"vocab_size": size, "vocab_size_per_layer_input": size})
    else:
        family = {"hybrid": "qwen3_5", "windows": "gemma3", "attention": "qwen3_vl"}[kind.split()[0]]
        write_tower(folder, family, size, monkeypatch)
    cache_format = "int8" if "8-bit cache" in KINDS[kind] else "float16"
    monkeypatch.setattr(packer, "choose_cache_format", lambda *arguments: cache_format)
    settings |= {"backend": "native", "precision": "int8", "threads": 1}
    return [unspool.load(folder, draft_model=draft_model, **settings) for draft_model in (assistant, "none")]


def draw_text(chance, low, high):
    return " ".join(chance.choices(WORDS, k=chance.randint(low, high)))


def draw_chats(chance, has_tower):
    """Chats that share a system message which is worth a file, and that often go on from one another."""
    system, question = {"role": "system", "content": draw_text(chance, 40, 45)}, draw_text(chance, 2, 6)
    # The first two have the same ids, so that only their pictures, if any, tell them apart.
    chats = [[system, turn(*[shown] * has_tower, question)] for shown in PICTURES[:2]]
    for earlier in [system], chats[0], chats[1], chance.choice([[system], *chats]):
        answer = [turn(ANSWER, role="assistant")] * (len(earlier) > 1)
        pictures = [chance.choice(PICTURES)] * (has_tower and chance.random() < 0.3)
        chats.append([*earlier, *answer, turn(*pictures, draw_text(chance, 2, 6))])
    return chats


def draw_steering(chance, backend):
    if not backend.supports_field("steer") or chance.random() > 0.5:
        return {}
    layer = chance.choice([0, 0, -2, -1])
    vector = np.random.default_rng(chance.randrange(2)).normal(0, 3, backend.hidden_size)
    return {"steer": {layer: vector}, "hidden_states": [-1] * (chance.random() < 0.3)}


def draw_requests(chance, backend, chats):
    """Every round has each strategy and each constraint, in other pairs."""
    constraints = [None, None, "record", *CONSTRAINTS]
    pairs = zip(chance.sample(STRATEGIES, len(chats)), chance.sample(constraints, len(chats)), strict=True)
    return [(chat, draw_options(chance, backend, chats, *pair)) for chat, pair in zip(chats, pairs, strict=True)]


def draw_options(chance, backend, chats, strategy, constraint):
    def sometimes(share, **more):
        options.update(more if chance.random() < share else {})

    options = {"max_tokens": chance.randint(5, 16), "seed": chance.randrange(100), **strategy}
    options |= draw_steering(chance, backend)
    sometimes(0.5, logprobs=chance.randint(0, 2))
    sometimes(0.7, speculate=chance.choice([1, 3]))
    sometimes(0.3, cache_salt=chance.choice("ab"))
    sometimes(0.15, guidance_scale=2.0, negative_prompt=chance.choice(["Oslo", chance.choice(chats)]))
    sometimes(0.15, repetition_penalty=1.3)
    sometimes(0.1, stop=["e"])
    if constraint is None:
        sometimes(0.2, prefix="It is su")
        sometimes(0.2, ban=["a", "th"])
        return options
    room = 30 if constraint == "record" else 4
    return options | {"constraint": CONSTRAINTS[constraint], "max_tokens": options["max_tokens"] + room}


def bits(result):
    """All that a result says, but for what it cost and for whether a token was drafted."""
    assert result.error is None
    states = [
        state.tobytes()
        for candidate in result.candidates
        for entry in candidate.trace
        for state in entry.get("hidden_states", {}).values()
    ]
    return result.candidates, states


def check_values(result, chat, options, seen):
    """Each value is judged without the engine."""
    messages = [message["content"] for message in chat if message["role"] == "user"]
    sources = [part["text"] for parts in messages for part in parts if "text" in part]
    for candidate in result.candidates:
        if options.get("constraint") is CONSTRAINTS["quote"]:
            assert candidate.value and any(candidate.value in source for source in sources)
            seen["quotes"] += 1
        if options.get("constraint") is CONSTRAINTS["record"]:
            assert json.loads(candidate.text) == candidate.value
            jsonschema.validate(candidate.value, RECORD)
            assert any(candidate.value["words"] in source for source in sources)
            seen["quoted fields"] += 1
            seen["free layout"] += any(space in candidate.text for space in ("\n", "\t", "  "))


def count_features(result, unsteered, chat, options, seen):
    has_picture = any("image" in part for message in chat[1:] for part in message["content"])
    seen["pictures"] += has_picture
    seen["cached pictures"] += has_picture and result.stats.cached_tokens >= result.stats.prompt_tokens - 8
    seen["steering"] += result.candidates != unsteered.candidates
    seen["beams"] += "beams" in options
    seen["samples"] += "temperature" in options
    seen["salts"] += "cache_salt" in options
    seen["cached"] += result.stats.cached_tokens > 0
    seen["preemptions"] += result.stats.preemptions
    seen["accepted drafts"] += result.stats.accepted_tokens


def cut_steps(backend, tokens, monkeypatch):
    """The native back end sets the size of the next step in each call."""

    def forward(feeds):
        logits = type(backend).forward(backend, feeds)
        backend.step_tokens = tokens
        return logits

    monkeypatch.setattr(backend, "forward", forward)


def run_round(kind, seed, owner, plain, folder, monkeypatch, seen):
    def alone(call, *arguments, **options):
        plain.clear_cache()
        return call(*arguments, **options)

    chance, backend = random.Random(f"{kind} {seed}"), owner.backend
    chats = draw_chats(chance, "tower" in kind)
    requests = draw_requests(chance, backend, chats)
    texts, labels = [draw_text(chance, 8, 12) for _ in range(2)], chance.sample(["Oslo", "Oslo now", "sunny", "a"], 3)
    labelling = {"labels": labels, "cache_salt": chance.choice([None, "a"])}
    scoring = {"prompt": chance.choice(chats), "continuations": labels, **draw_steering(chance, backend)}

    expected = [alone(plain.generate, chat, **options | {"speculate": False}) for chat, options in requests]
    expected_labels = [alone(plain.classify, [text], **labelling)[0] for text in texts]
    expected_scores = alone(plain.score, **scoring)
    unsteered = [
        plain.generate(chat, **options | {"steer": None}) if "steer" in options else result
        for (chat, options), result in zip(requests, expected, strict=True)
    ]

    settings = {"tokenizer": owner.tokenizer, "eos_tokens": [0], "defaults": "none"}
    if kind not in TOYS:
        settings["cache_dir"] = folder / str(seed)
    if seed % 2 == 0:  # The largest request fits only by itself.
        plans = [owner.plan(chat, options) for chat, options in requests]
        sizes = [result.stats.cache_bytes for result in owner.classify(texts, **labelling) + owner.score(**scoring)]
        owner.clear_cache()
        settings["cache_bytes"] = max(*sizes, *(plan.bytes_needed(plan.budget) for plan in plans))
    else:
        settings["max_sequences"] = chance.choice([3, 64])
    cut_steps(backend, chance.choice([7, 40, 512]), monkeypatch)

    batch = [unspool.Request(chat, **options) for chat, options in requests]
    for _ in range(2):  # The second engine finds the files of the first.
        with unspool.load(backend, **settings) as engine, ThreadPoolExecutor(2) as callers:
            if backend.supports_field("steer"):  # A later chat holds these very tokens, and must not get their state.
                steer = {0: np.ones(backend.hidden_size)}
                engine.generate(chats[0], prefix=ANSWER, max_tokens=8, steer=steer)
            streamed = chance.randrange(len(requests))
            stream = engine.stream(batch[streamed])
            labelled = callers.submit(engine.classify, texts, **labelling)
            scored = callers.submit(engine.score, **scoring)
            first, again = (chance.sample(range(len(requests)), count) for count in (len(requests), 3))
            results = engine.generate_batch([batch[at] for at in first])
            results += engine.generate_batch([batch[at] for at in again])
            for at, result in zip([*first, *again, streamed], [*results, assert_stream_joins(stream)], strict=True):
                assert bits(result) == bits(expected[at]), (seed, requests[at])
                check_values(result, *requests[at], seen)
                count_features(result, unsteered[at], *requests[at], seen)
            assert list(map(bits, scored.result())) == list(map(bits, expected_scores)), (seed, scoring)
            assert labelled.result() == expected_labels, (seed, texts, labelling)
            seen["labels"] += sum(0 < max(result.probabilities.values()) < 1 for result in expected_labels)
            seen["8-bit cache"] += engine.info.cache_precision == "int8"
            assert_no_leak(engine)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:equal prompts with one seed")
@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_has_the_bits_of_each_request_alone(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    seen, guesses = Counter(), []
    least_rounds = ROUNDS // 12
    adopt, propose = PrefixCache.adopt, HeadDrafter.propose

    def counting_adopt(*arguments):
        seen["disk"] += 1
        adopt(*arguments)

    def noting_propose(*arguments):
        proposals = propose(*arguments)
        guesses.extend((each.output, len(each.output), tokens[0]) for each, tokens in proposals.items() if tokens)
        return proposals

    monkeypatch.setattr(PrefixCache, "adopt", counting_adopt)
    monkeypatch.setattr(HeadDrafter, "propose", noting_propose)
    owner, plain = open_engines(kind, tmp_path, monkeypatch)
    with owner, plain:
        # What is preempted or found in the cache depends on how the callers' threads meet, so a few rounds are spare.
        for seed in range(least_rounds + 6):
            run_round(kind, seed, owner, plain, tmp_path / "kept", monkeypatch, seen)
            seen["head"] = sum(output[step : step + 1] == [token] for output, step, token in guesses)
            unseen = KINDS[kind] - set(+seen)
            if seed + 1 >= least_rounds and not unseen:
                break
    print(f"{seed + 1} rounds: {dict(+seen)}")
    assert not unseen
