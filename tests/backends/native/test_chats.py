"""States that cannot be cut back still serve later requests, through the snapshots that the loop keeps."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import unspool
from tests.backends.native.checkpoints import random_tokens, write
from tests.backends.native.configs import GEMMA3, GRANITE_HYBRID, LFM2, QWEN3_5_MOE

# Like Qwen's: the prompt opens a thought, and only the answers since the user last spoke keep theirs.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for message in messages %}{% if message.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}
{%- for message in messages %}<|start|>{{ message.role }}
{% if message.role == 'assistant' and loop.index > last.user %}<think>...</think>{% endif %}{{ message.content }}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant
<think>{% endif %}"""
SYSTEM = {"role": "system", "content": "Answer in few words, and never guess."}
SETTINGS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(params=[QWEN3_5_MOE, GRANITE_HYBRID, LFM2, GEMMA3], ids=lambda config: config["model_type"])
def folder(request, tmp_path):
    folder = write(tmp_path / "model", request.param | {"vocab_size": 258, "max_position_embeddings": 4000})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


@pytest.fixture
def engine(folder):
    with unspool.load(folder, threads=1) as engine:
        yield engine


def user(text):
    return {"role": "user", "content": text}


def length(engine, messages):
    return len(engine.encode(messages, template_args={"add_generation_prompt": False}))


def assert_as_from_a_cold_cache(engine, asked):
    for prompt, result in asked:
        engine.clear_cache()
        cold = engine.generate(prompt, **SETTINGS)
        assert (cold.stats.cached_tokens, cold.tokens, cold.logprobs) == (0, result.tokens, result.logprobs)


@pytest.mark.slow
def test_each_turn_reuses_all_that_the_template_does_not_rewrite(engine):
    messages, asked, earlier = [SYSTEM], [], 0
    for turn in range(5):
        messages = [*messages, user(f"Question number {turn}?")]
        asked.append((messages, result := engine.generate(messages, **SETTINGS)))
        assert result.stats.cached_tokens >= earlier
        earlier = length(engine, messages)
        messages = [*messages, {"role": "assistant", "content": f"Answer number {turn}."}]
    assert_as_from_a_cold_cache(engine, asked)


@pytest.mark.slow
def test_answers_that_the_next_question_rewrites(engine):
    question = [SYSTEM, user("Look it up, and then look up that.")]
    step = [{"role": "assistant", "content": "I am looking."}, {"role": "observation", "content": "Found nothing."}]
    prompts = [question + step, question + step + step, [*question, *step, *step, step[0], user("And now?")]]
    asked = [(prompt, engine.generate(prompt, **SETTINGS)) for prompt in prompts]
    assert asked[1][1].stats.cached_tokens >= length(engine, question + step)
    assert asked[2][1].stats.cached_tokens >= length(engine, question)
    assert_as_from_a_cold_cache(engine, asked)


@pytest.mark.slow
def test_another_chat_reuses_the_system_message_and_a_retry_the_question(engine):
    first, second = [SYSTEM, user("Why is the sky blue?")], [SYSTEM, user("How far is the moon?")]
    asked = [(prompt, engine.generate(prompt, **SETTINGS)) for prompt in (first, second, first)]
    assert asked[1][1].stats.cached_tokens >= length(engine, [SYSTEM])
    assert asked[2][1].stats.cached_tokens >= length(engine, first)
    assert_as_from_a_cold_cache(engine, asked)


@pytest.mark.slow
def test_plain_prompts_reuse_themselves_and_learn_where_they_part(engine):
    stem = random_tokens(100)
    prompts = [[*stem, 1, *stem], [*stem, 1, *stem], [*stem, 2, *stem], [*stem, 3, *stem]]
    asked = [(prompt, engine.generate(prompt, **SETTINGS)) for prompt in prompts]
    assert [result.stats.cached_tokens for _, result in asked] == [0, 200, 0, 100]
    assert_as_from_a_cold_cache(engine, asked)


@pytest.mark.slow
def test_cache_bytes_bounds_states_snapshots_and_a_draft_model(folder, engine):
    prompts = [[SYSTEM, user(f"Question number {number}?")] for number in range(12)]
    settings = SETTINGS | {"n": 2, "temperature": 1.0, "seed": 0, "speculate": 3}
    expected = [result.tokens for result in engine.generate_batch(prompts, **settings)]
    limit = 5 * engine.backend.bytes_needed(100)
    with unspool.load(folder, threads=1, cache_bytes=limit, draft_model=folder) as bounded:
        scheduler, peaks = bounded._loop.scheduler, []
        for backend in (scheduler.backend, scheduler.draft_backend):
            backend.forward = lambda feeds, run=backend.forward: (run(feeds), peaks.append(scheduler.used_bytes()))[0]
        results = bounded.generate_batch(prompts, **settings)
    assert [result.tokens for result in results] == expected
    assert sum(result.stats.preemptions for result in results)
    assert limit / 2 < max(peaks) <= limit


@pytest.mark.slow
def test_snapshots_outlive_a_restart(folder, engine, tmp_path):
    system = {"role": "system", "content": "Answer in few words, and never guess. " * 4}
    first = [system, user("What is the first question, and what is its answer?")]
    second = [*first, {"role": "assistant", "content": "This one."}, user("And the second?")]
    asked = []
    for prompt in first, second, [system, user("Another chat.")]:
        with unspool.load(folder, threads=1, cache_dir=tmp_path / "kept") as restarted:
            asked.append((prompt, restarted.generate(prompt, **SETTINGS)))
    assert asked[1][1].stats.cached_tokens >= length(engine, first)
    assert asked[2][1].stats.cached_tokens >= length(engine, [system])
    assert_as_from_a_cold_cache(engine, asked)
