import asyncio
import signal
from types import SimpleNamespace

import pytest

from unspool.batch import answers
from unspool.batch.rows import Row


@pytest.mark.parametrize("turns", range(5))
def test_ctrl_c_is_an_interrupt_at_any_turn_of_the_loop_after_a_row_ends(turns, monkeypatch):
    def interrupt(turns):
        if turns:
            asyncio.get_running_loop().call_soon(interrupt, turns - 1)
        else:
            signal.raise_signal(signal.SIGINT)

    async def answer(engine, job, row):
        await asyncio.sleep(0 if row.number == 1 else 60)
        interrupt(turns)
        return {}

    monkeypatch.setattr(answers, "_answer_ours", answer)
    job = SimpleNamespace(concurrency=2, options={}, model_digest="", options_digest="")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores the signal.
    try:
        with pytest.raises(KeyboardInterrupt):
            list(answers.answer_rows(None, job, [Row(number, number, number, "a") for number in (1, 2)]))
    finally:
        signal.signal(signal.SIGINT, before)
