"""Work out how a text file was saved."""

import codecs
import re
from typing import IO

from unspool.errors import InputError, warn

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_OTHER_FILES = {b"PK\x03\x04": "a zip archive or workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"PAR1\x15": "Parquet"}
UNDECODED = re.compile("[\udc80-\udcff]")
"""What the error handler "surrogateescape" puts in place of bytes that it cannot read."""
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
_FOREIGN_WORD = re.compile("[\udc80-\udcff]{4}")


def detect_encoding(file: IO[bytes], name: str) -> str:
    """Follow a byte-order mark; otherwise take UTF-8, unless the file is plainly Windows' Western encoding."""
    head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for mark, kind in _OTHER_FILES.items():
        if head.startswith(mark):
            raise InputError(f"{name} is {kind}; save it as CSV, JSONL or plain text")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 100:
        raise InputError(f"{name} is not a text file; give CSV, JSONL or plain lines")

    decoder, block = codecs.getincrementaldecoder("utf-8")("surrogateescape"), head
    good = bad = 0
    foreign = False
    while block:
        if not (text := decoder.decode(block)).isascii():
            good += len(_DECODED.findall(text))
            bad += len(UNDECODED.findall(text))
            foreign |= bool(_FOREIGN_WORD.search(text))
        block = file.read(1 << 20)
    if good >= bad:  # A few damaged bytes fail only their own rows.
        return "utf-8"
    if foreign or good:  # Western text has single accents; whole words of high bytes are another script.
        raise InputError(f"{name} is not UTF-8; name its encoding, as in --encoding cp1251")
    warn(f"{name} is not UTF-8, so it is read as cp1252; --encoding names another")
    return "cp1252"
