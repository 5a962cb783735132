"""A GGUF model, in one file or split: its metadata, its end tokens, and where its tensors lie."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from unspool.checkpoint.cache import CacheEntry, file_stamp
from unspool.checkpoint.ollama import respell
from unspool.checkpoint.tensors import TensorInfo, damaged
from unspool.errors import InputError

PART = re.compile(r"-(\d{5})-of-((?!00000)\d{5})\.gguf$")
TOKENIZER = "tokenizer.ggml."
CONTROL, USER_DEFINED = 3, 4
"""Two of the values in `token_type`."""

_VOCABULARY = tuple(TOKENIZER + key for key in ("tokens", "token_type", "scores", "merges"))
# A file has room for three end tokens, and converters often fill in one, so the others are known only by name.
_END_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>"),
    "<｜end▁of▁sentence｜>",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}


def part_names(name: str) -> list[str]:
    """The names of all the parts, given any of them."""
    match = PART.search(name)
    if match is None:
        return [name]
    return [f"{name[: match.start()]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


class GgufFile:
    """Later starts read a cache entry instead of the header, whose vocabulary is slow to walk."""

    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in part_names(path.name)]
        self.path = self.paths[0]
        if missing := [part for part in self.paths if not part.is_file()]:
            raise InputError(f"{path} is one of {len(self.paths)} parts, but {missing[0].name} is not beside it")
        self._stamp = tuple((part.name, *file_stamp(part)) for part in self.paths)
        summary = json.loads(self.remembered("summary", self._summarise))
        self.metadata: dict[str, Any] = summary["metadata"]
        """All but the vocabulary's long arrays."""
        self.end_tokens: list[int] = summary["end_tokens"]
        self.tensors = {
            name: TensorInfo(name, self.paths[part], kind, tuple(shape), offset, size)
            for name, (part, kind, shape, offset, size) in summary["tensors"].items()
        }

    def remembered(self, topic: str, derive: Callable[[], str]) -> str:
        """What `derive` gives for this file, from the cache if it is there."""
        return CacheEntry(f"GGUF {topic}", self.path.resolve(), self._stamp).get(derive)

    def take_vocabulary(self) -> dict[str, list[Any]]:
        """The tokens, token_type, scores and merges that the file has. They are large, so they are not kept."""
        metadata = self._first_header.metadata
        del self._first_header
        return _vocabulary(self.path, metadata)

    def generation_config(self) -> dict[str, Any]:
        """The file's end tokens and advice on sampling, as transformers spells them."""
        config = {name: self.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        config["do_sample"] = bool(config["temperature"])
        config["suppress_tokens"] = self.metadata.get(f"{TOKENIZER}suppress_tokens")
        config |= {"eos_token_id": self.end_tokens, "bos_token_id": self.metadata.get(f"{TOKENIZER}bos_token_id")}
        return {key: value for key, value in config.items() if value is not None}

    @cached_property
    def _first_header(self) -> Any:
        from unspool.checkpoint.gguf_header import read_header

        return read_header(self.path)

    def _summarise(self) -> str:
        from unspool.checkpoint.gguf_header import read_header

        metadata = self._first_header.metadata
        tensors: dict[str, tuple[Any, ...]] = {}
        if (count := metadata.get("split.count") or 1) != len(self.paths):
            raise InputError(
                f"{self.path} says that the model has {count} parts; give them their names back, "
                "which end like -00001-of-00003.gguf, and keep them in one folder"
            )
        for part, path in enumerate(self.paths):
            header = read_header(path) if part else self._first_header
            if header.metadata.get("split.no", 0) != part or tensors.keys() & header.tensors.keys():
                raise damaged(path, f"it is not part {part + 1} of this model")
            tensors |= {name: (part, *entry) for name, entry in header.tensors.items()}
        if (count := metadata.get("split.tensors.count") or len(tensors)) != len(tensors):
            raise damaged(self.path, f"its parts have {len(tensors)} tensors instead of {count}")
        small = {key: value for key, value in metadata.items() if key not in _VOCABULARY}
        small, tensors = respell(small, tensors)
        end_tokens = _end_tokens(metadata, _vocabulary(self.path, metadata))
        return json.dumps({"metadata": small, "end_tokens": end_tokens, "tensors": tensors})


def _vocabulary(path: Path, metadata: Mapping[str, Any]) -> dict[str, list[Any]]:
    arrays = {key.removeprefix(TOKENIZER): metadata[key] for key in _VOCABULARY if key in metadata}
    for name, values in arrays.items():
        kind = str if name in ("tokens", "merges") else int | float
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values[:1]):
            raise damaged(path, f"{TOKENIZER}{name} is not an array of the right type")
        if name != "merges" and len(values) != len(arrays.get("tokens", ())):
            raise damaged(path, f"{TOKENIZER}{name} does not have one value for each token")
    if types := arrays.get("token_type"):  # Converters may take an end token for a word; llama.cpp goes by its name.
        pairs = zip(arrays["tokens"], types, strict=True)
        arrays["token_type"] = [CONTROL if text in _END_TOKENS else kind for text, kind in pairs]
    return arrays


def _end_tokens(metadata: Mapping[str, Any], vocabulary: Mapping[str, list[Any]]) -> list[int]:
    listed = [metadata.get(f"{TOKENIZER}{kind}_token_id") for kind in ("eos", "eot", "eom")]
    if isinstance(more := metadata.get(f"{TOKENIZER}eos_token_ids"), list):  # Only Ollama writes these.
        listed += more
    named = {text: token for token, text in enumerate(vocabulary.get("tokens", ())) if text in _END_TOKENS}
    tokens = [token for token in (*listed, *named.values()) if type(token) is int]
    if "<|return|>" in named:  # In gpt-oss's format, <|end|> closes a thought, and the answer follows.
        tokens = [token for token in tokens if token != named.get("<|end|>")]
    return list(dict.fromkeys(tokens))
