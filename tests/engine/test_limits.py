"""Huge text is cut or refused before the tokenizer sees it, and a cut gives the tokens that the whole text would."""

import random
import threading

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import unspool
from tests.support.models import ToyBackend
from unspool import InputError
from unspool.text import truncation
from unspool.text.tokenizer import HubTokenizer

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<e>{% endfor %}{{ note }}<s>assistant:"
WORDS = ["river", "a", "stone", "the", "1234567", "日本", "\n\n", "   "]
HUGE = "the river " * 2_000_000


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture(scope="module")
def core():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=["<e>", "<s>"], initial_alphabet=alphabet)
    core.train_from_iterator([prose(500), "a" * 256, " " * 2048], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return core


@pytest.fixture
def engine(core):
    """Its `tokenised` counts the characters that the tokenizer was given."""
    tokenizer = HubTokenizer(core.to_str(), {"bos_token": "<s>", "eos_token": "<e>"}, TEMPLATE)
    backend = ToyBackend(tokenizer.vocab_size)
    backend.context_length = 400
    encode = tokenizer._encode

    def counted(text, *how):
        engine.tokenised += len(text)
        return encode(text, *how)

    with unspool.load(backend, tokenizer=tokenizer) as engine:
        engine.tokenised, tokenizer._encode = 0, counted
        yield engine


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.sweep
@pytest.mark.parametrize("size", [100_000, len(HUGE)])
@pytest.mark.parametrize(
    "call",
    [
        lambda engine, text: engine.generate(text),
        lambda engine, text: engine.generate([user(text)]),
        lambda engine, text: engine.generate([user(text[:500])] * (len(text) // 500)),
        lambda engine, text: engine.generate("a", prefix=text),
        lambda engine, text: engine.generate("a", prefix=text, heal=True, max_tokens=9, window=8),
        lambda engine, text: engine.generate("a", negative_prompt=text, guidance_scale=2),
        lambda engine, text: engine.score("a", [text], truncate="keep_end"),
        lambda engine, text: engine.score(text, ["a"]),
        lambda engine, text: engine.logits([text]),
    ],
)
def test_huge_text_is_refused_unread(engine, call, size):
    with pytest.raises(InputError, match=r"has \d+ characters, far too many"):
        call(engine, HUGE[:size])
    assert engine.tokenised < 30_000


@pytest.mark.parametrize(
    "call",
    [
        lambda engine: engine.encode(HUGE),
        lambda engine: engine.encode([user(HUGE)]),
        lambda engine: engine.generate(HUGE, window=8),
        lambda engine: engine.score("a", [HUGE], window=8),
        lambda engine: engine.generate([user("a")], template_args={"note": HUGE[:5_000_000]}),
    ],
)
def test_text_has_a_limit_where_the_context_sets_none(engine, call):
    with pytest.raises(InputError, match="the limit is 4194304"):
        call(engine)
    assert engine.tokenised < 1000


def test_window_has_a_limit(engine):
    with pytest.raises(InputError, match="with window, the limit is 1048576"):
        engine.generate("a", window=8, max_tokens=10**9)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "text", [prose(30_000), "a" * 70_001, "river" + " " * 300_001 + "stone", "日本" * 40_000], ids=range(4)
)
def test_a_cut_gives_the_tokens_of_the_whole_text(engine, core, text):
    whole = core.encode(text).ids
    assert engine.encode(text) == whole
    assert engine.encode(text, truncate="keep_start", max_prompt_tokens=50) == whole[:50]
    assert engine.encode(text, truncate="keep_end", max_prompt_tokens=50) == whole[:1] + whole[-49:]


@pytest.mark.parametrize("keep", ["keep_end", "keep_start"])
def test_huge_text_is_cut_unread(engine, keep):
    options = {"truncate": keep, "max_prompt_tokens": 50}
    negative = {"negative_prompt": HUGE, "guidance_scale": 2}
    assert engine.generate(HUGE, max_tokens=2, **negative, **options).stats.prompt_tokens == 50
    assert engine.score(HUGE, ["stone"], **options)[0].stats.prompt_tokens == 50
    assert engine.tokenised < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["keep_end", "keep_start"])
def test_a_huge_chat_keeps_what_a_long_one_would(engine, keep, monkeypatch):
    system, question = {"role": "system", "content": "a stone"}, user("the river")
    turns = [{"role": ("user", "assistant")[at % 2], "content": prose(5, at)} for at in range(200)]
    for chat in [system, user(prose(30_000))], [system, user(prose(30_000)), turns[1], question]:
        expected = engine.encode(chat, truncate=keep)
        with monkeypatch.context() as patch:
            patch.setattr(truncation, "_SHORT_CHAT", 0)
            assert engine.encode(chat, truncate=keep) == expected

    engine.tokenised = 0
    text = engine.decode(engine.encode([system, user(HUGE), turns[1], *turns * 300, question], truncate=keep))
    assert text.startswith("system:a stoneuser:") and text.endswith("user:the riverassistant:")
    assert keep == "keep_start" or turns[-1]["content"] + "user:the river" in text
    assert engine.tokenised < 2_000_000


def test_a_short_text_does_not_wait_for_a_huge_one(engine):
    with engine.tokenizer._huge_text:
        neighbour = threading.Thread(target=engine.generate, args=([user("a <s>")],), kwargs={"max_tokens": 1})
        neighbour.start()
        neighbour.join(60)
        assert not neighbour.is_alive()


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<s>", "a river\n"), ("\n<s>", "a river"), ("<s>the", "a river\n"), ("<s>a", None), ("s>", None)],
)
def test_a_stop_string_may_name_a_control_token(engine, stop, text):
    script = engine.tokenizer.encode("a river\n<s>the stone", control=True)

    def recite(tokens, logits):
        logits[script[len(tokens) - 1]] = 1e9
        return logits

    chunks = list(engine.stream([5], stop=stop, max_tokens=len(script), logits_processors=[recite]))
    result = chunks[-1].result
    assert result.text == "".join(chunk.text for chunk in chunks) == (text or "a river\nthe stone")
    assert (result.finish_reason, result.stop_reason) == (("stop", stop) if text else ("length", None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ["a"] * 1025}, "stop takes up to 1,024 strings"),
        ({"stop": "a" * 1001}, "stop takes strings of up to 1,000 characters"),
        ({"ban": "a" * 1001}, "ban takes strings of up to 1,000 characters"),
        ({"ban": ["a" * 1000] * 1001}, "1,000,000 in all"),
    ],
)
def test_stop_and_ban_have_limits(engine, options, message):
    with pytest.raises(InputError, match=message):
        engine.generate("a", **options)


def test_the_most_stop_strings_are_taken(engine):
    stop = [f"{number:900}" for number in range(1023)] + ["z" * 1000]
    chunks = engine.stream("a", stop=stop, max_tokens=20)
    assert "".join(chunk.text for chunk in chunks) == engine.generate("a", max_tokens=20).text
