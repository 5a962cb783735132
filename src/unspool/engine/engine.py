"""The public face of the loop."""

import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import Backend
from unspool.constraints.cache import Recent
from unspool.engine.calls import ChunkReader, Stream, Submission, failed
from unspool.engine.classify import Classifier, Rounds, read_labels, read_texts
from unspool.engine.loop import Loop
from unspool.engine.planner import Order, Planner
from unspool.engine.prompts import check_range, unpad
from unspool.engine.runner import Runner
from unspool.errors import InputError, UnspoolError, as_unspool_error, warn
from unspool.options import SCORE_OPTIONS, Options, Request, check_options, overlay, token_ids
from unspool.results import Chunk, EngineInfo, LoadReport, Result
from unspool.strategies.plan import Plan
from unspool.text.chat import is_chat

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
_MOST_CLASSIFIERS = 16


class Engine:
    """Made by `unspool.load`. Threads and tasks may share it; their calls are batched."""

    def __init__(self, planner: Planner, *, owned: Sequence[Backend] = (), beside: Backend | None = None) -> None:
        self.backend = backend = planner.backend
        self.tokenizer = planner.encoder.tokenizer
        self.info = EngineInfo(
            backend.name,
            backend.precision,
            backend.instruction_set,
            backend.threads,
            backend.context_length,
            planner.eos_tokens,
            backend.vocab_size,
            planner.cache_bytes,
        )
        self.default_options = planner.defaults.options
        self._planner = planner
        self._classifiers: Recent[Classifier] = Recent(_MOST_CLASSIFIERS)
        self._loop = Loop(backend, planner.cache_bytes, planner.max_sequences, planner.draft_backend)
        self._runner = Runner.join(self._loop, beside or backend, list(owned))
        self._close = weakref.finalize(self, self._runner.leave, self._loop)
        self._close.atexit = False  # The runner ends its own thread at exit.

    def generate(self, prompt: Any, **options: Any) -> Result:
        with self._call([self._order(prompt, options)]) as call:
            return _successful(call.results()[0])

    async def agenerate(self, prompt: Any, **options: Any) -> Result:
        order, events = await self._off_the_event_loop(lambda: self._order(prompt, options))
        with self._call([order], events=events) as call:
            return _successful((await call.aresults())[0])

    def generate_batch(self, prompts: Iterable[Any], **options: Any) -> list[Result]:
        """Results in input order. An item that fails has `finish_reason == "error"`, and the rest finish."""
        self._check_usable()
        check_options(options)
        items = _several(prompts, "generate_batch takes a list of prompts; for one prompt use generate")
        planned: list[Order | Result] = []
        for item in items:
            try:
                planned.append(self._order(item, options))
            except Exception as error:
                planned.append(failed(as_unspool_error(error, "preparing the request")))
        orders = [order for order in planned if isinstance(order, Order)]
        _warn_of_equal_samples(orders)
        with self._call(orders) as call:
            results = iter(call.results())
        return [next(results) if isinstance(item, Order) else item for item in planned]

    def stream(self, prompt: Any, **options: Any) -> Stream:
        return Stream(self._call([self._order(prompt, options)], streams=True), self)

    async def astream(self, prompt: Any, **options: Any) -> AsyncGenerator[Chunk, None]:
        order, events = await self._off_the_event_loop(lambda: self._order(prompt, options))
        reader = ChunkReader(order)
        with self._call([order], streams=True, events=events) as call:
            while True:
                for chunk in reader.chunks((await call.areceive())[1]):
                    yield chunk
                    if chunk.result is not None:
                        return

    def score(self, prompt: Any, continuations: Iterable[Any], **options: Any) -> list[Result]:
        """The log-probability of each continuation, text or ids. The prompt is computed once."""
        return self.score_batch(_pairs(prompt, continuations), **options)

    def score_batch(self, pairs: Iterable[tuple[Any, Any]], **options: Any) -> list[Result]:
        groups = self._score_orders(pairs, options)
        with self._call([order for order, _ in groups]) as call:
            return _in_input_order(groups, call.results())

    async def ascore(self, prompt: Any, continuations: Iterable[Any], **options: Any) -> list[Result]:
        pairs = _pairs(prompt, continuations)
        groups, events = await self._off_the_event_loop(lambda: self._score_orders(pairs, options))
        with self._call([order for order, _ in groups], events=events) as call:
            return _in_input_order(groups, await call.aresults())

    def classify(
        self, texts: Iterable[str], labels: Iterable[str] | Mapping[str, str], instruction: str | None = None
    ) -> list[Result]:
        """For each text, the likeliest label as `value`, and all labels' `probabilities`.

        `labels` may map each label to a description. A text that fails has an `error`, and the rest finish.
        """
        results: list[Result] = []
        rounds = self._classification(texts, labels, instruction, results)
        orders = next(rounds)
        while orders is not None:
            with self._call(orders) as call:
                orders = rounds.send(call.results())
        return results

    async def aclassify(
        self, texts: Iterable[str], labels: Iterable[str] | Mapping[str, str], instruction: str | None = None
    ) -> list[Result]:
        results: list[Result] = []
        rounds = self._classification(texts, labels, instruction, results)
        orders, events = await self._off_the_event_loop(partial(next, rounds))
        while orders is not None:
            with self._call(orders, events=events) as call:
                orders, _ = await self._off_the_event_loop(partial(rounds.send, await call.aresults()))
        return results

    def logits(self, prompts: Iterable[Any], *, context: Mapping[str, Any] | None = None) -> NDArray[np.float32]:
        """The model's own logits for the token after each prompt, [prompts, vocabulary].

        The prompts are batched, and each stays in the prefix cache, so one that extends it costs only its new tokens.
        """
        self._check_usable()
        given = check_options({"context": context})
        items = _several(prompts, "logits takes a list of prompts; for one prompt pass [prompt]")
        with self._call([self._planner.next_logits(prompt, given) for prompt in items]) as call:
            rows = [_successful(result).value for result in call.results()]
        return np.array(rows, dtype=np.float32).reshape(len(rows), self.info.vocab_size)

    def encode(self, prompt: Any, **options: Any) -> list[int]:
        """The ids that `generate` would feed. Without `truncate`, a prompt that is too long comes back whole."""
        prompt, settled = self._planner.prepared(prompt, self._planner.settled(prompt, check_options(options)))
        if settled.truncate is not None:
            source = self._planner.source(prompt, settled)
        else:
            source = self._planner.encoder.encode(prompt, settled.template_args)
        return self._planner.healed(prompt, source, settled)[0] or []

    def decode(self, tokens: Any, *, control: bool = False) -> str:
        """The text of some ids. `control` spells control tokens out instead of dropping them."""
        tokenizer, ids = self._planner.encoder.needs_tokenizer("decode"), token_ids("tokens", tokens)
        check_range("tokens", ids, max(self._planner.encoder.input_size, tokenizer.vocab_size or 0))
        return tokenizer.decode(ids, control=control)

    def clear_cache(self) -> None:
        self._check_usable()
        self._classifiers = Recent(_MOST_CLASSIFIERS)
        self._runner.call(self._loop.clear_cache)

    def close(self) -> None:
        """Fail what is running and free the model. An engine that is dropped closes itself."""
        if self._close.alive:
            self._close()
            self._runner.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unspool.Engine {self.info}>"

    @property
    def closed(self) -> bool:
        """Whether it was closed, or its loop has died."""
        return not self._close.alive or not self._runner.alive

    def load_report(self) -> LoadReport:
        """A reading for monitoring, as of the last step. It does not wait for the loop."""
        return self._loop.report

    def wrapped(self, backend: Backend) -> "Engine":
        """An engine like this one over a back end that wraps this one's. The two take turns on one thread."""
        self.clear_cache()
        return Engine(
            replace(self._planner, encoder=replace(self._planner.encoder, backend=backend)), beside=self.backend
        )

    @contextmanager
    def borrow_backend(self) -> Iterator[Backend]:
        """Use the back end directly, while the loop waits."""
        self._check_usable()
        with self._runner.standing_still():
            yield self.backend

    def _check_usable(self) -> None:
        self._runner.check_caller()
        if not self._close.alive:
            raise UnspoolError("the engine was closed")

    def _order(self, prompt: Any, options: Mapping[str, Any]) -> Order:
        self._check_usable()
        if isinstance(prompt, Request):
            shared = {name: value for name, value in options.items() if name not in prompt.options}
            return self._planner.generation(
                prompt.prompt, overlay(check_options(shared), check_options(prompt.options))
            )
        return self._planner.generation(prompt, check_options(options))

    def _score_orders(self, pairs: Iterable[Any], options: Mapping[str, Any]) -> list[tuple[Order, list[int]]]:
        self._check_usable()
        pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise InputError("score_batch takes pairs of a prompt and a continuation")
        return self._planner.scoring(pairs, check_options(options, SCORE_OPTIONS))

    def _classification(self, texts: Any, labels: Any, instruction: Any, results: list[Result]) -> Rounds:
        self._check_usable()
        if not isinstance(instruction, str | None):
            raise InputError(f"the instruction must be a string, not {type(instruction).__name__}")
        texts, labels = read_texts(texts), read_labels(labels)
        make = partial(Classifier, self._planner, labels, instruction)
        # A calibration holds only for the weights that it was made with.
        self._runner.call(self._loop.check_weights)
        version = self._loop.cache.version
        classifier = make() if version is None else self._classifiers.get((labels, instruction, version), make)
        yield from classifier.rounds(texts, results)

    def _call(self, orders: list[Order], **how: Any) -> Submission:
        return Submission(self._runner, self._loop, orders, **how)

    async def _off_the_event_loop(self, prepare: Callable[[], T]) -> tuple[T, "asyncio.AbstractEventLoop"]:
        """Tokenising and compiling a constraint can take a while."""
        import asyncio

        self._check_usable()
        return await asyncio.to_thread(prepare), asyncio.get_running_loop()


def _successful(result: Result) -> Result:
    if result.error is not None:
        raise result.error
    return result


def _several(prompts: Any, complaint: str) -> Iterable[Any]:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable) or is_chat(prompts):
        raise InputError(complaint)
    return unpad(prompts) if isinstance(prompts, Mapping) else prompts


def _warn_of_equal_samples(orders: Sequence[Order]) -> None:
    """A draw depends on the seed and the prompt, and not on a request's place in its batch."""
    first: dict[Any, Plan] = {}
    for plan in (order.plan for order in orders if order.plan.options.temperature):
        twin = first.setdefault((plan.seed, plan.branch.context_key, *plan.given_prompt), plan)
        if twin is not plan and _same_options(twin.options, plan.options):
            warn("equal prompts with one seed give equal samples; pass the prompt once, with n=, for different ones")
            return


def _same_options(first: Options, second: Options) -> bool:
    try:
        return replace(first, context=None) == replace(second, context=None)
    except (ValueError, RuntimeError):  # Arrays and tensors do not compare as a whole.
        return False


def _pairs(prompt: Any, continuations: Iterable[Any]) -> list[tuple[Any, Any]]:
    if isinstance(continuations, str | bytes) or not isinstance(continuations, Iterable):
        raise InputError("continuations must be a list, each item text or token ids")
    return [(prompt, continuation) for continuation in continuations]


def _in_input_order(groups: list[tuple[Order, list[int]]], results: list[Result]) -> list[Result]:
    scored = {}
    for (_, positions), result in zip(groups, results, strict=True):
        for position, candidate in zip(positions, _successful(result).candidates, strict=True):
            scored[position] = replace(candidate, candidates=[candidate])
    return [scored[position] for position in range(len(scored))]
