"""Read a frozen back end's hidden states and logits in host memory, and recognise it again later."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.backends.protocol import Backend, Feed
from unspool.errors import InputError
from unspool.workspace.bank import Floats

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

_PROBE_TEXT = (
    "The ferry left the harbour at dawn, and by noon the passengers could see the northern islands. "
    "Why does ice float on water? It is less dense: about 0.92 grams per cubic centimetre."
)
_ROUNDING = {"exact": 0.02, "int6": 0.15, "int4": 0.35, "file": 0.35}
_USUAL_ROUNDING = 0.1
"""How far each precision may move a model's states and head, so that a larger difference means other weights.

int8 moves them by up to 5%, and each CPU rounds in its own way. int4 moves them by up to a quarter.
"""
_HEAD_ROWS, _HEAD_COLUMNS = 8, 256


def to_host(values: Any) -> Floats:
    return np.asarray(values if isinstance(values, np.ndarray) else values.detach().cpu().numpy(), np.float32)


def hidden_states(backend: Backend, tokens: Sequence[int]) -> Any:
    """The hidden states of a fresh sequence, [len(tokens), hidden], in the back end's own kind of array."""
    state = backend.open(None)
    try:
        return backend.hidden([Feed(state, tokens, rows=0, prompt_length=len(tokens))])[0]
    finally:
        backend.close(state)


def linear_head(backend: Backend, tokens: Sequence[int]) -> Floats:
    """The head's matrix, times the slope of whatever follows it: some models scale or cap their logits."""
    weights = np.require(backend.head_weights(), np.float32, ["C", "W"])
    own = hidden_states(backend, tokens)
    hidden = to_host(own)
    step = np.random.default_rng(0).normal(0, 0.25 * hidden.std(), hidden.shape).astype(np.float32)
    moved = to_host(backend.head(backend.row_ops.adopt(hidden + step, own))) - to_host(backend.head(own))
    expected = step @ weights.T
    finite = np.isfinite(moved)
    slope = float(np.vdot(moved[finite], expected[finite])) / max(float(np.square(expected[finite]).sum()), 1e-30)
    return weights if abs(slope - 1) < 0.02 else weights * np.float32(slope)


@dataclass(frozen=True)
class Identity:
    """A backbone's name, and how it answers a few tokens.

    Names and file hashes change with a copy or a precision and miss a model tuned in memory; behaviour does neither.
    """

    name: str
    precision: str | None
    vocab_size: int
    tokens: list[int]
    hidden: Floats
    logits: Floats

    def check(self, engine: "Engine") -> None:
        """Refuse any other backbone."""
        with engine.borrow_backend() as backend:
            reason = self._difference(backend)
        if reason is not None:
            known = self.name if self.precision in (None, backend.precision) else f"{self.name} at {self.precision}"
            raise InputError(f"the workspace was trained for {known}, and this is another model: {reason}")

    def _difference(self, backend: Backend) -> str | None:
        if backend.encoder_decoder:
            return "it has an encoder"
        if backend.vocab_size != self.vocab_size:
            return f"it has {backend.vocab_size} tokens, not {self.vocab_size}"
        own = hidden_states(backend, self.tokens)
        if own.shape[1] != self.hidden.shape[1]:
            return f"its hidden states have width {own.shape[1]}, not {self.hidden.shape[1]}"
        limit = max(_ROUNDING.get(str(precision), _USUAL_ROUNDING) for precision in (self.precision, backend.precision))
        distances = {
            "hidden states differ": _distance(to_host(own), self.hidden),
            "head differs": _distance(_head_sample(backend, self.hidden, own), self.logits),
        }
        for what, distance in distances.items():
            if not distance <= limit:  # It may be NaN.
                return f"its {what} by {distance:.0%}, and rounding explains at most {limit:.0%}"
        return None


def identify(engine: "Engine", name: str | None) -> Identity:
    with engine.borrow_backend() as backend:
        if backend.encoder_decoder:
            raise InputError("a workspace is trained on plain text, so it needs a decoder-only model")
        tokens = [(7919 * place + 1) % backend.vocab_size for place in range(32)]
        if engine.tokenizer is not None and engine.tokenizer.to_json() is not None:
            tokens = engine.tokenizer.encode(_PROBE_TEXT, framed=True)[:64]
        tokens = tokens[: backend.context_length]
        own = hidden_states(backend, tokens)
        logits = _head_sample(backend, to_host(own), own)
    name = name or backend.config.get("_name_or_path") or f"a {backend.config.get('model_type', backend.name)} model"
    return Identity(name, backend.precision, backend.vocab_size, tokens, to_host(own), logits)


def _head_sample(backend: Backend, hidden: Floats, like: Any) -> Floats:
    """[tokens, positions]: some logits of states without their constant part, so that each token's row shows."""
    logits = to_host(backend.head(backend.row_ops.adopt((hidden - np.median(hidden, 0))[-_HEAD_ROWS:], like)))
    return np.ascontiguousarray(logits[:, :: -(-backend.vocab_size // _HEAD_COLUMNS)].T)


def _distance(rows: Floats, known: Floats) -> float:
    """The typical error of a row against what varies between rows, since a few huge constants swamp the norm."""
    spread = np.median(np.linalg.norm(known - np.median(known, 0), axis=1))
    return float(np.median(np.linalg.norm(rows - known, axis=1))) / max(float(spread), 1e-30)


def head_sample_size(vocab_size: int, positions: int) -> tuple[int, int]:
    return len(range(0, vocab_size, -(-vocab_size // _HEAD_COLUMNS))), min(positions, _HEAD_ROWS)
