"""The one way in which a user's bytes become text."""

import codecs
import io
import re
from typing import IO

from unspool.errors import InputError, warn

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNMARKED = ("utf-16-le", "utf-16-be")
_LEGACY = (
    *(f"cp{page}" for page in (850, 866, 874, 932, 949, *range(1250, 1258))),
    *("big5hkscs", "euc_jp", "gb18030", "iso8859-2", "koi8-r", "mac-roman"),
)
_SAMPLE_BYTES = 2**16
_NOT_WESTERN = re.compile(
    r"[ŽŸˆ‡†ƒ‰˜¤¦¨¯¸ðýþÐÝÞ\ufffd]|ì[a-z]|ø[áí]|õ[^e]|[a-z][À-ÖØ-Þ]|[A-Za-z][‚„‹›š¡-¬¯-³¹-¿][a-z]|\b[À-ÿ]{2,}\b"
    r"|[A-Za-z][§¡¼]|(?<!\w)…[a-z]|(?<![\w‘])[sS]’(?!\w)|¿(?![^\n]*\?)[a-z]|\bê(?![tx]|nf)"
)
"""What other encodings look like as cp1252: rare letters, a capital or a sign inside a word, or a word of accents."""
_AMBIGUOUS = re.compile(r"[èÈêÊìÌòÒùÙûÛñÑïÏæÆøØœŒŠšžãÃõÕÇ³¹¿£¥‘’“”„•–—™€…]|[A-Z][à-öø-ÿ][A-Z]|\b[çî]")
"""In cp1250 or Mac Roman, the same bytes are other common letters."""
_IN_PLACE = re.compile(
    r"""\bè\b | (?<=[^\Waeiou]|['’])è(?![aeiouyáéíkj]|n[íý]) | iè(?=[cglmrtv]e|cl|vr) | [ou]è(?=[dmtr]e|\b)
    | (?<![ij])ê(?=[tmnlvqfxi]|ch|pe|s\b|ss) | (?:voc|\b[ld]|v|qu|beb)ê\b | [sdl]ì\b | [^\Waeo]ò\b
    | (?:\bo|i|mis|per|men|[ri]t)ù\b
    | (?:[aoesmdbq]|br|fl)û(?=[tlrnm]|ch|\b) | (?<=[aeiouáéíóú])ñ(?=[aeiouáéíóú]) | [aeou]ï | \bî(?=l)
    | (?<![aeouyóœê])æ(?![aeiou])(?<!iæ\b) | (?<![áí])ø(?![aeiouáí]) | æ(?=isk) | [jks]øe
    | œ(?=[ui]) | \bœ(?=[ds]) | fœt | \bš(?=[aeioukt]) | \wã(?=[oes]|\b) | õ(?=es) | ç(?=[aàouãõ])
    # Signs stand beside words, and apostrophes in English contractions or Romance elisions.
    | m³ | (?<!\w)(?:¿|[£¥€](?![a-zó]{2})|[‘’“”„•–—…]) | \d[€–—…] | [’”“‘™…–—](?!\w) | \w\w[–—](?=\w\w|[ai]\b)
    | ’(?=(?:[stdmn]|ll|re|ve|all|am)\b) | (?:\b[cdjlmnst]|qu|ll|un|rd)’(?=[aeiouyhàâéèêîôœ]) | \b[do]’
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""Where Western languages put those characters."""
_SPANISH_OR_DASH = re.compile(r"[a-z]—|—[a-z]|[aeiou]–[aeiou]", re.IGNORECASE)
"""In Mac Roman, these dashes are ó and ñ. Only some other character can show which is meant."""
_OTHER_SCRIPT = re.compile("[\u0400-\u1fff\u3000-\ud7ff]")
_LIKE_GBK = re.compile("[\u0250-\u07ff][\xc0-\u07ff]|[\xc0-\u07ff][\u0250-\u07ff]")
"""A word or two of GBK can be valid UTF-8 by chance, and then reads as such letters."""


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """`name` is for messages."""
    encoding = encoding_of(io.BytesIO(data), name, encoding)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}, is not valid {encoding}: save it as UTF-8") from None


def unicode_form(opening: bytes) -> str:
    """UTF-8, unless a file's first bytes show another form of Unicode."""
    import chardet

    # UTF-16 without a mark shows in its NULs, but a few stray ones would pass for it too.
    forms = _MARKED + _UNMARKED if 4 * opening.count(0) > len(opening) else _MARKED
    found = chardet.detect(opening, include_encodings=("utf-8", *forms), no_match_encoding="utf-8")["encoding"]
    return found.lower() if found and found.lower() in forms else "utf-8"


def encoding_of(file: IO[bytes], name: str, given: str | None = None) -> str:
    """The encoding that the user gave, or else the one that the bytes leave little doubt about."""
    if given is not None:
        try:
            "".encode(codecs.lookup(given).name)  # The second step refuses codecs that are not for text.
        except LookupError:
            raise InputError(f"unknown encoding {given!r}") from None
        return given
    if (form := unicode_form(file.read(4096))) != "utf-8":
        return form
    file.seek(0)
    sample = b""
    while len(sample) < _SAMPLE_BYTES and (block := file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)):
        sample += b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
    if file.read(1):  # The last block may end inside a character. No byte of one is below the digits.
        sample = sample.rstrip(bytes(range(ord("0"), 256)))
    if (text := _read_as(sample, "utf-8")) is None:
        if encoding := _legacy_encoding(sample, file.tell()):
            warn(f"{name} is not UTF-8, so it is read as {encoding}; --encoding names another")
            return encoding
    elif not (_LIKE_GBK.search(text) and _read_as(sample, "gb2312")):
        return "utf-8"
    raise InputError(f"the encoding of {name} is unsure; name it with --encoding, such as utf-8, cp1252, cp1251 or gbk")


def _legacy_encoding(sample: bytes, size: int) -> str | None:
    """chardet always has a best guess. `benchmarks.legacy_text` measures these tests of whether to trust it."""
    import chardet

    guesses = chardet.detect_all(sample, True, include_encodings=_LEGACY, compat_names=False, no_match_encoding=None)
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses if guess["encoding"]}
    if not scores:
        return None
    best = next(iter(scores))
    text = _read_as(sample, best)
    rival = next((score for other, score in scores.items() if _read_as(sample, other) != text), 0.0)
    evidence = re.findall(rb"[\x80-\xff]", sample)
    # Lines of UTF-8 among the others would be garbled. Only in other scripts is a short line valid UTF-8 by chance.
    lines = sample.splitlines()
    in_utf_8 = sum(_read_as(line, "utf-8") is not None for line in lines)
    if in_utf_8 > (len(lines) / 3 if _OTHER_SCRIPT.search(text or "") else 0):
        return None
    if scores[best] > 0.05 and len(set(evidence)) >= 4 and (1 - rival / scores[best]) * len(evidence) >= 12:
        return best
    # Western text has so few accents that its rivals score about as well, however long it is.
    is_close = scores.get("cp1252", -1) + 0.015 >= 0.75 * scores[best]
    if is_close and not in_utf_8 and size >= 256 and _looks_western(sample.decode("cp1252", "replace")):
        return "cp1252"
    return None


def _looks_western(text: str) -> bool:
    letters = re.findall(r"[^\0-\x7f]", text)
    if _NOT_WESTERN.search(text) or (set(letters) <= set("–—") and _SPANISH_OR_DASH.search(text)):
        return False
    # A long text may have a few letters out of place, in names or slips.
    out_of_place = _AMBIGUOUS.findall(_IN_PLACE.sub("_", text))
    return 20 * len(out_of_place) <= len(letters)


def _read_as(sample: bytes, encoding: str) -> str | None:
    try:
        return sample.decode(encoding)
    except UnicodeDecodeError:
        return None
