"""What the loop asks of a model.

The loop owns the tokens; a back end's state is only a cache of some prefix of them. One thread at a time calls the
methods that touch states. `prepare` runs on callers' threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.backends.rows import RowOps
from unspool.errors import UnspoolError

Array: TypeAlias = Any
"""A float32 NumPy array, or a tensor where the back end has `RowOps` of its own."""
Context: TypeAlias = Mapping[str, Any]
Cuts: TypeAlias = Literal["anywhere", "after_prompt", "fixed"]


class State:
    """One sequence's cache. Any object with a `length`, the count of tokens absorbed, will do."""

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


class Backend(ABC):
    """A next-token model. Set `vocab_size` and write `open`, `forward` and `fork`; the rest have defaults."""

    vocab_size: int
    """The width of a row of logits."""
    input_vocab_size: int | None = None
    """How many ids may be fed, where that is not `vocab_size`."""
    context_length: int | None = None
    encoder_decoder: bool = False
    source_length: int | None = None
    """The longest source of an encoder-decoder model."""

    name: str = "custom"
    precision: str | None = None
    instruction_set: str | None = None
    threads: int | None = None
    config: Mapping[str, Any] = {}
    generation_config: Mapping[str, Any] = {}
    """With `config`, in transformers' keys: the source of end tokens and of default options."""

    supports_vocab: bool = False
    """Whether `forward` honours `Feed.vocab`."""
    same_bits: bool = False
    """Whether logits are bit for bit independent of the batch and of how the tokens were cut."""
    speculates: bool = False
    """Whether a few more tokens in a feed cost much less than a call each, and can be taken back."""
    step_tokens: int = 512
    """How many tokens the loop puts into one `forward`, where it may cut them."""
    trimmable_length: int | None = None
    """The longest state that forks at any position, if there is a limit.

    For a request that may grow past it, the prefix cache keeps forks from where later requests may branch off.
    """
    row_ops: RowOps = RowOps()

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
        """Say where the input may be cut, also on replay. Only "anywhere" uses the prefix cache.

        "after_prompt": the prompt comes whole in the first feed. "fixed": likewise, and then one token a feed.
        """
        return "anywhere"

    def weights_version(self) -> Hashable | None:
        """A value that changes with the parameters, which empties the prefix cache; None keeps that cache off."""
        return 0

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
        """Like `forward`, but return the head's input for every token fed, [len(tokens), width]."""
        raise UnspoolError(f"the {self.name} back end does not expose hidden states")

    def head(self, hidden: Array, vocab: NDArray[np.int32] | None = None) -> Array:
        """Turn hidden states [rows, width] into the very logits that `forward` gives."""
        raise UnspoolError(f"the {self.name} back end does not expose its head")

    def head_weights(self) -> NDArray[np.float32]:
        """The head's matrix, [vocab_size, width], for training against it."""
        raise UnspoolError(f"the {self.name} back end does not expose its head")
