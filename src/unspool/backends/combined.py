"""Several models as one back end: ensembles, contrastive decoding, proxy tuning."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.backends.adapters.arrays import to_float32
from unspool.backends.openmp import dismiss_idle_workers
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed, check_fields
from unspool.errors import InputError, UnspoolError, as_unspool_error
from unspool.text.tokenizer import same_vocabulary

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

_STRICTEST_FIRST: tuple[Cuts, ...] = ("fixed", "after_prompt", "anywhere")


def combine(engines: Sequence["Engine"], mix: Callable[..., Any]) -> Backend:
    """A back end whose logits are `mix(first, second, ...)` of the engines' own, each a NumPy array [vocab_size].

    A `mix` with one parameter gets them as a list. The first engine gives the tokenizer, end tokens and defaults, and
    is the one that `steer` and `hidden_states` apply to. All engines stay usable, and must stay open.
    """
    if not isinstance(engines, list | tuple) or not engines or not all(hasattr(e, "borrow_backend") for e in engines):
        raise InputError("combine takes a list of engines, as unspool.load returns them")
    if not callable(mix):
        raise InputError(f"mix must be callable with a row of logits from each engine, not a {type(mix).__name__}")
    first = engines[0]
    for number, engine in enumerate(engines):
        if first.tokenizer and engine.tokenizer:
            is_alike = same_vocabulary(first.tokenizer, engine.tokenizer)  # They may pad it to different sizes.
        else:
            is_alike = engine.info.vocab_size == first.info.vocab_size
        if not is_alike:
            raise InputError(f"engine {number} has another vocabulary than engine 0, so their logits cannot be mixed")
        if engine.backend.encoder_decoder != first.backend.encoder_decoder:
            raise InputError("an encoder-decoder model cannot be combined with a decoder-only one")
    return CombinedBackend(list(engines), mix)


@dataclass
class _States:
    members: list[Any]

    @property
    def length(self) -> int:
        return int(self.members[0].length)


class CombinedBackend(Backend):
    """Each model's own loop stands still while it is used here, since a back end serves one thread at a time."""

    name = "combined"

    def __init__(self, engines: list["Engine"], mix: Callable[..., Any]) -> None:
        self._engines, self._mix = engines, mix
        self._takes_list = len(engines) > 1 and _takes_one(mix)
        self._backends = backends = [engine.backend for engine in engines]
        self._used = 0
        first = backends[0]
        self.vocab_size = min(backend.vocab_size for backend in backends)
        self.input_vocab_size = min(backend.input_vocab_size or backend.vocab_size for backend in backends)
        for name in "context_length", "source_length", "trimmable_length", "step_tokens":
            limits = [limit for backend in backends if (limit := getattr(backend, name)) is not None]
            setattr(self, name, min(limits, default=None))
        self.same_bits = all(backend.same_bits for backend in backends)
        self.speculates = all(backend.speculates for backend in backends)
        self.batches_by_length = any(backend.batches_by_length for backend in backends)
        self.traces_tokens = any(backend.traces_tokens for backend in backends)
        self.draft_bytes = sum(backend.draft_bytes for backend in backends)
        self.encoder_decoder = first.encoder_decoder
        self.block_count, self.hidden_size = first.block_count, first.hidden_size
        self.default_tokenizer = engines[0].tokenizer
        self.config = {"bos_token_id": first.config.get("bos_token_id")}
        self.generation_config = {**first.generation_config, "eos_token_id": list(engines[0].info.eos_tokens)}

    @contextmanager
    def _borrowed(self, number: int) -> Iterator[Backend]:
        """The engine's own states count in its `used_bytes` too, so only the change is ours."""
        if self._engines[number].closed:
            raise UnspoolError(f"engine {number} of the combined ones was closed")
        with self._engines[number].borrow_backend() as backend:
            before = backend.used_bytes()
            try:
                yield backend
            finally:
                self._used += backend.used_bytes() - before

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        prompts, contexts = zip(*(backend.prepare(prompt, context) for backend in self._backends), strict=True)
        if any(other != prompts[0] for other in prompts):
            raise InputError("the combined models begin their outputs with different tokens")
        return prompts[0], {"members": contexts} if any(contexts) else None

    def _contexts(self, context: Context | None) -> Sequence[Context | None]:
        return context["members"] if context else [None] * len(self._backends)

    def cuts(self, context: Context | None) -> Cuts:
        cuts = (backend.cuts(own) for backend, own in zip(self._backends, self._contexts(context), strict=True))
        return min(cuts, key=_STRICTEST_FIRST.index)

    def supports_field(self, name: str) -> bool:
        return name in ("layers", "steer") and self._backends[0].supports_field(name)

    def weights_version(self) -> Hashable | None:
        versions = []
        for number in range(len(self._engines)):
            with self._borrowed(number) as backend:
                versions.append(backend.weights_version())
        return None if None in versions else tuple(versions)

    def open(self, context: Context | None) -> _States:
        return self._make(lambda backend, number: backend.open(self._contexts(context)[number]))

    def fork(self, state: _States, length: int) -> _States:
        """Models restore different positions, so all go back to one that each of them can restore."""
        child = self._make(lambda backend, number: backend.fork(state.members[number], length))
        lengths = {member.length for member in child.members}
        if len(lengths) == 1:
            return child
        self.close(child)
        return self.fork(state, min(lengths))

    def _make(self, make: Callable[[Backend, int], Any]) -> _States:
        state = _States([])
        try:
            for number in range(len(self._engines)):
                with self._borrowed(number) as backend:
                    state.members.append(make(backend, number))
        except BaseException:
            self.close(state)
            raise
        return state

    def close(self, state: _States) -> None:
        for number, member in enumerate(state.members):
            with suppress(UnspoolError), self._borrowed(number) as backend:  # A closed engine has freed it.
                backend.close(member)

    def forward(self, feeds: Sequence[Feed]) -> list[Array]:
        check_fields(self, feeds)
        for feed in feeds:
            feed.trace[:] = [{} for _ in range(feed.rows)]
        outputs = []
        for number in range(len(self._engines)):
            fields: dict[str, Any] = {"layers": (), "steer": None} if number else {}
            own = [replace(feed, state=feed.state.members[number], trace=[], **fields) for feed in feeds]
            with self._borrowed(number) as backend:
                outputs.append([to_float32(logits)[:, : self.vocab_size] for logits in backend.forward(own)])
            for feed, member in zip(feeds, own, strict=True):
                feed.recomputed |= member.recomputed
                for row, entry in enumerate(member.trace):
                    feed.trace[row] = entry | feed.trace[row]
        self.step_tokens = min(backend.step_tokens for backend in self._backends)  # It may shrink with depth.
        self.traces_tokens = any(backend.traces_tokens for backend in self._backends)
        mixed = ([self._mixed(rows) for rows in zip(*logits, strict=True)] for logits in zip(*outputs, strict=True))
        return [np.array(rows, np.float32).reshape(-1, self.vocab_size) for rows in mixed]

    def _mixed(self, rows: Sequence[Array]) -> Array:
        """`mix` gets one position at a time, so that it cannot depend on the batch."""
        try:
            logits = to_float32(self._mix(list(rows)) if self._takes_list else self._mix(*rows))
        except Exception as error:
            raise as_unspool_error(error, "mix") from error
        if logits.shape != (self.vocab_size,):
            raise InputError(f"mix must return logits of shape [{self.vocab_size}], not {list(logits.shape)}")
        return logits

    def rest(self) -> None:
        dismiss_idle_workers()

    def used_bytes(self) -> int:
        return self._used

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return sum(backend.bytes_needed(length, shared) for backend in self._backends)


def _takes_one(mix: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(mix).parameters.values()
    except ValueError:  # Compiled code may have no signature.
        return False
    return [each.kind < each.VAR_POSITIONAL for each in parameters if each.default is each.empty] == [True]
