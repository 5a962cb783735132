"""Cut a text file into windows of tokens."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from unspool.encoding import decode_text
from unspool.errors import InputError, whole_number

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

Text: TypeAlias = str | os.PathLike[str] | Sequence[int]
"""The path of a text file, or token ids."""


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    try:
        content = Path(path).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the text file {os.fspath(path)[:200]!r}: {reason}") from error
    text = decode_text(content, os.fspath(path), encoding)
    if "\0" in text:
        raise InputError(f"{os.fspath(path)} holds NUL characters, so it is not text, or needs --encoding")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_windows(
    engine: "Engine", text: Text, window: int, max_tokens: int | None, encoding: str | None = None
) -> list[list[int]]:
    """Each window is at most `window` tokens to feed, and one more as the last target. Every target appears once."""
    whole_number("window", window, 2)
    if max_tokens is not None:
        whole_number("max_tokens", max_tokens, 1)
    window = min(window, engine.backend.context_length or window)
    lead, tokens = _tokens(engine, text, encoding)
    tokens = tokens[:max_tokens]
    if tokens and not 0 <= min(tokens) <= max(tokens) < engine.backend.vocab_size:
        raise InputError(f"the text holds token ids outside the model's {engine.backend.vocab_size}")
    if lead:
        return [lead + tokens[start : start + window] for start in range(0, len(tokens), window)]
    return [tokens[start : start + window + 1] for start in range(0, len(tokens) - 1, window)]


def digest(windows: Sequence[list[int]]) -> str:
    return hashlib.sha256(json.dumps(windows).encode()).hexdigest()


def _tokens(engine: "Engine", text: Text, encoding: str | None) -> tuple[list[int], list[int]]:
    """The start token, for a model whose prompts have one, and the text's tokens."""
    if not isinstance(text, str | os.PathLike):
        ids = np.asarray(text)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("text must be the path of a text file, or a flat list of token ids")
        return [], ids.tolist()
    tokenizer = engine.tokenizer
    if tokenizer is None:
        raise InputError("this model has no tokenizer: give token ids instead of a text file")
    tokens = tokenizer.encode(read_text(text, encoding))
    first = tokenizer.decode(tokens[:1])
    lead = tokenizer.encode(first, framed=True)[:1]
    return (lead if lead == [tokenizer.bos_token] else []), tokens
