"""Write tiny checkpoints that have a prediction head or an assistant, and run their heads."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.backends.native.checkpoints import random_tensors, write
from tests.backends.native.configs import FULL, GEMMA4, SLIDING
from unspool.backends import native
from unspool.backends.native.families import read_assistant, read_model, read_shipped_head
from unspool.backends.native.sources import wanted_tensors
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint


def head_tensors(head, spread=0.3):
    """Those that the family asks for. The comparisons with transformers check that it has these and no others."""
    generator, tensors = np.random.RandomState(1), {}
    for name, wanted in wanted_tensors(head.own_tensors()).items():
        is_gain = wanted.is_vector and not name.endswith("bias")
        stored = f"model.{name}" if name.startswith(("layers.", "norm.")) else name
        tensors[stored] = generator.normal(is_gain - wanted.offset, spread, wanted.shape).astype(np.float32)
    return tensors


def tensors_with_head(config, spread=0.3):
    return random_tensors(config, spread) | head_tensors(read_shipped_head(config), spread)


def write_with_head(folder, config):
    return write(folder, config, tensors_with_head(config))


def assistant_config(target=GEMMA4, **changes):
    shared = ("vocab_size", "head_dim", "global_head_dim", "sliding_window", "num_key_value_heads")
    text = {key: target[key] for key in (*shared, "attention_k_eq_v", "num_global_key_value_heads") if key in target}
    text |= {"model_type": target["model_type"], "hidden_size": 40, "intermediate_size": 50, "num_attention_heads": 4}
    text |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "num_kv_shared_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = {"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"]}
    if target["model_type"] == "gemma4_unified_text":
        config = {"model_type": "gemma4_unified_assistant", "architectures": ["Gemma4UnifiedAssistantForCausalLM"]}
    return config | {"backbone_hidden_size": target["hidden_size"], "text_config": text | changes}


def write_assistant(folder, target=GEMMA4, config=None, more_tensors=None):
    config = config or assistant_config(target)
    tensors = head_tensors(read_assistant(config, read_model(target)))
    tensors["model.embed_tokens.weight"] = tensors.pop("lm_head.weight")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | (more_tensors or {}), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_pair(root, config):
    """A model's folder, and its assistant's if that is the kind of head that it has."""
    if config["model_type"].startswith("gemma4"):
        return write(root / "model", config), write_assistant(root / "assistant", config)
    return write_with_head(root / "model", config), None


def load_pair(folder, assistant=None, precision="exact", threads=1):
    head = True if assistant is None else open_checkpoint(assistant)
    return native.load(open_checkpoint(folder), precision, threads, head=head)


def drafted_logits(backend, state, tokens):
    """The head's row for each of these tokens, which follow those in the state."""
    head = backend.prediction_head
    return head.forward([Feed(head.fork(state, state.length), tokens, len(tokens))])[0]


def drafted_after(backend, text, length):
    """The head's rows for the rest of a text whose first tokens the model computes afresh."""
    state = backend.open(None)
    backend.forward([Feed(state, text[:length])])
    return drafted_logits(backend, state, text[length:])
