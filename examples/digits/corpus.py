"""Handwritten digits as token sequences: the vocabulary, captioned images and clips of moving digits.

The images are the UCI optical digits of E. Alpaydin and C. Kaynak, which scikit-learn ships: 8 x 8, 17 grey levels.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from unspool.media import MediaVocab

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
MOVES = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
CLIP_FRAMES = 4

WORDS = [*NAMES, "moving", *MOVES]
TAGS = {
    "image_start": "<image>",
    "image_end": "</image>",
    "row_end": "<row>",
    "video_start": "<video>",
    "video_end": "</video>",
    "frame_start": "<frame>",
    "frame_end": "</frame>",
}
TIMESTAMPS = [f"<t_{k}>" for k in range(8)]
LEVELS = [f"<ink_{k}>" for k in range(17)]
ID = {token: index for index, token in enumerate(["<s>", "</s>", *WORDS, *TAGS.values(), *TIMESTAMPS, *LEVELS])}
BOS, EOS = ID["<s>"], ID["</s>"]

VOCAB = MediaVocab(
    height=8,
    width=8,
    text=[ID[word] for word in WORDS],
    codes=[ID[level] for level in LEVELS],
    timestamps=[ID[stamp] for stamp in TIMESTAMPS],
    palette=np.linspace(255, 0, len(LEVELS)).round(),
    **{name: ID[tag] for name, tag in TAGS.items()},
)


def split():
    """Training images, held-out images, and the labels of each."""
    digits = load_digits()
    return train_test_split(digits.images.astype(int), digits.target, test_size=200, random_state=0)


def clip(image, move, frames=CLIP_FRAMES):
    """The image sliding one pixel a frame, and wrapping round at the edge."""
    return np.stack([np.roll(image, np.multiply(MOVES[move], k), axis=(0, 1)) for k in range(frames)])


def image_example(image, label, dropped):
    """A dropped caption goes after the image, which teaches both guidance's negative branch and captioning."""
    caption, tokens = ID[NAMES[label]], VOCAB.image_tokens(image)
    return [BOS, *tokens, caption, EOS] if dropped else [BOS, caption, *tokens, EOS]


def clip_example(image, label, dropped, rng):
    move = rng.choice(list(MOVES))
    first = rng.integers(len(TIMESTAMPS) - CLIP_FRAMES + 1)
    caption = [ID[NAMES[label]], ID["moving"], ID[move]]
    tokens = VOCAB.video_tokens(clip(image, move), first_timestamp=first)
    return [BOS, *tokens, *caption, EOS] if dropped else [BOS, *caption, *tokens, EOS]
