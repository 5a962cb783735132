"""A GGUF file's vocabulary as the tokenizer.json that gives llama.cpp's tokens."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from unspool.checkpoint.gguf_file import CONTROL, TOKENIZER, USER_DEFINED, GgufFile
from unspool.errors import InputError

_NORMAL, _UNKNOWN = 1, 2
_SPACE = "\u2581"
_PADDING = re.compile(r"\[PAD\d+\]")  # What the converter calls an id that has no token.
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNIMPLEMENTED = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
    "precompiled_charsmap",
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_OTHER_TOKENIZER = "pass tokenizer= with the Hub id or folder of the original model"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before has left."""
    whole_words: bool = False
    """Whether a piece that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False


_ENDINGS = "'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"


def _gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _gpt4o(digits: str, ending: str = "") -> str:
    """Words also end where their case changes. llama.cpp sees the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo mellum trillion granite-docling": _PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": _PreTokenizer((_ONE_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2 midm-2.0": _PreTokenizer((_gpt4(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe": _PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez": _PreTokenizer((_gpt4(_ONE_DIGIT),)),
    "qwen35": _PreTokenizer((_gpt4(_ONE_DIGIT, r"\p{L}\p{M}"),)),
    "minicpm5": _PreTokenizer((_THREE_DIGITS, _gpt4(r"\p{N}+")), True),
    "tekken pixtral": _PreTokenizer((_gpt4o(_ONE_DIGIT),), True, True),
    "gpt-4o llama4": _PreTokenizer((_gpt4o(_THREE_DIGITS, f"(?:{_ENDINGS})?"),)),
    "deepseek-v3": _PreTokenizer((_THREE_DIGITS, _CJK, f"{_DEEPSEEK_WORDS}|{_SPACES}")),
    "deepseek-coder": _PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+", _ONE_DIGIT)
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}


def read_vocabulary(file: GgufFile) -> tuple[str, dict[str, str], dict[str, str]] | None:
    """The text of tokenizer.json, the named tokens and the chat templates; None if the file has no vocabulary."""
    settings = {key.removeprefix(TOKENIZER): value for key, value in file.metadata.items()}
    kind = settings.get("model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise InputError(f"{file.path} has the unknown kind of tokenizer {kind!r:.80}; {_OTHER_TOKENIZER}")
    if key := next(filter(settings.get, _UNIMPLEMENTED), None):
        raise InputError(f"{file.path} sets {TOKENIZER}{key}, which is not implemented; {_OTHER_TOKENIZER}")
    # Converters write "default" when they cannot tell.
    if kind == "gpt2" and (settings.get("pre") or "default") == "default":
        raise InputError(f"{file.path} does not name its pre-tokenizer, so its tokens are unknown; {_OTHER_TOKENIZER}")
    if kind == "gpt2" and str(settings["pre"]) not in PRE_TOKENIZERS:
        raise InputError(f"{file.path} has the unknown pre-tokenizer {settings['pre']!r:.80}; {_OTHER_TOKENIZER}")
    named, _, source = file.remembered("tokenizer", lambda: _translate(file, settings)).partition("\n")
    return source, json.loads(named), _templates(file.metadata)


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    prefix = "tokenizer.chat_template."
    by_name = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    by_name["default"] = metadata.get("tokenizer.chat_template")
    return {name: source for name, source in by_name.items() if source and isinstance(source, str)}


def _translate(file: GgufFile, settings: dict[str, Any]) -> str:
    """Two lines of JSON: the named tokens, and the tokenizer."""
    arrays = file.take_vocabulary()
    is_sentencepiece = settings["model"] == "llama"
    for key in ("tokens", *(() if is_sentencepiece else ("merges",))):
        if key not in arrays:
            raise InputError(f"{file.path} lacks {TOKENIZER}{key}; {_OTHER_TOKENIZER}")
    tokens = arrays["tokens"]
    types = arrays.get("token_type") or [_NORMAL] * len(tokens)
    if is_sentencepiece:
        settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": True} | settings
    ids = {name: settings.get(f"{key}_token_id") for name, key in _NAMED_TOKENS.items()}
    named = {name: tokens[token] for name, token in ids.items() if type(token) is int and 0 <= token < len(tokens)}

    vocab = {text: token for token, text in enumerate(tokens) if text and not _PADDING.fullmatch(text)}
    if is_sentencepiece:
        normal = {text: token for text, token in vocab.items() if types[token] == _NORMAL}
        merges = _merges_by_score(normal, arrays.get("scores") or [0] * len(tokens))
    else:
        merges = _listed_merges(arrays["merges"], vocab)
    templates = "".join(_templates(file.metadata).values())
    for marker, kind in _mistyped_markers(templates, named.values(), vocab, merges).items():
        if types[vocab[marker]] == _NORMAL:
            types[vocab[marker]] = kind
    # The vocabulary joins the JSON directly, since building the library's model only to write it out would be slow.
    spec = json.loads(_empty_tokenizer(settings, named).to_str())
    spec["model"] |= {"vocab": vocab, "merges": merges}
    spec["added_tokens"] = _added_tokens(file, vocab, types)
    return json.dumps(named) + "\n" + json.dumps(spec, ensure_ascii=False, separators=(",", ":"))


def _mistyped_markers(
    templates: str, named: Collection[str], vocab: Mapping[str, int], merges: list[tuple[str, str]]
) -> dict[str, int]:
    """The types of the markers that a chat needs. Some converters type added tokens as words, which no merge makes."""
    written = {*_MARKER.findall(templates), *filter(_MARKER.fullmatch, named)}
    # A template may put a marker together from a role's name, so every token of the usual shape counts.
    markers = {text for text in vocab if text in written or (text.startswith("<|") and text.endswith("|>"))}
    markers -= {left + right for left, right in merges}
    # Pairs of tags, such as <think> and </think>, are decoded as text.
    paired = {text for text in markers if f"</{text.lstrip('</')}" in vocab and text not in named}
    return {text: USER_DEFINED if text in paired else CONTROL for text in markers}


def _empty_tokenizer(settings: Mapping[str, Any], named: Mapping[str, str]) -> Any:
    """Every step of the tokenizer, without its tokens."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    composing = [normalizers.NFC()] if settings.get("normalizer.nfc") else []
    if settings["model"] == "gpt2":
        rules = PRE_TOKENIZERS[settings["pre"]]
        core = Tokenizer(models.BPE(ignore_merges=rules.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        core.decoder = decoders.ByteLevel()
        if composing:
            core.normalizer = composing[0]
        adds_bos = settings.get("add_bos_token", rules.adds_bos)
    else:
        # As in SentencePiece, a mark stands for a space, and a character without a token is spelt in bytes.
        core = Tokenizer(models.BPE(unk_token=named.get("unk_token"), byte_fallback=True))
        marking = [*composing, normalizers.Replace(" ", _SPACE)]
        unmarking = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        splits = [pre_tokenizers.Split(Regex(r"\n+"), "isolated")] if settings["model"] == "gemma4" else []
        if settings.get("metaspace.prepend_scheme") == "first":  # No mark is added after a control token.
            splits.insert(0, pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
            unmarking.append(decoders.Strip(" ", left=1))
        elif settings.get("add_space_prefix"):
            marking.append(normalizers.Prepend(_SPACE))
            unmarking.append(decoders.Strip(" ", left=1))
        core.normalizer, core.decoder = normalizers.Sequence(marking), decoders.Sequence(unmarking)
        if splits:
            core.pre_tokenizer = splits[0] if len(splits) == 1 else pre_tokenizers.Sequence(splits)
        adds_bos = settings.get("add_bos_token", True) or settings["model"] == "gemma4"
    if adds_bos and "bos_token" in named:
        start = {"id": "bos", "ids": [settings["bos_token_id"]], "tokens": [named["bos_token"]]}
        core.post_processor = processors.TemplateProcessing("bos $A", "bos $A $B", [start])
    return core


def _listed_merges(merges: list[str], vocab: Mapping[str, int]) -> list[tuple[str, str]]:
    """A merge is two tokens and a space between them. `tokenizers` refuses one that makes no token."""
    pairs = ((merge[:space], merge[space + 1 :]) for merge in merges if (space := merge.find(" ", 1)) > 0)
    return [(left, right) for left, right in pairs if left in vocab and right in vocab and left + right in vocab]


def _merges_by_score(vocab: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score, and the leftmost among equals.

    Only runs of spaces tie. Ranking the longer left half first makes such a run grow from its left.
    """
    ranked = []
    for text, token in vocab.items():
        order = token if text.strip(_SPACE) else 0
        for cut in range(1, len(text)):
            if text[:cut] in vocab and text[cut:] in vocab:
                ranked.append((-scores[token], order, -cut, text[:cut], text[cut:]))
    return [(left, right) for *_, left, right in sorted(ranked)]


def _added_tokens(file: GgufFile, vocab: Mapping[str, int], types: list[int]) -> list[dict[str, Any]]:
    """The tokens that are found in a text before it is split."""
    # Phi-3's swallow the spaces after them. A file has no key for that, so llama.cpp goes by the model's name.
    is_phi3 = re.search("phi-?3", str(file.metadata.get("general.name")), re.IGNORECASE) is not None
    added = []
    for text, token in vocab.items():
        if types[token] in (CONTROL, USER_DEFINED, _UNKNOWN):
            special = types[token] != USER_DEFINED or token in file.end_tokens
            rstrip = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            plain = {"single_word": False, "lstrip": False, "normalized": False}
            added.append({"id": token, "content": text, "special": special, "rstrip": rstrip, **plain})
    return added
