"""Between text and tokens."""


def continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80
