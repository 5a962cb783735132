"""What the loop asks of a model, and of the rows of logits that it returns.

The loop owns the tokens; a back end's state is only a cache of some prefix of them. One thread at a time calls the
methods that touch states. `prepare` runs on callers' threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool import _choose
from unspool.errors import InputError, UnspoolError

if TYPE_CHECKING:
    from unspool.backends.state_codec import StateCodec
    from unspool.text.tokenizer import Tokenizer

Array: TypeAlias = Any
"""A float32 NumPy array, or a tensor where the back end has `RowOps` of its own."""
Context: TypeAlias = Mapping[str, Any]
Cuts: TypeAlias = Literal["anywhere", "after_prompt", "fixed"]
LayerId: TypeAlias = int | Literal["head"]

HEAD_INPUT: Final = "head"
"""The hidden state that `Backend.head` takes. It is layer -1 unless the model transforms that state once more."""
OPTIONAL_FIELDS = ("embeddings", "positions", "spans", "layers", "steer")
"""The fields of a feed that only some back ends support."""
NOT_FINITE = -2
"""What `RowOps.draw` returns for a row that holds NaN or +inf."""
NOTHING_LEFT = -1
"""What `RowOps.draw` returns for a row that is all -inf."""


class State:
    """One sequence's cache. Any object with a `length`, the count of computed tokens, will do."""

    length: int = 0


@dataclass(slots=True)
class Feed:
    """A run of tokens for one state. No state appears twice in one call."""

    state: Any
    tokens: Sequence[int]
    rows: int = 1
    """How many trailing positions need logits; 0 for a chunk of the prompt."""
    vocab: NDArray[np.int32] | None = None
    """Ascending ids: the only logit columns wanted. Set only for a back end with `supports_vocab`."""
    tentative: int = 0
    """How many trailing tokens may be taken back by a `fork`."""
    prompt_length: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The request's own inputs to this step. They leave the state as it is, so they are no part of the cache's key."""
    trace: list[dict[str, Any]] = field(default_factory=list)
    """The back end may append one entry a row; it joins the `trace` of the token that the row predicts."""
    embeddings: Mapping[int, Array] | None = None
    """By index in `tokens`, vectors [embedding_size] that replace the embedding table's output, as `inputs_embeds`.

    Natively a vector may be several times as long. Its further parts are added to the outputs of the first blocks.
    """
    positions: Array | None = None
    """Integers [len(tokens)], or [3, len(tokens)] under M-RoPE, as `position_ids`. By default, the cache slots."""
    spans: Sequence[tuple[int, int]] = ()
    """Ranges (start, end) of `tokens`, in order, within which a token also attends to the later ones.

    A span's keys depend on all of it, so it must come in one feed, and a state must not be forked inside it.
    """
    layers: Sequence[LayerId] = ()
    """Which hidden states are wanted: indices of transformers' `hidden_states`, or `HEAD_INPUT`."""
    hidden_states: dict[LayerId, Array] = field(default_factory=dict)
    """`forward` puts an array [len(tokens), width] here for each of `layers`."""
    steer: Mapping[int, Array] | None = None
    """By the index of a decoder block, from 0, a vector [width] to add to that block's output."""
    steered: int = 0
    """How many trailing tokens `steer` applies to."""
    is_last: bool = False
    """Whether the sequence has asked for the last row that its budget allows."""
    recomputed: bool = False
    """`forward` sets it if it computed the state's earlier tokens again, so that they do not count as cached."""

    def optional_fields(self) -> list[str]:
        """The names of those that are set."""
        is_set = (self.embeddings, self.positions is not None, self.spans, self.layers, self.steer)
        return list(compress(OPTIONAL_FIELDS, is_set)) if any(is_set) else []


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class RowOps:
    """The operations that strategies need on a row of logits, here for rows in host memory.

    A back end whose logits live on a device overrides every method. Rows also need + - * with rows and floats.
    """

    def adopt(self, values: Any, like: Any) -> Any:
        """Return a private float32 copy of `values`, on the device of the row `like`."""
        return np.array(values, dtype=np.float32)

    def take(self, row: Any, columns: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """Read some columns into host memory."""
        values: NDArray[np.float32] = row[columns]
        return values

    def put(self, row: Any, columns: NDArray[np.integer[Any]], values: NDArray[np.float32] | float) -> None:
        row[columns] = values

    def keep(self, row: Any, bits: NDArray[np.uint32]) -> None:
        """Set to -inf every column whose bit is clear; column i is bit i % 32 of word i // 32."""
        _choose.keep(row, bits)

    def log_normaliser(self, row: Any) -> float:
        """log(sum(exp(row))); not finite where the row holds NaN or +inf, or is all -inf."""
        return _choose.log_normaliser(row)

    def top(self, row: Any, count: int) -> tuple[list[int], list[float]]:
        """The best columns above -inf and their values, best first, ties to the lowest column."""
        return _choose.top(row, count)

    def draw(self, row: Any, sampling: Sampling, key: int) -> int:
        """Choose a token, or return NOT_FINITE or NOTHING_LEFT.

        Temperature 0 takes the best. Otherwise top-k, top-p and min-p cut in that order, and the survivor with the
        largest `(logit - best) / temperature + noise(key, id)` wins, where, in 32-bit unsigned arithmetic,

            mix(h): h ^= h >> 16; h *= 0x85EBCA6B; h ^= h >> 13; h *= 0xC2B2AE35; h ^= h >> 16
            noise = -log(-log1p(-(mix(mix(id + low(key)) ^ high(key)) + 0.5) / 2**32))

        With noise by id, rounding seldom changes the token, and a draft model tends to draw the same one.
        """
        return _choose.draw(row, *sampling, key)


class Backend(ABC):
    """A next-token model. Set `vocab_size` and write `open`, `forward` and `fork`; the rest have defaults."""

    vocab_size: int
    """The width of a row of logits."""
    input_vocab_size: int | None = None
    """How many ids may be fed, where that is not `vocab_size`."""
    embedding_size: int | None = None
    """The width of a vector in `Feed.embeddings`."""
    context_length: int | None = None
    encoder_decoder: bool = False
    source_length: int | None = None
    """The longest source of an encoder-decoder model."""

    name: str = "custom"
    precision: str | None = None
    cache_precision: str | None = None
    """That of the keys and values."""
    instruction_set: str | None = None
    threads: int | None = None
    config: Mapping[str, Any] = {}
    generation_config: Mapping[str, Any] = {}
    """With `config`, in transformers' keys: the source of end tokens and of default options."""
    default_tokenizer: "Tokenizer | None" = None
    """What `load` uses if it is given none."""

    supports_vocab: bool = False
    """Whether `forward` honours `Feed.vocab`."""
    same_bits: bool = False
    """Whether logits are bit for bit independent of the batch and of how the tokens were cut."""
    speculates: bool = False
    """Whether a few more tokens in a feed cost much less than a call each, and can be taken back."""
    batches_by_length: bool = False
    """Whether only sequences of one length share a call, so that those that arrive together must start together."""
    resumes_prompts: bool = False
    """Whether a state from the prefix cache can take the rest of a prompt even under the cuts "after_prompt"."""
    traces_tokens: bool = False
    """Whether even a forced token is worth a row, for what `forward` puts into `Feed.trace`."""
    draft_bytes: int = 0
    """What a tentative token holds beyond `bytes_needed`, so that it can be taken back."""
    step_tokens: int = 512
    """How many tokens the loop puts into one `forward`, where it may cut them."""
    trimmable_length: int | None = None
    """The longest state that forks at any position, if there is a limit.

    For a request that may grow past it, the prefix cache keeps forks from where later requests may branch off.
    """
    row_ops: RowOps = RowOps()
    prediction_head: "Backend | None" = None
    """Drafts for this model. Its `fork` takes one of the model's states, and its `forward` guesses on from there."""

    @cached_property
    def block_count(self) -> int | None:
        """How many decoder blocks `Feed.steer` and `Feed.layers` can name, if that is known."""
        return self._size("num_hidden_layers", "n_layer")

    @cached_property
    def hidden_size(self) -> int | None:
        """The width of a block's output."""
        return self._size("hidden_size", "n_embd") or self.embedding_size

    def _size(self, *keys: str) -> int | None:
        config = self.config.get("text_config") or self.config
        return next((config[key] for key in keys if isinstance(config.get(key), int)), None)

    @abstractmethod
    def open(self, context: Context | None) -> Any:
        """Return an empty state."""

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        """Advance each feed's state by its tokens, and return its logits, [rows, vocab_size or len(vocab)].

        The loop never writes to the arrays and may keep them, so later calls must not reuse their memory. After an
        exception it closes every state of the call and tries each request alone.
        """

    @abstractmethod
    def fork(self, state: Any, length: int) -> Any:
        """Return an independent state, with the same context, at the latest restorable position not past `length`.

        The loop feeds any gap again. A fork at `state.length` should be whole, and one at 0 is a fresh state.
        """

    def supports_field(self, name: str) -> bool:
        """Whether `forward` honours this one of a feed's `OPTIONAL_FIELDS`. `check_fields` refuses the others."""
        return False

    def close(self, state: Any) -> None:  # noqa: B027
        """Free a state."""

    def rest(self) -> None:  # noqa: B027
        """The loop has run out of work: let go of threads that would hold up other code."""

    def shutdown(self) -> None:  # noqa: B027
        """Free threads and memory when the last engine on this back end closes."""

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        """Check a request and return the decoder's tokens and the context to `open`.

        An encoder-decoder model moves the prompt into the context and returns its start tokens. The prefix cache
        keys on the content of what this returns.
        """
        return prompt, context

    def cuts(self, context: Context | None) -> Cuts:
        """Say where the input may be cut, also on replay. The prefix cache needs "anywhere", or `resumes_prompts`.

        "after_prompt": the prompt comes whole in the first feed. "fixed": likewise, and then one token a feed.
        """
        return "anywhere"

    def weights_version(self) -> Hashable | None:
        """A value that changes with the parameters, which empties the prefix cache; None keeps that cache off."""
        return 0

    def state_codec(self) -> "StateCodec | None":
        """How states are saved, for `cache_dir`. None if they cannot be."""
        return None

    def used_bytes(self) -> int:
        """The memory that all open states hold now, shared parts counted once."""
        return 0

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        """The most that a state of `length` tokens holds beyond what it shares with one forked at `shared`."""
        return 0

    def bytes_to_feed(self, feed: Feed) -> int:
        """The most that a feed adds to `used_bytes`."""
        return self.bytes_needed(feed.state.length + len(feed.tokens), feed.state.length)

    def relative_reads(self, tokens: int) -> float:
        """The weights that a call with this many tokens reads, over those for one. With experts it is more than 1."""
        return 1.0

    def hidden(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        """Like `forward`, but return the head's input for every token fed, [len(tokens), width].

        Only a back end that does not support `Feed.layers` needs to write this.
        """
        if not self.supports_field("layers"):
            raise UnspoolError(f"the {self.name} back end does not expose this model's hidden states")
        steps = [replace(feed, rows=0, layers=(*feed.layers, HEAD_INPUT)) for feed in feeds]
        self.forward(steps)
        return [feed.hidden_states[HEAD_INPUT] for feed in steps]

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        """Turn hidden states [rows, width] into the very logits that `forward` gives."""
        raise UnspoolError(f"the {self.name} back end does not expose its head")

    def head_weights(self) -> NDArray[np.float32]:
        """The head's matrix, [vocab_size, width], for training against it."""
        raise UnspoolError(f"the {self.name} back end does not expose its head")


def check_fields(backend: Backend, feeds: Sequence[Feed]) -> None:
    """Refuse a feed that sets an optional field which the back end's `forward` would ignore."""
    for feed in feeds:
        for name in feed.optional_fields():
            if not backend.supports_field(name):
                raise InputError(f"the {backend.name} back end cannot take a feed's {name} for this model")
