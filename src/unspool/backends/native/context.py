"""A native back end that hands the requests with a context, such as an image, to another back end."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unspool.backends.images import ImageContext
from unspool.backends.native.backend import NativeBackend
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed

_TEXT_KEYS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}
_PLACEHOLDERS = ("image_token_id", "image_token_index", "video_token_id", "audio_token_id")


@dataclass(eq=False)
class _Foreign:
    inner: Any

    @property
    def length(self) -> int:
        return int(self.inner.length)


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
        if not context or ("text_config" not in self.config and set(context) - _TEXT_KEYS):
            return super().prepare(prompt, context)
        with self._loading:
            self._other = self._other or self._load_other()
        prepared: tuple[list[int] | None, Context | None] = self._other.prepare(prompt, context)
        return prepared

    def cuts(self, context: Context | None) -> Cuts:
        if not context:
            return "anywhere"
        cuts: Cuts = self._other.cuts(context)
        if self._other.speculates or (cuts == "anywhere" and isinstance(context, ImageContext)):
            return cuts
        return "fixed"  # Which keeps drafts away from it.

    def open(self, context: Context | None) -> Any:
        return _Foreign(self._other.open(context)) if context else super().open(None)

    def fork(self, state: Any, length: int) -> Any:
        if isinstance(state, _Foreign):
            return _Foreign(self._other.fork(state.inner, length))
        return super().fork(state, length)

    def close(self, state: Any) -> None:
        if isinstance(state, _Foreign):
            self._other.close(state.inner)
        else:
            super().close(state)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        if self._other is None:
            return super().forward(feeds)
        return self._in_two_calls(feeds, super().forward, self._forward_foreign)

    def hidden(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        if self._other is None:
            return super().hidden(feeds)
        return self._in_two_calls(feeds, super().hidden, lambda foreign: self._other.hidden(_unwrapped(foreign)))

    def _forward_foreign(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        outputs = zip(feeds, self._other.forward(_unwrapped(feeds)), strict=True)
        return [logits if feed.vocab is None else logits[:, feed.vocab] for feed, logits in outputs]

    @staticmethod
    def _in_two_calls(
        feeds: Sequence[Feed],
        run_own: Callable[[Sequence[Feed]], Sequence[Array]],
        run_foreign: Callable[[Sequence[Feed]], Sequence[Array]],
    ) -> list[Array]:
        own = [feed for feed in feeds if not isinstance(feed.state, _Foreign)]
        foreign = [feed for feed in feeds if isinstance(feed.state, _Foreign)]
        own_outputs, foreign_outputs = iter(run_own(own)), iter(run_foreign(foreign) if foreign else ())
        return [next(foreign_outputs if isinstance(feed.state, _Foreign) else own_outputs) for feed in feeds]

    def used_bytes(self) -> int:
        return super().used_bytes() + (self._other.used_bytes() if self._other else 0)

    def bytes_to_feed(self, feed: Feed) -> int:
        if isinstance(feed.state, _Foreign):
            return int(self._other.bytes_to_feed(*_unwrapped([feed])))
        return super().bytes_to_feed(feed)

    def rest(self) -> None:
        if self._other:
            self._other.rest()

    def shutdown(self) -> None:
        super().shutdown()
        if self._other:
            self._other.shutdown()


def _unwrapped(feeds: Sequence[Feed]) -> list[Feed]:
    return [replace(feed, state=feed.state.inner, vocab=None) for feed in feeds]
