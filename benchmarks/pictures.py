"""SmolVLM on pictures: log-probabilities against transformers, and the time to the first token for an invoice.

Usage: python -m benchmarks.pictures quality, or speed --work FOLDER, which keeps the GGUF files.
"""

import argparse
import base64
import io
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

import unspool
from benchmarks.invoice import invoice
from benchmarks.peers.llama_server import UNCACHED, converted, llama_server, post
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table
from unspool.checkpoint import locate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this picture, with any numbers in it."}


def chat(image: Image.Image) -> list[dict]:
    image.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, QUESTION]}]


def quality(others: list[str]) -> None:
    """Every log-probability of the vocabulary, after the prompt and after each of 15 tokens of transformers' answer."""
    import torch
    import transformers
    from sklearn.datasets import load_sample_image

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    engines = {precision: unspool.load(MODEL, precision=precision) for precision in ("exact", "int8")}
    engines |= {other: unspool.load(other) for other in others}
    rows = []
    for name, image in {"invoice": invoice(), "photograph": Image.fromarray(load_sample_image("china.jpg"))}.items():
        messages = [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=16, output_logits=True, return_dict_in_generate=True)
        expected = torch.cat(output.logits).double().log_softmax(-1).numpy()
        answer = output.sequences[0, -len(expected) :].tolist()
        for label, engine in engines.items():
            seen = []
            keep = [lambda tokens, logits, seen=seen, answer=answer: _forced(seen, logits, answer)]
            engine.generate(messages, max_tokens=len(answer), logits_processors=keep, speculate=0)
            ours = torch.tensor(np.array(seen)).double().log_softmax(-1).numpy()
            divergence = (np.exp(expected) * (expected - ours)).sum(1).mean()
            same = engine.encode(messages) == inputs["input_ids"][0].tolist()
            rows.append([name, label, same, f"{np.abs(ours - expected).max():.1e}", f"{divergence:.1e}"])
    print(table(["Picture", "Precision", "Same prompt", "Largest difference", "Mean KL"], rows))


def _forced(seen: list[np.ndarray], logits: np.ndarray, answer: list[int]) -> np.ndarray:
    seen.append(np.array(logits))
    logits[answer[len(seen) - 1]] += 1000
    return logits


def speed(work: Path, repeats: int, only: list[str]) -> None:
    """Each call gets an invoice that none has seen, so no cache helps."""
    folder, seeds, tokens = locate(MODEL, None, weights=True), count(), {}
    work.mkdir(parents=True, exist_ok=True)

    def ours(**settings: str):
        engine = stack.enter_context(unspool.load(MODEL, **settings))
        engine.encode(chat(invoice()))  # This loads the tower or the processor.
        return lambda messages: engine.generate(messages, max_tokens=1).stats.prompt_tokens

    def llama_cpp(kind: str, attention: str):
        model = converted(folder, work / "SmolVLM-q8_0.gguf", "q8_0")
        projector = converted(folder, work / f"mmproj-SmolVLM-{kind}.gguf", kind, "--mmproj")
        flags = ["--model", model, "--mmproj", projector, "--flash-attn", attention, "--parallel", 1]
        port = stack.enter_context(llama_server(*UNCACHED, *flags))

        def prompt_tokens(messages: list[dict]) -> int:
            answer = post(port, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
            return answer["usage"]["prompt_tokens"]

        return prompt_tokens

    def first_token(name: str) -> float:
        messages = chat(invoice(next(seeds)))
        return seconds(lambda: tokens.update({name: callers[name](messages)}))

    with ExitStack() as stack:
        makers = {"torch float32": partial(ours, backend="torch")}
        for kind in ("q8_0", "f16"):
            makers |= {f"llama.cpp {kind}, flash {flash}": partial(llama_cpp, kind, flash) for flash in ("on", "off")}
        callers = {"unspool int8": ours()}
        callers |= {name: make() for name, make in makers.items() if any(word in name for word in only)}
        times = alternate({name: partial(first_token, name) for name in callers}, repeats, warmups=0, pause=0.2)
    rows = [[name, tokens[name], each, paired_ratio(each, times["unspool int8"])] for name, each in times.items()]
    print(table(["", "Prompt tokens", "Seconds", "Over ours"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("--work", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""], help="words in the names of the peers to run")
    parser.add_argument("--also", nargs="*", default=[], help="for quality: GGUF files of the same model")
    arguments = parser.parse_args()
    print(hardware())
    if arguments.measure == "quality":
        quality(arguments.also)
    else:
        speed(arguments.work, arguments.repeats, arguments.only)


if __name__ == "__main__":
    main()
