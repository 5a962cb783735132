"""unspool and llama.cpp on the same GGUF files.

tokens   Count the texts that the two split differently, with each file's vocabulary under each pre-tokenizer.
quality  Mean KL divergence of each engine from the file's own dequantised weights, which precision="exact" runs.
start    Seconds from launching a script to its first token, once the file has been loaded before.
"""

import argparse
import random
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf

from benchmarks.peers.fresh_process import run_fresh
from benchmarks.peers.llama_cpp_runner import LlamaCpp, LlamaCppPython
from benchmarks.peers.unspool_runner import Unspool
from benchmarks.peers.worker import Worker
from benchmarks.quality import DEFAULT_WINDOWS, WINDOW, compare_with_reference, save_reference
from benchmarks.timing import alternate, paired_ratio, table, usable_cores
from unspool.checkpoint.gguf_header import read_header
from unspool.text.gguf_vocabulary import PRE_TOKENIZERS
from unspool.text.tokenizer import load_tokenizer

AS_STORED = "GGUF"
PIECES = [
    *["the", "Hello", "HTTPServer", "it's", "I'LL", "naïve", "Écoute", "e\u0301", "straße", "Привет", "Ελλάδα", "_"],
    *["日本語", "テキスト", "中文字符", "，", "。", "한국어", "ภาษาไทย", "हिन्दी", "العربية", "١٢٣", "½", "²"],
    *[
        "🦉",
        "👩\u200d👧",
        "✅",
        "❤\ufe0f",
        "7",
        "42",
        "1234567",
        "3.14",
        "def f(x):",
        "->",
        "{}",
        "//",
        "/",
        "`",
        "$",
        "'",
    ],
    *[" "] * 12,
    *["  ", "    ", " " * 23, "\t", "\n", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", ".", "!?", "<", "|", '"', "\\"],
]


def differing_texts(path: Path, count: int) -> int:
    import llama_cpp

    ours, theirs = load_tokenizer(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    chance = random.Random(0)
    pieces = PIECES + sorted(ours.control_tokens | ours.tags)[:6]
    texts = ["".join(chance.choices(pieces, k=chance.randint(1, 24))) for _ in range(count)]
    texts.append(Path(argparse.__file__).read_text("utf-8")[:20_000])
    encode = partial(ours.encode, control=True, framed=True)
    return sum(encode(text) != theirs.tokenize(text.encode(), special=True) for text in texts)


def relabelled(path: Path, pre_tokenizer: str, target: Path) -> Path:
    """A file's vocabulary alone, under another pre-tokenizer."""
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_pre(pre_tokenizer)
    for key, value in read_header(path).metadata.items():
        if key.endswith("_token_id"):
            writer.add_uint32(key, value)
        elif key.startswith("tokenizer.ggml.") and not key.endswith(".pre"):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return target


def tokens(path: Path, arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    row: dict[str, object] = {"Texts": arguments.texts + 1, "Differ": differing_texts(path, arguments.texts)}
    if arguments.relabel:
        files = ((name, relabelled(path, name, scratch / "vocabulary.gguf")) for name in PRE_TOKENIZERS)
        counts = {name: differing_texts(file, arguments.texts) for name, file in files}
        row[f"Differ under {len(counts)} names"] = {name: count for name, count in counts.items() if count} or 0
    return row


def quality(path: Path, arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    ids = load_tokenizer(path).encode(arguments.text.read_text("utf-8-sig"))
    windows = [ids[start : start + WINDOW] for start in range(0, arguments.windows * WINDOW, WINDOW)]

    def run(runner, precision, task):
        with closing(Worker(runner, path, precision, arguments.threads)) as worker:
            return worker.call(task, windows, scratch / "reference.npy")

    run(Unspool, "exact", save_reference)
    engines = {"unspool": Unspool, "llama.cpp": LlamaCpp}
    return {f"KL of {name}": run(runner, AS_STORED, compare_with_reference).kl for name, runner in engines.items()}


def start(path: Path, arguments: argparse.Namespace, scratch: Path) -> dict[str, object]:
    def first_token(runner):
        return run_fresh(Worker(runner, path, AS_STORED, arguments.threads), 1)[0]

    engines = {"unspool": Unspool, "llama-cpp-python": LlamaCppPython}
    times = alternate({name: partial(first_token, runner) for name, runner in engines.items()})
    return times | {"Ratio": paired_ratio(*times.values())}


def main() -> None:
    measures = {measure.__name__: measure for measure in (tokens, quality, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--texts", type=int, default=1000, help="how many random texts to split")
    parser.add_argument("--relabel", action="store_true", help="also try every pre-tokenizer on a byte-level file")
    parser.add_argument("--text", type=Path, help="the UTF-8 text on which quality is measured")
    parser.add_argument("--windows", type=int, default=DEFAULT_WINDOWS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    if arguments.measure == "quality" and arguments.text is None:
        parser.error("quality needs --text")
    with tempfile.TemporaryDirectory() as scratch:
        for path in arguments.files:
            row = {"File": path.name} | measures[arguments.measure](path, arguments, Path(scratch))
            lines = table(list(row), [row.values()])
            print(lines if path is arguments.files[0] else lines.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
