"""A tiny random chat model, and ways to run `unspool batch` on it."""

import functools
import json
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from unspool.cli import main

COMMAND = [sys.executable, "-c", "from unspool.cli import main; main()", "batch"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}<s>a"


def write_tiny_llama(folder, seed=0):
    """One token a byte, after <s> and </s>."""
    folder.mkdir(parents=True, exist_ok=True)
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(names[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"}))
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": len(names)}
    config |= {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    projections = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    shapes = {f"model.layers.0.{name}_proj": (64, 64) for name in projections}
    shapes |= {
        f"model.{name}": (64,) for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    }
    shapes |= {"model.embed_tokens": (len(names), 64), "lm_head": (len(names), 64)}
    random = np.random.default_rng(seed)
    tensors = {name: random.normal(len(shape) == 1, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file({f"{name}.weight": values for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def mixed_rows(count):
    """Greedy, sampled, beam and constrained rows, and one in a hundred that is wrong."""
    kinds = [{}, {"temperature": 1.0, "logprobs": 0}, {"top_p": 0.9, "seed": 7}, {}, {"temperature": 0.7}] * 20
    kinds[10], kinds[20], kinds[30] = {"beams": 2}, {"regex": "[0-9]{3}"}, {"top_p": 2}
    return [{"id": f"r{i}", "prompt": f"Row {i}", "max_tokens": 3 + i % 2, **kinds[i % 100]} for i in range(count)]


def batch(*arguments):
    """Run the command in this process, and return its exit status."""
    with pytest.raises(SystemExit) as exit:
        main(["batch", *map(str, arguments)])
    return exit.value.code


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_lines(process, path, count):
    while count_lines(path) < count:
        assert process.poll() is None, "the job ended too soon"
        time.sleep(0.01)


@functools.cache
def shared_model(base):
    return write_tiny_llama(base / "batch-model")


@functools.cache
def shared_large_job(base):
    """10,000 rows, and the bytes that one undisturbed local run writes for them. The Ray tests share both."""
    source = write_rows(base / "batch-in.jsonl", mixed_rows(10_000))
    assert batch(source, "-o", base / "batch-out.jsonl", "-m", shared_model(base)) == 0
    return source, (base / "batch-out.jsonl").read_bytes()
