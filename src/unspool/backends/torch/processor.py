"""Turn images into a vision model's inputs, through the transformers processor that comes with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from unspool.backends.images import ImageContext
from unspool.errors import InputError, MissingExtraError, first_line

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Processor:
    def __init__(self, source: Path | Any, config: Mapping[str, Any], trust_remote_code: bool) -> None:
        """`source` is a model's folder, or a transformers processor."""
        self._inner = _read(source, trust_remote_code) if isinstance(source, Path) else source
        self._name = type(self._inner).__name__
        if not all(getattr(self._inner, name, None) for name in ("image_processor", "image_token")):
            raise self._unsupported("has no placeholder for an image")
        self.placeholder = str(self._inner.image_token)
        # Gemma 3's placeholder is not the token that holds the features.
        named = config.get("image_token_id", config.get("image_token_index"))
        own = self._inner.tokenizer.convert_tokens_to_ids(self.placeholder)
        self._image_token: int = own if named is None else named

    def __call__(self, images: Sequence[Any], key: bytes) -> ImageContext:
        """`images` are PIL images."""
        try:
            output = self._inner(
                images=list(images),
                text=[self.placeholder * len(images)],
                add_special_tokens=False,
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        except Exception as error:
            raise InputError(f"{self._name} cannot take these images: {first_line(error)}") from error
        tensors = dict(output)
        if "text_replacement_offsets" not in tensors or "cross_attention_mask" in tensors:
            raise self._unsupported("ties its tensors to the text")
        texts = [each["replacement"] for each in tensors.pop("text_replacement_offsets")[0]]
        tokens: list[int] = tensors.pop("input_ids")[0].tolist()
        tensors.pop("attention_mask", None)

        # An image's text includes line breaks, which must not give their type to those in the messages.
        added = self._inner.tokenizer.added_tokens_decoder
        types = {}
        for name in _TOKEN_TYPES:
            if name in tensors:
                pairs = zip(tokens, tensors.pop(name)[0].tolist(), strict=True)
                types[name] = {token: kind for token, kind in pairs if token in added}
        return ImageContext(tensors, key, texts, self._image_token, tokens.count(self._image_token), types)

    def _unsupported(self, reason: str) -> InputError:
        return InputError(f"this model takes no images in messages, as its {self._name} {reason}; use ids and context")


def _read(folder: Path, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError as error:
        raise MissingExtraError(f"this model's image processor lacks a package: {first_line(error)}") from error
    except Exception as error:
        raise InputError(f"cannot load the image processor in {folder}: {first_line(error)}") from error
