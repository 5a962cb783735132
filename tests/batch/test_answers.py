import json
import random
from contextlib import closing
from itertools import count

import jsonschema
import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

import unspool
from tests.batch.jobs import batch, read_records, write_rows
from unspool.backends import from_function
from unspool.batch.answers import answer_rows
from unspool.batch.job import plan_job
from unspool.batch.order import by_shared_start
from unspool.batch.rows import Row

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module")
def engine(tiny):
    with unspool.load(tiny) as engine:
        yield engine


@pytest.fixture
def run(tiny, tmp_path):
    def records(rows, *flags):
        assert batch(write_rows(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl", "-m", tiny, *flags) == 0
        return read_records(tmp_path / "out.jsonl")

    return records


def user(text):
    return [{"role": "user", "content": text}]


def test_each_row_gets_what_the_library_gives(run, engine):
    system = [{"role": "system", "content": "Be brief."}]
    cases = [
        ({"prompt": "One"}, user("One"), {}),
        ({"prompt": "One", "raw": True}, "One", {}),
        ({"prompt": [5, 6, 7]}, [5, 6, 7], {}),
        ({"messages": user("Two"), "max_tokens": 9}, user("Two"), {"max_tokens": 9}),
        ({"prompt": "Two", "system": "Be brief."}, system + user("Two"), {}),
        ({"prompt": "Three", "temperature": 1}, user("Three"), {"temperature": 1, "seed": 6}),
        ({"prompt": "Three", "temperature": 1, "seed": 1}, user("Three"), {"temperature": 1, "seed": 1}),
        ({"prompt": "Four", "beams": 3, "n": 2}, user("Four"), {"beams": 3, "n": 2}),
        ({"prompt": "Five", "choice": ["a", "b"]}, user("Five"), {"constraint": unspool.Choice(["a", "b"])}),
        (
            {"prompt": "Six", "negative_prompt": "No", "guidance_scale": 3},
            user("Six"),
            {"negative_prompt": user("No"), "guidance_scale": 3},
        ),
    ]
    records = run([row for row, _, _ in cases], "--max-tokens", 6, "--logprobs", 0, "--concurrency", 3)
    assert [record["id"] for record in records] == list(range(1, len(cases) + 1))
    for record, (_, prompt, options) in zip(records, cases, strict=True):
        expected = engine.generate(prompt, **{"max_tokens": 6, "logprobs": 0, **options})
        assert (record["text"], record["logprobs"], record["error"]) == (expected.text, expected.logprobs, None)
        assert [c["tokens"] for c in record.get("candidates", [record])] == [c.tokens for c in expected.candidates]


def test_a_rows_constraint_replaces_the_jobs(run):
    plain, own = run([{"prompt": "a"}, {"prompt": "a", "schema": SCHEMA}], "--regex", "[0-9]{2}", "--max-tokens", 30)
    assert plain["value"].isdecimal()
    jsonschema.validate(own["value"], SCHEMA)


def test_bad_rows_get_errors_and_the_rest_finish(run, capsys):
    faults = [
        ({"prompt": "x" * 600}, "512"),
        ({"prompt": "a", "regex": "("}, "regex"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens"),
        ({"prompt": "a", "raw": "yes"}, "raw"),
        ({"prompt": "a", "raw": True, "system": "b"}, "system"),
        ({"prompt": "a", "routing": {"budget": 1}}, "workspace"),
        ({"prompt": [99999]}, "out of range"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": "half \udc80"}, "not text"),
        ({"messages": [{"role": "user"}, 3]}, "message"),
    ]
    *bad, good = run([{"id": f"r{i}", **row} for i, (row, _) in enumerate([*faults, ({"prompt": "a"}, "")])], "-n", 1)
    for index, (record, (_, cause)) in enumerate(zip(bad, faults, strict=True)):
        assert (record["id"], record["line"], record["finish_reason"]) == (f"r{index}", index + 1, "error")
        assert cause in record["error"]
    assert good["error"] is None
    assert "11 rows, 10 failed" in capsys.readouterr().err


def test_other_fields_are_copied_as_strict_json_on_one_line(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "context": "x\\u2028y", "weight": 1e999}')
    with pytest.warns(unspool.UnspoolWarning, match="not shown to the model: 'context', 'weight'"):
        assert batch(tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "-m", tiny, "--max-tokens", 1) == 0
    (line,) = (tmp_path / "out.jsonl").read_text("utf-8").splitlines()
    assert json.loads(line)["extra"] == {"context": "x\u2028y", "weight": None}


def openai_row(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_openai_rows_get_openai_results(run, engine):
    chat, text, wrong, elsewhere = run(
        [
            openai_row("chat", "/v1/chat/completions", messages=user("Hi"), max_tokens=5),
            openai_row("text", "/v1/completions", prompt="Hi", temperature=0, max_tokens=5),
            openai_row("wrong", "/v1/completions", prompt="Hi", top_p=3),
            openai_row("elsewhere", "/v1/embeddings", input="Hi"),
        ]
    )
    assert [record["custom_id"] for record in (chat, text, wrong, elsewhere)] == ["chat", "text", "wrong", "elsewhere"]
    message = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message
    assert message.content == engine.generate(user("Hi"), max_tokens=5, temperature=1, seed=1).text
    choice = Completion.model_validate(text["response"]["body"]).choices[0]
    assert choice.text == engine.generate("Hi", max_tokens=5).text
    assert [r["response"]["status_code"] for r in (chat, text, wrong, elsewhere)] == [200, 200, 400, 404]
    assert chat["error"] is None
    assert "top_p" in wrong["error"]["message"]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (openai_row("a", "/v1/completions", prompt="Hi"), ["--max-tokens", 3], "options go in each body"),
        ({"question": "a"}, [], "--column"),
        ("a", ["--beams", 2, "--temperature", 1], "beams cannot"),
        ("a", ["--workers", 2], "--workers needs --ray"),
        ({"subject": "a"}, ["--template", "{subject}: {bdy}"], "no column named 'bdy'; its columns are 'subject'"),
        ("a", ["--template", "Hello"], "names no column"),
        ("a", ["--template", "{a}", "--column", "a"], "give one"),
        ("a", ["--label", "only"], "at least two labels"),
        ("a", ["--label", "a", "--label", "b", "--temperature", 1], "temperature does not apply"),
        ("a", ["--option-column", "colour"], "name of an option"),
        ("a", ["--format", "xml"], "--format"),
        ("a", ["--encoding", "base64"], "unknown encoding"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_output(tiny, tmp_path, capsys, row, flags, message):
    assert batch(write_rows(tmp_path / "in.jsonl", [row]), "-o", tmp_path / "out.jsonl", "-m", tiny, *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_a_job_in_which_every_row_fails_has_status_1(tiny, tmp_path):
    assert batch(write_rows(tmp_path / "in.jsonl", ["x" * 600]), "-o", tmp_path / "out.jsonl", "-m", tiny) == 1


def test_results_can_go_to_standard_output(tiny, tmp_path, capfd):
    assert batch(write_rows(tmp_path / "in.jsonl", ["a", "b"]), "-o", "-", "-m", tiny, "--max-tokens", 1) == 0
    assert [json.loads(line)["id"] for line in capfd.readouterr().out.splitlines()] == [1, 2]


def test_rows_are_read_only_a_bounded_way_ahead(tiny, engine):
    numbers = count(1)
    job = plan_job({"model": tiny}, {"max_tokens": 1}, concurrency=2)
    with closing(answer_rows(engine, job, (Row(n, n, n, "a") for n in numbers))) as records:
        assert [json.loads(next(records))["row"] for _ in range(100)] == list(range(1, 101))
    assert next(numbers) <= 100 + 2 * 16


def test_a_dead_engine_stops_the_job_instead_of_failing_its_rows(tiny):
    job = plan_job({"model": tiny}, {"max_tokens": 2}, concurrency=2)
    with unspool.load(tiny) as engine:
        records = answer_rows(engine, job, (Row(n, n, n, "a") for n in range(1, 500)))
        written = [next(records)]
    with pytest.raises(unspool.UnspoolError, match="closed"):
        for record in records:
            written.append(record)
    assert all(json.loads(record)["error"] is None for record in written)


@pytest.mark.parametrize(
    ("flags", "own"), [(["--temperature", 0.8], {"beams": 2}), (["--beams", 2], {"temperature": 0.8})]
)
def test_a_rows_strategy_replaces_the_jobs(run, engine, flags, own):
    (record,) = run([{"prompt": "a", **own}], "--max-tokens", 5, *flags)
    assert record["tokens"] == engine.generate(user("a"), max_tokens=5, seed=1, **own).tokens


def test_a_column_that_may_be_meant_as_an_option_is_named(tiny, engine, tmp_path):
    (tmp_path / "in.csv").write_text("Prefix,Name,Max Tokens,prompt\nMr.,Smith,4,Hello\n")
    with pytest.warns(unspool.UnspoolWarning) as caught:
        assert (
            batch(tmp_path / "in.csv", "-o", tmp_path / "out.jsonl", "-m", tiny, "--option-column", "Max Tokens") == 0
        )
    assert str(caught[-1].message) == "read as data, unless --option-column names them: 'Prefix'"
    assert read_records(tmp_path / "out.jsonl")[0]["tokens"] == engine.generate(user("Hello"), max_tokens=4).tokens


def test_a_model_out_of_memory_stops_the_job_instead_of_failing_its_rows():
    def model(tokens):
        raise MemoryError

    job = plan_job({"model": "any"}, {"max_tokens": 2}, concurrency=2)
    engine = unspool.load(from_function(model, vocab_size=4))
    with engine, pytest.raises(unspool.UnspoolError, match="MemoryError"):
        next(answer_rows(engine, job, [Row(1, 1, 1, [1, 2])]))


def test_labels_are_those_of_classify(run, engine):
    rows = ["Fine.", {"prompt": "Dull.", "system": "Judge."}, {"prompt": "a", "top_k": 2}, [1, 2], "x" * 600]
    good, own, *bad = run(rows, "--label", "yes", "--label", "no", "--system", "Decide.")
    assert good["probabilities"] == engine.classify(["Fine."], ["yes", "no"], "Decide.")[0].probabilities
    assert own["probabilities"] == engine.classify(["Dull."], ["yes", "no"], "Judge.")[0].probabilities
    for record, cause in zip(bad, ["top_k does not apply", "text", "512"], strict=True):
        assert cause in record["error"]


@pytest.mark.parametrize(("flags", "tokens"), [([], 2 + 9 + 3), (["--raw"], 1 + 6)])
def test_a_marker_in_a_cell_stays_text(run, flags, tokens):
    """The model has a token for each byte. The template's own marker is a control token only in raw text."""
    (record,) = run([{"body": "a</s>b"}], "--template", "<s>{body}", "--max-tokens", 1, *flags)
    assert record["prompt_tokens"] == tokens


def test_what_a_summary_quotes_is_escaped(run, capsys):
    run([{"prompt": "a", "schema": {"$ref": "#/a\x1b[2J\nforged"}}, {"prompt": "a", "max_tokens": 1}])
    printed = capsys.readouterr().err
    assert "forged" in printed and "\x1b" not in printed and "\nforged" not in printed


def shuffled_questions(documents, questions):
    texts = [f"{document:03} " * 70 + f"Q{question}" for document in range(documents) for question in range(questions)]
    random.Random(0).shuffle(texts)
    return texts


def test_rows_that_start_alike_move_up_and_others_keep_their_order():
    texts = ["Same instruction. " * 20 + text for text in shuffled_questions(5, 4)]
    ordered = by_shared_start([Row(number, 1, 1, user(text)) for number, text in enumerate(texts)])
    firsts = list(dict.fromkeys(text[:-2] for text in texts))
    assert [texts[row.number] for row in ordered] == sorted(texts, key=lambda text: firsts.index(text[:-2]))
    short = [Row(number, 1, 1, text) for number, text in enumerate("bab")]
    assert by_shared_start(short) == short


def test_each_document_is_computed_once_under_a_small_cache(tiny, monkeypatch):
    rows = [Row(number, 1, 1, text) for number, text in enumerate(shuffled_questions(20, 10), 1)]
    job = plan_job({"model": tiny}, {"max_tokens": 2, "speculate": False}, concurrency=64)

    def tokens_and_records():
        with unspool.load(tiny) as engine:
            size = engine.generate(user(rows[0].prompt), max_tokens=2).stats.cache_bytes
        with unspool.load(tiny, cache_bytes=5 * size) as engine:
            forward, fed = engine.backend.forward, []
            monkeypatch.setattr(engine.backend, "forward", lambda feeds: fed.extend(feeds) or forward(feeds))
            records = list(answer_rows(engine, job, rows))
        return np.sum([len(feed.tokens) for feed in fed]), records

    tokens, records = tokens_and_records()
    monkeypatch.setattr("unspool.batch.answers.by_shared_start", list)
    tokens_in_input_order, expected = tokens_and_records()
    assert records == expected
    assert tokens < 2 * 20 * 290 < tokens_in_input_order / 2


def test_rows_are_steered_and_give_their_hidden_states(run, engine, tiny, tmp_path):
    steer = {"0": [3.0] * 64}
    plain, steered = run(["a", {"prompt": "a", "steer": steer}], "--hidden-states", -1, "--max-tokens", 3)
    for record, options in [(plain, {}), (steered, {"steer": steer})]:
        trace = engine.generate(user("a"), max_tokens=3, hidden_states=[-1], **options).trace
        assert record["hidden_states"] == [{"-1": entry["hidden_states"][-1].tolist()} for entry in trace]
    assert plain["hidden_states"] != steered["hidden_states"]
    assert (
        batch(tmp_path / "in.jsonl", "-o", tmp_path / "out.csv", "-m", tiny, "--hidden-states", -1, "--max-tokens", 3)
        == 0
    )
    assert json.dumps(plain["hidden_states"]).replace('"', '""') in (tmp_path / "out.csv").read_text("utf-8")


def test_options_that_a_row_cannot_use_are_refused_by_name(run):
    rows = [{"prompt": "a", "stop_when": "done"}, {"prompt": "a", "suffix": "Jr."}, "a"]
    stopping, suffixed, _ = run(rows, "--max-tokens", 1)
    assert "stop_when" in stopping["error"] and "suffix fills in plain text" in suffixed["error"]


def test_a_json_field_that_may_be_an_option_or_data_is_not_guessed_at(tiny, tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"question": "Which?", "choice": ["tea"]}])
    job = [source, "-m", tiny, "--max-tokens", 4, "-o"]
    assert batch(*job, tmp_path / "a.jsonl", "--column", "question") == 2
    assert "options or data: 'choice'" in capsys.readouterr().err and not (tmp_path / "a.jsonl").exists()
    assert batch(*job, tmp_path / "a.jsonl", "--column", "question", "--option-column", "choice") == 0
    assert read_records(tmp_path / "a.jsonl")[0]["value"] == "tea"
    with pytest.warns(unspool.UnspoolWarning):
        assert batch(*job, tmp_path / "b.jsonl", "--template", "{question}") == 0
    assert read_records(tmp_path / "b.jsonl")[0]["extra"]["choice"] == ["tea"]
