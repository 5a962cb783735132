"""Which blocks a media constraint asks for, and the timing of its videos."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from unspool.errors import InputError
from unspool.media.vocab import MediaVocab, bounded_number

Kind: TypeAlias = Literal["image", "video"]
Then: TypeAlias = Literal["stop", "text"]
KINDS: tuple[Kind, ...] = ("image", "video")


@dataclass
class BlockRules:
    vocab: MediaVocab
    first: Kind | None = None
    """The block that the output starts with; None for text."""
    then: Then = "text"
    frames: int | None = None
    first_timestamp: int | None = None
    max_timestamp: int | None = None
    codes_done: int | None = None
    openable: tuple[Kind, ...] = ()
    """The blocks that text may open."""

    def __post_init__(self) -> None:
        if not isinstance(self.vocab, MediaVocab):
            raise InputError(f"vocab must be a MediaVocab, not {type(self.vocab).__name__}")
        if self.then not in ("stop", "text"):
            raise InputError(f'then must be "stop" or "text", not {self.then!r}')
        for name, least in {"frames": 1, "first_timestamp": 0, "max_timestamp": 0, "codes_done": 0}.items():
            if getattr(self, name) is not None:
                setattr(self, name, bounded_number(name, getattr(self, name), least))
        if (self.codes_done or 0) > self.vocab.grid_size:
            raise InputError(f"codes_done is {self.codes_done}, but an image has {self.vocab.grid_size} codes")
        self.openable = tuple(filter(self.opener, self.openable))
        if self.first == "video" or (self.frames, self.first_timestamp, self.max_timestamp) != (None, None, None):
            self._check_timing()

    @property
    def last_timestamp(self) -> int:
        return len(self.vocab.timestamp_ids) - 1 if self.max_timestamp is None else self.max_timestamp

    def opener(self, kind: Kind) -> tuple[int, ...]:
        return self.vocab.image_start if kind == "image" else self.vocab.video_start

    def frame_count(self, longest: bool, timestamps: tuple[int, ...] = ()) -> int:
        """The frames in the shortest or the longest video that begins with these timestamps."""
        first = timestamps[0] if timestamps else self.first_timestamp or 0
        return self.frames or (self.last_timestamp - first + 1 if longest else 1)

    def length(self, kind: Kind, *, longest: bool = False) -> int:
        """The tokens in the shortest or the longest whole block."""
        vocab = self.vocab
        if kind == "image":
            return len(vocab.image_layout)
        return len(vocab.video_start) + self.frame_count(longest) * len(vocab.frame_layout) + len(vocab.video_end)

    def _check_timing(self) -> None:
        self.vocab.require_video()
        last, count = self.last_timestamp, len(self.vocab.timestamp_ids)
        if last >= count:
            raise InputError(f"max_timestamp is {last}, but the vocabulary's largest is {count - 1}")
        first, frames = self.first_timestamp or 0, self.frames or 1
        if first + frames - 1 > last:
            reach = f"frames={frames} from first_timestamp={first} reaches timestamp {first + frames - 1}"
            raise InputError(f"{reach}, past max_timestamp={last}")
