"""Embeddings of the passages and questions in quotes.jsonl: quality against sentence-transformers, and speed.

Usage: python -m benchmarks.embeddings quality|speed MODEL --work FOLDER. UNSPOOL_TEST_DATA names the data's folder.
`--work` keeps the peers' converted files and the reference vectors.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import unspool
from benchmarks.peers.llama_server import converted, llama_server
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool.checkpoint import locate

Embed = Callable[[list[str]], np.ndarray]
ONNX = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
"""Where a model's ONNX file is, if not in its own repository."""


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def read_texts(model: str) -> tuple[list[str], list[str], list[int]]:
    """The distinct passages, the questions, and each question's passage."""
    path = Path(os.environ["UNSPOOL_TEST_DATA"], "jobs", "quotes.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    passages = list(dict.fromkeys(row["text"] for row in rows))
    leads = ("passage: ", "query: ") if "e5" in model else ("", "")
    answers = [passages.index(row["text"]) for row in rows]
    return [leads[0] + text for text in passages], [leads[1] + row["question"] for row in rows], answers


def sentence_transformer(folder: Path) -> Callable[..., np.ndarray]:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode


def quality(engine: unspool.Engine, model: str, work: Path) -> None:
    passages, questions, answers = read_texts(model)
    texts, saved = passages + questions, work / "reference.npy"
    if not saved.exists():
        np.save(saved, sentence_transformer(locate(model, None, weights=True))(texts, batch_size=8))
    ours, theirs = engine.embed(texts, truncate="keep_start"), np.load(saved)
    alone = np.concatenate([engine.embed([text], truncate="keep_start") for text in texts[::25]])

    def recall(vectors: np.ndarray, best: int) -> str:
        scores = unit(vectors[len(passages) :]) @ unit(vectors[: len(passages)]).T
        return f"{100 * (np.argsort(-scores)[:, :best] == np.array(answers)[:, None]).any(1).mean():.1f}"

    cosines = (unit(ours) * unit(theirs)).sum(1)
    row = [
        f"{cosines.min():.5f}",
        f"{cosines.mean():.5f}",
        *(f"{recall(ours, n)}, {recall(theirs, n)}" for n in (1, 5)),
    ]
    header = ["Model", "Least cosine", "Mean", "Recall at 1: ours, theirs", "At 5", "Same bits alone"]
    print(f"{len(passages)} passages, {len(questions)} questions")
    print(table(header, [[model, *row, np.array_equal(alone, ours[::25])]]))


def onnx_files(model: str, work: Path) -> dict[str, Path]:
    """The published graph with ONNX Runtime's fusions for BERT, and that with 8-bit weights of either sign."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    files = {name: work / f"{name}.onnx" for name in ("float32", "int8", "uint8")}
    if not files["uint8"].exists():
        published = hf_hub_download(ONNX.get(model, model), "onnx/model.onnx")
        optimize_model(published, "bert").save_model_to_file(str(files["float32"]))
        settings = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
        quantise = partial(quantize_dynamic, files["float32"], op_types_to_quantize=["MatMul", "Attention"], **settings)
        quantise(files["int8"], weight_type=QuantType.QInt8, reduce_range=True)
        quantise(files["uint8"], weight_type=QuantType.QUInt8)
    return files


def onnx_runtime(file: Path, tokenize: Callable[[list[str]], list[list[int]]]) -> Embed:
    """Texts are sorted by length and batched up to 512 tokens, which wastes little on padding."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def embed(texts: list[str]) -> np.ndarray:
        tokens, vectors = tokenize(texts), {}
        order = sorted(range(len(texts)), key=lambda index: -len(tokens[index]))
        while order:
            longest = len(tokens[order[0]])
            batch, order = order[: max(1, 512 // longest)], order[max(1, 512 // longest) :]
            ids = np.array([tokens[index] + [0] * (longest - len(tokens[index])) for index in batch])
            mask = (np.arange(longest) < [[len(tokens[index])] for index in batch]).astype(np.int64)
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            vectors |= zip(batch, (mask[:, None].astype(np.float32) @ states)[:, 0], strict=True)
        return np.array([vectors[index] for index in range(len(texts))])

    return embed


def speed(engine: unspool.Engine, model: str, work: Path, repeats: int, only: list[str]) -> None:
    from tokenizers import Tokenizer

    folder = locate(model, None, weights=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(engine.info.context_length)
    passages, questions, _ = read_texts(model)
    reference = unit(np.load(work / "reference.npy"))

    def tokenize(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in tokenizer.encode_batch_fast(texts)]

    def llama_cpp(kind: str, attention: str) -> Embed:
        flags = ["--embeddings", "--parallel", 16, "--ctx-size", 8192, "-b", 512, "-ub", 512, "--flash-attn", attention]
        post = servers.enter_context(llama_server("--model", converted(folder, work / f"{kind}.gguf", kind), *flags))
        return lambda texts: np.array(
            [each["embedding"] for each in post("/v1/embeddings", {"input": tokenize(texts)})["data"]]
        )

    with ExitStack() as servers:
        makers = {
            f"ONNX Runtime {name}": partial(onnx_runtime, file, tokenize)
            for name, file in onnx_files(model, work).items()
        }
        for kind, attention in [("q8_0", "off"), ("q8_0", "on"), ("f16", "off")]:
            makers[f"llama.cpp {kind}, flash {attention}"] = partial(llama_cpp, kind, attention)
        for size in (4, 32):
            makers[f"sentence-transformers, batch {size}"] = lambda size=size: partial(
                sentence_transformer(folder), batch_size=size
            )
        embedders = {"unspool": partial(engine.embed, truncate="keep_start")}
        embedders |= {name: make() for name, make in makers.items() if any(word in name for word in only)}

        samples = {"passages": slice(0, len(passages), len(passages) // 32), "questions": slice(len(passages), None, 6)}
        for kind, chosen in samples.items():
            texts, cosines = (passages + questions)[chosen], {}

            def rate(
                name: str, texts: list[str] = texts, expected: np.ndarray = reference[chosen], cosines: dict = cosines
            ) -> float:
                vectors = []
                taken = seconds(lambda: vectors.append(embedders[name](texts)))
                cosines[name] = f"{(unit(vectors[0]) * expected).sum(1).min():.4f}"
                return len(texts) / taken

            rates = alternate({name: partial(rate, name) for name in embedders}, repeats, pause=0.1)
            rows = [[name, cosines[name], each, paired_ratio(rates["unspool"], each)] for name, each in rates.items()]
            print(table([f"{len(texts)} {kind}", "Least cosine", "Texts a second", "Ours over it"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"], help="speed needs quality's reference vectors")
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="words in the names of the peers to run")
    arguments = parser.parse_args()
    work = arguments.work / arguments.model.rpartition("/")[2]
    work.mkdir(parents=True, exist_ok=True)
    print(hardware())
    with unspool.load(arguments.model) as engine:
        if arguments.measure == "quality":
            quality(engine, arguments.model, work)
        else:
            speed(engine, arguments.model, work, arguments.repeats, arguments.only)


if __name__ == "__main__":
    main()
