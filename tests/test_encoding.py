"""Bytes become the right text, or are refused with --encoding named."""

import random
import warnings

import pytest

from unspool import InputError, UnspoolWarning
from unspool.encoding import decode_text

WESTERN = ["é", "£5", "à la carte", "It’s “fine” – 5 €", "naïve\nGröße in m²\n", "¿Qué pasó?", "5°;6°\n1;2"]
AWKWARD = ["", "id,prompt\n", "\x1b[31mred\x1b[0m é", "a+AGE-b ~{ab~}", "GIF89a é", "one\x1a", "東京 🦉", "上"]
AWKWARD += ["<meta charset=cp1252> é", "<meta charset=cp1252>", "# coding: cp1252\né"]


@pytest.mark.parametrize("text", WESTERN + AWKWARD)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_it_is(text, encoding):
    with warnings.catch_warnings(action="error"):
        assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("lines", [1, 2, 700, 701])
def test_utf_16_without_a_mark(encoding, lines):
    text = "id,prompt\n" * lines + "1,Café\n2,東京\n"
    assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.parametrize("text", WESTERN)
@pytest.mark.parametrize("before", ["", "x" * 65_534 + "\n", "plain line\n" * 30_000], ids=["first", "across", "late"])
def test_the_first_accent_decides_wherever_it_is(text, before):
    assert decode_text((before + text).encode(), "it") == before + text
    if not before or text in ("é", "à la carte", "5°;6°\n1;2"):  # These could as well be Russian, or Czech.
        with pytest.raises(InputError, match="--encoding"):
            decode_text(text.encode("cp1252"), "it")
        return
    with pytest.warns(UnspoolWarning, match="it is not UTF-8.*cp1252"):
        assert decode_text((before + text).encode("cp1252"), "it") == before + text


def test_utf_8_with_a_nul_is_utf_8():
    chance = random.Random(0)
    texts = ["id,prompt\n1,Café\0\n" + "2,plain words\n" * 20]
    for _ in range(1500):
        letters = chance.choices("abc ,\né£я東🦉", k=chance.choice([1, 3, 8, 20, 60, 3000]))
        letters.insert(chance.randint(0, len(letters)), "\0")
        texts.append("".join(letters))
    with warnings.catch_warnings(action="error"):
        assert [text for text in texts if decode_text(text.encode(), "it") != text] == []


SENTENCES = {
    "cp1252": ["Très bon café", "Livraison en retard, dommage", "Qualité médiocre", "Schöne Grüße", "It’s £5 – fine"],
    "cp1251": ["Отличный чайник", "Доставка опоздала на два дня", "Всё хорошо", "Не советую", "Да"],
    "gbk": ["水壶很好用", "快递晚了两天", "质量一般，价格太贵", "谢谢", "不推荐购买"],
    "shift_jis": ["とても良いやかんです", "配達が二日遅れました", "ありがとう", "おすすめしません", "はい"],
}


@pytest.mark.parametrize("encoding", SENTENCES)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rows", [50, 9000])
def test_ordinary_rows_in_a_common_encoding_are_read(encoding, seed, rows):
    sentences = random.Random(seed).choices(SENTENCES[encoding], k=rows)
    text = "id;review\r\n" + "".join(f"{number};{sentence}\r\n" for number, sentence in enumerate(sentences))
    with pytest.warns(UnspoolWarning, match="not UTF-8"):
        assert decode_text(text.encode(encoding), "it") == text


@pytest.mark.filterwarnings("ignore::unspool.UnspoolWarning")
@pytest.mark.parametrize("before", ["", "An ordinary English line.\n" * 50], ids=["alone", "late"])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gbk", "谢谢 学习 什么 你好 好 没什么 谢谢你"),
        ("shift_jis", "はい いいえ 東京 ありがとう"),
        ("cp1251", "Да Нет Привет Спасибо"),
        ("cp1250", "Łódź Dziękuję Děkuji Wałęsa"),
        ("mac_roman", "café Müller déjà it’s"),
    ],
)
def test_a_few_letters_are_right_or_refused(encoding, words, before):
    for word in words.split():
        data = f"{before}{word}\n".encode(encoding)
        assert decode_text(data, "it", encoding) == f"{before}{word}\n"
        try:
            assert decode_text(data, "it") == f"{before}{word}\n"
        except InputError as error:
            assert "--encoding" in str(error)


@pytest.mark.parametrize("text", ["Да", "нет", "ação", "5 μm", "谢谢", "שלום", "Ελλάδα"])
def test_short_utf_8_is_not_taken_for_gbk(text):
    assert decode_text(text.encode(), "it") == text


@pytest.mark.parametrize("word", ["Café", "It’s", "Привет", "東京", "Łódź", "Καλημέρα"])
@pytest.mark.parametrize(("good", "bad"), [(50, 50), (50, 1), (1, 50)])
def test_utf_8_among_other_bytes_is_never_garbled(word, good, bad):
    with pytest.raises(InputError, match="--encoding"):
        decode_text(b"Un caf\xe9 noir\n" * bad + f"{word} 1\n".encode() * good, "it")


def test_damage_is_named_by_its_line():
    with pytest.raises(InputError, match="it, line 3, is not valid utf-8"):
        decode_text("Café\n\n".encode() + b"\xff", "it", "utf-8")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "Kovač Petrović Dvořák Počet Gdańsk Błąd Odstęp doteků Betűcsalád żeby liczbę zajęty alapvetően"),
        ("mac_roman", "Zähler tamaño vídeo Núm CARÁCTER TAMAÑO Árabe Mayús anónimo funcionó Enseña sí Índice groß"),
    ],
)
def test_a_stray_word_from_another_code_page_does_not_pass_for_cp1252(encoding, words):
    for word in words.split():
        with pytest.raises(InputError, match="--encoding"):
            decode_text(("An ordinary English line.\n" * 50 + f"Ask {word} about it.\n").encode(encoding), "it")


STRAY_WESTERN = ["José", "jalapeño", "crème", "crêpe", "São", "naïve", "Müller", "Søren", "l’arrêt", "cœur", "più"]
STRAY_WESTERN += ["cost–benefit", "œsophage", "você", "opções", "it’s fine—really", "¿verdad?", "§ 5"]


@pytest.mark.parametrize("word", STRAY_WESTERN)
def test_a_stray_western_word_is_read(word):
    text = "An ordinary English line.\n" * 50 + f"Ask {word} about it.\n"
    with pytest.warns(UnspoolWarning, match="cp1252"):
        assert decode_text(text.encode("cp1252"), "it") == text
