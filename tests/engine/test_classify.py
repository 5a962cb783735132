"""classify: against its formula on a random model, and on real ones."""

import asyncio

import numpy as np
import pytest

import unspool
from tests.conversation.support import tokenizer_for
from tests.conversation.test_reasoning import TEMPLATES
from tests.support.models import GRANITE, T5, ToyBackend
from tests.support.toys import assert_no_leak
from unspool import InputError

LABELS = ["weather", "note", "note it", "Oslo é"]
TEXTS = ["It is sunny", "", "<|endoftext|> <think>"]


def toy(template=TEMPLATES["always open"], **settings):
    tokenizer = tokenizer_for(template or "")
    tokenizer.chat_template = template
    return unspool.load(ToyBackend(len(tokenizer), **settings), tokenizer=tokenizer)


@pytest.mark.parametrize("template", [TEMPLATES["no markers"], None])
def test_it_divides_whole_labels_by_their_mean_over_empty_texts(template):
    with toy(template) as engine:
        encode = engine.tokenizer.encode

        def probabilities(text):
            listed = "\n".join(f"- {label}" for label in LABELS)
            question = f"Sort it. Answer with the one label that fits it best.\n\nLabels:\n{listed}\n\nText: {text}"
            start = 'The label that fits best is "'
            chat = [{"role": "user", "content": question}]
            prompt = engine.encode(chat) + encode(start) if template else encode(f"{question}\n\n{start}")
            totals = []
            for tokens in (encode(label) + encode('"') * (label == "note") for label in LABELS):
                rows = [engine.backend.logits(prompt + tokens[:step]) for step in range(len(tokens))]
                totals.append(
                    sum(row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens, strict=True))
                )
            return np.exp(totals - np.logaddexp.reduce(totals))

        prior = np.mean([probabilities(text) for text in ("N/A", "", "[MASK]")], axis=0)
        for text, result in zip(TEXTS, engine.classify(TEXTS, LABELS, "Sort it."), strict=True):
            expected = probabilities(text) / prior
            assert list(result.probabilities) == LABELS and result.value == LABELS[expected.argmax()]
            assert list(result.probabilities.values()) == pytest.approx(expected / expected.sum(), rel=1e-3)
        assert_no_leak(engine)


def test_a_result_does_not_depend_on_the_other_texts():
    with toy() as engine:
        together = [result.probabilities for result in engine.classify(TEXTS, LABELS)]
        engine.clear_cache()
        assert [engine.classify([text], LABELS)[0].probabilities for text in TEXTS[::-1]] == together[::-1]
        assert [result.probabilities for result in asyncio.run(engine.aclassify(TEXTS, LABELS))] == together
        assert engine.classify([], LABELS) == []


@pytest.mark.slow
@pytest.mark.parametrize("trims", [True, False])
def test_a_thousand_labels_are_read_once(trims):
    labels = {f"{number}": "A kind of note." for number in range(1000)}
    with toy(memory=8, trims=trims, trimmable_length=None if trims else 0) as engine:
        results = engine.classify(["a", "b"], labels)
        assert all(sum(result.probabilities.values()) == pytest.approx(1) for result in results)
        assert all(list(result.probabilities) == list(labels) for result in results)
        in_prompts = sum(len(feed.tokens) for call in engine.backend.feeds for feed in call if len(feed.tokens) > 100)
        assert 0.9 < in_prompts / results[0].stats.prompt_tokens <= 1


def test_the_model_sees_descriptions_and_no_open_thought():
    with toy() as engine:
        engine.backend.close = lambda state: None
        engine.classify(["<think>"], {"weather": "Rain or sun", "note": None})
        tokens = next(state.tokens for state in engine.backend.states if "Text: <think>" in engine.decode(state.tokens))
        prompt = engine.decode(tokens, control=True)
        assert "- weather: Rain or sun\n- note\n" in prompt and "</think>" in prompt
        assert tokens.count(engine.tokenizer.markers["<think>"]) == 1


def test_calibration_follows_the_weights():
    with toy() as engine, toy(seed=1) as other:
        engine.classify(TEXTS, LABELS)
        engine.backend.seed, engine.backend.weights_version = 1, lambda: 1
        assert engine.classify(TEXTS, LABELS) == other.classify(TEXTS, LABELS)


@pytest.mark.slow
def test_a_text_that_is_too_long_fails_alone():
    with toy(context_length=400) as engine:
        short, long = engine.classify(["a", "word " * 500], LABELS)
        assert short.value in LABELS and long.finish_reason == "error" and "context" in str(long.error)
        assert "truncate" not in str(long.error)  # classify has no such option.


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_labels_that_do_not_fit_into_one_prompt_are_ranked_in_groups_and_a_final():
    labels = {letter: f"{letter} " + "~" * 40 for letter in "abcdefgh"}
    with toy(context_length=400) as engine:

        def alone(text, names):
            return engine.classify([text], {name: labels[name] for name in names})[0].probabilities

        *results, too_long = engine.classify([*TEXTS, "word " * 500], labels)
        assert too_long.finish_reason == "error"
        for text, result in zip(TEXTS, results, strict=True):
            heats = [alone(text, "abcd"), alone(text, "efgh")]
            winners = [max(heat, key=heat.get) for heat in heats]
            final = alone(text, winners)
            expected = [
                final[winner] * share / heat[winner]
                for heat, winner in zip(heats, winners, strict=True)
                for share in heat.values()
            ]
            assert list(result.probabilities.values()) == pytest.approx(np.divide(expected, sum(expected)))
            assert result.value == max(final, key=final.get) and result.probabilities == alone(text, labels)
        assert_no_leak(engine)


@pytest.mark.slow
def test_the_model_reads_every_description_even_where_only_two_fit_at_once():
    labels = {letter: f"{letter} " + "~" * 90 for letter in "abcdefg"}
    with toy(context_length=400) as engine:
        engine.backend.close = lambda state: None
        [result] = engine.classify(["Oslo"], labels)
        prompts = "".join(text for state in engine.backend.states if "Oslo" in (text := engine.decode(state.tokens)))
        assert all(about in prompts for about in labels.values())
        assert list(result.probabilities) == list(labels) and sum(result.probabilities.values()) == pytest.approx(1)
        with pytest.raises(InputError, match="two longest labels"):
            engine.classify(["Oslo"], labels | {"h": "~" * 200})


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a"], [], "at least two labels"),
        (["a"], ["x"], "at least two labels"),
        (["a"], ["x", " "], r"labels\[1\] is empty"),
        (["a"], ["x", "y", "x"], "'x' is repeated"),
        (["a"], "xy", "must be a list"),
        (["a"], ["x", 1], "must be strings"),
        ("a", LABELS, "list of texts"),
        (["a", None], LABELS, r"texts\[1\] must be a string"),
    ],
)
def test_refusals_name_the_cause(texts, labels, message):
    with toy() as engine, pytest.raises(InputError, match=message):
        engine.classify(texts, labels)


@pytest.mark.parametrize("model", [GRANITE])
def test_a_real_model_tells_praise_from_blame(model):
    with unspool.load(model) as engine:
        results = engine.classify(
            ["I loved it, a wonderful film.", "Awful. It broke in a day."], ["positive", "negative"]
        )
    assert [result.value for result in results] == ["positive", "negative"]


@pytest.mark.parametrize("model", [T5])
def test_an_encoder_decoder_model(model):
    with unspool.load(model) as engine:
        [result] = engine.classify(["I loved it."], ["positive", "positive view", "negative"])
    assert sum(result.probabilities.values()) == pytest.approx(1) and min(result.probabilities.values()) > 0
