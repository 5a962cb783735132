"""Write tiny GGUF files with the `gguf` package."""

import zlib

import gguf
import numpy as np
from tokenizers import pre_tokenizers

from tests.backends.native.checkpoints import random_tensors

TOKENIZER = "tokenizer.ggml."
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXTS = [
    "It's 12345.678 o'clock; I'LL go, we've WON'T don't'll HelloWorld parseHTTPResponse ÉcoleÉtéça",
    "def f(x):\n\tif x <= 10_000:  # a/b\r\n        return {'k': [x**2, `y`]}\n\n\n/usr/bin//\n/ $a+b=^~|c",
    "日本語のテキスト、カタカナ。中文123字，한국어 ไทย हिन्दी العربية ١٢٣٤ Привет ½² e\u0301",
    "🦉🚀 👩\u200d👩\u200d👧 ✅!! a  b   c    \n  \n d\u00a0\u00a0e\u3000f \t\t g" + " " * 19,
    "<|im_start|>user\n Hi <tool_call> a<|im_end|> \n<|im_start|><|im_end|>x<|im_",
    " a",
    "",
]
SMALLEST = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 700,
}
ADDED = {"<|endoftext|>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<tool_call>": 4}
"""With their values in `token_type`."""


def write_gguf(path, metadata, tensors, **settings):
    """A tensor is an array, or its blocks and their type. `settings` may split the file."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **settings)
    for key, value in metadata.items():
        if key == "general.architecture" or value is None:
            continue
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama(config, weights=None):
    """The metadata and the tensors of a Llama checkpoint, which has no tokenizer."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    tensors = {}
    for name, values in (weights or random_tensors(config)).items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours.
            values = np.stack(np.split(values.reshape(-1, 2 * half, values.shape[1]), 2, axis=1), axis=2)
            values = values.reshape(-1, values.shape[-1])
        tensors[names.get_name(name, (".weight",))] = values
    return metadata, tensors


def vocabulary(model="gpt2", pre="smollm", longest=3):
    """Its tokens are all the short runs in TEXTS, across words too, so a text that is split elsewhere gets others."""
    if model == "gpt2":
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        texts = [piece for text in TEXTS for piece, _ in as_bytes.pre_tokenize_str(text)]
        types = ADDED | dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()), 1)
    else:
        texts = [text.replace(" ", "▁") for text in TEXTS if "🦉" not in text] + ["▁" * 8]
        types = ADDED | {f"<0x{byte:02X}>": 6 for byte in range(256)} | dict.fromkeys("".join(texts), 1)
    runs = {text[at : at + size] for text in texts for size in range(2, longest + 1) for at in range(len(text) - size)}
    runs = sorted(runs, key=lambda run: (len(run), zlib.crc32(run.encode())))
    types |= dict.fromkeys(runs, 1)
    values = {"model": model, "tokens": list(types), "token_type": list(types.values())}
    values |= {"bos_token_id": 1, "eos_token_id": 0}
    if model == "llama":
        values["scores"] = [-float(token) for token in range(len(types))]
    else:
        values |= {"pre": pre, "merges": [f"{run[:-1]} {run[-1]}" for run in runs]}
    return {TOKENIZER + key: value for key, value in values.items()} | {"tokenizer.chat_template": TEMPLATE}


def tiny_model(path, changes=None, tensors=None, model="gpt2", **settings):
    """A file with a tokenizer. A change to None takes a key or a tensor away."""
    words = vocabulary(model, longest=2)
    metadata, usual = llama(SMALLEST | {"vocab_size": len(words[f"{TOKENIZER}tokens"])})
    tensors = {name: tensor for name, tensor in (usual | (tensors or {})).items() if tensor is not None}
    return write_gguf(path, metadata | words | (changes or {}), tensors, **settings)


def seeded_tensors(layout):
    """Random values for a list of names and shapes. A tensor that is really a setting is listed with its values."""
    tensors = {}
    for name, shape in layout["tensors"].items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)
        if name in layout["settings"]:
            tensors[name] = np.array(layout["settings"][name], np.float32)
        elif name.endswith("ssm_a"):
            tensors[name] = -np.exp(noise / 2)
        elif "norm" in name or "scale" in name:
            tensors[name] = 1 + noise / 4
        else:
            tensors[name] = noise / np.float32(shape[-1] ** 0.5 if len(shape) > 1 and shape[-1] > 1 else 3)
    return tensors
