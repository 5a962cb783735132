"""Write adapters with PEFT, which is the oracle, and compare with it."""

import warnings

import numpy as np
import peft
import torch
import transformers

import unspool
from tests.backends.native.checkpoints import all_logits, log_softmax, random_tokens

TOKENS = random_tokens(24, vocab=200)


def read_base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def write_adapter(model, folder, seed=0, **settings):
    """Move everything that PEFT would train, far enough that a part which is left out shows."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter), alpha=0.15)
        adapted.save_pretrained(folder)
    return adapted.eval()


def peft_logprobs(model, tokens=TOKENS):
    with torch.no_grad():
        return log_softmax(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy())


def our_logprobs(model, tokens=TOKENS, **arguments):
    with unspool.load(model, **{"precision": "exact", "threads": 1} | arguments) as engine:
        return log_softmax(np.asarray(all_logits(engine.backend, tokens)))


def assert_both_match(expected, model, tokens=TOKENS, **arguments):
    for backend in ("native", "torch"):
        assert np.abs(our_logprobs(model, tokens, backend=backend, **arguments) - expected).max() < 1e-3, backend
