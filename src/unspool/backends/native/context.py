"""A native back end that hands the requests with a context, such as an image, to another back end."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from unspool import _native
from unspool.backends.images import ImageContext
from unspool.backends.native.backend import NativeBackend, is_tokenizer_output
from unspool.backends.native.long_rope import LongRopeState
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError, warn
from unspool.machine import usable_memory

_TEXT_KEYS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}
_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")


class ContextBackend(NativeBackend):
    """The other back end holds a second copy of the model, so it is loaded only when the first such request comes."""

    def __init__(self, load_other: Callable[[], Backend], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._load_other = load_other
        self._other: Any = None
        self._loading = threading.Lock()
        # Some models put their placeholders just past the embedding table.
        placeholders = [token for key in _PLACEHOLDERS if type(token := self.config.get(key)) is int]
        if max(placeholders, default=0) >= self.vocab_size:
            self.input_vocab_size = max(placeholders) + 1

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        # No copy is loaded for keys that a text model would refuse anyway.
        is_unusable = "text_config" not in self.config and not set(context or ()) <= _TEXT_KEYS
        if not context or is_unusable or is_tokenizer_output(prompt, context):
            return super().prepare(prompt, context)
        with self._loading:
            if self._other is None:
                self._load()
        prepared: tuple[list[int] | None, Context | None] = self._other.prepare(prompt, context)
        return prepared

    def _load(self) -> None:
        self.refuse_changed()
        size, memory = 4 * self._cost.weights, usable_memory()  # The copy is in float32.
        need = f"this request's pictures or context need a second copy of {self.checkpoint.name} on torch"
        if size + self.weight_bytes > memory:  # The process would die with all its requests.
            raise InputError(f"{need}, but its {size / 1e9:.1f} GB do not fit; use a smaller model, or a GPU")
        self._other = self._load_other()
        self.weight_bytes += size
        warn(f"{need}, which takes {size / 1e9:.1f} GB; load with backend='torch' to hold only that one")

    def cuts(self, context: Context | None) -> Cuts:
        if not context:
            return "anywhere"
        cuts: Cuts = self._other.cuts(context)
        if self._other.speculates or (cuts == "anywhere" and isinstance(context, ImageContext)):
            return cuts
        return "fixed"  # The loop drafts no tokens for such a request, and the other back end could not take them back.

    def _is_foreign(self, state: Any) -> bool:
        return self._other is not None and not isinstance(state, _native.State | LongRopeState)

    def open(self, context: Context | None) -> Any:
        return self._other.open(context) if context else super().open(None)

    def fork(self, state: Any, length: int) -> Any:
        return self._other.fork(state, length) if self._is_foreign(state) else super().fork(state, length)

    def close(self, state: Any) -> None:
        if self._is_foreign(state):
            self._other.close(state)
        else:
            super().close(state)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        foreign = {index: feed for index, feed in enumerate(feeds) if self._is_foreign(feed.state)}
        if not foreign:
            return super().forward(feeds)
        results = list(super().forward([feed for index, feed in enumerate(feeds) if index not in foreign]))
        whole_rows = self._other.forward([replace(feed, vocab=None) for feed in foreign.values()])
        for (index, feed), logits in zip(foreign.items(), whole_rows, strict=True):
            results.insert(index, logits if feed.vocab is None else logits[:, feed.vocab])
        return results

    def used_bytes(self) -> int:
        return super().used_bytes() + (self._other.used_bytes() if self._other else 0)

    def bytes_to_feed(self, feed: Feed) -> int:
        return int(self._other.bytes_to_feed(feed)) if self._is_foreign(feed.state) else super().bytes_to_feed(feed)

    def rest(self) -> None:
        if self._other:
            self._other.rest()

    def shutdown(self) -> None:
        super().shutdown()
        if self._other:
            self._other.shutdown()
