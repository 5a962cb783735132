"""How often a table in a legacy encoding is read right, refused or misread.

    python -m benchmarks.legacy_text [/usr/share/locale]

The rows are messages from the gettext catalogues of whatever programs are installed, so the figures vary with those.
"""

import argparse
import gettext
import random
import re
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from benchmarks.timing import table
from unspool import InputError
from unspool.encoding import decode_text

LANGUAGES = {
    "cp1252": "da de en_GB es fi fr it nl pt_BR sv",
    "cp1251": "bg ru uk",
    "gbk": "zh_CN",
    "shift_jis": "ja",
    "cp1250": "cs hr hu pl",
    "mac_roman": "de es fr",
    "cp1253": "el",
    "cp1254": "tr",
    "cp949": "ko",
    "cp950": "zh_TW",
    "euc_jp": "ja",
    "koi8_r": "ru",
}
COMMON = ("cp1252", "cp1251", "gbk", "shift_jis")


def messages(folder: Path, language: str, encoding: str) -> list[str]:
    """Those that are prose, and that the encoding can spell."""
    found: set[str] = set()
    for path in (folder / language).glob("LC_MESSAGES/*.mo"):
        if not path.name.startswith("iso_"):
            with suppress(ValueError, OSError, IndexError), path.open("rb") as file:
                found |= {text.strip() for text in gettext.GNUTranslations(file)._catalog.values()}
    prose = (text for text in found if 2 < len(text) < 120 and not re.search(r"[\n%_<\\]|--", text))
    return sorted(text for text in prose if text.encode(encoding, "replace").decode(encoding) == text)


def outcome(text: str, encoding: str) -> str:
    try:
        return "right" if decode_text(text.encode(encoding), "it") == text else "misread"
    except InputError:
        return "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("/usr/share/locale"))
    parser.add_argument("--files", type=int, default=40, help="for each language and kind")
    parser.add_argument("--seed", type=int, default=10)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    choose, english = random.Random(arguments.seed), messages(arguments.folder, "en_GB", "ascii")
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for encoding, languages in LANGUAGES.items():
        for language in languages.split():
            pool = messages(arguments.folder, language, encoding)
            short = [text for text in pool if len(text) < 14]
            for _ in range(arguments.files if short else 0):
                kinds = {
                    "50 rows": choose.choices(pool, k=50),
                    "1 to 3 short rows": choose.choices(short, k=choose.randint(1, 3)),
                    "2 short rows among 48 in English": choose.choices(english, k=48) + choose.choices(short, k=2),
                }
                for kind, rows in kinds.items():
                    text = "id,text\n" + "".join(f"{number},{row}\n" for number, row in enumerate(rows))
                    if not text.isascii():
                        counts[kind, encoding if encoding in COMMON else "others"][outcome(text, encoding)] += 1
    lines = ([*key, count["right"], count["refused"], count["misread"]] for key, count in sorted(counts.items()))
    print(table(["File", "Encoding", "Right", "Refused", "Misread"], lines))


if __name__ == "__main__":
    main()
