"""A prediction head gives transformers' logits, and a trained one has its drafts accepted."""

import numpy as np
import pytest
from transformers import Gemma4AssistantForCausalLM, Gemma4UnifiedAssistantForCausalLM

import unspool
from tests.backends.native.checkpoints import mean_kl, random_tokens, write
from tests.backends.native.configs import CONFIGS, GEMMA4
from tests.backends.native.head_references import Tours, assistant_logits, mtp_layer, mtp_logits, train_with_head
from tests.backends.native.heads import assistant_config, drafted_after, load_pair, write_assistant, write_pair
from tests.backends.native.test_against_transformers import assert_close, open_reference
from unspool.strategies.drafts.cost import StepCost

# These cross a page, a window and a segment of attention while they draft.
LENGTHS = (1, 2, 15, 40, 254, 256, 300)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5 wide", "qwen3_5 axes", "qwen3_5_moe", "qwen3_next"])
def test_qwen3_5s_head(tmp_path, name):
    folder, _ = write_pair(tmp_path, CONFIGS[name])
    model, text = open_reference(folder), random_tokens(304)
    layer, exact, rounded = mtp_layer(model, folder), load_pair(folder), load_pair(folder, precision="int8")
    for length in LENGTHS:
        expected = mtp_logits(model, layer, text[: length + 4], length)
        assert_close(drafted_after(exact, text[: length + 4], length), expected)
    assert mean_kl(expected, drafted_after(rounded, text, 300)) < mean_kl(expected, expected[::-1]) / 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma4 keys as values", "gemma4 experts", "gemma4_unified"])
def test_gemma_4s_assistant(tmp_path, name):
    folder, small = write_pair(tmp_path, CONFIGS[name])
    kind = Gemma4UnifiedAssistantForCausalLM if "unified" in name else Gemma4AssistantForCausalLM
    model, assistant = open_reference(folder), open_reference(small, kind)
    assistant.save_pretrained(tmp_path / "saved")  # With every key of the config in today's spelling.
    backends, text = [load_pair(folder, small), load_pair(folder, tmp_path / "saved")], random_tokens(304)
    for length in LENGTHS:
        expected = assistant_logits(model, assistant, text[: length + 4], length)
        for backend in backends:
            assert_close(drafted_after(backend, text[: length + 4], length), expected)


@pytest.mark.slow
def test_an_assistant_with_clusters_has_the_same_logits_for_the_ids_in_those_that_it_chooses(tmp_path):
    config = assistant_config() | {
        "use_ordered_embeddings": True,
        "num_centroids": 29,
        "centroid_intermediate_top_k": 5,
    }
    random = np.random.RandomState(0)
    clusters = {
        "masked_embedding.centroids.weight": random.normal(size=(29, 40)).astype(np.float32),
        "masked_embedding.token_ordering": random.permutation(203),
    }
    folder, small = write(tmp_path / "model", GEMMA4), write_assistant(tmp_path / "small", GEMMA4, config, clusters)
    text = random_tokens(33)
    expected = assistant_logits(open_reference(folder), open_reference(small, Gemma4AssistantForCausalLM), text, 30)
    is_scored = expected > expected.min(axis=1, keepdims=True)
    assert is_scored.sum() == 3 * 5 * 7
    assert np.abs(drafted_after(load_pair(folder, small), text, 30) - expected)[is_scored].max() < 1e-3


@pytest.mark.slow
def test_a_trained_head_guesses_what_n_grams_cannot(tmp_path, monkeypatch):
    folder = train_with_head(tmp_path / "model")
    texts = [Tours().text(order, 11 * order, 44) for order in range(Tours.ORDERS)]

    def stats(engine, text, speculate):
        engine.clear_cache()
        result = engine.generate(text[:4], max_tokens=40, ignore_eos=True, speculate=speculate)
        assert result.tokens == text[4:]
        return result.stats.model_calls, result.stats.accepted_tokens, result.stats.drafted_tokens

    with unspool.load(folder, threads=1) as engine, unspool.load(folder, threads=1, draft_model="none") as plain:
        calls, accepted, drafted = np.sum([stats(engine, text, 3) for text in texts], axis=0)
        plain_calls, plain_accepted, _ = np.sum([stats(plain, text, 3) for text in texts], axis=0)
        print(f"{accepted} of {drafted} drafts accepted in {calls} calls; n-grams: {plain_accepted} in {plain_calls}")
        assert accepted > 0.9 * drafted and calls < 55
        assert plain_calls > 130
        # This model's steps are too quick for drafts to pay, so they get the price that they have in a real one.
        monkeypatch.setattr(StepCost, "break_even", lambda *sizes, **seconds: 0.3)
        assert stats(engine, texts[0], "auto")[0] < 20
