"""Write tiny packed models and this machine's logits for self_test.cpp, and print each case's path.

Usage: python -m tests.backends.native.export_cases FOLDER
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.backends.native.checkpoints import CACHES, INSTRUCTION_SETS, PRECISIONS, packed_with_head, write
from tests.backends.native.configs import FAMILIES, LLAMA
from tests.backends.native.test_blocks import SCALES, random_blocks
from unspool import _native
from unspool.backends.native.encoders.bert import Bert
from unspool.backends.native.encoders.qwen3_vl import Qwen3Vl
from unspool.backends.native.families import read_model
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.model import describe
from unspool.backends.native.packing.store import CACHE, packed_weights
from unspool.backends.native.sources import wanted_tensors
from unspool.backends.native.sources.encoders import EncoderSafetensors
from unspool.backends.native.sources.safetensors import Safetensors
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint

# Between them they have every operation. One passes the end of attention's first segment.
TOKENS = {
    "qwen3": 270,
    "gpt2": 40,
    "gemma4_text": 40,
    "gpt_oss": 40,
    "qwen3_5_moe_text": 40,
    "lfm2": 40,
    "nemotron_h": 40,
}


def words(value):
    if isinstance(value, dict):
        return " ".join([f"record {len(value)}", *(f"{key} {words(item)}" for key, item in value.items())])
    if isinstance(value, list | tuple):
        return " ".join([f"list {len(value)}", *map(words, value)])
    return f"text {value}" if isinstance(value, str) else f"number {float(value)!r}"


def as_bfloat16(path):
    """NumPy has no such type, so its bits are saved as integers, under a header that is then corrected."""
    save_file(
        {name: (values.view(np.uint32) >> 16).astype(np.uint16) for name, values in load_file(path).items()}, path
    )
    saved = path.read_bytes()
    end = 8 + int.from_bytes(saved[:8], "little")
    header = saved[8:end].replace(b'"U16"', b'"BF16"')
    path.write_bytes(len(header).to_bytes(8, "little") + header + saved[end:])


def save(case, spec, data, tensors, count):
    data.tofile(f"{case}.weights")
    Path(f"{case}.txt").write_text(f"{words(spec)} {words(tensors)}")
    tokens = [index * index % spec["vocab"] for index in range(count)]
    for suffix, name in [("tuned", INSTRUCTION_SETS[0]), ("portable", "portable")]:
        model = _native.Model(spec, data, tensors, name, _native.Pool(1))
        model.forward([Feed(model.open(), tokens, count)])[0].tofile(f"{case}.{suffix}")
    print(case)


def pattern(rows, width):
    return ((np.arange(rows * width) ** 2 % 19 - 9) / 8).astype(np.float32).reshape(rows, width)


def save_encoder(case, encoder, sample, precision):
    """As `encode` in self_test.cpp."""
    generator = np.random.RandomState(0)
    values = {name: generator.normal(0, 0.3, each.shape) for name, each in wanted_tensors(encoder).items()}
    folder = write(case, {"model_type": "encoder"}, values)
    data, tensors = packed_weights(open_checkpoint(folder), EncoderSafetensors(folder), encoder, precision, 1, sample)
    spec, tensors = describe(encoder), tensors | {CACHE: (0, 0, CACHES[precision])}
    data.tofile(f"{case}.weights")
    Path(f"{case}.txt").write_text(f"{words(spec)} {words(tensors)}")
    rope = encoder.layers[0].op.rope
    for suffix, name in [("tuned", INSTRUCTION_SETS[0]), ("portable", "portable")]:
        compiled, rows = _native.Encoder(spec, data, tensors, name, _native.Pool(1)), pattern(275, encoder.width)
        compiled.add_rows(0, np.arange(275, dtype=np.int32) % encoder.tables[0].rows, rows)
        compiled.run(rows, [5, 270], 0, len(encoder.layers), rope and pattern(275, 2 * len(rope.frequencies)))
        projected = [compiled.project(n, pattern(3, each.inputs)) for n, each in enumerate(encoder.projections)]
        np.concatenate([rows, *projected], axis=None).tofile(f"{case}.{suffix}")
    print(case)


def export(root):
    assert len(INSTRUCTION_SETS) > 1, "the host needs a tuned instruction set to compare with"
    root.mkdir(parents=True, exist_ok=True)
    os.environ["UNSPOOL_CACHE"] = str(root / "cache")
    for family, count in TOKENS.items():
        folder, model = write(root / family, FAMILIES[family]), read_model(FAMILIES[family])
        if family == "lfm2":
            as_bfloat16(folder / "model.safetensors")  # Which `exact` has kernels of its own for.
        for precision in PRECISIONS:
            data, tensors = packed_weights(open_checkpoint(folder), Safetensors(folder), model, precision, 1)
            save(
                root / f"{family}-{precision}",
                describe(model),
                data,
                tensors | {CACHE: (0, 0, CACHES[precision])},
                count,
            )
    bert = Bert(LLAMA | {"model_type": "bert", "num_key_value_heads": 6})
    vision = {"depth": 2, "hidden_size": 40, "intermediate_size": 70, "num_heads": 2, "patch_size": 2}
    tower = Qwen3Vl(Config({"vision_config": vision | {"num_position_embeddings": 25}}), Config({}), 72)
    for precision in ("exact", "int8"):
        save_encoder(root / f"bert-{precision}", bert.encoder, partial(bert.sample, ([], [])), precision)
        save_encoder(root / f"tower-{precision}", tower.encoder, tower.sample, precision)
    for block_type in SCALES:
        head = _native.pack_blocks(block_type, random_blocks(block_type, 40, 256))
        save(root / block_type, *packed_with_head(root / "head", (40, 256), block_type, head), 12)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
