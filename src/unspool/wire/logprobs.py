"""Log-probabilities in the two shapes of OpenAI's API."""

from collections.abc import Mapping, Sequence
from typing import Any

from unspool.results import LOWEST_LOGPROB, Chunk, Result
from unspool.text import continues_character
from unspool.text.tokenizer import Tokenizer


def alternatives(news: Result | Chunk) -> Sequence[Mapping[int, float]]:
    return news.top_logprobs or [{}] * len(news.tokens)


def floored(logprob: float) -> float:
    return float(logprob) if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


class TokenNames:
    """Names tokens, also those that are part of a character or have no text."""

    def __init__(self, tokenizer: Tokenizer | None, *, as_ids: bool = False) -> None:
        self._as_ids = as_ids
        self._tokenizer = tokenizer
        self._known: dict[int, bytes] = {}
        self._special_ids = frozenset[int]() if tokenizer is None else tokenizer.special_ids

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            tokenizer = self._tokenizer
            is_padding = tokenizer is not None and tokenizer.vocab_size is not None and token >= tokenizer.vocab_size
            self._known[token] = b"" if tokenizer is None or is_padding else tokenizer.token_bytes(token)
        return self._known[token]

    def name(self, token: int) -> str:
        raw = b"" if self._as_ids else self.bytes_of(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def chat_entry(self, token: int, logprob: float, best: Mapping[int, float]) -> dict[str, Any]:
        return self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in best.items()]}

    def completion_entries(
        self, tokens: Sequence[int], logprobs: Sequence[float | None], best: Sequence[Mapping[int, float]]
    ) -> dict[str, list[Any]]:
        """All but `text_offset`. A token with no log-probability, the prompt's first, has null entries."""
        return {
            "tokens": [self.name(token) for token in tokens],
            "token_logprobs": [None if logprob is None else floored(logprob) for logprob in logprobs],
            "top_logprobs": [
                None if logprob is None else self._by_name({**top, token: logprob})
                for token, logprob, top in zip(tokens, logprobs, best, strict=True)
            ],
        }

    def offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """The character of `text` at which each token starts. A token that `text` lacks takes no room."""
        raw, position, characters, offsets = text.encode(), 0, 0, []
        for token in tokens:
            inside_character = position < len(raw) and continues_character(raw[position])
            offsets.append(characters - inside_character)
            piece = self.bytes_of(token)
            if position == 0 and not raw.startswith(piece):
                piece = piece.removeprefix(b" ")  # SentencePiece puts a space before the first word.
            if raw.startswith(piece, position) or token not in self._special_ids:
                characters += sum(not continues_character(byte) for byte in raw[position : position + len(piece)])
                position += len(piece)
        return offsets

    def offsets_from(self, start: int, tokens: Sequence[int]) -> tuple[list[int], int]:
        """Likewise for generated tokens that follow `start` characters, and the count after them."""
        offsets = []
        for token in tokens:
            piece = b"" if token in self._special_ids else self.bytes_of(token)
            offsets.append(max(start - (bool(piece) and continues_character(piece[0])), 0))
            start += sum(not continues_character(byte) for byte in piece)
        return offsets, start

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.name(token), "logprob": floored(logprob), "bytes": list(self.bytes_of(token))}

    def _by_name(self, best: Mapping[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in best.items():
            named.setdefault(self.name(token), floored(logprob))  # Of two ids with one spelling, the better stays.
        return named
