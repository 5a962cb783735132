"""Shrink every text-generating architecture of transformers, and check the torch back end on it against `forward`.

Run as `python -m benchmarks.torch_architectures [MODEL_TYPE ...]`. The exit status is 1 if any model is run wrongly.
"""

import argparse
import collections
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.backends.torch.tiny import VOCAB, build, plain_logits, tiny_config
from unspool.backends.torch import load
from unspool.errors import InputError, UnspoolWarning
from unspool.testing import check_backend

LARGEST = 3_000_000
SOURCE = [7, 21, 9, 40, 33, 12]


def shrink(model_type):
    config = tiny_config(model_type)
    if config.sub_configs.keys() - {"attn_config", "ffn_config"}:
        raise ValueError("it is made of several models")
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > LARGEST:
            raise ValueError("it stays too large")
    model = build(model_type)
    if not plain_logits(model, list(range(VOCAB - 24, VOCAB)), SOURCE).isfinite().all():
        raise ValueError("its own logits are not finite")
    return model


def examine(model_type):
    """Return an outcome and a detail."""
    try:
        try:
            model = shrink(model_type)
        except Exception:
            if "kv_lora_rank" not in vars(transformers.CONFIG_MAPPING[model_type]):
                raise
            model = build(model_type, num_key_value_heads=4)
    except Exception as error:
        return "not shrunk", str(error)
    try:
        with warnings.catch_warnings(record=True, action="always", category=UnspoolWarning) as caught:
            backend = load(model)
    except InputError as error:
        return "refused", str(error)
    try:
        prompt = SOURCE if backend.encoder_decoder else None
        check_backend(
            backend, prompt=prompt, reference=lambda tokens: plain_logits(model, tokens, SOURCE), tolerance=1e-3
        )
        if backend.encoder_decoder:
            check_backend(backend, tolerance=1e-3)
    except AssertionError as error:
        return "WRONG", str(error)
    return backend.method, " ".join(str(each.message) for each in caught if each.category is UnspoolWarning)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    known = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = collections.Counter()
    for model_type in parser.parse_args().model_types or sorted(known):
        outcome, detail = examine(model_type)
        outcomes[outcome] += 1
        print(f"{model_type:28}{outcome:20}{' '.join(detail.split())[:300]}", flush=True)
    print(dict(outcomes))
    sys.exit("WRONG" in outcomes)


if __name__ == "__main__":
    main()
