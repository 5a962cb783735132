"""Write tiny checkpoints without torch, with weights large enough that a missing feature shows."""

import json
import os
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from unspool import _native
from unspool.backends import native
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint

INSTRUCTION_SETS = _native.instruction_sets()
PRECISIONS = ["exact", "int8", "int4"]

# No size is a multiple of a panel or a group.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 203, "n_embd": 75, "n_head": 5, "n_layer": 2, "n_positions": 700}
WINDOWED = LLAMA | {
    "model_type": "qwen3",
    "head_dim": 80,
    "use_sliding_window": True,
    "sliding_window": 37,
    "max_window_layers": 1,
}


def tensor_shapes(config):
    family, vocab = config["model_type"], config["vocab_size"]
    if family == "gpt2":
        width = config["n_embd"]
        inner = config.get("n_inner") or 4 * width
        shapes = {"wte.weight": (vocab, width), "wpe.weight": (config["n_positions"], width)}
        modules = {"ln_f": (width,)}
        for layer in range(config["n_layer"]):
            block = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width)}
            block |= {"attn.c_proj": (width, width), "mlp.c_fc": (width, inner), "mlp.c_proj": (inner, width)}
            modules |= {f"h.{layer}.{name}": shape for name, shape in block.items()}
        for name, shape in modules.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        shapes = {f"transformer.{name}": shape for name, shape in shapes.items()}
    else:
        width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        size = config.get("head_dim", width // heads)
        queries, keys = heads * size, config["num_key_value_heads"] * size
        qkv_bias = family == "qwen2" or config.get("attention_bias")
        block = {
            "input_layernorm": ((width,), False),
            "post_attention_layernorm": ((width,), False),
            "self_attn.q_proj": ((queries, width), qkv_bias),
            "self_attn.k_proj": ((keys, width), qkv_bias),
            "self_attn.v_proj": ((keys, width), qkv_bias),
            "self_attn.o_proj": ((width, queries), config.get("attention_bias")),
            "mlp.gate_proj": ((inner, width), config.get("mlp_bias")),
            "mlp.up_proj": ((inner, width), config.get("mlp_bias")),
            "mlp.down_proj": ((width, inner), config.get("mlp_bias")),
        }
        if family == "qwen3":
            block |= {"self_attn.q_norm": ((size,), False), "self_attn.k_norm": ((size,), False)}
        shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
        for layer in range(config["num_hidden_layers"]):
            for name, (shape, biased) in block.items():
                shapes[f"model.layers.{layer}.{name}.weight"] = shape
                if biased:
                    shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    if not config.get("tie_word_embeddings", family == "gpt2"):
        shapes["lm_head.weight"] = (vocab, width)
    return shapes


def random_tensors(config, spread=0.3, seed=0):
    generator = np.random.RandomState(seed)  # Its stream never changes.
    return {
        name: (generator.normal(0, spread, shape) + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)
        for name, shape in tensor_shapes(config).items()
    }


def write(folder, config=LLAMA, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or random_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def load(source, precision="exact", threads=1, instruction_set=INSTRUCTION_SETS[0]):
    with mock.patch.dict(os.environ, UNSPOOL_ISA=instruction_set):
        return native.load(open_checkpoint(source), precision, threads)


def random_tokens(count, seed=0, vocab=203):
    return np.random.RandomState(seed).randint(vocab, size=count).tolist()


def all_logits(backend, tokens):
    return backend.forward([Feed(backend.open(None), tokens, len(tokens))])[0]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_kl(reference, logits):
    expected = log_softmax(reference)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(-1).mean()
