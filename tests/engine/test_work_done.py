"""What reaches the model: shared prompts, the prefix cache, forced tokens and drafts."""

from unittest import mock

import numpy as np
import pytest

import unspool
from tests.conversation.support import Stage
from tests.conversation.test_dialects import OURS, TOOLS
from tests.support.models import SMOL, ToyBackend
from tests.support.toys import Letters, Listed, assert_no_leak, assert_stream_joins, toy_engine
from unspool.conversation.answer import Answer
from unspool.conversation.state import AnswerState
from unspool.engine import prompts

PROMPT = [1 + token % 15 for token in range(500)]


@pytest.mark.parametrize("cuts", ["anywhere", "fixed"])
@pytest.mark.parametrize("options", [{}, {"beams": 4}, {"beams": 16}, {"n": 5}])
def test_the_prompt_is_computed_once(options, cuts):
    with toy_engine(ToyBackend(Letters.vocab_size, cuts=cuts, step_tokens=128)) as engine:
        engine.generate(PROMPT, max_tokens=32, ignore_eos=True, **options)
        assert engine.backend.tokens_fed <= 500 + 31 * max(options.values(), default=1)
        assert cuts == "fixed" or max(sum(len(f.tokens) for f in call) for call in engine.backend.feeds) == 128


def test_beams_store_the_prompt_once(gpt2):
    gpt2.clear_cache()
    peak = []

    def watch(tokens, logits):
        peak.append(gpt2.backend.used_bytes())
        return logits

    gpt2.generate(PROMPT, max_tokens=4, beams=8, logits_processors=[watch])
    assert gpt2.backend.bytes_needed(500) <= max(peak) < 2.5 * gpt2.backend.bytes_needed(500)
    assert_no_leak(gpt2)


def test_scoring_shares_the_prompt_and_takes_logits_in_chunks():
    with toy_engine() as engine:
        engine.score(PROMPT, [[1] * 200, [2, 3], [4]])
        assert engine.backend.tokens_fed == 500 + 199 + 1
        assert max(feed.rows for call in engine.backend.feeds for feed in call) == 64


@pytest.mark.parametrize("length", [3, 300])
def test_rank_scores_do_not_count_the_prompt(length):
    with toy_engine() as engine:
        flat = [lambda tokens, logits: np.full_like(logits, -2)]
        result = engine.generate(PROMPT[:length], beams=2, max_tokens=5, logits_processors=flat, ignore_eos=True)
        assert result.rank_score == -2
        assert result.score == sum(result.logprobs) == engine.score(PROMPT[:length], [result.tokens])[0].score


def test_the_cache_is_keyed_by_context_and_weights():
    with toy_engine() as engine:
        image = np.zeros(3)

        def run(**options):
            result = engine.generate(PROMPT[:20], max_tokens=5, logprobs=0, **options)
            return result.logprobs, result.stats.cached_tokens

        dark, _ = run(context={"image": image})
        assert run(context={"image": image.copy()}) == (dark, 19)
        image += 1
        light, cached = run(context={"image": image})
        assert light != dark and not cached and not run()[1]
        assert not run(context={"image": image.view(np.int64)})[1]
        unreadable = {"callback": print}
        assert not run(context=unreadable)[1] and not run(context=unreadable)[1]
        engine.backend.weights_version = lambda: 1
        assert (run()[1], run()[1]) == (0, 19)


def test_a_state_that_cannot_be_trimmed_is_reused_where_it_stands():
    with toy_engine(ToyBackend(Letters.vocab_size, trims=False)) as engine:
        first = engine.generate(PROMPT[:20], max_tokens=9, ignore_eos=True)
        strays = [*PROMPT[:20], *first.tokens[:3], first.tokens[3] % 15 + 1, 1]
        assert engine.generate(strays, max_tokens=1).stats.cached_tokens == 20


@pytest.mark.parametrize(("options", "calls"), [({}, 1), ({"logprobs": 0}, 2)])
def test_forced_tokens_cost_no_call_of_their_own(options, calls):
    with toy_engine() as engine:
        result = engine.generate("a", constraint=Listed([[1, 2, 3, 4, 5, 6], [1, 2, 4, 4, 5, 6]]), **options)
        assert (result.stats.model_calls, result.stats.forced_tokens) == (calls, 5)
        assert [entry["source"] for entry in result.trace] == [*["forced"] * 2, "sampled", *["forced"] * 3]
        vocab = engine.backend.feeds[0][0].vocab
        assert vocab is None if options else vocab.tolist() == [3, 4]


def test_a_stop_string_ends_a_constraint_only_where_the_text_before_it_is_a_value(gpt2):
    def run(pattern):
        result = gpt2.generate("Count: 1, 2, 3,", constraint=unspool.Regex(pattern), stop=",", max_tokens=12)
        return result.text, result.value, result.stop_reason

    assert run(r"( \d,?){1,5}") == (" 4", " 4", ",")
    assert run(r" \d, \d(, \d)*") == (" 4, 5", " 4, 5", ",")
    assert run(r" \d,") == (" 4,", " 4,", None)


@pytest.mark.slow
def test_auto_drafts_where_it_pays_and_backs_off_elsewhere():
    options = {"max_tokens": 120, "ignore_eos": True}
    with toy_engine(ToyBackend(Letters.vocab_size, memory=1, speculates=True)) as engine:
        engine._loop._drafter.cost.observe = lambda tokens, seconds: None  # A toy's timings mean nothing.
        looping = engine.generate("a", **options)
        assert looping.tokens == engine.generate("a", speculate=False, **options).tokens
        assert looping.stats.model_calls < 40
        assert not any(result.stats.drafted_tokens for result in engine.generate_batch(["a"] * 64, **options))
    with unspool.load(ToyBackend(1000, memory=1, speculates=True)) as engine:
        engine._loop._drafter.cost.observe = lambda tokens, seconds: None
        engine.generate([1], **options)
        assert engine.generate([1], temperature=100, seed=0, **options).stats.drafted_tokens < 20


def test_the_models_predictions_are_remembered_across_requests_until_the_cache_is_cleared():
    def calls():
        return engine.generate([1], max_tokens=12, ignore_eos=True, speculate=4).stats.model_calls

    with unspool.load(ToyBackend(1000, memory=1, speculates=True)) as engine:
        assert calls() == 12
        assert calls() <= 5
        engine.clear_cache()
        assert calls() == 12


def test_a_model_drafting_for_itself_stops_where_plain_decoding_does(smol):
    prompt = [{"role": "user", "content": "What is the capital of France?"}]
    with unspool.load(SMOL, draft_model=SMOL) as engine:
        for options in ({"max_tokens": 40}, {"max_tokens": 3}, {"max_tokens": 20, "temperature": 1.0, "seed": 3}):
            plain = smol.generate(prompt, speculate=False, logprobs=0, **options)
            result = assert_stream_joins(engine.stream(prompt, speculate=8, logprobs=0, **options), plain)
            assert (result.logprobs, result.finish_reason) == (plain.logprobs, plain.finish_reason)
            assert result.stats.model_calls <= 2 + len(plain.tokens) // 9 and result.stats.accepted_tokens
        assert engine.generate(prompt, max_tokens=20).stats.drafted_tokens
        assert_no_leak(engine)


def test_drafts_from_malformed_json_leave_the_grammar_whole(gpt2):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "string"}},
        "required": ["a", "b"],
    }
    prompt, options = '{"a": 1,, "b": "x y" z]] ' * 6, {"constraint": unspool.JsonSchema(schema), "max_tokens": 30}
    drafted, plain = (gpt2.generate(prompt, speculate=setting, **options) for setting in (6, False))
    assert (drafted.tokens, drafted.value) == (plain.tokens, plain.value)
    assert drafted.stats.accepted_tokens < drafted.stats.drafted_tokens


def test_a_broken_draft_model_harms_nothing():
    draft = ToyBackend(Letters.vocab_size)
    draft.logits = lambda tokens, context: 1 / 0
    with toy_engine(draft_model=draft) as engine:
        options = {"max_tokens": 9, "ignore_eos": True}
        assert engine.generate("ab", speculate=3, **options).tokens == engine.generate("ab", **options).tokens
        assert len(draft.feeds) == 1 and not draft.states


def test_a_chat_is_read_once_and_its_answer_is_built_and_walked_once():
    stage = Stage(OURS["tagged"])
    line = '<call>{"name": "note", "arguments": {"text": "a"}}</call>'
    with (
        mock.patch.object(prompts, "read_messages", wraps=prompts.read_messages) as read,
        mock.patch.object(Answer, "start", autospec=True, side_effect=Answer.start) as start,
        mock.patch.object(AnswerState, "advance", autospec=True, side_effect=AnswerState.advance) as advance,
    ):
        result = stage.say(line, tools=TOOLS, constraint=unspool.JsonSchema({"type": "integer"}))
    assert result.value == [{"name": "note", "arguments": {"text": "a"}}]
    assert read.call_count == start.call_count == 1
    assert advance.call_count <= len(result.tokens)
