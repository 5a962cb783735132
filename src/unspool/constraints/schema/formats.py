"""String formats as regexes: one that only valid strings match, and one that every valid string matches."""

from typing import NamedTuple


class Format(NamedTuple):
    narrow: str
    wide: str = r"[\s\S]*"


_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_ZONE = f"(Z|[+-]{_CLOCK})"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?{_ZONE}"
# These and IPV4 also stand in pydantic's schemas, where \d would hold the digits of every script.
LOCAL_TIME = rf"{_CLOCK}(:[0-5]\d(\.\d+)?)?".replace(r"\d", "[0-9]")
LOCAL_DATE_TIME = f"{_DATE}[T ]{LOCAL_TIME}".replace(r"\d", "[0-9]")
_SPAN = r"T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,9}S)"
_DURATION = (
    rf"P((\d{{1,4}}Y(\d{{1,6}}M(\d{{1,6}}D)?)?|\d{{1,6}}M(\d{{1,6}}D)?|\d{{1,6}}D)({_SPAN})?|{_SPAN}|\d{{1,6}}W)"
)

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
# Hyphens in a label's third and fourth place announce Punycode, which no regex can check.
_HOST = rf"(?!.{{254}})(?!(.*\.)?[^.][^.]--){_LABEL}(\.{_LABEL})*"
_DOMAIN = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_ATOM = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_DOMAIN}"


def _groups(least: int, most: int) -> str:
    if most == 0:
        return ""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}"


_MAPPED = rf"(({_HEX}{{1,4}}:){{6}}|{_groups(0, 2)}::({_HEX}{{1,4}}:){{0,3}}){IPV4}"
_IPV6 = "(" + "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)), _MAPPED]) + ")"


def _uri_and_reference(letters: str) -> tuple[str, str]:
    """`letters` may stand unescaped beside those of ASCII."""

    def part(more: str) -> str:
        return rf"([a-zA-Z0-9{letters}._~!$&'()*+,;={more}-]|%{_HEX}{_HEX})"

    rest = part(":@/") + "*"
    rooted = rf"//({part(':')}*@)?{part('')}*(:\d*)?(/{rest})?|/({part(':@')}{rest})?"
    query = rf"(\?{part(':@/?')}*)?(#{part(':@/?')}*)?"
    uri = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({rooted}|{part(':@')}{rest})?{query}"
    return uri, rf"{uri}|({rooted}|{part('@')}+(/{rest})?)?{query}"


_URI, _REFERENCE = _uri_and_reference("")
_IRI, _IRI_REFERENCE = _uri_and_reference(r"\u00a1-\u1fff\u3040-\ud7ff")
_VARIABLE = r"\w+(\*|:[1-9]\d{0,2})?"
_POINTER = "(/([^~]|~[01])*)?"
_PLAIN = r"([a-zA-Z0-9 _:/@,=<>.-]|\\[dws.])"
_SIMPLE_REGEX = rf"\^?(({_PLAIN}|\[\^?(a-z|A-Z|0-9|[a-zA-Z0-9_.])+\])[*+?]?|\|)*\$?"
_HAS_COLON = r"[\s\S]*:[\s\S]*"


def _uuid(version: str, variant: str) -> Format:
    narrow = f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"
    return Format(narrow, r"[\s\S]{8}-[\s\S]{4}-[\s\S]*")


FORMATS = {
    "date": Format(_DATE, r"\d{4}-\d\d-\d\d\n?"),
    "time": Format(_TIME, r"\d\d:\d\d:[\s\S]*"),
    "date-time": Format(f"{_DATE}T{_TIME}", r"\d{4}-\d\d-\d\d[\s\S]+"),
    "duration": Format(_DURATION, r"[+-]?P[\s\S]*"),
    "email": Format(_EMAIL, r"[\s\S]*@[\s\S]*"),
    "idn-email": Format(_EMAIL, r"[\s\S]*@[\s\S]*"),
    "hostname": Format(_HOST, "[^:/@ ]+"),
    "idn-hostname": Format(
        r"(?!.{254})[a-z0-9]{1,30}(-[a-z0-9]{1,30})?(\.[a-z0-9]{1,30}(-[a-z0-9]{1,30})?)*", "[^:/@ ]+"
    ),
    "ipv4": Format(IPV4, r"\d+(\.\d+){3}"),
    "ipv6": Format(_IPV6, "[0-9a-fA-F.]*:[0-9a-fA-F.:]*"),
    "uuid": _uuid(_HEX, _HEX),
    "uri": Format(_URI, _HAS_COLON),
    "iri": Format(_IRI, _HAS_COLON),
    "uri-reference": Format(_REFERENCE),
    "iri-reference": Format(_IRI_REFERENCE),
    "uri-template": Format(
        rf"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
    ),
    "json-pointer": Format(_POINTER, r"(/[\s\S]*)?"),
    "relative-json-pointer": Format(f"(0|[1-9]{{1,9}})(#|{_POINTER})", r"\d[\s\S]*"),
    "regex": Format(_SIMPLE_REGEX),
    # Ajv's names for times whose zone is optional
    "iso-time": Format(f"{LOCAL_TIME}{_ZONE}?"),
    "iso-date-time": Format(f"{LOCAL_DATE_TIME}{_ZONE}?"),
    # pydantic's names
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": Format(f"{IPV4}|{_IPV6}"),
}
