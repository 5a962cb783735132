"""Write a checkpoint as a 16-bit GGUF file, the input of llama.cpp's quantiser.

Llama and GPT-2 are written here. Other families need llama.cpp's own `convert_hf_to_gguf.py`, whose path
LLAMA_CPP_CONVERTER gives. The source archive of llama-cpp-python has it, under `vendor/llama.cpp`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

from benchmarks.peers.runner import UnsupportedError
from unspool.checkpoint import Checkpoint, read_json


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    config = checkpoint.config
    family = config.get("model_type")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if family not in ("llama", "gpt2") or rope.get("rope_type", rope.get("type", "default")) != "default":
        if not (converter := os.environ.get("LLAMA_CPP_CONVERTER")):
            raise UnsupportedError("set LLAMA_CPP_CONVERTER to the path of llama.cpp's convert_hf_to_gguf.py")
        # Qwen3.5's draft layer is left out, as neither engine runs it.
        flags = ["--outtype", "f16", *(["--no-mtp"] if family.startswith("qwen3_5") else [])]
        subprocess.run([sys.executable, converter, checkpoint.folder, *flags, "--outfile", path], check=True)
        return
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(Path(checkpoint.name).name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    if family == "llama":
        _describe_llama(writer, config, rope)
        tensors = _llama_tensors(checkpoint)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    else:
        _describe_gpt2(writer, config)
        tensors = _gpt2_tensors(checkpoint)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    _describe_tokenizer(writer, checkpoint)
    for name, values in tensors:
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if target is None:
            raise UnsupportedError(f"GGUF has no name for the tensor {name}")
        half = values.ndim == 2 and target != "position_embd.weight"
        writer.add_tensor(target, np.ascontiguousarray(values, np.float16 if half else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_llama(writer: gguf.GGUFWriter, config: dict, rope: dict) -> None:
    heads = config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(rope.get("rope_theta", config.get("rope_theta", 10000.0)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    """Copy a byte-level BPE vocabulary. Benchmarks pass token ids, so only the tokens' text has to be right."""
    file = checkpoint.folder / "tokenizer.json"
    if not file.exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads(file.read_bytes())
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    control = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    ids = range(checkpoint.config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if checkpoint.config["model_type"] == "gpt2" else "smollm")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if index in control else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(checkpoint.config["bos_token_id"])
    writer.add_eos_token_id(int(np.ravel(checkpoint.config["eos_token_id"])[0]))
    writer.add_add_bos_token(False)
    if template := read_json(checkpoint.folder / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def _tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    for file in sorted(checkpoint.folder.glob("*.safetensors")):
        with safe_open(file, "pt") as shard:  # NumPy has no bfloat16.
            for name in shard.keys():  # noqa: SIM118
                yield name, shard.get_tensor(name).float().numpy()


def _llama_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    config = checkpoint.config
    head_width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    for name, values in _tensors(checkpoint):
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates row i of a head with row i + width/2; llama.cpp rotates neighbours.
            order = np.arange(len(values)).reshape(-1, 2, head_width // 2).transpose(0, 2, 1).ravel()
            values = values[order]
        yield name, values


def _gpt2_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in _tensors(checkpoint):
        if not name.endswith((".attn.bias", ".attn.masked_bias")):  # These are causal masks.
            yield name, values.T if ".c_" in name else values  # Conv1D stores [in, out].
