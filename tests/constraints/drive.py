"""A few lines that use a Guide as the engine does, with random or scripted preferences in place of a model."""

from functools import cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.support.models import GPT2, SMOL, T5
from unspool.constraints import Setup
from unspool.constraints.guide import Guide
from unspool.text.tokenizer import load_tokenizer

BYTES, LLAMA = "one token a byte", "SentencePiece with byte fallback"
_SHAPES = {
    GPT2: (50257, (50256,)),
    SMOL: (49152, (2, 0)),
    T5: (32128, (1,)),
    BYTES: (257, (256,)),
    LLAMA: (300, (256,)),
}


@cache
def tokenizer_of(model):
    if model not in (BYTES, LLAMA):
        return load_tokenizer(model)
    words = [] if model == BYTES else ["▁", *"yesno", "▁y", "es", "▁yes", "no", "▁no", '"', ",", '",', '▁"']
    vocab = {name: token for token, name in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", *words])}
    merges = [("▁", "y"), ("e", "s"), ("▁y", "es"), ("n", "o"), ("▁", "no"), ('"', ","), ("▁", '"')] if words else []
    core = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    core.add_special_tokens(["</s>"])
    steps = [decoders.ByteFallback(), decoders.Fuse()]
    if model == LLAMA:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), *steps, decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return load_tokenizer(core)


def setup_for(model=GPT2, budget=1000, **more):
    size, ends = _SHAPES[model]
    return Setup((), tokenizer_of(model), ends, budget, size, starts_text=model == T5, **more)


def smallest_budget(constraint, model=GPT2):
    try:
        Guide(constraint, setup_for(model, 0))
    except ValueError as error:
        if "max_tokens=" not in str(error):
            raise
        return int(str(error).rpartition("max_tokens=")[2].split()[0])
    return 0


@cache
def _short_tokens(tokenizer, size):
    return np.array([len(tokenizer.decode([token]).strip()) <= 1 for token in range(size)])


def wander(constraint, setup, seed):
    """Random legal tokens, half of them short ones so that strings end and structure is explored."""
    random = np.random.default_rng(seed)
    guide, tokens = Guide(constraint, setup), []
    while len(tokens) < setup.budget:
        ids = guide.allowed().ids
        if guide.complete and (len(ids) == 0 or random.random() < 0.2):
            break
        if setup.tokenizer is not None and random.random() < 0.5:
            short = ids[_short_tokens(setup.tokenizer, setup.vocab_size)[ids]]
            ids = short if len(short) else ids
        token = next((token for token in random.choice(ids, 3).tolist() if guide.try_advance(token)), None)
        if token is None:
            if guide.complete:
                break
            token = guide.fallback()
            assert guide.try_advance(token)
        tokens.append(token)
    assert guide.complete
    return tokens, guide


def reaches(constraint, text, model=GPT2):
    """Whether a model that wants this text is given it, with room to spare."""
    guide, tokens = Guide(constraint, setup_for(model, 100_000)), tokenizer_of(model).encode(text)
    if not all(guide.permits(token) and guide.try_advance(token) for token in tokens):
        return False
    assert not guide.closed
    return guide.complete
