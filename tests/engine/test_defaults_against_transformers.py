"""Each key of a generation config that changes scores gives the tokens and ranks of transformers' `generate`."""

import functools

import pytest
import torch
import transformers

import unspool

PROMPT, END, TOKENS = [3, 4, 5, 6, 7, 8, 3, 9, 10, 4, 11], 2, 14
IDS = {"vocab_size": 14, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END}
AFTER_EACH = [[[token, 3 + token * 5 % 11], 4.0] for token in range(2, 14)]
CONFIGS = {
    "sequence_bias": {"sequence_bias": [[[5], -1.5], [[4, 11, 5], 9.0], [[11, 5, 8], 6.0], *AFTER_EACH]},
    "a bias before a penalty": {"sequence_bias": [[[5], 6.0], *AFTER_EACH], "repetition_penalty": 3.0},
    "bad words": {"bad_words_ids": [[token, token] for token in range(3, 14)] + [[4, 11, 7], [6], [12]]},
    "source n-grams": {"encoder_no_repeat_ngram_size": 2, "repetition_penalty": 1.5},
    "source tokens": {"encoder_no_repeat_ngram_size": 1},
    "source penalty": {"encoder_repetition_penalty": 0.2},
    "length decay": {"exponential_decay_length_penalty": [2, 1.6], "repetition_penalty": 1.3},
    "renormalised": {"renormalize_logits": True, "suppress_tokens": [5, 6, 7, 8], "repetition_penalty": 1.5},
}


@functools.cache
def tiny_model(kind):
    torch.manual_seed(0)
    if kind == "decoder":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**IDS, **sizes, initializer_range=0.4)).eval()
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    config = transformers.BartConfig(**IDS, **sizes, d_model=16, init_std=0.4, tie_word_embeddings=False)
    return transformers.BartForConditionalGeneration(config).eval()


def theirs(model, beams, settings):
    model.generation_config = transformers.GenerationConfig(
        pad_token_id=0, eos_token_id=END, decoder_start_token_id=END, num_beams=beams, **settings
    )
    output = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=TOKENS, return_dict_in_generate=True, output_scores=True
    )
    tokens = output.sequences[0, 1 if model.config.is_encoder_decoder else len(PROMPT) :].tolist()
    return tokens, output.sequences_scores.item() if beams > 1 else None


@pytest.mark.sweep
@pytest.mark.parametrize("name", CONFIGS)
def test_a_key_applies_as_in_transformers(name):
    settings, changed = CONFIGS[name], 0
    without_it = dict(list(settings.items())[1:])
    for model in map(tiny_model, ("decoder", "encoder-decoder")):
        for beams in (1, 3):
            plain = theirs(model, beams, without_it)
            tokens, rank_score = theirs(model, beams, settings)
            with unspool.load(model) as engine:
                result = engine.generate(PROMPT, max_tokens=TOKENS)
            assert (result.tokens, result.rank_score) == (tokens, pytest.approx(rank_score, abs=1e-3))
            changed += (tokens, rank_score) != plain
    assert changed
