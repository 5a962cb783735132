"""The public face of the loop."""

import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from unspool.backends.pooled import PooledBackend
from unspool.backends.protocol import Backend
from unspool.engine.calls import ChunkReader, Rounds, Stream, Submission, failed, successful
from unspool.engine.classify import Classifier, read_labels, read_texts
from unspool.engine.embedding import PooledCall
from unspool.engine.loop import Loop
from unspool.engine.planner import Planner
from unspool.engine.prompts import check_range
from unspool.engine.runner import Runner
from unspool.engine.scoring import plan_pairs
from unspool.errors import CALLER_LEFT, InputError, UnspoolError, as_unspool_error, stop_if_abandoned, warn
from unspool.options import SCORE_OPTIONS, Options, Request, check_options, overlay, token_ids
from unspool.results import Chunk, EngineInfo, LoadReport, Result, Stats
from unspool.strategies.plan import Plan
from unspool.text.chat import is_chat

if TYPE_CHECKING:
    from unspool.engine.disk.cache import DiskCache

T = TypeVar("T")
_MOST_CLASSIFIERS = 16
_PLANNING_THREADS = 64
"""They start on demand. With asyncio's few, some requests that are slow to plan would keep all others waiting."""
_MODELS_FOR = {
    "generate": "Text comes from a language model",
    "embed": "Embeddings come from an encoder, or from a model with sentence-transformers files",
    "rerank": "Scores come from a cross-encoder",
}


class Engine:
    """Made by `unspool.load`. Threads and tasks may share it; their calls are batched."""

    def __init__(
        self,
        planner: Planner,
        *,
        owned: Sequence[Backend] = (),
        beside: Backend | None = None,
        disk: "DiskCache | None" = None,
    ) -> None:
        self.backend = backend = planner.backend
        self.tokenizer = planner.encoder.tokenizer
        self.info = EngineInfo(
            backend.name,
            backend.precision,
            backend.instruction_set,
            backend.threads,
            backend.context_length,
            planner.eos_tokens,
            planner.encoder.input_size if isinstance(backend, PooledBackend) else backend.vocab_size,
            planner.cache_bytes,
            backend.cache_precision,
            backend.pooling.task if isinstance(backend, PooledBackend) else "generate",
        )
        self.default_options = planner.defaults.options
        self._planner = planner
        # Each is kept for one version of the weights, since its calibration holds only for those.
        self._classifier = lru_cache(_MOST_CLASSIFIERS)(lambda version, *task: Classifier(planner, *task))
        self._loop = Loop(backend, planner.cache_bytes, planner.max_sequences, planner.draft_backend, disk)
        self._runner = Runner.join(self._loop, beside or backend, list(owned))
        self._planning = ThreadPoolExecutor(_PLANNING_THREADS, "unspool-planner")
        self._close = weakref.finalize(self, self._runner.leave, self._loop)
        self._close.atexit = False  # The runner ends its own thread at exit.

    def generate(self, prompt: Any, **options: Any) -> Result:
        return successful(self._run([self.plan(prompt, options)])[0])

    async def agenerate(self, prompt: Any, **options: Any) -> Result:
        with self.submission([await self.in_thread(lambda: self.plan(prompt, options))]) as call:
            return successful((await call.aresults())[0])

    def generate_batch(self, prompts: Iterable[Any], **options: Any) -> list[Result]:
        """Results in input order. An item that fails has `finish_reason == "error"`, and the rest finish."""
        self._check_task("generate")
        check_options(options)
        items = _several(prompts, "generate_batch takes a list of prompts; for one prompt use generate")
        refusals: list[Result | None] = []

        def plans() -> Iterator[Plan]:
            for item in items:
                try:
                    plan = self.plan(item, options)
                except Exception as error:
                    refusals.append(failed(as_unspool_error(error, "preparing the request")))
                else:
                    refusals.append(None)
                    yield plan

        results = iter(self._run(_warning_of_equal_samples(plans())))
        return [next(results) if refusal is None else refusal for refusal in refusals]

    def stream(self, prompt: Any, **options: Any) -> Stream:
        return Stream(Submission(self._runner, self._loop, [self.plan(prompt, options, streams=True)]), self)

    async def astream(self, prompt: Any, **options: Any) -> AsyncGenerator[Chunk, None]:
        with self.submission([await self.in_thread(lambda: self.plan(prompt, options, streams=True))]) as call:
            reader = ChunkReader(*call.jobs)
            while True:
                for chunk in reader.chunks((await call.areceive())[1]):
                    yield chunk
                    if chunk.result is not None:
                        return

    def score(self, prompt: Any, continuations: Iterable[Any], **options: Any) -> list[Result]:
        """The log-probability of each continuation, text or ids. The prompt is computed once."""
        return self.score_batch(_pairs(prompt, continuations), **options)

    def score_batch(self, pairs: Iterable[tuple[Any, Any]], **options: Any) -> list[Result]:
        return self._run_rounds(self._scoring(pairs, options))

    async def ascore(self, prompt: Any, continuations: Iterable[Any], **options: Any) -> list[Result]:
        return await self._arun_rounds(self._scoring(_pairs(prompt, continuations), options))

    def classify(
        self,
        texts: Iterable[str],
        labels: Iterable[str] | Mapping[str, str],
        instruction: str | None = None,
        *,
        cache_salt: str | None = None,
    ) -> list[Result]:
        """For each text, the likeliest label as `value`, and all labels' `probabilities`.

        `labels` may map each label to a description. A text that fails has an `error`, and the rest finish.
        """
        return self._run_rounds(self._classification(texts, labels, instruction, cache_salt))

    async def aclassify(
        self,
        texts: Iterable[str],
        labels: Iterable[str] | Mapping[str, str],
        instruction: str | None = None,
        *,
        cache_salt: str | None = None,
    ) -> list[Result]:
        return await self._arun_rounds(self._classification(texts, labels, instruction, cache_salt))

    def logits(
        self, prompts: Iterable[Any], *, context: Mapping[str, Any] | None = None, cache_salt: str | None = None
    ) -> NDArray[np.float32]:
        """The model's own logits for the token after each prompt, [prompts, vocabulary].

        The prompts are batched, and each stays in the prefix cache, so one that extends it costs only its new tokens.
        """
        self._check_task("generate")
        given = check_options({"context": context, "cache_salt": cache_salt})
        items = _several(prompts, "logits takes a list of prompts; for one prompt pass [prompt]")
        results = self._run(self._planner.next_logits(prompt, given) for prompt in items)
        rows = [successful(result).value for result in results]
        return np.array(rows, dtype=np.float32).reshape(len(rows), self.info.vocab_size)

    def embed(
        self,
        texts: Iterable[Any],
        *,
        dimensions: int | None = None,
        truncate: str | None = None,
        prompt_name: str | None = None,
        stats: Stats | None = None,
    ) -> NDArray[np.float32]:
        """A vector for each text or list of ids, [texts, width]. The count of tokens is added to `stats`."""
        return self._run_rounds(self._pooled_call("embed", truncate, stats).embed(texts, dimensions, prompt_name))

    async def aembed(
        self,
        texts: Iterable[Any],
        *,
        dimensions: int | None = None,
        truncate: str | None = None,
        prompt_name: str | None = None,
        stats: Stats | None = None,
    ) -> NDArray[np.float32]:
        return await self._arun_rounds(
            self._pooled_call("embed", truncate, stats).embed(texts, dimensions, prompt_name)
        )

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: str | None = None, stats: Stats | None = None
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. The higher it is, the better the document fits the query."""
        return self._run_rounds(self._pooled_call("rerank", truncate, stats).rerank(query, documents))

    async def arerank(
        self, query: str, documents: Iterable[str], *, truncate: str | None = None, stats: Stats | None = None
    ) -> NDArray[np.float32]:
        return await self._arun_rounds(self._pooled_call("rerank", truncate, stats).rerank(query, documents))

    def encode(self, prompt: Any, **options: Any) -> list[int]:
        """The ids that `generate` would feed. Without `truncate`, a prompt that is too long comes back whole."""
        if self.info.task != "generate" and isinstance(prompt, str):
            return self._planner.encoder.needs_tokenizer("a text").encode(prompt, control=True, framed=True)
        return self._planner.encode(prompt, check_options(options))

    def decode(self, tokens: Any, *, control: bool = False) -> str:
        """The text of some ids. `control` spells control tokens out instead of dropping them."""
        tokenizer, ids = self._planner.encoder.needs_tokenizer("decode"), token_ids("tokens", tokens)
        check_range("tokens", ids, max(self._planner.encoder.input_size, tokenizer.vocab_size or 0))
        return tokenizer.decode(ids, control=control)

    def clear_cache(self) -> None:
        """Empty the caches in memory. Pending writes to `cache_dir` are finished, and its files stay."""
        self._check_usable()
        self._classifier.cache_clear()
        if self._loop.disk is not None:
            self._loop.disk.wait_for_writes()
        self._runner.call(self._loop.clear_cache)

    def close(self) -> None:
        """Fail what is running, finish writing to `cache_dir`, and free the model. A dropped engine closes itself."""
        if self._close.alive:
            self._close()
            self._runner.wait()
            self._planning.shutdown(wait=False)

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
        if self._loop.disk is not None:
            raise InputError(f"the {backend.name} back end cannot save its states, so load the model without cache_dir")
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

    # The steps of a request, for the server, which checks all of a body's prompts before it runs them as one caller.

    def plan(self, prompt: Any, options: Mapping[str, Any], streams: bool = False) -> Plan:
        self._check_task("generate")
        stop_if_abandoned()
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        shared = {name: value for name, value in options.items() if name not in request.options}
        given = overlay(check_options(shared), check_options(request.options))
        return self._planner.generation(request.prompt, given, streams)

    def scoring_plans(self, pairs: Iterable[Any], options: Mapping[str, Any]) -> tuple[list[Plan], list[int]]:
        self._check_task("generate")
        pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise InputError("score_batch takes pairs of a prompt and a continuation")
        return plan_pairs(self._planner, pairs, check_options(options, SCORE_OPTIONS))

    def submission(self, plans: Iterable[Plan]) -> Submission:
        """For the running event loop. Entering it starts the requests."""
        return Submission(self._runner, self._loop, plans, is_async=True)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For tokenizing and compiling. If this is cancelled, the work ends at its next `stop_if_abandoned`."""
        import asyncio

        self._check_usable()
        context, left = copy_context(), threading.Event()
        context.run(CALLER_LEFT.set, left)
        try:
            return await asyncio.wrap_future(self._planning.submit(context.run, work))
        finally:
            left.set()

    def _check_usable(self) -> None:
        self._runner.check_caller()
        if not self._close.alive:
            raise UnspoolError("the engine was closed")

    def _check_task(self, task: str) -> None:
        self._check_usable()
        if task != self.info.task:
            raise InputError(f"this model cannot {task}: it is made to {self.info.task}. {_MODELS_FOR[task]}")

    def _pooled_call(self, task: str, truncate: Any, stats: Stats | None) -> PooledCall:
        self._check_task(task)
        return PooledCall(self._planner.encoder, self._planner.cache_bytes, truncate, stats)

    def _scoring(self, pairs: Iterable[Any], options: Mapping[str, Any]) -> Rounds[list[Result]]:
        plans, positions = self.scoring_plans(pairs, options)
        results = yield plans
        candidates = [candidate for result in results for candidate in successful(result).candidates]
        scored = dict(zip(positions, candidates, strict=True))
        return [replace(scored[position], candidates=[scored[position]]) for position in sorted(scored)]

    def _classification(self, texts: Any, labels: Any, instruction: Any, salt: Any) -> Rounds[list[Result]]:
        self._check_task("generate")
        if not isinstance(instruction, str | None):
            raise InputError(f"the instruction must be a string, not {type(instruction).__name__}")
        texts, labels = read_texts(texts), read_labels(labels)
        check_options({"cache_salt": salt})
        self._runner.call(self._loop.check_weights)
        version = self._loop.cache.version
        if version is None:
            classifier = Classifier(self._planner, labels, instruction, salt)
        else:
            classifier = self._classifier(version, labels, instruction, salt)
        return (yield from classifier.rounds(texts))

    def _run(self, plans: Iterable[Plan]) -> list[Result]:
        with Submission(self._runner, self._loop, []) as call:
            return call.results(plans)

    def _run_rounds(self, rounds: Rounds[T]) -> T:
        plans, answer = _resume(rounds, None)
        while plans is not None:
            plans, answer = _resume(rounds, self._run(plans))
        return cast(T, answer)

    async def _arun_rounds(self, rounds: Rounds[T]) -> T:
        plans, answer = await self.in_thread(partial(_resume, rounds, None))
        while plans is not None:
            with self.submission(plans) as call:
                plans, answer = await self.in_thread(partial(_resume, rounds, await call.aresults()))
        return cast(T, answer)


def _resume(rounds: Rounds[T], results: Any) -> tuple[list[Plan] | None, T | None]:
    """The plans of the next round, or else the answer."""
    try:
        return rounds.send(results), None
    except StopIteration as end:
        return None, end.value


def _several(prompts: Any, complaint: str) -> Iterable[Any]:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable) or is_chat(prompts):
        raise InputError(complaint)
    return _unpadded(prompts) if isinstance(prompts, Mapping) else prompts


def _warning_of_equal_samples(plans: Iterator[Plan]) -> Iterator[Plan]:
    """A draw depends on the seed and the prompt, and not on a request's place in its batch."""
    first: dict[Any, Options] = {}
    for plan in plans:
        yield plan
        if not plan.options.temperature or plan.options.seed is None:
            continue
        key = (plan.seed, plan.branch.context_key, *plan.branch.identified(list(plan.given_prompt)))
        options = replace(plan.options, context=None)
        if key in first and _same_options(first[key], options):
            warn("equal prompts with one seed give equal samples; pass the prompt once, with n=, for different ones")
            break
        first.setdefault(key, options)
    yield from plans


def _same_options(first: Options, second: Options) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # Arrays and tensors do not compare as a whole.
        return False


def _pairs(prompt: Any, continuations: Iterable[Any]) -> list[tuple[Any, Any]]:
    if isinstance(continuations, str | bytes) or not isinstance(continuations, Iterable):
        raise InputError("continuations must be a list, each item text or token ids")
    return [(prompt, continuation) for continuation in continuations]


def _unpadded(batch: Mapping[str, Any]) -> list[list[int]]:
    """The rows of a tokenizer's padded output, without their padding."""
    if unknown := set(batch) - {"input_ids", "attention_mask", "token_type_ids"}:
        raise InputError(f"a padded batch cannot carry {', '.join(sorted(unknown))}; use Request(ids, context=...)")
    if "input_ids" not in batch:
        raise InputError("a padded batch must have input_ids")
    rows = [token_ids("a row of input_ids", row) for row in batch["input_ids"]]
    if "attention_mask" not in batch:
        return rows
    masks = [list(mask) for mask in batch["attention_mask"]]
    if [len(mask) for mask in masks] != [len(row) for row in rows]:
        raise InputError("attention_mask must have the shape of input_ids")
    return [[t for t, kept in zip(row, mask, strict=True) if kept] for row, mask in zip(rows, masks, strict=True)]
