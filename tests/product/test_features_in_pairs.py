"""Every feature with every other, against a cache-free reference. UNSPOOL_TEST_ROUNDS raises the count."""

import os
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers

import unspool
from tests.backends.native.checkpoints import write
from tests.backends.native.configs import GPT_OSS, LLAMA, QWEN3_5
from tests.checkpoint.lora.adapters import write_adapter
from tests.conversation import test_dialects
from tests.conversation.support import HELLO, Stage
from tests.support.gguf_files import llama, write_gguf
from tests.support.models import ToyBackend
from tests.support.reference import Reference
from tests.support.toys import Letters, Listed, assert_no_leak, assert_stream_joins, toy_engine
from unspool.backends import from_cached, from_function, from_recurrent

ROUNDS = int(os.environ.get("UNSPOOL_TEST_ROUNDS", "25"))
SIZE = Letters.vocab_size
TOYS = {
    "paged": {"speculates": True},
    "recurrent": {"trims": False, "speculates": True, "same_bits": False},
    "whole prompt": {"cuts": "after_prompt", "supports_vocab": False, "speculates": True},
    "fixed cuts": {"cuts": "fixed", "trims": False, "same_bits": False},
}
SMALL = {
    "vocab_size": SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
CHECKPOINTS = {
    "native": LLAMA | SMALL,
    "torch": LLAMA | SMALL,
    "native gguf": LLAMA | SMALL,
    "native gguf with an adapter": LLAMA | SMALL,
    "torch with an adapter": LLAMA | SMALL,
    "native hybrid": QWEN3_5 | SMALL | {"num_hidden_layers": 2},
    "native experts and windows": GPT_OSS | SMALL | {"sliding_window": 5},
}
KINDS = [*TOYS, "from_function", "from_cached", "from_recurrent", *CHECKPOINTS]


def open_checkpoint(folder, kind):
    """transformers' model, and what unspool loads."""
    config = CHECKPOINTS[kind]
    path = write(folder, config | {"eos_token_id": 0})
    if "gguf" in kind:
        metadata, tensors = llama(config)
        path = write_gguf(folder / "model.gguf", metadata | {"tokenizer.ggml.eos_token_id": 0}, tensors)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    if "adapter" in kind:
        model.name_or_path = str(path)  # Which PEFT records as the base model.
        return write_adapter(model, folder / "lora", target_modules="all-linear"), folder / "lora"
    return model, path


def open_model(kind, chance, checkpoint):
    """A back end, and the function from tokens to logits that it stands for."""
    toy = ToyBackend(SIZE, chance.randrange(1000), memory=chance.choice([None, 1, 2]), **TOYS.get(kind, {}))
    if kind in TOYS:
        return toy, toy.logits
    if kind == "from_function":
        return from_function(lambda tokens: toy.logits([int(token) for token in tokens]), vocab_size=SIZE), toy.logits
    if kind == "from_cached":

        def extend(ids, cache):
            cache["ids"] = np.hstack([cache["ids"], ids])
            ends = range(cache["ids"].shape[1] - ids.shape[1] + 1, cache["ids"].shape[1] + 1)
            return np.array([[toy.logits(row[:end]) for end in ends] for row in cache["ids"].tolist()])

        backend = from_cached(extend, lambda rows: {"ids": np.zeros((rows, 0), int)}, SIZE, prefix_cache=toy.seed % 2)
        return backend, toy.logits
    if kind == "from_recurrent":
        table = np.random.default_rng(toy.seed).normal(size=(2, SIZE, SIZE)).astype(np.float32)

        def step(token, state):
            state = np.tanh(state @ table[0] / 3 + table[1, token])
            return 3 * state, state

        def whole(tokens):
            state = np.zeros(SIZE, np.float32)
            for token in tokens:
                logits, state = step(token, state)
            return logits

        return from_recurrent(step, np.zeros(SIZE, np.float32), vocab_size=SIZE), whole
    known = {}

    def uncached(tokens):
        if tuple(tokens) not in known:
            with torch.inference_mode():
                known[tuple(tokens)] = checkpoint[0](torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()
        return known[tuple(tokens)]

    return None, uncached


def draw_request(chance, stem):
    def ids(low, high):
        return [chance.randrange(1, SIZE) for _ in range(chance.randint(low, high))]

    def sometimes(share, **more):
        options.update(more if chance.random() < share else {})

    options = {"max_tokens": chance.randint(1, 14), "seed": chance.randrange(100)}
    strategy = chance.choice(["greedy", "sample", "beams", "particles"])
    if strategy == "sample":
        options.update(temperature=chance.choice([0.3, 1.0, 1.7]), n=chance.randint(1, 3))
        sometimes(0.3, top_k=chance.randint(1, 8))
        sometimes(0.3, top_p=chance.uniform(0.2, 0.95))
        sometimes(0.3, min_p=chance.uniform(0.01, 0.4))
    if strategy == "particles":
        options.update(particles=chance.randint(1, 4))
        sometimes(0.3, temperature=0.7, top_k=chance.randint(2, 8))
    if strategy == "beams":
        options.update(beams=(width := chance.randint(2, 4)), n=chance.randint(1, width))
        sometimes(0.5, length_penalty=chance.choice([0.0, 0.6, 2.0]))
        sometimes(0.3, early_stopping=True)
    sometimes(0.3, logprobs=chance.randint(0, 3))
    sometimes(0.25, guidance_scale=chance.choice([0.5, 2.5]), negative_prompt=ids(1, 20))
    sometimes(0.2, window=chance.randint(1, 12))
    sometimes(0.2, repetition_penalty=1.4)
    sometimes(0.15, frequency_penalty=0.3, presence_penalty=0.4)
    sometimes(0.15, logit_bias={chance.randrange(SIZE): 2.0})
    sometimes(0.15, no_repeat_ngram=3)
    sometimes(0.1, no_repeat_token=True)
    sometimes(0.15, min_tokens=chance.randint(0, options["max_tokens"]))
    sometimes(0.15, ignore_eos=True)
    sometimes(0.6, speculate=chance.choice([False, 1, 4]))
    language = None
    if chance.random() < 0.35:
        words = [ids(1, 3)]
        for _ in range(chance.randint(0, 7)):
            words.append(chance.choice(words)[: chance.randint(0, 6)] + ids(1, 3))
        # A limit that bites is checked for the best single path, which is all that the engine promises there.
        shortest = min(map(len, words)) if strategy == "greedy" else max(map(len, words)) + 1
        options.update(constraint=Listed(words), max_tokens=max(options["max_tokens"], shortest))
        language = options["constraint"].words
        sometimes(0.2, prefix=min(words, key=len)[:1])
    else:
        sometimes(0.3, stop=[chance.choice(["ab", "d", "a ", "cdc", "ba"]) for _ in range(2)])
        sometimes(0.15, stop_tokens=ids(1, 1))
        sometimes(0.15, prefix=ids(1, min(3, options["max_tokens"])))
        sometimes(0.1, skip_best_first=True)
    prompt, letters = stem[: chance.randint(0, len(stem))] + ids(1, 6), Letters()
    if "prefix" not in options:
        sometimes(0.3, ban=[letters.decode(ids(1, 2)) for _ in range(3)])
        sometimes(0.3, heal=True)
    elif language is None and len(text := letters.decode(options["prefix"])) <= options["max_tokens"]:
        sometimes(0.6, prefix=text)
    return letters.decode(prompt[-20:]) if "heal" in options else prompt, options, language


def searched_alone(model, prompt, options):
    """Particles, and a ban's way through a constraint, have tests of their own against brute force."""
    with toy_engine(from_function(model, vocab_size=SIZE), defaults="none") as engine:
        result = engine.generate(prompt, **options | {"speculate": False})
    return [candidate.tokens for candidate in result.candidates]


def only_banned_words_follow(value, language, banned):
    longer = [word for word in language if len(word) > len(value) and list(word[: len(value)]) == value]
    start = len(Letters().decode(value))
    return all(any(ban in Letters().decode(word)[max(0, start + 1 - len(ban)) :] for ban in banned) for word in longer)


def check(result, model, prompt, options, language):
    reference = Reference(
        model, prompt, options, eos=[0], decode=Letters().decode, language=language, tokenizer=Letters()
    )
    if result.error is not None and language and "ban" in options:
        with pytest.raises(unspool.InputError, match="without the banned"):
            searched_alone(model, prompt, options)
        assert any(ban in Letters().decode(word) for word in language for ban in options["ban"])
        return
    assert result.error is None, (prompt, options)
    is_searched = "particles" in options or (language and "ban" in options)
    expected = searched_alone(model, prompt, options) if is_searched else reference.candidates()
    found = [candidate.tokens for candidate in result.candidates]
    assert found == expected, (prompt, options, language)
    for candidate in result.candidates:
        # A complete value also ends where every longer one holds a banned string, which the reference does not see.
        stopped_by_ban = language and "ban" in options and candidate.finish_reason == "closed"
        if stopped_by_ban and reference.ending(candidate.tokens) is None:
            assert candidate.text == Letters().decode(candidate.value)
            assert only_banned_words_follow(candidate.value, language, options["ban"])
        else:
            assert candidate.text == reference.ending(candidate.tokens)
        assert language is None or tuple(candidate.value) in language
        assert not any(string in candidate.text for string in options.get("ban", ()))
        if options.keys() & {"logprobs", "beams", "particles"}:
            assert candidate.logprobs == pytest.approx(reference.logprobs(candidate.tokens), abs=1e-3)


def room_for(backend, prompt, options):
    width = options.get("beams") or options.get("particles") or options.get("n", 1)
    prompts = filter(None, [prompt, options.get("negative_prompt")])
    return sum((width + (width > 1)) * backend.bytes_needed(len(each) + options["max_tokens"]) for each in prompts)


def run_round(kind, seed, checkpoint, seen):
    chance = random.Random(f"{kind} {seed}")
    backend, model = open_model(kind, chance, checkpoint)
    stem = [chance.randrange(1, SIZE) for _ in range(40)]
    requests = [draw_request(chance, stem) for _ in range(6)]
    if backend is not None and any("beams" in options for _, options, _ in requests) and kind != "from_recurrent":
        # With a short memory, different beams tie exactly, and then any order is right.
        getattr(model, "__self__", backend).memory = None
    owner = None if backend else unspool.load(checkpoint[1], backend=kind.split()[0], precision="exact")
    backend = backend or owner.backend
    backend.step_tokens = chance.choice([3, 16, 512])
    settings = {"defaults": "none"}
    if chance.random() < 0.3:
        settings["draft_model"] = ToyBackend(SIZE, getattr(backend, "seed", 0), memory=2, trims=chance.random() < 0.5)
    if chance.random() < 0.5 and backend.bytes_needed(64):
        sizes = [room_for(backend, prompt, options) for prompt, options, _ in requests]
        settings["cache_bytes"] = max(*sizes, backend.bytes_needed(60)) + 180 * ("draft_model" in settings)
    with toy_engine(backend, **settings) as engine:
        abandoned = engine.stream(stem, max_tokens=20, ignore_eos=True)
        streams = [engine.stream(prompt, **options) for prompt, options, _ in requests[:3]]
        next(abandoned)
        abandoned.close()
        batch = [unspool.Request(prompt, **options) for prompt, options, _ in requests]
        results = engine.generate_batch(batch * 3)
        for result, request in zip(results, requests * 3, strict=True):
            check(result, model, *request)
            seen.update({name: value for name, value in vars(result.stats).items() if isinstance(value, int)})
            seen["closed"] += result.finish_reason == "closed"
        for stream, result in zip(streams, results, strict=False):
            with pytest.raises(unspool.InputError) if result.error else nullcontext():
                assert_stream_joins(stream, result)
        # A random model seldom repeats itself. On a request that it has answered before, drafts are sure to be right.
        drafting = [request for request in requests if not request[1].keys() & {"beams", "window", "constraint"}]
        if drafting:
            prompt, options, _ = max(drafting, key=lambda request: request[1]["max_tokens"])
            for _ in range(2):
                result = engine.generate(prompt, **options | {"speculate": 4})
                check(result, model, prompt, options, None)
                seen.update(accepted_tokens=result.stats.accepted_tokens, drafted_tokens=result.stats.drafted_tokens)
        assert_no_leak(engine)
        assert not getattr(settings.get("draft_model"), "states", None)
    if owner:
        owner.close()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:equal prompts with one seed")
@pytest.mark.parametrize("kind", KINDS)
def test_any_mix_of_features_equals_the_reference(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    checkpoint = open_checkpoint(tmp_path / "model", kind) if kind in CHECKPOINTS else None
    seen = Counter()
    for seed in range(ROUNDS // 3 if kind in CHECKPOINTS else ROUNDS):
        run_round(kind, seed, checkpoint, seen)
    assert seen["forced_tokens"]
    if kind in ("paged", *CHECKPOINTS):
        assert seen["preemptions"] and seen["cached_tokens"] and 0 < seen["accepted_tokens"] < seen["drafted_tokens"]


def draw_conversation(chance):
    def sometimes(share, **more):
        options.update(more if chance.random() < share else {})

    options = dict(chance.choice([{}, *test_dialects.REQUESTS.values()]))
    options.update(reasoning=chance.choice([None, False, True, 6, 30]), max_tokens=chance.randint(20, 130))
    strategies = [{}, {"temperature": 1.0, "n": 2}, {"beams": 2, "n": 2}]
    options.update(
        chance.choice(strategies + [{"particles": 2}] * ("constraint" in options)), seed=chance.randrange(99)
    )
    sometimes(0.3, logprobs=1)
    sometimes(0.4, stop=[chance.choice(["e", "\n", "a b", '"'])])
    sometimes(0.2, stop_tokens=[chance.randrange(1, 300) for _ in range(20)])
    sometimes(0.2, guidance_scale=2.0, negative_prompt="Oslo")
    sometimes(0.2, ban=["sunny", "th"])
    sometimes(0.2, repetition_penalty=1.4, min_tokens=9)
    sometimes(0.1, window=9)
    return options


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["tagged", "ids", "attributes", "python"])
def test_thought_and_dialects_mix_with_any_feature(dialect):
    """No reference writes calls, so an answer must be valid, and the same streamed, batched and speculated."""
    chance, stage, answered = random.Random(dialect), Stage(test_dialects.OURS[dialect]), 0
    for _ in range(ROUNDS // 4):
        options = draw_conversation(chance)
        try:
            streamed = stage.say(None, **options)
        except unspool.InputError as refusal:
            assert "would do" in str(refusal) or "without the banned" in str(refusal), options
            continue
        for result in stage.engine.generate_batch([HELLO], speculate=3, **options):
            assert result.candidates == streamed.candidates, options
        for candidate in streamed.candidates:
            assert len(candidate.tokens) <= options["max_tokens"]
            test_dialects.check_valid(candidate, options)
        answered += 1
    assert answered
