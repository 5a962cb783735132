"""Check a back end against the protocol by feeding it the same tokens in many ways."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unspool.backends.adapters.arrays import to_float32
from unspool.backends.protocol import OPTIONAL_FIELDS, Backend, Context, Feed
from unspool.errors import InputError

Logits: TypeAlias = NDArray[np.float32]
_FEWEST_STEPS = 6


def check_backend(
    backend: Backend,
    *,
    prompt: Sequence[int] | None = None,
    context: Context | None = None,
    reference: Callable[[list[int]], Any] | None = None,
    length: int = 24,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raise an AssertionError that names each fault found, a line each.

    The sequences are random and about `length` tokens long; give a `prompt` where the `context` needs a certain one.
    `reference(tokens)` gives the right logits for the next token. `tolerance` is the largest difference allowed, as a
    share of the largest logit: by default 1e-4, or 0 between the runs of a back end that claims `same_bits`.
    """
    if not isinstance(backend, Backend):
        raise InputError(f"check_backend needs a Backend, not a {type(backend).__name__}")
    if not isinstance(getattr(backend, "vocab_size", None), int) or backend.vocab_size < 1:
        raise AssertionError(f"the {backend.name} back end is faulty:\n- protocol: vocab_size must be a positive int")
    length = min(length, backend.context_length or length)
    if length < 8:
        raise InputError(f"check_backend needs sequences of at least 8 tokens, not {length}")
    cases = _cases(backend, prompt, context, length, seed)
    if (longest := max(len(case.tokens) for case in cases)) > (backend.context_length or longest):
        raise InputError(f"check_backend needs {longest} tokens with this prompt, more than the context_length")
    if faults := _Checker(backend, cases, reference, tolerance).faults():
        raise AssertionError("\n- ".join([f"the {backend.name} back end is faulty:", *faults]))


class _FaultError(Exception):
    pass


@dataclass
class _Case:
    context: Context | None
    tokens: list[int]
    prompt_length: int
    logits: Logits | None = None
    """After the prompt and after each later token, fed one at a time with no other state open."""

    def after(self, length: int, rows: int = 1) -> Logits:
        assert self.logits is not None
        end = length - self.prompt_length + 1
        return self.logits[end - rows : end]


def _cases(
    backend: Backend, prompt: Sequence[int] | None, context: Context | None, length: int, seed: int
) -> list[_Case]:
    """Three sequences. The last has the first one's prompt and two more of its tokens."""
    generator = np.random.default_rng(seed)
    size = min(backend.vocab_size, backend.input_vocab_size or backend.vocab_size)
    special = [value for key, value in backend.config.items() if key.endswith(("_token_id", "_token_index"))]
    usable = np.setdiff1d(np.arange(size), [value for value in special if isinstance(value, int)])

    def draw(count: int) -> list[int]:
        return [int(token) for token in generator.choice(usable if len(usable) > 1 else size, count)]

    cases = []
    for random_length in (length // 3, min(length // 2, length - _FEWEST_STEPS)):
        random = None if context and backend.encoder_decoder else draw(random_length)
        tokens, opened = backend.prepare(random if prompt is None else [int(token) for token in prompt], context)
        start = tokens or []
        cases.append(_Case(opened, start + draw(max(length - len(start), _FEWEST_STEPS)), len(start)))
    first = cases[0]
    shared = first.tokens[: first.prompt_length + 2]
    return [*cases, replace(first, tokens=shared + draw(len(first.tokens) - len(shared)))]


class _Checker:
    def __init__(
        self,
        backend: Backend,
        cases: list[_Case],
        reference: Callable[[list[int]], Any] | None,
        tolerance: float | None,
    ) -> None:
        self._backend = backend
        self._cases = cases
        self._reference = reference
        self._tolerance = tolerance
        self._cuts = backend.cuts(cases[0].context)
        self._open_states: list[Any] = []
        self._handed_out: list[tuple[Any, Logits]] = []

    def faults(self) -> list[str]:
        bytes_before = self._backend.used_bytes()
        # Without repeatable results, every other comparison would fail too.
        if fault := self._run("protocol", self._record) or self._run("leaked state", self._check_leaks):
            return [fault]
        checks: dict[str, Callable[[], None]] = {
            "cache": self._check_cache,
            "chunking": self._check_chunks,
            "batch neighbours": self._check_neighbours,
            "forks": self._check_forks,
            "vocabulary subset": self._check_subset,
            "head": self._check_head,
            **{name: partial(self._check_field, name) for name in OPTIONAL_FIELDS},
            "reused memory": self._check_kept_logits,
        }
        faults = [fault for name, check in checks.items() if (fault := self._run(name, check))]
        if (extra := self._backend.used_bytes() - bytes_before) != 0:
            faults.append(f"memory: used_bytes() is off by {extra} after every state was closed")
        return faults

    def _run(self, name: str, check: Callable[[], None]) -> str | None:
        try:
            check()
            self._close_all()
        except Exception as error:
            with suppress(Exception):
                self._close_all()
            return f"{name}: {error}" if isinstance(error, _FaultError) else f"{name}: raised {error!r}"
        return None

    def _open(self, case: _Case) -> Any:
        state = self._backend.open(case.context)
        self._open_states.append(state)
        if state.length != 0:
            raise _FaultError(f"open() gave a state of length {state.length}")
        return state

    def _fork(self, state: Any, length: int) -> Any:
        child = self._backend.fork(state, length)
        if child is state:
            raise _FaultError("fork() returned the state that it was given")
        self._open_states.append(child)
        if not 0 <= child.length <= length:
            raise _FaultError(f"a fork at {length} has length {child.length}")
        return child

    def _close(self, state: Any) -> None:
        self._open_states = [other for other in self._open_states if other is not state]
        self._backend.close(state)

    def _close_all(self) -> None:
        while self._open_states:
            self._close(self._open_states[-1])

    def _feed(self, state: Any, case: _Case, end: int, rows: int = 1, **more: Any) -> Feed:
        return Feed(state, case.tokens[state.length : end], rows, prompt_length=case.prompt_length, **more)

    def _next(self, state: Any, case: _Case) -> Feed:
        return self._feed(state, case, max(state.length + 1, case.prompt_length))

    def _forward(self, *feeds: Feed) -> list[Logits]:
        ends = [feed.state.length + len(feed.tokens) for feed in feeds]
        outputs = self._backend.forward(feeds)
        if len(outputs) != len(feeds):
            raise _FaultError(f"forward() gave {len(outputs)} results for {len(feeds)} feeds")
        copies = [to_float32(output) for output in outputs]
        for feed, end, output, logits in zip(feeds, ends, outputs, copies, strict=True):
            shape = [feed.rows, self._backend.vocab_size if feed.vocab is None else len(feed.vocab)]
            if list(logits.shape) != shape:
                raise _FaultError(f"logits must have shape {shape}, not {list(logits.shape)}")
            if "float32" not in str(getattr(output, "dtype", None)):
                raise _FaultError(f"logits must be a float32 array, not {getattr(output, 'dtype', type(output))}")
            if not (logits < np.inf).all():
                raise _FaultError(f"logits hold NaN or +inf after {end} tokens")
            if feed.state.length != end:
                raise _FaultError(f"state.length is {feed.state.length} after {end} tokens")
        self._handed_out = [*self._handed_out[-8:], *zip(outputs, copies, strict=True)]
        return copies

    def _compare(self, given: Logits, expected: Logits, how: str, *, own: bool = True) -> None:
        tolerance = self._tolerance
        if tolerance is None:
            tolerance = 0.0 if own and self._backend.same_bits else 1e-4
        # Banned ids may have any hugely negative logit, and must not set the scale.
        usable = (given > -1e4) | (expected > -1e4)
        difference = float(np.abs(given[usable] - expected[usable]).max(initial=0))
        allowed = tolerance * float(np.abs(expected[expected > -1e4]).max(initial=0))
        if not difference <= allowed:
            raise _FaultError(f"logits differ by {difference:.3g} (allowed: {allowed:.3g}) {how}")

    def _step(self, how: str, *pairs: tuple[Any, _Case]) -> None:
        outputs = self._forward(*(self._next(state, case) for state, case in pairs))
        for (state, case), logits in zip(pairs, outputs, strict=True):
            self._compare(logits, case.after(state.length), f"after {state.length} tokens {how}")

    def _advance(self, state: Any, case: _Case, end: int, how: str) -> Any:
        while state.length < end:
            self._step(how, (state, case))
        return state

    def _record(self) -> None:
        for case in self._cases:
            state, rows = self._open(case), []
            while state.length < len(case.tokens):
                rows += self._forward(self._next(state, case))
            case.logits = np.concatenate(rows)
            self._close(state)

    def _check_leaks(self) -> None:
        first, second, _ = self._cases
        how = "when a sequence is run again after others"
        self._close(self._advance(self._open(first), first, len(first.tokens), how))
        pairs = [(self._open(case), case) for case in (first, second)]
        for pair in pairs * 4:
            self._step("when two sequences take turns", pair)

    def _check_cache(self) -> None:
        case = self._cases[0]
        for end in (case.prompt_length, case.prompt_length + 1, len(case.tokens) - 2, len(case.tokens)):
            if self._reference:
                expected = to_float32(self._reference(case.tokens[:end])).reshape(-1, self._backend.vocab_size)[-1:]
                self._compare(case.after(end), expected, f"from the reference after {end} tokens", own=False)
            if self._cuts != "fixed":
                state = self._open(case)
                if self._cuts == "after_prompt" and end > case.prompt_length:
                    self._forward(self._next(state, case))
                (logits,) = self._forward(self._feed(state, case, end))
                how = f"between {end} tokens fed at once and one at a time; if that is meant, cuts() must say 'fixed'"
                self._compare(logits, case.after(end), how)

    def _check_chunks(self) -> None:
        if self._cuts == "fixed":
            return
        case = self._cases[1]
        for size in (1, 2, 3, 5):
            state = self._open(case)
            while state.length < len(case.tokens):
                end = min(state.length + size, len(case.tokens))
                end = end if self._cuts == "anywhere" or state.length else case.prompt_length
                rows = max(min(end - state.length, end - case.prompt_length + 1), 0)
                (logits,) = self._forward(self._feed(state, case, end, rows))
                self._compare(logits, case.after(end, rows), f"after {end} tokens fed {size} at a time")

    def _check_neighbours(self) -> None:
        pairs = [(self._open(case), case) for case in self._cases]
        how = "when sequences share a call"
        # The third joins late, the order changes, and the first sits a step out.
        for members in ([0, 1], [0, 1], [2, 1, 0], [1, 2], [0, 1, 2], [0, 1, 2], [2, 0]):
            self._step(how, *(pairs[member] for member in members))
        if self._cuts == "anywhere":
            cases = self._cases[:2]
            feeds = [
                self._feed(self._open(case), case, case.prompt_length + 2, 3 * rows) for rows, case in enumerate(cases)
            ]
            self._compare(self._forward(*feeds)[1], cases[1].after(cases[1].prompt_length + 2, 3), how)

    def _check_forks(self) -> None:
        case, _, variant = self._cases
        split = case.prompt_length + 2
        parent = self._advance(self._open(case), case, split, "in a new state")
        child, sibling, idle = (self._fork(parent, split) for _ in range(3))
        self._advance(child, variant, split + 2, "in a fork")
        self._advance(parent, case, split + 2, "in a state whose fork took other tokens")
        self._step("in two forks that share a call", (child, variant), (sibling, case))
        for length in (split + 1, split, case.prompt_length, case.prompt_length - 1, 0):
            if self._cuts == "anywhere" or length >= case.prompt_length or not length:
                follows = case if length > split else variant
                self._advance(
                    self._fork(parent, length), follows, split + 2, f"in a fork at {length} of a longer state"
                )
        self._step("in a state whose shorter forks took other tokens", (parent, case))
        self._close(parent)
        self._advance(idle, variant, split + 2, "in a fork whose parent was closed")
        if self._cuts != "fixed":
            drafting = self._advance(self._open(case), case, split - 1, "in a new state")
            self._forward(self._feed(drafting, case, split + 2, rows=3, tentative=2))
            kept = self._fork(drafting, split)
            self._close(drafting)
            self._advance(kept, variant, split + 2, "after tentative tokens were taken back")

    def _check_subset(self) -> None:
        if self._backend.supports_vocab:
            case = self._cases[0]
            vocab = np.arange(self._backend.vocab_size - 1, -1, -3, dtype=np.int32)[::-1].copy()
            (logits,) = self._forward(self._feed(self._open(case), case, case.prompt_length, vocab=vocab))
            self._compare(logits, case.after(case.prompt_length)[:, vocab], "between a subset and the whole row")

    def _check_head(self) -> None:
        backend, case = self._backend, self._cases[0]
        has_head = backend.supports_field("layers") and type(backend).head is not Backend.head
        if backend.encoder_decoder or (type(backend).hidden is Backend.hidden and not has_head):
            return
        (hidden,) = backend.hidden([self._next(self._open(case), case)])
        if len(hidden) != case.prompt_length:
            raise _FaultError(f"hidden() gave {len(hidden)} rows for {case.prompt_length} tokens")
        logits = to_float32(backend.head(hidden))[-1:]
        self._compare(logits, case.after(case.prompt_length), "between head(hidden()) and forward()")

    def _check_field(self, name: str) -> None:
        """An optional field must have its effect, and the same one in a batch, on its own feed alone."""
        case, other, _ = self._cases
        if case.context or not self._backend.supports_field(name):
            return
        end = max(case.prompt_length, 3)
        case = replace(case, prompt_length=end)
        vector = np.random.default_rng(0).standard_normal(self._backend.embedding_size or 0, np.float32)
        values = {"embeddings": {1: vector}, "positions": np.arange(end)[::-1], "spans": [(0, end)], "layers": (0, -1)}
        fields: dict[str, Any] = {name: values.get(name)}
        if name == "steer":
            direction = np.random.default_rng(0).standard_normal(self._backend.hidden_size or 0, np.float32)
            fields = {"steer": {0: direction}, "steered": 1}
        plain = self._feed(self._open(case), case, end, rows=end)
        alone, batched = (self._feed(self._open(case), case, end, end, **fields) for _ in range(2))
        (usual,), (logits,) = self._forward(plain), self._forward(alone)
        if name == "layers":
            self._compare(logits, usual, "when hidden states are asked for")
        elif np.array_equal(logits, usual):
            raise _FaultError(f"forward() ignores them, though supports_field({name!r}) is true")
        if name == "steer":
            self._compare(logits[:-1], usual[:-1], "in the tokens before those that are steered")
        neighbour, together = self._forward(self._next(self._open(other), other), batched)
        self._compare(together, logits, "between a feed alone and in a batch")
        self._compare(neighbour, other.after(other.prompt_length), "in the feed beside it")
        for layer in alone.layers:
            if len(alone.hidden_states.get(layer, ())) != end:
                raise _FaultError(f"hidden_states[{layer}] must have a row for each of the {end} tokens")
            given, expected = (to_float32(feed.hidden_states[layer]) for feed in (batched, alone))
            self._compare(given, expected, f"in hidden_states[{layer}], between a feed alone and in a batch")

    def _check_kept_logits(self) -> None:
        for case in self._cases:
            self._forward(self._next(self._open(case), case))
        if not all(np.array_equal(to_float32(output), logits) for output, logits in self._handed_out):
            raise _FaultError("a later call overwrote logits that forward() had returned")
