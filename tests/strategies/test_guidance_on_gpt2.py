"""Guidance on gpt2, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import unspool
from tests.support.models import GPT2

PROMPT = "The lighthouse keeper climbed the stairs one last time, looked out over the dark water, and began to"
NEGATIVE = "A story"


@pytest.fixture(scope="module")
def reference(hub):
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()


@pytest.fixture(scope="module", params=["native", "torch"])
def engine(request, reference):
    if request.param == "native":
        yield request.getfixturevalue("gpt2_exact")
    else:
        with unspool.load(reference, tokenizer=GPT2) as engine:
            yield engine


def test_guided_scores_equal_two_passes_without_a_cache(engine, reference):
    prompt, negative = engine.encode(PROMPT), engine.encode(NEGATIVE)
    assert (len(prompt), len(negative)) == (20, 2)
    seen = []

    def watch(tokens, logits):
        seen.append(np.array(logits))
        return logits

    engine.clear_cache()
    result = engine.generate(
        PROMPT, negative_prompt=NEGATIVE, guidance_scale=3, max_tokens=8, logits_processors=[watch], speculate=False
    )
    with torch.no_grad():
        wanted, unwanted = (
            reference(torch.tensor([start + result.tokens[:-1]]), use_cache=False).logits[0, -8:].log_softmax(-1)
            for start in (prompt, negative)
        )
    error = np.abs(np.array(seen) - (unwanted + 3 * (wanted - unwanted)).numpy()).max()
    print(f"largest difference: {error:.1e}")
    assert error < 2e-3
    assert result.stats.model_calls == 8


@pytest.mark.parametrize(
    ("negative", "options"),
    [
        (NEGATIVE, {"guidance_scale": 3}),
        (None, {"guidance_scale": 1.5, "repetition_penalty": 1.3}),
    ],
)
def test_guided_greedy_text_equals_transformers(gpt2_exact, reference, negative, options):
    prompt = torch.tensor([gpt2_exact.encode(PROMPT)])
    negative_ids = negative and torch.tensor([gpt2_exact.encode(negative)])
    expected = reference.generate(prompt, negative_prompt_ids=negative_ids, max_new_tokens=16, **options)[0, 20:]
    assert gpt2_exact.generate(PROMPT, negative_prompt=negative, max_tokens=16, **options).tokens == expected.tolist()
    assert gpt2_exact.generate(PROMPT, max_tokens=4).tokens != expected[:4].tolist()


def test_a_guided_request_has_the_same_bits_in_any_batch(gpt2):
    options = {"negative_prompt": NEGATIVE, "guidance_scale": 3, "temperature": 1, "seed": 5, "logprobs": 0}
    gpt2.clear_cache()
    alone = gpt2.generate(PROMPT, max_tokens=10, **options)
    _, beside = gpt2.generate_batch(["Rain", unspool.Request(PROMPT, **options)], max_tokens=10)
    assert (alone.tokens, alone.logprobs) == (beside.tokens, beside.logprobs)


def test_guidance_works_under_a_text_constraint(gpt2):
    options = {"constraint": unspool.Regex(" (Paris|Rome|Berlin)"), "negative_prompt": "The capital of France is"}
    assert gpt2.generate("The capital of France or Italy is", guidance_scale=0, **options).text == " Paris"
    assert gpt2.generate("The capital of France or Italy is", guidance_scale=5, **options).text == " Rome"
