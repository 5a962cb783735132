"""The context of a chat with images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class ImageContext(Mapping[str, Any]):
    """A processor's tensors for some images. They depend on no text, so every prompt with these images can share them.

    Nobody changes it, so it is neither copied nor hashed again. The prompt's first feed must reach `end`; past that it
    is plain text, which may be cut anywhere.
    """

    tensors: dict[str, Any]
    key: bytes
    texts: Sequence[str]
    """What stands for each image in the prompt."""
    token: int
    """The id whose embedding the model replaces with an image's features."""
    count: int
    """How often the prompt must hold that id."""
    types: Mapping[str, Mapping[int, int]]
    """For each input that gives every token a type, the types of the images' ids. Those of text are 0."""

    def __getitem__(self, name: str) -> Any:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def end(self, prompt: Sequence[int]) -> int:
        """One token past the last image, since models with 3D positions count on from a token of text."""
        places = [place for place, token in enumerate(prompt) if token == self.token]
        return min(places[-1] + 2, len(prompt)) if places else len(prompt)

    def inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        """All further arguments of the model's first call."""
        return self.tensors | {name: [[types.get(token, 0) for token in tokens]] for name, types in self.types.items()}
