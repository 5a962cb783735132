import gzip
import io
import json
import random
import tracemalloc
from pathlib import Path

import pytest

from unspool import InputError, UnspoolWarning
from unspool.batch.columns import Columns
from unspool.batch.source import open_source


@pytest.fixture
def read(tmp_path):
    def rows(name, content, column=None, options=(), template=None, **how):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with open_source(tmp_path / name, columns=Columns(column, template, options), **how) as source:
            return list(source.rows())

    return rows


def requests(rows):
    assert [row.fault for row in rows] == [None] * len(rows)
    return [(row.id, row.prompt, row.options) for row in rows]


EXPECTED = [("a", 'Café, "au lait"', {"max_tokens": 12, "temperature": 0.5}), ("b", "Two\nlines; here", {})]
OBJECTS = [{"id": name, "prompt": prompt, **options} for name, prompt, options in EXPECTED]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CSV = 'id,prompt,max_tokens,temperature\na,"Café, ""au lait""",12,0.5\nb,"Two\nlines; here",,\n'
SEMICOLONS = 'ID;Prompt;Max Tokens;temperature\na;"Café, ""au lait""";12;0,5\nb;"Two\nlines; here";;\n'
SPELLINGS = {
    "plain.jsonl": JSONL,
    "no-suffix": JSONL,
    "blank-and-comments.jsonl": "// exported\n\n" + JSONL.replace("}\n", "},\n\n").rstrip(),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff"),
    "pandas.jsonl": JSONL.replace("12", "12.0").replace('here"', 'here", "max_tokens": null'),
    "nested.jsonl": "".join(json.dumps({"id": i, "prompt": p, "options": o}) + "\n" for i, p, o in EXPECTED),
    "array.json": json.dumps(OBJECTS),
    "indented-array.json": json.dumps(OBJECTS, indent=2),
    "array-in-lines.json": "[" + ",\n".join(map(json.dumps, OBJECTS)) + "]",
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
    "indented-with-commas.json": "".join(json.dumps(row, indent=2) + ",\n" for row in OBJECTS),
    "plain.csv": CSV,
    "export.txt": CSV,
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("lines\t", "lines;"),
    "title.csv": "My prompts,,,\n\n" + CSV + ",,,\n",
    "title-like-the-column.csv": "Prompt,,,\n" + CSV,
    "nested-nulls.jsonl": "".join(
        json.dumps({"id": i, "prompt": p, "options": o | {"seed": None}}) + "\n" for i, p, o in EXPECTED
    ),
    "spaced.csv": 'id, prompt, max_tokens, temperature\na, "Café, ""au lait""", 12, .5\nb, "Two\nlines; here"\n',
    "index.csv": ',id,prompt,max_tokens,temperature,\n0,a,"Café, ""au lait""",12.0,5e-1,\n1,b,"Two\nlines; here",,,\n',
    "header-again.csv": CSV.replace("b,", CSV.splitlines()[0] + "\nb,"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_and_encoding_gives_the_same_requests(read, name):
    options = () if "json" in name or name == "no-suffix" else ("max_tokens", "temperature")
    for newline in ("\n", "\r\n", "\r"):
        text = SPELLINGS[name].replace("\n", newline)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
            assert requests(read(name, text.encode(encoding), options=options)) == EXPECTED
    assert requests(read(name + ".gz", gzip.compress(text.encode()), options=options)) == EXPECTED


def test_plain_lines_are_split_only_at_line_ends(read):
    rows = read("a.txt", "\ufeffWrite a prompt for me, please\r\n\r\n {braces} \u2028kept\r\nlast")
    assert [(row.id, row.line, row.prompt) for row in rows] == [
        (1, 1, "Write a prompt for me, please"),
        (2, 3, " {braces} \u2028kept"),
        (3, 4, "last"),
    ]


def test_a_table_of_one_column_keeps_commas(read):
    assert [row.prompt for row in read("a.csv", 'prompt\nOne, two; three\n"Four\nfive"\n')] == [
        "One, two; three",
        "Four\nfive",
    ]


def test_ordinary_data_is_not_mistaken_for_a_header_or_for_openais_format(read):
    assert [row.prompt for row in read("a.csv", "prompt\nprompt\n")] == ["prompt"]
    (page,) = read("a.csv", "url,body\n/about,Our story\n", column="body")
    assert (page.url, page.prompt, page.extra) == (None, "Our story", {"url": "/about"})


def test_cells_are_typed_by_their_column(read):
    header = "id,question,stop,choice,ignore_eos,seed,regex,max_tokens,temperature,Note\n"
    cells = '007,12,5,"[""a""]",TRUE,9007199254740993,[1],1.000,"1,125",3\n'
    (row,) = read("a.csv", header + cells, column="question", options=tuple(header.split(",")[2:-1]))
    assert (row.id, row.prompt, row.extra) == ("007", "12", {"Note": "3"})
    assert row.options == {
        "stop": "5",
        "choice": ["a"],
        "ignore_eos": True,
        "seed": 9007199254740993,
        "regex": "[1]",
        "max_tokens": "1.000",  # Ambiguous, so it is left for the engine to refuse.
        "temperature": 1.125,
    }


def test_windows_encoding_is_read_with_a_warning_and_other_scripts_are_not_guessed(read):
    with pytest.warns(UnspoolWarning, match="cp1252"):
        rows = read("a.csv", (CSV * 5).encode("cp1252"), options=("max_tokens", "temperature"))
    assert requests(rows) == EXPECTED * 5
    russian = "Да, мир".encode("cp1251")
    with pytest.raises(InputError, match="--encoding"):
        read("a.txt", russian)
    assert read("a.txt", russian, encoding="cp1251")[0].prompt == "Да, мир"


@pytest.mark.parametrize(
    ("line", "row_id", "fault"),
    [
        ('{"id": "x", "prompt": "cut', "x", "not valid JSON"),
        ('{"id": 5, "prompt": "a", "top_p": NaN}', 5, "NaN"),
        ("[" * 100_000, 2, "not valid JSON"),
        ("12", 2, "must be an object"),
        ('{"id": "x", "text": "a"}', "x", "'prompt' is missing or empty"),
        ('{"prompt": "a", "messages": []}', 2, "both 'prompt' and 'messages'"),
        ('{"id": "x", "prompt": "a", "notes": ' + "[" * 700 + "]" * 700 + "}", "x", "nested more than 100"),
        ('{"prompt": "a", "max_token": 3}', 2, "did you mean 'max_tokens'"),
        ('{"prompt": "a", "max_new_tokens": 3}', 2, "did you mean 'max_tokens'"),
        ('{"prompt": "a", "Temperature": 3}', 2, "did you mean 'temperature'"),
        ('{"prompt": "a", "options": {"colour": 3}}', 2, "unknown option 'colour'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_spoils_only_its_row(read, line, row_id, fault):
    first, bad, last = read("a.jsonl", f'"one"\n{line}\n[3, 4]\n')
    assert requests([first, last]) == [(1, "one", {}), (3, [3, 4], {})]
    assert bad.id == row_id
    assert fault in bad.fault


@pytest.mark.parametrize("blank", ["", "  "])
def test_an_empty_prompt_means_the_same_in_every_format(read, blank):
    chat = [{"role": "user", "content": "Hi"}]
    objects = [{"id": "a", "prompt": blank}, {"id": "b", "prompt": blank, "messages": chat}]
    cell = json.dumps(chat).replace('"', '""')
    for name, text in (
        ("a.json", json.dumps(objects)),
        ("a.csv", f'id,prompt,messages\na,{blank},\nb,{blank},"{cell}"'),
    ):
        empty, chatting = read(name, text)
        assert (empty.id, empty.fault) == ("a", "the row's 'prompt' is missing or empty")
        assert requests([chatting]) == [("b", chat, {})]
    assert read("a.jsonl", json.dumps(blank))[0].fault == empty.fault


def test_damaged_bytes_leave_the_other_rows_as_they_are(read):
    damaged = "Café\n".encode() + b"bad \xff\n" + "東京\n".encode()
    with pytest.raises(InputError, match="--encoding"):
        read("a.txt", damaged)
    rows = read("a.txt", damaged, encoding="utf-8")
    assert [row.prompt for row in rows] == ["Café", "bad \udcff", "東京"]
    rows = read("a.txt", b"bad \xff\nplain\n" + "Café\n".encode(), encoding="utf-8")
    assert [row.prompt for row in rows] == ["bad \udcff", "plain", "Café"]


def test_an_unquoted_separator_is_a_fault_not_a_shorter_prompt(read):
    bad, good = read("a.csv", "id,prompt,\na,One, two\nb,Three,\n")
    assert (bad.id, "more cells" in bad.fault, good.fault) == ("a", True, None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question\n1,a\n", "no column named 'prompt'.*--column"),
        ("a.csv", "prompt,Prompt\na,b\n", "more than one column"),
        ("a.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "line 3: a quote"),
        ("a.json", '[\n{"prompt": "a"},\n', "line 2, is not valid JSON.*EOF"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3, is not valid JSON"),
        ("a.csv", "id,kind,note\n1,Query,a\n2,Prompt,b\n3,Other,c\n", "columns are 'id', 'kind', 'note'"),
        ("a.csv", ",kind,note\n0,prompt,a\n1,Other,b\n", "no column named 'prompt'"),
        ("a.csv", "kind\nQuery\nPrompt\nOther\n", "no column named 'prompt'"),
        ("a.csv", "a,b\n\n1,x\n\n2,prompt\n\n3,y\n", "no column named 'prompt'"),
        ("a.tsv", "id\tnote\n1\tfast, prompt, kind\n2\tslow, late\n", "no column named 'prompt'"),
        ("a.tsv", 'prompt\tid\n"Great kettle\t1\nFine\t2\n12"\t3\nshort row\n', "line 2: a quote"),
        ("a.csv", 'id,prompt\n1,"Great kettle\n2,Fine\n3,12"\n', "line 2: a quote"),
        ("a.csv", 'id;prompt\nT-1;"Great kettle\nT-2;Fine\nT-3;12"\n', "line 2: a quote"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.parquet", b"PAR1\x15rest", "damaged"),
        ("a.xls", b"\xd0\xcf\x11\xe0rest", "save it as .xlsx"),
        ("a.xlsx", b"PK\x03\x04rest", "workbook"),
        ("a.bin", bytes(range(4)) * 100 + bytes(100), "neither text"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged gzip"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_a_long_array_is_read_across_its_blocks(read):
    choose = random.Random(0)
    objects = [{"prompt": '],{"' * choose.choice([1, 50, 30_000]), "seed": i} for i in range(60)]
    rows = read("a.json", json.dumps(objects, indent=1))
    assert [{"prompt": row.prompt, **row.options} for row in rows] == objects
    assert [row.line for row in rows] == list(range(5, 245, 4))


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(JSONL.encode())))
    with open_source(Path("-")) as source:
        assert requests(list(source.rows())) == requests(list(source.rows())) == EXPECTED
    assert not source.file.path.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "opening", "line", "closing"),
    [
        ("a.jsonl", "", '"{}"\n', ""),
        ("a.csv", "prompt\n", "{}\n", ""),
        ("a.json", "[\n", '"{}",\n', "]"),
        ("one-line.json", "[", '"{}",', "]"),
        ("one-line", "[", '{{"prompt": "{}"}},', "]"),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, opening, line, closing):
    (tmp_path / name).write_text(opening + line.format("x" * 10_000) * 2000 + closing)
    tracemalloc.start()
    with open_source(tmp_path / name) as source:
        count = sum(1 for _ in source.rows())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < 5_000_000


@pytest.mark.parametrize("block", range(8, 24))
def test_an_array_on_one_line_may_be_cut_into_pieces_anywhere(read, monkeypatch, block):
    monkeypatch.setattr("unspool.batch.source._PIECE", block)
    values = ["a]", "# b // c", "\ufeff" * 30, " " * 30, 1234567890123456789012345, [1, 2], "]" * 30]
    text = "// a comment that is longer than a piece\n" + json.dumps(values, ensure_ascii=False)
    assert [(row.line, row.prompt) for row in read("a.json", text)] == [(2, value) for value in values]


def test_an_array_of_rows_is_not_mistaken_for_one_conversation(read):
    jobs = [{"role": "cook", "prompt": "a"}, {"role": "vet", "prompt": "b"}]
    assert [row.prompt for row in read("a.json", json.dumps(jobs))] == ["a", "b"]
    chat = [{"content": "a", "role": "user"}, {"content": "b", "role": "user"}]
    assert [row.prompt for row in read("a.json", json.dumps(chat), column="content")] == ["a", "b"]
    assert [row.prompt for row in read("a.json", json.dumps(chat))] == [chat]


def test_a_tables_columns_are_data_unless_a_flag_names_them(read):
    data = {"System": "CRM", "Temperature": "21", "Prefix": "Mr.", "N": "3", "Window": "9", "max_token": "4"}
    data |= {"messages": "12", "options": "none"}
    table = f"{','.join(data)},prompt\n{','.join(data.values())},Hello\n"
    (row,) = read("a.csv", table)
    assert (row.prompt, row.options, row.extra, row.fault) == ("Hello", {}, data, None)
    assert read("a.csv", table, options=("n", "system"))[0].options == {"n": 3, "system": "CRM"}
    with pytest.raises(InputError, match="no column named 'seed'"):
        read("a.csv", table, options=("seed",))


@pytest.mark.parametrize("name", ["a.txt", "a", "a.dat"])
def test_a_named_column_means_a_table(read, name):
    table = "E-mail address of the person\tReview\nann@example.org\tGood, mostly\n"
    assert [row.prompt for row in read(name, table, column="review")] == ["Good, mostly"]
    with pytest.raises(InputError, match=r"no column named 'reveiw'; its columns are 'E-mail .*', 'Review'"):
        read(name, table, column="reveiw")
    with pytest.raises(InputError, match="no columns"):
        read(name, table, column="review", format="lines")


@pytest.mark.parametrize(
    ("table", "prompts"),
    [
        ('id\tprompt\n1\t"Great kettle\n2\tFine\n3\t12"\n', ['"Great kettle', "Fine", '12"']),
        ('Title\nid\tprompt\n1\t"Great" kettle\n2\t"A ""B"""\n', ['"Great" kettle', 'A "B"']),
        ('id\tprompt\n1\t"def f():\n\tpass\n"\n2\tb\n', ["def f():\n\tpass\n", "b"]),
        ('id,prompt\n1,"Hello\nBest, Ann"\n', ["Hello\nBest, Ann"]),
        ('id;prompt\n1;"a, b\nc, d\ne, f"\n', ["a, b\nc, d\ne, f"]),
        ("Prompt\nid,prompt\n1,a\n", ["a"]),
        ("Exported,today\nBy,Ann\n\nid,prompt\n1,a\n", ["a"]),
        ("Ticket,,,,Text\nid,day,team,note,prompt\n1,,,,a\n", ["a"]),
        ('id,prompt\n1,"Flat\nB12, Main Street"\n', ["Flat\nB12, Main Street"]),
        ("My list\n\nPrompt\na, b\n", ["a, b"]),
        ("prompt\nPrompt, polite service\nSlow, rude\n", ["Prompt, polite service", "Slow, rude"]),
        ("prompt\nprompt,late\nFine\n", ["prompt,late", "Fine"]),
        ('id,prompt,note\n1,"a;b"\n2,"c;d",x\n3,"e;f"\n4,"g;h",y\n5,"i;j"\n', ["a;b", "c;d", "e;f", "g;h", "i;j"]),
        ('id,prompt\n1,"Sales\n2019,5\n2020,6"\n2,"Yes, all"\n', ["Sales\n2019,5\n2020,6", "Yes, all"]),
        ('"id";"prompt"\n"1";"1;2\n3;4"\n', ["1;2\n3;4"]),
        ("id,prompt,note\n" + "1,a; b\n2,a; b,x\n" * 4, ["a; b"] * 8),
        ("note,Note,prompt\nx,y,a\n", ["a"]),
    ],
)
def test_quotes_titles_and_separators_are_told_from_text(read, table, prompts):
    assert [prompt for _, prompt, _ in requests(read("a.csv", table))] == prompts


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_template_inserts_cells_as_text(read, name):
    cells = {"System": "{Body.text} {0} {{x}}", "Body.text": r"\1 $& {System!r}", "id": "7", "temperature": ""}
    table = f"{','.join(cells)}\n{','.join(cells.values())}\n,,8,\n"
    lines = json.dumps(cells) + "\n" + json.dumps(dict.fromkeys(cells) | {"id": "8"})
    row, empty = read(name, table if name == "a.csv" else lines, template="{{{system}}} {body.text}{temperature} }")
    assert (row.id, row.prompt, row.options) == ("7", r"{{Body.text} {0} {{x}}} \1 $& {System!r} }", {})
    assert "missing or empty" in empty.fault


def test_a_template_prefers_the_field_of_its_exact_name(read):
    assert read("a.jsonl", '{"name": "a", "Name": "b"}', template="{name} {Name}")[0].prompt == "a b"


@pytest.mark.parametrize("text", ["12", "\n    return [1]"])
def test_a_suffix_in_a_cell_is_text(read, text):
    assert read("a.csv", f'prompt,suffix\na,"{text}"\n', options=("suffix",))[0].options == {"suffix": text}


def test_a_column_in_the_template_still_gives_the_id(read):
    assert requests(read("a.csv", "ID,Body\nT7,a\n", template="{ID}: {Body}")) == [("T7", "T7: a", {})]


@pytest.mark.parametrize("choice", [{"column": "review"}, {"template": "{review}"}])
def test_plain_words_are_data_in_json_that_was_not_written_for_us(read, choice):
    data = {"Prefix": "Mr.", "schema": "CREATE TABLE t", "system": "CRM", "temperature": 21}
    line = json.dumps({"review": "Fine.", "max_tokens": 4, "options": {"seed": 1}, **data})
    (row,) = read("a.jsonl", line, **choice)
    assert (row.fault, row.options) == (None, {"max_tokens": 4, "seed": 1}) and row.extra.items() >= data.items()
    assert read("a.jsonl", line, options=("system",), **choice)[0].options["system"] == "CRM"


def test_a_template_may_show_a_field_named_options(read):
    (row,) = read("a.jsonl", '{"question": "Which?", "options": {"A": "tea"}}', template="{question} {options}")
    assert (row.fault, row.prompt) == (None, 'Which? {"A": "tea"}')


def test_the_commas_in_long_quoted_cells_do_not_hide_the_separator(read):
    text = "one, two\n" * 1500
    assert [row.prompt for row in read("a.csv", f'id;prompt\n1;"{text}"\n2;b\n')] == [text, "b"]
