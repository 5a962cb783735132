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
from typing import Any

import numpy as np

import unspool
from benchmarks.peers.llama_server import UNCACHED, converted, llama_server, post
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table, usable_cores
from unspool.checkpoint import locate

Embed = Callable[[list[str]], np.ndarray]
ONNX = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
"""Where a model's ONNX file is published."""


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


def fused_graph(model: str) -> Any:
    """The graph that ONNX Runtime's optimiser makes of a BERT, for a model without a published ONNX file."""
    from onnx import TensorProto, helper, numpy_helper
    from safetensors.numpy import load_file

    folder = locate(model, None, weights=True)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    nodes, constants, epsilon = [], [], config["layer_norm_eps"]

    def node(kind: str, *inputs: str | np.ndarray, outputs: int = 1, **attributes: Any) -> list[str]:
        names = [each if isinstance(each, str) else f"{len(nodes)}.{n}" for n, each in enumerate(inputs)]
        constants.extend(numpy_helper.from_array(a, n) for a, n in zip(inputs, names, strict=True) if a is not n)
        results = [f"output {len(nodes)}.{n}" for n in range(outputs)]
        nodes.append(
            helper.make_node(
                kind, names, results, domain="" if kind in ("MatMul", "Cast") else "com.microsoft", **attributes
            )
        )
        return results

    def pair(name: str) -> tuple[np.ndarray, np.ndarray]:
        return weights[f"{name}.weight"].T, weights[f"{name}.bias"]

    def add_and_norm(name: str, inner: str, residual: str) -> str:
        (matrix, bias), norm = pair(f"{name}.dense"), pair(f"{name}.LayerNorm")
        return node("SkipLayerNormalization", *node("MatMul", inner, matrix), residual, *norm, bias, epsilon=epsilon)[0]

    tables = [weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")]
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    ids, types, mask = (node("Cast", name, to=TensorProto.INT32)[0] for name in inputs)
    states, lengths = node(
        "EmbedLayerNormalization", ids, types, *tables, *pair("embeddings.LayerNorm"), mask, outputs=2, epsilon=epsilon
    )
    for name in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        parts = zip(*(pair(f"{name}.attention.self.{role}") for role in ("query", "key", "value")), strict=True)
        (attended,) = node(
            "Attention", states, *map(np.hstack, parts), lengths, num_heads=config["num_attention_heads"]
        )
        states = add_and_norm(f"{name}.attention.output", attended, states)
        matrix, bias = pair(f"{name}.intermediate.dense")
        states = add_and_norm(f"{name}.output", *node("BiasGelu", *node("MatMul", states, matrix), bias), states)
    given = [helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "tokens"]) for name in inputs]
    graph = helper.make_graph(
        nodes, model, given, [helper.make_tensor_value_info(states, TensorProto.FLOAT, None)], constants
    )
    return helper.make_model(
        graph, ir_version=9, opset_imports=[helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    )


def onnx_files(model: str, work: Path) -> dict[str, Path]:
    """The graph with ONNX Runtime's fusions for BERT, and that with 8-bit weights of either sign."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    files = {name: work / f"{name}.onnx" for name in ("float32", "int8", "uint8")}
    if not files["uint8"].exists():
        if model in ONNX:
            optimize_model(hf_hub_download(ONNX[model], "onnx/model.onnx"), "bert").save_model_to_file(
                str(files["float32"])
            )
        else:
            files["float32"].write_bytes(fused_graph(model).SerializeToString())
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
        file = converted(folder, work / f"{kind}.gguf", kind)
        port = servers.enter_context(llama_server("--model", file, *UNCACHED, *flags))
        return lambda texts: np.array(
            [each["embedding"] for each in post(port, "/v1/embeddings", {"input": tokenize(texts)})["data"]]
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
