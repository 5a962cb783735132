"""A table in, and the same table with answers out, as pandas and LibreOffice read it."""

import csv
import datetime
import json
import re
import shutil
import subprocess
import zipfile
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import unspool
from tests.batch.jobs import COMMAND, batch, count_lines, wait_for_lines, write_rows
from unspool.batch.columns import Columns
from unspool.batch.output import Output
from unspool.batch.source import open_source

FRAME = pd.DataFrame(
    {"Code": ["007", "1e3", "x"], "Subject": ["Café", "東京", "Да"], "Body": ['a, "b"', "c\nd", "e;f"]}
)
PROMPTS = [f"{subject}: {body}" for subject, body in zip(FRAME.Subject, FRAME.Body, strict=True)]
LABELS = ["--label", "très bien", "--label", "no"]
FORMULAS = ["=1+1", "+E2", "-1+1", "@SUM(1,1)", "\t=1+1", " =1+1", "a;=1+1", "a\t=1+1", "#N/A", "<r><t>a</t></r>"]


def save(frame, path):
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False, engine="openpyxl")
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")
    return path


def load(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    if path.suffix == ".xlsx":
        return pd.read_excel(path, dtype={"Code": str})
    return pd.read_csv(path, dtype={"Code": str}, sep="\t" if path.suffix == ".tsv" else ",")


def as_libreoffice_opens(paths, folder):
    """Each file's first sheet, after LibreOffice has read it and saved it as a workbook."""
    if not shutil.which("soffice"):
        pytest.skip("LibreOffice is not installed")
    command = [
        "soffice",
        f"-env:UserInstallation={(folder / 'profile').as_uri()}",
        "--headless",
        "--convert-to",
        "xlsx",
    ]
    for path in paths:
        # Its import dialog cuts at commas, semicolons and tabs by default.
        dialog = ["--infilter=Text - txt - csv (StarCalc):44/59/9,34,76"] if path.suffix == ".csv" else []
        subprocess.run([*command, *dialog, "--outdir", folder / "opened", path], check=True, capture_output=True)
        yield openpyxl.load_workbook(folder / "opened" / f"{path.stem}.xlsx").active


@pytest.fixture(scope="module")
def expected(tiny):
    with unspool.load(tiny) as engine:
        return engine.classify(PROMPTS, LABELS[1::2], "Sort it.")


@pytest.mark.parametrize("output", ["csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize("given", ["csv", "xlsx", "parquet", "jsonl"])
def test_any_format_in_and_any_out(tiny, expected, tmp_path, given, output):
    source, output = tmp_path / f"in.{given}", tmp_path / f"out.{output}"
    write_rows(source, FRAME.to_dict("records")) if given == "jsonl" else save(FRAME, source)
    assert (
        batch(source, "-o", output, "-m", tiny, "--template", "{subject}: {body}", "--system", "Sort it.", *LABELS) == 0
    )
    table = load(output)
    assert list(table) == [*FRAME, "label", "probability"]
    assert table[list(FRAME)].values.tolist() == FRAME.values.tolist()
    assert table.label.tolist() == [result.value for result in expected]
    assert table.probability.tolist() == pytest.approx([max(result.probabilities.values()) for result in expected])


@pytest.mark.parametrize("separator", ";|\t")
def test_a_csv_keeps_its_separator_and_its_columns(tiny, tmp_path, separator):
    rows = [["", "Answer", "prompt", "Answer"], ["0", "-1,5", "a", "z"], ["1", "", "", "y"]]
    (tmp_path / "in.csv").write_text("Title\n\n" + "".join(separator.join([*row, "\n"]) for row in rows))
    assert batch(tmp_path / "in.csv", "-o", tmp_path / "out.csv", "-m", tiny, "--choice", "yes") == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file, delimiter=separator)) == [
            [*rows[0], "answer_3", "error"],
            [*rows[1], "yes", ""],
            [*rows[2], "", "the row's 'prompt' is missing or empty"],
        ]


def test_each_field_of_a_value_is_a_column_of_its_type(tiny, tmp_path):
    values = [{"n": 1, "x": 1, "id": 2**60, "tags": ["é"]}, {"n": None, "x": 0.5, "error": False}]
    fields = [{name: {"const": item} for name, item in value.items()} for value in values]
    schemas = [
        {"type": "object", "properties": own, "required": [*own], "additionalProperties": False} for own in fields
    ]
    rows = [{"prompt": "a", "schema": schema} for schema in schemas] + [{"prompt": "a", "max_tokens": 1}]
    assert batch(write_rows(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.parquet", "-m", tiny) == 0
    table = pq.read_table(tmp_path / "out.parquet").drop_columns(["prompt", "schema", "max_tokens", "answer"])
    assert list(table.to_pydict().items()) == [
        ("n", [1, None, None]),
        ("x", [1.0, 0.5, None]),
        ("id", [2**60, None, None]),
        ("tags", ['["é"]', None, None]),
        ("error", [None, False, None]),
        ("finish_reason", [None, None, "length"]),
    ]


def test_parquet_keeps_its_types_and_its_empty_rows(tiny, tmp_path):
    given = pa.table(
        {
            "prompt": pa.array(["a", None, "b"]).dictionary_encode(),
            "at": pa.array([1, None, 3], pa.timestamp("ns", "Europe/Paris")),
            "price": [Decimal("1.10"), None, Decimal("2.25")],
            "image": [{"bytes": b"\x89PNG"}, None, {"bytes": b"\xff"}],
            "small": pa.array([1, None, 3], pa.int8()),
        }
    )
    pq.write_table(given, tmp_path / "in.parquet", row_group_size=2)
    for name in ("out.parquet", "out.xlsx", "out.csv", "out.jsonl"):
        assert batch(tmp_path / "in.parquet", "-o", tmp_path / name, "-m", tiny, "--choice", "yes") == 0
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.select(given.column_names).to_pylist() == given.to_pylist()
    assert table.schema.types[:5] == given.schema.types
    assert table["answer"].to_pylist() == ["yes", None, "yes"]


def test_a_workbook_as_people_keep_it(tiny, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "on the data"])
    cells = [datetime.datetime(2024, 5, 3), 12, 0.1, True, "a_x000D_\nb"]
    for name, state in [("Old", "hidden"), ("March", "visible"), ("April", "visible")]:
        sheet = book.create_sheet(name)
        sheet.sheet_state = state
        for row in [["Report"], [], ["Day", "Count", "Share", "Paid", "Text"], [], cells]:
            sheet.append([None, *row, None, ""])
    book.save(tmp_path / "in.xlsx")
    template = "{day} {count} {share} {paid} {text}"
    with open_source(tmp_path / "in.xlsx", columns=Columns(template=template), sheet="March") as source:
        assert [(row.line, row.prompt) for row in source.rows()] == [(5, "2024-05-03 12 0.1 true a\nb")]
    flags = ["--template", template, "--choice", "\x1b_x0041_", "--sheet", "April"]
    assert batch(tmp_path / "in.xlsx", "-o", tmp_path / "out.xlsx", "-m", tiny, *flags) == 0
    with open_source(tmp_path / "out.xlsx", columns=Columns("answer")) as source:
        assert [given for _, given in source.entries()] == [[None, *cells[:4], "a\nb", "\x1b_x0041_"]]


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("unspool.tables.MAX_WORKBOOK_BYTES", 10**6)
    with zipfile.ZipFile(save(FRAME, tmp_path / "in.xlsx"), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", bytes(2 * 10**6))
    assert batch(tmp_path / "in.xlsx", "-o", tmp_path / "out.csv", "-m", tiny, "--column", "body") == 2
    assert "unpacks to 2 MB, over the limit of 1 MB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "output", "flags", "message"),
    [
        ("a", "out.csv", ["--template", "{subject} {bdy}"], "'bdy'; its columns are 'Code', 'Subject', 'Body'"),
        ("a" * 40_000, "out.xlsx", ["--column", "body"], "cannot hold row 1"),
        ("a", "out.ods", ["--column", "body"], "cannot write .ods"),
        ("a", "mine.csv", ["--column", "body"], "not as this job wrote it"),
    ],
    ids=["column", "long cell", "format", "another file"],
)
def test_a_refusal_comes_before_the_model_and_writes_nothing(tmp_path, capsys, body, output, flags, message):
    (tmp_path / "mine.csv").write_text("mine")
    source = save(FRAME.assign(Body=body), tmp_path / "in.csv")
    assert batch(source, "-o", tmp_path / output, "-m", "./nowhere", *flags) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "mine.csv"]
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_a_table_is_replaced_by_a_retry_but_never_after_someone_has_edited_it(tiny, tmp_path, capsys):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    arguments = [source, "-o", output, "-m", tiny, "--choice", "yes"]
    for text, flags in [("1,a\n2,\n", []), ("1,a\n2,b\n", ["--retry"]), ("1,a\n2,b\n3,c\n", [])]:
        source.write_text("id,prompt\n" + text)
        assert batch(*arguments, *flags) == 0
    assert (whole := output.read_text("utf-8-sig")) == "id,prompt,answer\n1,a,yes\n2,b,yes\n3,c,yes\n"
    output.write_text("corrected")
    assert (batch(*arguments), output.read_text()) == (2, "corrected")
    output.unlink()
    assert (batch(*arguments), output.read_text("utf-8-sig")) == (0, whole)
    assert "0 in this run" in capsys.readouterr().err.splitlines()[-1]


def test_a_job_that_is_stopped_as_it_writes_its_table_keeps_the_old_one(tiny, tmp_path, monkeypatch):
    def note_table(self, digest):
        real(self, digest)
        raise KeyboardInterrupt

    source, output, real = write_rows(tmp_path / "in.jsonl", ["a"]), tmp_path / "out.xlsx", Output.note_table
    arguments = [source, "-o", output, "-m", tiny, "--choice", "yes"]
    assert batch(*arguments) == 0
    write_rows(source, ["a", "b"])
    with monkeypatch.context() as patch:
        patch.setattr(Output, "note_table", note_table)
        assert (batch(*arguments), len(load(output))) == (130, 1)
    assert (batch(*arguments), len(load(output))) == (0, 2)


@pytest.mark.slow
def test_a_killed_job_gives_the_same_table(tiny, tmp_path):
    source = save(pd.DataFrame({"prompt": [f"Row {number}" for number in range(1500)]}), tmp_path / "in.parquet")
    arguments = [
        source,
        "-m",
        tiny,
        "--max-tokens",
        "2",
        "--concurrency",
        "8",
        "--temperature",
        "1",
        "--threads",
        "1",
        "-o",
    ]
    with subprocess.Popen([*COMMAND, *arguments, tmp_path / "out.csv"]) as process:
        try:
            wait_for_lines(process, tmp_path / "out.csv.progress", 100)
        finally:
            process.kill()
    assert count_lines(tmp_path / "out.csv.progress") < 1500 and not (tmp_path / "out.csv").exists()
    assert batch(*arguments, tmp_path / "out.csv") == batch(*arguments, tmp_path / "whole.csv") == 0
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


@pytest.fixture
def with_formulas(tiny, tmp_path):
    """Tables in which a name, the users' text and the model's text all look like formulas."""
    rows = [{"prompt": text, "=2+2": -5, "options": {"choice": [text]}} for text in FORMULAS]
    paths = [tmp_path / "text.csv", tmp_path / "book.xlsx"]
    for path in paths:
        assert batch(write_rows(tmp_path / "in.jsonl", rows), "-o", path, "-m", tiny) == 0
    return paths


def test_text_is_stored_as_text(with_formulas):
    text, book = with_formulas
    table = pd.read_csv(text, keep_default_na=False)
    assert table.prompt.tolist() == table.answer.tolist() == [f"'{cell}" for cell in FORMULAS[:6]] + FORMULAS[6:]
    assert table["'=2+2"].tolist() == [-5] * len(FORMULAS)
    assert not re.search(rb"<f[ >]", zipfile.ZipFile(book).read("xl/worksheets/sheet1.xml"))
    assert [(row[0], row[3]) for row in openpyxl.load_workbook(book).active.values][1:] == [(f, f) for f in FORMULAS]


@pytest.mark.slow
def test_libreoffice_finds_no_formula(with_formulas, tmp_path):
    (unguarded := tmp_path / "unguarded.csv").write_text("a;=1+1\n")
    control, *sheets = as_libreoffice_opens([unguarded, *with_formulas], tmp_path)
    assert control["B1"].data_type == "f"
    for sheet in sheets:
        assert [[cell.data_type for cell in row] for row in sheet.rows][1:] == [["s", "n", "s", "s"]] * len(FORMULAS)
        assert {cell.data_type for cell in sheet[1]} == {"s"}
        assert [json.loads(row[2])["choice"] for row in list(sheet.values)[1:]] == [[text] for text in FORMULAS]


@pytest.mark.slow
def test_libreoffice_opens_a_labelled_workbook(tiny, tmp_path):
    source, output = save(FRAME, tmp_path / "in.xlsx"), tmp_path / "out.xlsx"
    assert batch(source, "-o", output, "-m", tiny, "--template", "{subject}: {body}", *LABELS) == 0
    table = load(output)
    (sheet,) = as_libreoffice_opens([output], tmp_path)
    assert list(sheet.values) == [tuple(table), *((*row[:4], pytest.approx(row[4])) for row in table.values)]


def rows_of(path, sheet=""):
    with open_source(path, columns=Columns(template="{subject} {body}"), sheet=sheet) as source:
        return list(source.rows())


def test_no_sheet_with_rows_is_left_out_unless_another_is_named(tmp_path):
    path = tmp_path / "in.xlsx"
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        for name, rows in {"Blank": FRAME[:0], "March": FRAME[:1]}.items():
            rows.to_excel(book, sheet_name=name, index=False)
    assert [row.prompt for row in rows_of(path)] == ['Café a, "b"']
    with pd.ExcelWriter(path, engine="openpyxl", mode="a") as book:
        FRAME[2:].to_excel(book, sheet_name="April", index=False)
    assert [row.prompt for row in rows_of(path, "April")] == ["Да e;f"]
    with pytest.raises(unspool.InputError, match="'March', 'April'; choose one with --sheet"):
        rows_of(path)
    with pytest.raises(unspool.InputError, match="no visible sheet named 'May', only 'Blank', 'March', 'April'"):
        rows_of(path, "May")
    with pytest.raises(unspool.InputError, match="--sheet is for workbooks"):
        rows_of(save(FRAME, tmp_path / "in.csv"), "May")


def with_formulas_never_computed(path, placeholder):
    """openpyxl saves no value with a formula, and XlsxWriter saves 0."""
    frame = pd.DataFrame({"Subject": ["a", "b", "c", None], "Body": ['=A2&"!"', "=1-1", "text", '=""'], "Sum": "=2+2"})
    with zipfile.ZipFile(save(frame, path.with_name("made.xlsx"))) as made, zipfile.ZipFile(path, "w") as book:
        for name in made.namelist():
            book.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>%b</v>" % placeholder, made.read(name)))
    return path


@pytest.mark.parametrize("placeholder", [b"", b"0"])
def test_a_formula_that_was_never_computed_fails_the_row_that_needs_it(tmp_path, placeholder):
    rows = rows_of(with_formulas_never_computed(tmp_path / "in.xlsx", placeholder))
    assert ["'body' was never computed" in str(row.fault) for row in rows] == [True, True, False, True]
    assert (rows[2].prompt, rows[2].extra["Sum"]) == ("c text", "=2+2")


@pytest.mark.slow
def test_formulas_that_a_spreadsheet_has_computed_give_their_values(tmp_path):
    list(as_libreoffice_opens([with_formulas_never_computed(tmp_path / "in.xlsx", b"")], tmp_path))
    *rows, empty = rows_of(tmp_path / "opened" / "in.xlsx")
    assert [(row.prompt, row.fault) for row in rows] == [("a a!", None), ("b 0", None), ("c text", None)]
    assert "missing or empty" in empty.fault and empty.extra == {"Sum": 4}
