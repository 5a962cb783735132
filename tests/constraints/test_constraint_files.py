"""Grammar and schema files are read exactly, or refused with the cause."""

import pytest

from unspool import Grammar, InputError, JsonSchema


@pytest.mark.parametrize(("word", "encoding"), [("да", "cp1251"), ("café", "cp1252"), ("はい", "shift_jis")])
@pytest.mark.parametrize(("kind", "source"), [(Grammar, 'root ::= "%s"'), (JsonSchema, '{"const": "%s"}')])
def test_a_constraint_s_file_must_be_unicode(tmp_path, kind, source, word, encoding):
    (path := tmp_path / "rules").write_text(source % word, encoding)
    with pytest.raises(InputError, match="save it as UTF-8"):
        kind(path)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [(Grammar, "", "is empty$"), (JsonSchema, " \n", "is empty$"), (Grammar, "# See a.txt", "'root ::='$")],
)
def test_a_constraint_s_file_without_rules(tmp_path, kind, text, message):
    (path := tmp_path / "rules").write_text(text)
    with pytest.raises(InputError, match=message):
        kind(path)
