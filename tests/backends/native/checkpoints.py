"""Write tiny checkpoints without torch, with weights large enough that a missing feature shows."""

import json
import os
from contextlib import closing
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from tests.backends.native.configs import LLAMA
from unspool import _native
from unspool.backends import native
from unspool.backends.native.families import read_model
from unspool.backends.native.model import Matrix, Vector, describe, walk
from unspool.backends.native.packing import store
from unspool.backends.native.packing.packer import Packer
from unspool.backends.native.packing.store import CACHE
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint

INSTRUCTION_SETS = _native.instruction_sets()
PRECISIONS = ["exact", "int8", "int6", "int4"]
CACHES = {"exact": "float32", "int8": "int8", "int6": "float16", "int4": "int8"}
"""A cache format for each precision, so that a sweep over precisions covers every format."""


def tensor_shapes(config):
    """Those that the family asks for. The comparison with transformers checks that it has these and no others."""
    model = read_model(config)
    prefix = "transformer." if config["model_type"] == "gpt2" else "model."
    shapes = {}
    for part in (part for node in walk(model) if isinstance(node, Matrix | Vector) for part in node.parts):
        shapes[prefix + part.name] = part.shape
        if part.bias:
            shapes[prefix + part.bias] = (*part.shape[:-2], part.shape[-1 if part.transposed else -2])
    head = shapes.pop(f"{prefix}lm_head.weight")
    return shapes if model.tied else shapes | {"lm_head.weight": head}


def centres(config):
    """The value about which each tensor is drawn, which makes every gain about 1."""
    vectors = (node for node in walk(read_model(config)) if isinstance(node, Vector) and len(node.parts[0].shape) == 1)
    gains = {node.name: 1 - node.offset for node in vectors if node.name.endswith(("weight", "scale", "scalar"))}
    return {name: gains.get(name.partition(".")[2], 0) for name in tensor_shapes(config)}


def random_tensors(config, spread=0.3, seed=0):
    generator = np.random.RandomState(seed)  # Its stream never changes.
    shapes = tensor_shapes(config)
    return {
        name: generator.normal(mean, spread, shapes[name]).astype(np.float32) for name, mean in centres(config).items()
    }


def write(folder, config=LLAMA, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or random_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def load(source, precision="exact", threads=1, instruction_set=INSTRUCTION_SETS[0], cache=None):
    """`cache` is a format for keys and values, in place of the one that packing chose."""

    def with_cache(*arguments, packed_weights=store.packed_weights):
        data, tensors = packed_weights(*arguments)
        return store.Packed(data, tensors | {CACHE: (0, 0, cache)} if cache else tensors)

    with (
        mock.patch.dict(os.environ, UNSPOOL_ISA=instruction_set),
        mock.patch.object(store, "packed_weights", with_cache),
    ):
        return native.load(open_checkpoint(source), precision, threads)


def packed_with_head(folder, shape, format, head):
    """A model's description, data and tensors, uncalibrated, whose head is the given packed matrix."""
    config = LLAMA | {"vocab_size": shape[0], "hidden_size": shape[1], "head_dim": 16}
    model = read_model(config)
    with closing(Packer("model", Safetensors(write(folder, config)), model, "int8", 1)) as packer:
        pieces = [piece for piece in packer._pieces("Packing", "int8") if piece[0] != model.head.matrix.name]
    return describe(model), *store._in_memory([*pieces, (model.head.matrix.name, format, head)])


def with_head(*arguments):
    """That model, compiled for each instruction set."""
    packed = packed_with_head(*arguments)
    return [_native.Model(*packed, name, _native.Pool(1)) for name in INSTRUCTION_SETS]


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
