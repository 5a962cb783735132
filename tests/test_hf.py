"""LogitsProcessor inside transformers' generate(), and called by hand."""

import json

import pytest
import torch
from jsonschema import validate
from transformers import GPT2Config, GPT2LMHeadModel, T5Config, T5ForConditionalGeneration

import unspool
from tests.constraints.drive import BYTES, LLAMA, tokenizer_of
from tests.constraints.machines import Sum, SumState
from unspool import Choice, InputError, JsonSchema, Regex
from unspool.hf import LogitsProcessor

END = 256
SCHEMA = {
    "type": "object",
    "properties": {"s": {"type": "string"}, "u": {"type": "array", "uniqueItems": True, "items": {"enum": [1, 2]}}},
    "required": ["s", "u"],
}
STRATEGIES = [
    {},
    {"do_sample": True, "top_k": 0, "num_return_sequences": 2},
    {"num_beams": 3, "num_return_sequences": 3},
    {"num_beams": 3, "do_sample": True},
]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128, "initializer_range": 0.3}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=260, eos_token_id=END, bos_token_id=END, pad_token_id=END, **sizes)
    ).eval()


def processor_for(constraint, prompt_length=1, **more):
    return LogitsProcessor(
        constraint, prompt_length=prompt_length, **{"eos_token_id": END, "tokenizer": tokenizer_of(BYTES), **more}
    )


@pytest.mark.sweep
@pytest.mark.parametrize("options", STRATEGIES)
@pytest.mark.parametrize("budget", [18, 25])
def test_padded_batches_are_valid_within_the_budget(model, options, budget):
    torch.manual_seed(0)
    prompts = torch.tensor([[END, END, 7], [3, 4, 5]])
    processor = processor_for(JsonSchema(SCHEMA), 3, max_new_tokens=budget, pad_token_id=END, closed_as_length=False)
    rows = model.generate(
        prompts, attention_mask=prompts != END, logits_processor=[processor], max_new_tokens=budget, **options
    )
    for row in rows:
        validate(value := json.loads(tokenizer_of(BYTES).decode(row[3:].tolist())), SCHEMA)
        assert processor.parse(row) == value


@pytest.mark.slow
def test_greedy_equals_the_engine_and_a_processor_can_be_used_again(model):
    for constraint, budget in (JsonSchema(SCHEMA), 30), (Sum(17), 5):
        processor = processor_for(constraint, 2, max_new_tokens=budget, closed_as_length=False)
        with unspool.load(model, tokenizer=tokenizer_of(BYTES)) as engine:
            for prompt in [3, 4], [9, 8], [3, 4]:
                row = model.generate(torch.tensor([prompt]), logits_processor=[processor], max_new_tokens=budget)[0]
                assert processor.parse(row) == engine.generate(prompt, constraint=constraint, max_tokens=budget).value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "line"), [(JsonSchema(SCHEMA), '{"s": "Rotterdam", "u": [2, 1]}'), (Regex("[0-9]+"), "48210")]
)
def test_parse_raises_exactly_where_the_limit_has_changed_the_value(model, constraint, line):
    def wanted(ids, scores):
        scores = torch.zeros_like(scores)
        scores[:, [*line.encode(), END][min(ids.shape[1] - 1, len(line))]] = 20
        return scores

    outcomes = []
    for budget in range(15 if "s" in line else 1, len(line) + 3):
        processor = processor_for(constraint, max_new_tokens=budget)
        [row] = model.generate(torch.tensor([[5]]), logits_processor=[wanted, processor], max_new_tokens=budget)
        try:
            outcomes.append(processor.parse(row))
        except InputError as error:
            assert "closed early" in str(error) and budget <= len(line)
    assert len(outcomes) >= 2 and all(value in (line, json.loads(line)) for value in outcomes)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}])
def test_more_beams_than_strings_give_legal_strings(model, options):
    torch.manual_seed(0)
    processor = processor_for(Choice(["ab1", "ac22", "b333"]), max_new_tokens=8)
    rows = model.generate(
        torch.tensor([[5]]),
        logits_processor=[processor],
        num_beams=8,
        num_return_sequences=3,
        max_new_tokens=8,
        **options,
    )
    values = set(map(processor.parse, rows))
    assert values <= {"ab1", "ac22", "b333"} and (options or len(values) == 3)


def test_drafts_may_be_taken_back(model):
    prompt, options = torch.tensor([list(b"ab-ab-abab-")]), {"max_new_tokens": 16}
    options["logits_processor"] = [processor_for(Regex(r"([ab]{2}-)+\."), 11, max_new_tokens=16)]
    assert torch.equal(model.generate(prompt, prompt_lookup_num_tokens=4, **options), model.generate(prompt, **options))


def test_an_encoder_decoder_starts_its_text_with_a_word_marker():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(
        T5Config(vocab_size=300, eos_token_id=END, decoder_start_token_id=END, **sizes)
    ).eval()
    tokenizer = tokenizer_of(LLAMA)
    processor = processor_for(
        Regex("(yes|no)[0-9]+"), tokenizer=tokenizer, max_new_tokens=5, pad_token_id=0, closed_as_length=False
    )
    for row in model.generate(
        torch.tensor([[3, 4, 5], [6, 7, 8]]), logits_processor=[processor], num_beams=2, max_new_tokens=5
    ):
        tokens = row[1:].tolist()
        assert processor.parse(row) == tokenizer.decode(tokens[: tokens.index(END)] if END in tokens else tokens)
        assert tokenizer.decode_continuation(tokens).startswith((" y", " n"))


def test_scores_are_copied_and_free_text_is_not_narrowed():
    processor = processor_for(JsonSchema({"type": "string"}), max_new_tokens=9, candidates=8)
    scores = torch.randn(1, 260, dtype=torch.bfloat16)
    before = scores.clone()
    masked = processor(torch.tensor([[1, ord('"')]]), scores)
    assert torch.equal(scores, before) and masked.dtype == scores.dtype
    assert torch.equal(masked[0, 35:92], scores[0, 35:92])
    assert masked[0, :32].isneginf().all() and masked[0, END:].isneginf().all()


def test_each_step_reads_only_the_new_token():
    advances = []

    class Counting(SumState):
        def advance(self, token):
            advances.append(token)
            super().advance(token)

    processor = LogitsProcessor(Sum(100, Counting), prompt_length=1, eos_token_id=0)
    for length in range(50):
        processor(torch.tensor([[1] + [10] * length]), torch.zeros(1, 20))
    assert len(advances) == 49


def test_padding_after_the_end_is_ignored():
    scores = torch.full((1, 20), -torch.inf)
    masked = LogitsProcessor(Sum(2), prompt_length=1, eos_token_id=[3, 4], pad_token_id=0)(
        torch.tensor([[1, 11, 4, 0, 0]]), scores
    )
    assert masked[0].isfinite().nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    ("settings", "ids", "scores", "message"),
    [
        ({"prompt_length": 4}, [1, 2], torch.zeros(20), "prompt_length is 4, but input_ids has only 2"),
        ({"prompt_length": -1}, [1], torch.zeros(20), "prompt_length must be"),
        ({"eos_token_id": 12}, [1], torch.zeros(20), "eos_token_id 12 lies inside"),
        ({"pad_token_id": 13}, [1], torch.zeros(20), "pad_token_id 13 lies inside"),
        ({"eos_token_id": 20}, [1], torch.zeros(20), "eos_token_id 20 is outside"),
        ({}, [1], torch.zeros(12), "outside the model's vocabulary of 12"),
        ({}, [1, 10, 0], torch.zeros(20), "end token 0 came before the constraint was complete"),
        ({}, [1, 10, 5], torch.zeros(20), "not a legal prefix.*token 5"),
        ({}, [1], torch.zeros(20).index_fill(0, torch.arange(10, 15), -torch.inf), "suppressed by another"),
        ({"max_new_tokens": 1}, [1], torch.zeros(20), "max_new_tokens=2 would do"),
    ],
)
def test_mistakes_are_named(settings, ids, scores, message):
    with pytest.raises(InputError, match=message):
        LogitsProcessor(Sum(9), **{"prompt_length": 1, "eos_token_id": 0, **settings})(
            torch.tensor([ids]), scores[None]
        )


def test_text_needs_a_tokenizer_that_fits_the_model():
    with pytest.raises(InputError, match="pass tokenizer="):
        LogitsProcessor(Regex("a"), prompt_length=1, eos_token_id=0)
    with pytest.raises(InputError, match="too small for a tokenizer of 257"):
        processor_for(Regex("a"), eos_token_id=0)(torch.tensor([[1]]), torch.zeros(1, 200))


def test_only_an_overruled_model_is_kept_from_further_digits():
    processor = processor_for(JsonSchema(list[int]))

    def offered(best):
        scores = torch.zeros(1, 260)
        scores[0, [ord(best), ord("2"), ord("]")]] = torch.tensor([9.0, 5.0, 3.0])
        return bool(processor(torch.tensor([[5, *b"[1"]]), scores)[0, ord("2")].isfinite())

    assert offered("5") and not offered(".")
