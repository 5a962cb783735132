"""Record what llama.cpp gives for tiny files, so that the tests need no llama.cpp.

    python -m tests.checkpoint.record_llama_cpp [FILE.gguf ...]

Each file is a tiny F32 model from llama.cpp's converter. Only its layout is kept, and it is filled with seeded values.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np

from tests.backends.native.checkpoints import log_softmax, random_tokens
from tests.support.gguf_files import SMALLEST, TEXTS, llama, seeded_tensors, vocabulary, write_gguf
from unspool.text.gguf_vocabulary import PRE_TOKENIZERS

RECORD = Path(__file__).parents[1] / "fixtures" / "llama_cpp.json"
PROMPT = random_tokens(60)
TOKENIZERS = [("llama", "default"), ("gemma4", "gemma4"), *(("gpt2", name) for name in PRE_TOKENIZERS)]


def checksums(encode):
    return [zlib.crc32(repr(encode(text)).encode()) % 10_000 for text in TEXTS]


def sample(logits):
    return log_softmax(logits)[-1, :8]


def layout_of(path):
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items()}
    prefixes = ("general.architecture", "tokenizer.", metadata["general.architecture"] + ".")
    return {
        "metadata": {key: value for key, value in metadata.items() if key.startswith(prefixes)},
        "tensors": {tensor.name: tensor.shape[::-1].tolist() for tensor in reader.tensors},
        "settings": {tensor.name: tensor.data.tolist() for tensor in reader.tensors if tensor.name.startswith("rope_")},
    }


def main():
    from llama_cpp import Llama

    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        for model, pre in TOKENIZERS:
            write_gguf(path, llama(SMALLEST)[0] | vocabulary(model, pre), {})
            peer = Llama(str(path), vocab_only=True, verbose=False)
            record[f"tokens {model} {pre}"] = checksums(lambda text, of=peer: of.tokenize(text.encode(), special=True))
        for source in map(Path, sys.argv[1:]):
            layout = layout_of(source)
            write_gguf(path, layout["metadata"], seeded_tensors(layout))
            peer = Llama(str(path), n_ctx=128, logits_all=True, type_k=0, type_v=0, n_threads_batch=1, verbose=False)
            peer.eval(PROMPT)
            layout["logprobs"] = sample(np.array(peer.scores[: len(PROMPT)])).round(4).tolist()
            record[f"model {source.stem}"] = layout
    lines = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in sorted(record.items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
