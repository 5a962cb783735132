"""The workspace over the native and the torch back ends, against transformers' own hidden states."""

import pytest
import torch
import transformers

import unspool
from tests.backends.wide_steps import assert_near, draw, reference
from tests.support.models import SMOL
from tests.workspace.support import ROUTINGS, assert_matches, prompt_of, ragged_batch, save_random
from unspool.backends.protocol import OPTIONAL_FIELDS
from unspool.testing import check_backend
from unspool.workspace import Routing, attach


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.15,
        eos_token_id=None,
    )
    model, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_decoding_equals_transformers_with_no_cache(llama, tmp_path, backend):
    model, folder = llama

    @torch.no_grad()
    def states_of(tokens):
        return model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]

    with unspool.load(folder, backend=backend, precision="exact", threads=1) as plain:
        expected = (save_random(tmp_path, plain), states_of, model.lm_head.weight.detach(), 1e-3)
        with attach(plain, tmp_path) as engine:
            requests = ragged_batch()
            for _ in ("cold", "warm"):
                results = engine.generate_batch(requests, logprobs=0)
                for request, result, routing in zip(requests, results, ROUTINGS, strict=True):
                    assert_matches(result, request.prompt, *expected, **routing)
            assert results[-1].stats.cached_tokens > 0
            for candidate in engine.generate(prompt_of(30), beams=3, n=3, max_tokens=6).candidates:
                assert_matches(candidate, prompt_of(30), *expected)
            options = {"max_tokens": 8, "logprobs": 5, "speculate": False, "seed": 0}
            engine.clear_cache()
            assert engine.generate([5, 6], routing=Routing(budget=0), **options) == plain.generate([5, 6], **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_feeds_optional_fields_reach_the_backbone(llama, tmp_path, backend):
    model, folder = llama
    with unspool.load(folder, backend=backend, precision="exact", threads=1) as plain:
        save_random(tmp_path, plain)
        with attach(plain, tmp_path) as engine, engine.borrow_backend() as wrapper:
            check_backend(wrapper)
            wide = draw(wrapper, 16, OPTIONAL_FIELDS)
            feed = wide.feed(wrapper.open(None))
            feed.settings = {"routing": Routing(budget=0)}
            (logits,) = wrapper.forward([feed])
    expected_logits, expected_states = reference(model, wide)
    assert_near(logits, expected_logits)
    assert_near(feed.hidden_states[1], expected_states[1])


def test_a_real_model_keeps_its_bits_with_every_feature(smol, tmp_path):
    save_random(tmp_path, smol, slots=4, width=64)
    prompt, options = "One, two, three. One, two, three. One,", {"max_tokens": 8, "logprobs": 3, "seed": 0}
    with attach(smol, tmp_path) as engine:
        assert engine.generate(prompt, routing=Routing(budget=0), **options) == smol.generate(prompt, **options)
        alone = engine.generate(prompt, speculate=False, **options)
        assert any(entry.edits for entry in alone.trace)
        engine.clear_cache()
        batched = engine.generate_batch(["Rain", prompt], speculate=3, **options)[1]
        assert batched.stats.drafted_tokens > 0
        assert batched == alone
        assert [entry.actions for entry in batched.trace] == [entry.actions for entry in alone.trace]

        digits = {"constraint": unspool.Regex("[0-9]{4}"), "temperature": 1, "seed": 0}
        assert engine.generate(prompt, **digits).tokens == engine.generate(prompt, logprobs=0, **digits).tokens


def test_another_precision_is_the_same_model(smol, smol_exact, gpt2, tmp_path):
    save_random(tmp_path, smol)
    attach(smol_exact, tmp_path).close()
    with unspool.load(SMOL, precision="int4") as coarse:
        attach(coarse, tmp_path).close()
    with pytest.raises(unspool.InputError, match=r"trained for the toy.*50257 tokens"):
        attach(gpt2, tmp_path)
