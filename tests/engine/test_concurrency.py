"""Threads, tasks, cancellation and the engine's life."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import ToyBackend
from tests.support.toys import Letters, assert_no_leak, assert_stream_joins, toy_engine, wait_until
from unspool import UnspoolError
from unspool.engine.job import MOST_UNREAD

ENDLESS = {"max_tokens": 10**8, "ignore_eos": True}
SHORT = {"max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 0}


@pytest.fixture
def engine():
    with toy_engine(ToyBackend(Letters.vocab_size, memory=3)) as engine:
        yield engine


def test_threads_share_model_calls(engine):
    prompts = [[token] for token in range(1, 9)]
    expected = [engine.generate(prompt, **SHORT) for prompt in prompts]
    engine.backend.feeds.clear()
    with engine.borrow_backend():
        pool = ThreadPoolExecutor(8)
        futures = [pool.submit(engine.generate, prompt, **SHORT) for prompt in prompts]
        wait_until(lambda: engine._runner._inbox.qsize() == 8)
    assert [future.result() for future in futures] == expected
    assert len(engine.backend.feeds) == 30


@pytest.mark.slow
def test_a_large_batch_takes_turns_with_other_callers(engine):
    with ThreadPoolExecutor(1) as pool:
        with engine.borrow_backend():
            batch = pool.submit(engine.generate_batch, [[1]] * 400, max_tokens=3, ignore_eos=True)
            wait_until(lambda: engine._runner._inbox.qsize() == 1)
        engine.generate([2], max_tokens=1)
        assert len(batch.result()) == 400
    assert [2] in [feed.tokens for call in engine.backend.feeds[:-6] for feed in call]


def test_an_unread_stream_pauses_and_a_dropped_one_cancels(engine):
    stream = engine.stream("ab", **ENDLESS)
    wait_until(lambda: len(engine.backend.feeds) >= MOST_UNREAD)
    engine.generate("cd", **SHORT)
    assert len(engine.backend.feeds) == MOST_UNREAD + 30
    assert all(next(stream).tokens for _ in range(3 * MOST_UNREAD))
    del stream
    assert_no_leak(engine)


def test_collecting_an_engine_never_waits_for_a_thread_that_loads_another():
    engines = [toy_engine(ToyBackend(Letters.vocab_size))]
    runner = engines[0]._runner
    collector = threading.Thread(target=lambda: (engines.clear(), gc.collect()), daemon=True)
    with runner._registry:  # A load holds it while it waits for its new thread, in which a collection may start.
        collector.start()
        collector.join(10)
        assert not collector.is_alive()
    runner._thread.join(10)
    assert not runner._thread.is_alive()


def test_paused_streams_give_up_their_memory_and_resume():
    with toy_engine(cache_bytes=150) as engine:
        options = {**SHORT, "max_tokens": 140}
        stream = engine.stream("ab", **options)
        wait_until(lambda: len(engine.backend.feeds) >= MOST_UNREAD)
        result = assert_stream_joins(stream, engine.generate("ab", **options))
        assert result.stats.preemptions and engine.backend.peak_bytes <= 150


def test_a_paused_stream_resumes_only_when_its_reader_has_nearly_caught_up(engine):
    stream = engine.stream("ab", **ENDLESS)
    wait_until(lambda: len(engine.backend.feeds) >= MOST_UNREAD)
    engine.clear_cache()
    for _ in range(MOST_UNREAD // 2):
        next(stream)
    engine.generate("cd", **SHORT)
    assert len(engine.backend.feeds) == MOST_UNREAD + 30


def test_closing_a_queued_stream_frees_its_reader(engine):
    with ThreadPoolExecutor(1) as pool, engine.borrow_backend():
        stream = pool.submit(engine.stream, "ab", **ENDLESS).result()
        stream._call.cancel()
    with pytest.raises(UnspoolError, match="cancelled"):
        next(stream)


def test_the_oldest_request_is_never_preempted():
    with toy_engine(cache_bytes=70) as engine:
        results = engine.generate_batch([[token] * 5 for token in range(1, 7)], **SHORT)
        assert not results[0].stats.preemptions and any(result.stats.preemptions for result in results)
        assert engine.backend.peak_bytes <= 70


def test_async_calls(engine):
    async def main():
        result, scores = await asyncio.gather(engine.agenerate("ab", **SHORT), engine.ascore("ab", ["c", "dd"]))
        assert result == engine.generate("ab", **SHORT) and scores == engine.score("ab", ["c", "dd"])
        assert_stream_joins([chunk async for chunk in engine.astream("ab", **SHORT)], result)
        task = asyncio.create_task(engine.agenerate("ab", **ENDLESS))
        async for _ in engine.astream("cd", **ENDLESS):
            if engine.load_report().running == 2:
                break
        task.cancel()

    asyncio.run(main())
    assert_no_leak(engine)


def test_closing_fails_waiters_and_ends_the_thread():
    before = set(threading.enumerate())
    engine = toy_engine()
    stream = engine.stream("ab", **ENDLESS)
    engine.close()
    engine.close()
    for call in (lambda: list(stream), lambda: engine.generate("a"), engine.clear_cache):
        with pytest.raises(UnspoolError, match="closed"):
            call()
    assert engine.closed and not engine.backend.states
    assert next(toy_engine().stream("ab", **ENDLESS)).tokens
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_dead_loop_fails_every_waiter(engine):
    stream = engine.stream("ab", **ENDLESS)
    with pytest.raises(UnspoolError, match="SystemExit"):
        engine.generate("a", logits_processors=[lambda *_: sys.exit()])
    assert not engine.closed
    engine.backend.weights_version = sys.exit
    for call in (lambda: engine.generate("a"), lambda: list(stream)):
        with pytest.raises(UnspoolError, match=r"loop has died.*SystemExit"):
            call()
    with pytest.raises(UnspoolError, match="loop has died"):
        engine.generate("a")


def test_a_call_from_inside_a_processor_raises(engine):
    with pytest.raises(UnspoolError, match="from inside"):
        engine.generate("a", logits_processors=[lambda *_: engine.generate("b")])
    with toy_engine() as other:
        asks_other = [lambda tokens, logits: logits + other.score(tokens, [[1]])[0].score]
        assert engine.generate("a", logits_processors=asks_other, **SHORT) == engine.generate("a", **SHORT)


def test_two_engines_on_one_back_end_take_turns(engine):
    with toy_engine(engine.backend) as twin:
        stream = engine.stream("ab", **SHORT)
        result = twin.generate("ab", **SHORT)
    assert_stream_joins(stream, result)
    assert_no_leak(engine)


PROGRAM = """
import os, signal, threading, unspool
from tests.support.models import SMOL
engine = unspool.load(SMOL)
options = dict(max_tokens=4000, ignore_eos=True)
survivor = engine.stream("Two", max_tokens=70, ignore_eos=True)
def interrupt(tokens, logits):
    if len(tokens) == 3:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    steps.append(len(tokens))
    return logits
steps = []
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
try:
    engine.generate("One", logits_processors=[interrupt], **options)
except KeyboardInterrupt:
    print(len(list(survivor)[-1].result.tokens), len(steps) < 100, engine.generate("A", max_tokens=1).finish_reason)
if os.fork() == 0:
    try:
        engine.generate("One")
    except unspool.UnspoolError as error:
        print(error, flush=True)
    raise SystemExit
os.wait()
unread = engine.stream("Three", **options)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
@pytest.mark.download
def test_ctrl_c_fork_and_exit_without_close():
    run = subprocess.run([sys.executable, "-uWignore", "-c", PROGRAM], capture_output=True, text=True, timeout=200)
    assert (run.returncode, run.stderr) == (0, "")
    interrupted, forked = run.stdout.splitlines()
    assert interrupted == "70 True length" and "os.fork()" in forked
