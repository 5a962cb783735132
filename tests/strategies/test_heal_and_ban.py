"""Healing and banned strings, against brute force on a small vocabulary."""

import json
import random
import re

import numpy as np
import pytest

import unspool
from tests.support.models import ToyBackend
from tests.support.reference import noise, truncated
from tests.support.toys import Letters, Listed, assert_stream_joins, toy_engine
from unspool import Choice, InputError, Regex
from unspool.constraints.vocabulary import PieceIndex

STRATEGIES = [{}, {"temperature": 1.5, "n": 3}, {"beams": 3, "n": 2}, {"particles": 4}]


class Words(Letters):
    """Takes the longest token first, so that the end of a text is often the start of a longer token."""

    pieces = ("", *"abc ,", "ab", "abc", "ba", "bca", " a", " ab", " b", "c,", ", ", "aaa")

    def encode(self, text):
        names = sorted(self.pieces[1:], key=len, reverse=True)
        return [self.pieces.index(piece) for piece in re.findall("|".join(names), text)]


WORDS = Words()
SIZE = len(WORDS.pieces)


def some_text(chance, low, high):
    return "".join(chance.choices("aabbc ,", k=chance.randint(low, high)))


def brute_force(backend, prompt, limit, *, prefix="", heal=False, ban=(), sampling=None):
    """Decode by trying every token's text at every step."""
    tokens, given, lead = WORDS.encode(prompt), WORDS.encode(prefix), ""
    if heal:
        ends = range(max(1, len(tokens) - min(4, limit)), len(tokens))
        covered = [
            at
            for at in ends
            for t, piece in enumerate(WORDS.pieces)
            if t != tokens[at] and piece.startswith(WORDS.decode(tokens[at:]))
        ]
        cut = min(covered, default=len(tokens))
        tokens, given, lead = tokens[:cut], tokens[cut:], WORDS.decode(tokens[cut:])
    output = []
    while len(output) < limit and 0 not in output:
        step, row = len(output), backend.logits(tokens + output)
        texts = [WORDS.decode([*output, token])[len(lead) :] for token in range(SIZE)]
        legal = [not any(string in text for string in ban) for text in texts]
        if step < len(given) and output == given[:step]:
            rest = WORDS.decode(given[step:])
            is_open = len(given) - step <= 4
            legal = [
                t == given[step] or (legal[t] and is_open and WORDS.pieces[t].startswith(rest)) for t in range(SIZE)
            ]
        row = np.where(legal, row, -np.inf)
        if sampling:
            with np.errstate(divide="ignore"):
                row = np.log(truncated(row, **sampling)) + noise(0, tokens, 0, step, SIZE)
        output.append(int(row.argmax()))
    return output, WORDS.decode(output)[len(lead) :]


@pytest.mark.slow
def test_heal_and_ban_equal_brute_force():
    chance, healed = random.Random(0), 0
    with toy_engine(backend := ToyBackend(SIZE, speculates=True), tokenizer=WORDS) as engine:
        for _ in range(400):
            prompt, limit = some_text(chance, 1, 8), chance.randint(1, 14)
            options = {"ban": [some_text(chance, 1, 5) for _ in range(chance.choice([0, 1, 6]))]}
            if chance.random() < 0.3:
                options["prefix"], limit = some_text(chance, 1, 6), limit + 6
            else:
                options["heal"] = chance.random() < 0.7
            if any(string in options.get("prefix", "") for string in options["ban"]):
                with pytest.raises(InputError, match="the prefix holds"):
                    engine.generate(prompt, **options)
                continue
            sampling = chance.choice([{}, {"temperature": 1.0}, {"temperature": 2.0, "top_k": 3}])
            result = engine.generate(prompt, max_tokens=limit, seed=0, **options, **sampling)
            assert (result.tokens, result.text) == brute_force(backend, prompt, limit, sampling=sampling, **options)
            whole = engine.decode(engine.encode(prompt, max_tokens=limit, **options) + result.tokens)
            assert whole == prompt + result.text
            healed += engine.decode(result.tokens) != result.text
    assert healed > 100


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_they_hold_under_every_strategy_and_constraint(strategy):
    chance = random.Random(1)
    choices = ["abc", "ab, ba", "bca", "b b", "c,c"]
    constraints = [
        (None, lambda text: True),
        (Regex("[abc]{2,5}( [ab]+,)?"), re.compile("[abc]{2,5}( [ab]+,)?").fullmatch),
        (Choice(choices), choices.__contains__),
        (unspool.Grammar('start: ("a" | "b" | "c")+ ","'), re.compile("[abc]+,").fullmatch),
    ]
    spanned = set()
    for seed in range(40):
        with toy_engine(ToyBackend(SIZE, seed), tokenizer=WORDS) as engine:
            constraint, is_valid = constraints[seed % 4]
            prompt, prefix = some_text(chance, 2, 4) + chance.choice([" ", "a", " a"]), chance.choice(["", "", "a"])
            ban = [chance.choice(["bc", "ba", "cc", "abc"])]
            options = {"heal": True, "ban": ban, "prefix": prefix, "constraint": constraint, "seed": seed, **strategy}
            result = engine.generate(prompt, max_tokens=12, **options)
            assert_stream_joins(engine.stream(prompt, max_tokens=12, **options), result)
            fed = engine.encode(prompt, **options)
            for candidate in result.candidates:
                assert candidate.text.startswith(prefix) and is_valid(candidate.text) and ban[0] not in candidate.text
                assert engine.decode(fed + candidate.tokens) == prompt + candidate.text
                assert constraint is None or candidate.value == candidate.text
                if len(WORDS.pieces[candidate.tokens[0]]) > len(prompt) - len(engine.decode(fed)) > 0:
                    spanned.add(seed % 4)
    assert spanned == {0, 1, 2, 3}


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_way_around_the_ban_is_found_and_otherwise_the_request_fails(strategy):
    for seed in range(12):
        with toy_engine(ToyBackend(SIZE, seed), tokenizer=WORDS) as engine:
            for constraint in (Regex("a cab|b cba|c cab"), Choice(["a cab", "b cba", "c cab"])):
                result = engine.generate("a", constraint=constraint, ban="cab", seed=0, **strategy)
                assert {candidate.value for candidate in result.candidates} == {"b cba"}
            words = Listed([(1, 4, 2), (2, 4, 2), (3, 4, 2)])
            streamed = ""
            with pytest.raises(InputError, match="without the banned ' b'"):
                for chunk in engine.stream("a", constraint=words, ban=" b", seed=0, **strategy):
                    streamed += chunk.text
            assert " b" not in streamed


def test_a_stop_string_may_begin_in_the_new_part_of_a_spanning_token_only():
    with toy_engine(ToyBackend(SIZE), tokenizer=WORDS) as engine:
        bias = {"logit_bias": {WORDS.pieces.index(" ab"): 50}, "max_tokens": 3}
        assert engine.generate("c", prefix="c ", stop="b", **bias).text == "c a"
        assert engine.generate("c", prefix="c ", stop=" a", **bias).text == "c ab"
        assert engine.generate("c ", heal=True, stop=" a", **bias).text == "ab"
        assert engine.generate("c", prefix="c ", heal=False, **bias).text == "c  ab"


def test_the_index_finds_what_a_scan_finds():
    chance = random.Random(2)
    pieces = [bytes(chance.choices(b"ab\x00\xfe", k=chance.randint(0, 14))) for _ in range(300)]
    index = PieceIndex(pieces)
    for piece in filter(None, pieces):
        pattern = piece[chance.randrange(len(piece)) :]
        assert set(index.holding([pattern])) == {t for t, other in enumerate(pieces) if pattern in other}
        assert set(index.starting_with([pattern])) == {t for t, other in enumerate(pieces) if other.startswith(pattern)}


def test_a_ban_that_cannot_be_kept_is_refused():
    with toy_engine() as engine, pytest.raises(InputError, match="U\\+FFFD"):
        engine.generate("a", ban="\ufffd")
    with toy_engine(tokenizer=None) as engine, pytest.raises(InputError, match="ban needs a tokenizer"):
        engine.generate([1], ban="a")


def test_a_space_at_the_end_changes_nothing_once_healed(smol):
    plain = smol.generate("The capital of France is", max_tokens=6)
    healed = smol.generate("The capital of France is ", max_tokens=6, heal=True)
    assert (healed.tokens, " " + healed.text) == (plain.tokens, plain.text)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert smol.generate(chat, prefix="The capital of France is ").text == "The capital of France is Paris."
    for constraint in (Choice(["Lyon", "Marseille", "Paris"]), Regex("[A-Z][a-z]{3,4}")):
        assert smol.generate("The capital of France is ", heal=True, constraint=constraint).tokens[0] == plain.tokens[0]
    cities = Choice(["It is Lyon", "It is Paris"])
    assert smol.generate(chat, prefix="It is ", constraint=cities).tokens[2] == plain.tokens[0]


@pytest.mark.parametrize("prompt", ["Lisbon, as JSON: ", "Lisbon, as JSON:\n", 'x = "\\', "東京は", "a \x7f"])
def test_a_healed_prompt_stays_out_of_a_json_value(smol, prompt):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    for limit in (12, 30):
        result = smol.generate(prompt, heal=True, constraint=unspool.JsonSchema(schema), max_tokens=limit)
        assert json.loads(result.text) == result.value and "city" in result.value


def test_a_ban_sees_through_tokens_that_split_a_character(smol):
    prompt = "猫 犬 猫 犬 猫 犬 猫 犬"
    assert "猫" in smol.generate(prompt, max_tokens=12).text
    assert "猫" not in smol.generate(prompt, max_tokens=12, ban="猫").text


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("ban", [["0"], ["00", "1"], list("012345678")], ids=str)
def test_the_held_completion_keeps_the_ban(smol, strategy, ban):
    result = smol.generate("Once upon", ban=ban, max_tokens=6, constraint=Regex(r"[a-z ]+\d{3}"), seed=0, **strategy)
    for candidate in result.candidates:
        assert re.fullmatch(r"[a-z ]+\d{3}", candidate.text)
        assert not any(string in candidate.text for string in ban)


def test_a_ban_that_the_limit_breaks_fails_the_request(smol):
    properties = {"story": {"type": "string"}, "verdict": {"enum": ["bad", "a much better word"]}}
    schema = unspool.JsonSchema({"type": "object", "properties": properties, "required": list(properties)})
    endless = {token: -100 for token in range(49152) if '"' in smol.decode([token])}
    with pytest.raises(InputError, match="without the banned 'bad'"):
        smol.generate("Once upon", constraint=schema, ban="bad", max_tokens=20, logit_bias=endless)
