"""The native back end at `exact`, through the whole engine, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import GPT2, SMOL

PROMPT = "The old lighthouse keeper looked at the sea and"
CHAT = [{"role": "user", "content": "Reply with one word: yes"}]


@pytest.fixture(scope="module", params=[(SMOL, "smol_exact"), (GPT2, "gpt2_exact")], ids=["smol", "gpt2"])
def pair(request, hub):
    name, fixture = request.param
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return request.getfixturevalue(fixture), model, AutoTokenizer.from_pretrained(name)


def rescore(model, prompt, tokens):
    with torch.inference_mode():
        logprobs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(tokens)), tokens].tolist(), logprobs


def theirs(model, prompt, ends, **settings):
    output = model.generate(
        torch.tensor([prompt]), do_sample=False, return_dict_in_generate=True, output_scores=True, **settings
    )
    rows = [row[len(prompt) :] for row in output.sequences.tolist()]
    cut = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
    return cut, getattr(output, "sequences_scores", None)


@pytest.mark.parametrize(
    ("ours", "same"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.3, "no_repeat_ngram": 2}, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}),
    ],
)
def test_greedy(pair, ours, same):
    engine, model, tokenizer = pair
    prompt = tokenizer(PROMPT).input_ids
    result = engine.generate(PROMPT, max_tokens=20, logprobs=3, **ours)
    assert [result.tokens] == theirs(model, prompt, engine.info.eos_tokens, max_new_tokens=20, **same)[0]
    assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)
    chosen, rows = rescore(model, prompt, result.tokens)
    assert result.logprobs == pytest.approx(chosen, abs=1e-3)
    assert [list(best) for best in result.top_logprobs] == rows.topk(3).indices.tolist()


@pytest.mark.parametrize(
    "settings",
    [{}, {"length_penalty": 0.3, "early_stopping": True, "repetition_penalty": 1.2}, {"early_stopping": "never"}],
)
def test_beams(pair, settings):
    engine, model, tokenizer = pair
    prompt = tokenizer(PROMPT).input_ids
    ends = [*engine.info.eos_tokens, *tokenizer(".").input_ids]  # So that hypotheses end at different lengths.
    result = engine.generate(prompt, beams=3, n=3, max_tokens=10, stop_tokens=ends, **settings)
    tokens, scores = theirs(
        model, prompt, ends, max_new_tokens=10, num_beams=3, num_return_sequences=3, eos_token_id=ends, **settings
    )
    assert [candidate.tokens for candidate in result.candidates] == tokens
    assert [candidate.rank_score for candidate in result.candidates] == pytest.approx(scores.tolist(), abs=1e-3)
    last = result.candidates[-1]
    assert last.logprobs == pytest.approx(rescore(model, prompt, last.tokens)[0], abs=1e-3)
    assert last.score == sum(last.logprobs)


def test_scores(pair):
    engine, model, tokenizer = pair
    prompt, options = "The largest US city is", [" New York", " New Zealand", " Nepal", " home to" + " very" * 70]
    for option, result in zip(options, engine.score(prompt, options), strict=True):
        chosen, rows = rescore(model, tokenizer(prompt).input_ids, tokenizer(option).input_ids)
        assert (result.text, result.tokens) == (option, tokenizer(option).input_ids)
        assert result.logprobs == pytest.approx(chosen, abs=1e-3)
        assert result.is_greedy == (rows.argmax(-1).tolist() == result.tokens)


def test_prompts_are_encoded_alike(pair):
    engine, _, tokenizer = pair
    for text in (PROMPT, " 12 345\n\n  naïve 🦉<|endoftext|>x"):
        assert engine.encode(text) == tokenizer(text).input_ids
    if tokenizer.chat_template:
        assert engine.encode(CHAT) == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    padded = tokenizer(["Rain", PROMPT], padding=True, return_tensors="pt")
    assert engine.generate_batch(padded, max_tokens=3, seed=0) == engine.generate_batch(
        ["Rain", PROMPT], max_tokens=3, seed=0
    )
