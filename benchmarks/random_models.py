"""Random checkpoints with the shapes of models that cannot be downloaded everywhere. Their cost is the real ones'."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.peers import SMALL_MODEL
from benchmarks.peers.runner import built_once
from tests.backends.native.checkpoints import centres, tensor_shapes
from tests.backends.native.heads import head_tensors
from unspool.backends.native.families import read_shipped_head
from unspool.checkpoint import Checkpoint, cache_folder, locate, open_checkpoint

CONFIGS = {
    "random-llama-3.2-1b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
    "random-qwen3.5-0.8b": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "random-gemma-3-1b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262144,
        "max_position_embeddings": 32768,
    },
}
CONFIGS["random-qwen3.5-0.8b-with-head"] = CONFIGS["random-qwen3.5-0.8b"] | {"mtp_num_hidden_layers": 1}


def open_model(name: str) -> Checkpoint:
    """A Hub id, a folder, or one of CONFIGS, which is written into the user's cache when it is first asked for."""
    if name not in CONFIGS:
        return open_checkpoint(name)
    return open_checkpoint(built_once(cache_folder() / "benchmarks" / name, lambda path: _write(path, CONFIGS[name])))


def _write(folder: Path, config: dict) -> None:
    config = config | {"tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
    random = np.random.default_rng(0)
    values = (0.02 * random.standard_normal(1 << 16)).astype(np.float16)  # Drawing from a table is five times as fast.
    means = centres(config)
    tensors = {
        name: values[random.integers(0, 1 << 16, math.prod(shape), np.uint16)].reshape(shape) + means[name]
        for name, shape in tensor_shapes(config).items()
    }
    if "mtp_num_hidden_layers" in config:
        tensors |= head_tensors(read_shipped_head(config), spread=0.02)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    for path in locate(SMALL_MODEL, None, weights=False).glob("tokenizer*"):  # llama.cpp's converter needs one.
        shutil.copy(path, folder)
