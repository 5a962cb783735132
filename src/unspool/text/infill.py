"""Prompts that ask for the text between a prefix and a suffix, in the markers of the model's tokenizer."""

from dataclasses import dataclass

from unspool.errors import InputError
from unspool.text.tokenizer import Tokenizer

_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("[PREFIX]", "[SUFFIX]", None),  # Codestral reads the suffix first, and continues the prefix.
)
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|EOT|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        """Both texts stay text, whatever markers they spell."""
        before_prefix, before_suffix, before_middle = _marker_names(tokenizer)
        markers = tokenizer.markers
        prefix = [markers[before_prefix], *tokenizer.encode_plainly(self.prefix)]
        suffix = [markers[before_suffix], *tokenizer.encode_plainly(self.suffix)]
        return suffix + prefix if before_middle is None else [*prefix, *suffix, markers[before_middle]]


def infill_ends(tokenizer: Tokenizer) -> list[str]:
    """The markers that end a middle. A chat model's configs name only the end of a turn."""
    return [*filter(None, _marker_names(tokenizer)), *_ENDS]


def _marker_names(tokenizer: Tokenizer) -> tuple[str, str, str | None]:
    for names in _MARKERS:
        if all(name in tokenizer.markers for name in names if name):
            return names
    raise InputError("suffix needs a model that can fill in the middle, and this tokenizer has no markers for that")
