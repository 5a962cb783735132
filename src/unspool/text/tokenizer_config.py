"""What the files beside a tokenizer.json change in it, as transformers applies them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unspool.checkpoint import read_json

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "\u2581"
# The classes that build their steps from `add_prefix_space`. The generic ones follow tokenizer.json alone.
_BYTE_LEVEL_CLASSES = ("GPT2", "GPTNeoX", "CodeGen", "Qwen", "Bart", "Roberta", "Whisper")
_SENTENCEPIECE_CLASSES = ("Llama", "CodeLlama")
_NO_PREFIX: dict[str, dict[str, object]] = {
    "ByteLevel": {"add_prefix_space": False},
    "Metaspace": {"prepend_scheme": "never"},
}


def read_config(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older checkpoints keep in two more files."""
    config, older = read_json(folder / "tokenizer_config.json"), read_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:
        return older | config
    added = {token: {"content": text} for text, token in read_json(folder / "added_tokens.json").items()}
    return config | older | {"added_tokens": added}


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`eos_token` and any other key like it, such as `eot_token`. Chat templates get them as variables."""
    extra = config.get("extra_special_tokens")
    entries = {name: entry for name, entry in config.items() if name.endswith("_token")}
    entries |= extra if isinstance(extra, dict) else {}
    return {name: _text(entry) for name, entry in entries.items() if entry and not isinstance(entry, int)}


def configure(core: Any, config: Mapping[str, Any]) -> tuple[Any, bool]:
    """A tokenizer of the `tokenizers` library as the config wants it, and whether that is not how it came."""
    respaced = _with_prefix_space(core, config)
    core = respaced or core
    tokens = list(_missing_tokens(core, config))
    core.add_tokens(tokens)
    return core, bool(respaced or tokens)


def _text(entry: Any) -> str:
    return str(entry["content"] if isinstance(entry, dict) else entry)


def _missing_tokens(core: Any, config: Mapping[str, Any]) -> Iterator[Any]:
    """New tokens take the next ids, so those that have an id come first and in its order."""
    from tokenizers import AddedToken

    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    named = list(named_tokens(config).values())
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    special = named + [_text(entry) for entry in extra] if isinstance(extra, list) else named

    listed = config.get("added_tokens_decoder") or {}
    older = {token: entry for token, entry in config.get("added_tokens", {}).items() if _text(entry) not in known}
    for _, entry in sorted((listed or older).items(), key=lambda pair: int(pair[0])):
        flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
        token = AddedToken(entry["content"], **({"special": entry["content"] in special} | flags))
        if repr(token) != repr(known.get(token.content)):
            token.special = token.special or token.content in named
            known[token.content] = token
            yield token
    for text in dict.fromkeys(special):
        if text not in known:
            yield AddedToken(text, special=True)


def _with_prefix_space(core: Any, config: Mapping[str, Any]) -> Any:
    """A copy that obeys `add_prefix_space`, or None if the tokenizer does so already or its class has no such key."""
    wanted, kind = config.get("add_prefix_space"), str(config.get("tokenizer_class"))
    if not isinstance(wanted, bool) or not kind.startswith(_BYTE_LEVEL_CLASSES + _SENTENCEPIECE_CLASSES):
        return None
    first = core.encode("a", add_special_tokens=False).tokens[:1]
    if not first or first[0].startswith(("Ġ", _SPACE)) == wanted:
        return None

    spec = json.loads(core.to_str())
    normalizers, splitters, decoders = (_steps(spec, part) for part in ("normalizer", "pre_tokenizer", "decoder"))
    is_byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    if is_byte_level != kind.startswith(_BYTE_LEVEL_CLASSES):  # Many checkpoints name the wrong class.
        return None
    normalizers = [step for step in normalizers if step["type"] != "Prepend"]
    decoders = [step for step in decoders if step["type"] != "Strip"]
    for step in splitters:
        step.update(_NO_PREFIX.get(step["type"], {}))
    if wanted:
        mark = " " if is_byte_level else _SPACE
        scheme = "always" if is_byte_level or config.get("legacy") else "first"
        splitters.insert(0, {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme, "split": False})
        decoders += [] if is_byte_level else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    if not is_byte_level:
        spec["decoder"] = {"type": "Sequence", "decoders": decoders}
    return type(core).from_str(json.dumps(spec))


def _steps(spec: Mapping[str, Any], part: str) -> list[dict[str, Any]]:
    """A part of tokenizer.json is nothing, one step or a sequence of them."""
    step = spec.get(part)
    return [] if step is None else step.get(part.replace("_", "") + "s", [step])
