"""Check an installed wheel with no download and no torch: write a tiny checkpoint, and decode from it."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

import unspool

LAYER = {f"self_attn.{name}_proj": (64, 64) for name in "qkvo"}
LAYER |= {f"mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
LAYER |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
SHAPES = {"model.embed_tokens": (50, 64), "model.norm": (64,), "lm_head": (50, 64)}
SHAPES |= {f"model.layers.0.{name}": shape for name, shape in LAYER.items()}
CONFIG = {"model_type": "llama", "vocab_size": 50, "hidden_size": 64, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    generator = np.random.default_rng(0)
    weights = {f"{name}.weight": generator.normal(0, 0.3, shape).astype(np.float32) for name, shape in SHAPES.items()}
    save_file(weights, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    letters = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    letters.decoder = decoders.Fuse()
    with unspool.load(folder, precision="exact") as exact, unspool.load(folder, tokenizer=letters) as quantised:
        result = exact.generate([1, 2, 3], max_tokens=8, logprobs=0, ignore_eos=True)
        np.testing.assert_allclose(quantised.score([1, 2, 3], [result.tokens])[0].logprobs, result.logprobs, atol=0.1)
        assert quantised.info.backend == "native" and "torch" not in sys.modules
        assert quantised.generate("a", constraint=unspool.Choice(["ab", "ba"])).value in ("ab", "ba")
        print(quantised.info)
