"""The images of a chat, as text for its prompt and as the model's context."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

from cachetools import LRUCache

from unspool.backends.context import salted
from unspool.backends.images import ImageContext, Pictures, Tile, Vision
from unspool.checkpoint.tensors import Bytes
from unspool.errors import InputError, PromptTooLongError, stop_if_abandoned
from unspool.text.images import MOST_PIXELS, Picture
from unspool.text.messages import Message

MOST_IMAGES = 100
_MOST_PIXELS_TOGETHER = 4 * MOST_PIXELS
"""A processor takes all of a prompt's images at once, and a small file can decode to hundreds of megabytes."""
_MOST_SIZES = 1024
_MOST_PIXEL_BYTES = 2**26


class Processor(Protocol):
    placeholder: str
    """What the chat template writes for an image."""

    def __call__(self, images: Sequence[Any], key: bytes) -> ImageContext: ...


class ImageReader:
    """Images are known by content and salt, and processed again only when no request or cached state holds them."""

    def __init__(self, load_processor: Callable[[], Processor | Vision], context_length: int | None) -> None:
        self._loaded = cache(load_processor)
        self._context_length = context_length
        self._lock = threading.Lock()
        self._contexts: WeakValueDictionary[bytes, ImageContext] = WeakValueDictionary()
        self._latest: ImageContext | None = None
        """Keeps a request's tensors alive from its encoding until it is planned."""
        self._sizes: LRUCache[bytes, tuple[str, int]] = LRUCache(_MOST_SIZES)
        self._cuts: LRUCache[bytes, tuple[str, list[Bytes]]] = LRUCache(_MOST_PIXEL_BYTES, _cut_bytes)
        """The latest pictures as the tower takes them, since each turn of a chat brings them all again."""
        self._tiles: WeakValueDictionary[bytes, Tile] = WeakValueDictionary()
        """Requests that run together compute a picture once."""

    def expand(self, messages: Sequence[Message], rendered: str, salt: str | None) -> str:
        """Replace the placeholders in a rendered chat with the text that the model expects for each image."""
        with self._lock:
            placeholder = self._loaded().placeholder
        pictures = _pictures(messages, salt)
        first, *rest = rendered.split(placeholder)
        if len(rest) != len(pictures):
            raise InputError(
                f"the chat template shows {len(rest)} of the {len(pictures)} images; "
                "most templates take images only in a user's message"
            )
        with self._lock:
            texts = self._texts(pictures)
        return first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    def context(self, messages: Sequence[Message], tokens: list[int], salt: str | None) -> ImageContext | Pictures:
        """`tokens` is the prompt that these messages have become."""
        pictures = _pictures(messages, salt)
        with self._lock:
            vision = self._loaded()
            if not isinstance(vision, Vision):
                context = self._process(vision, pictures)
                _check_whole(tokens, context.token, context.count)
                return context
            tiles = [tile for picture in pictures for tile in self._tiled(vision, picture)]
        _check_whole(tokens, vision.token, sum(tile.size for tile in tiles))
        return Pictures(vision, tiles, tokens)

    def _texts(self, pictures: list[Picture]) -> Sequence[str]:
        """Images that outgrow the context will be refused or dropped, so they are never in memory together."""
        texts, counts = zip(*map(self._size, pictures), strict=True)
        processor = self._loaded()
        if isinstance(processor, Vision) or (self._context_length is not None and sum(counts) > self._context_length):
            return texts
        return self._process(processor, pictures).texts  # Some processors give an image fewer tokens among others.

    def _size(self, picture: Picture) -> tuple[str, int]:
        """The text of an image on its own, and how many tokens of features that holds."""
        if picture.key not in self._sizes:
            processor = self._loaded()
            if isinstance(processor, Vision):
                count = sum(tile.size for tile in self._tiled(processor, picture))
                self._sizes[picture.key] = self._cuts[picture.key][0], count
            else:
                alone = self._process(processor, [picture])
                self._sizes[picture.key] = alone.texts[0], alone.count
        return self._sizes[picture.key]

    def _tiled(self, vision: Vision, picture: Picture) -> list[Tile]:
        if picture.key not in self._cuts:
            stop_if_abandoned()
            self._cuts[picture.key] = vision.cut(picture.decode())
        tiles = []
        for number, pixels in enumerate(self._cuts[picture.key][1]):
            key = hashlib.sha256(picture.key + str(number).encode()).digest()
            tiles.append(self._tiles.setdefault(key, vision.tile(pixels, key)))
        return tiles

    def _process(self, processor: Processor, pictures: list[Picture]) -> ImageContext:
        key = _key(pictures)
        if (context := self._contexts.get(key)) is None:
            context = self._contexts[key] = processor(_decoded(pictures), key)
        self._latest = context
        return context


def images_key(messages: Sequence[Message]) -> bytes:
    """Prompts with the same tokens may still show different images."""
    return _key(_pictures(messages, None))


def _check_whole(tokens: list[int], token: int, count: int) -> None:
    if (found := tokens.count(token)) != count:
        raise PromptTooLongError(
            f"the prompt holds {found} of the {count} tokens of its images, and an image cannot be cut"
        )


def _cut_bytes(cut: tuple[str, list[Bytes]]) -> int:
    """A picture that is larger than the cache takes all of it."""
    return min(_MOST_PIXEL_BYTES, len(cut[0]) + sum(pixels.nbytes + 1024 for pixels in cut[1]))


def _key(pictures: list[Picture]) -> bytes:
    return hashlib.sha256(b"".join(picture.key for picture in pictures)).digest()


def _pictures(messages: Sequence[Message], salt: str | None) -> list[Picture]:
    """Their keys hold the salt, since a picture that needs no decoding would show that someone else has sent it."""
    images = [image for message in messages for image in message.images]
    if len(images) > MOST_IMAGES:
        raise PromptTooLongError(f"the messages have {len(images)} images, and the most is {MOST_IMAGES}")
    pictures = [Picture(image, number) for number, image in enumerate(images, 1)]
    for picture in pictures:
        picture.key = salted(picture.key, salt) or picture.key
    return pictures


def _decoded(pictures: list[Picture]) -> list[Any]:
    images = []
    for picture in pictures:
        images.append(picture.decode())
        if sum(image.width * image.height for image in images) > _MOST_PIXELS_TOGETHER:
            raise InputError(f"the images have more than {_MOST_PIXELS_TOGETHER:,} pixels together; scale them down")
    return images
