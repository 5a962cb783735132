"""A model on SmolLM2's vocabulary that costs nothing, says what a test tells it to, and otherwise babbles."""

import functools
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from tests.support.models import SMOL
from unspool import load
from unspool.backends.protocol import Backend
from unspool.text.tokenizer import HubTokenizer, load_tokenizer

END = 2
THINKING_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""


@functools.cache
def smol_tokenizer():
    return load_tokenizer(SMOL)


def thinking_tokenizer():
    return HubTokenizer(smol_tokenizer().to_json(), {}, THINKING_TEMPLATE)


@dataclass
class Tokens:
    seen: list[int] = field(default_factory=list)

    @property
    def length(self):
        return len(self.seen)


class Puppet(Backend):
    vocab_size = 49152
    context_length = 1_000_000
    same_bits = True

    def __init__(self):
        self._noise = 3 * np.random.default_rng(0).standard_normal(2 * self.vocab_size, dtype=np.float32)
        self.open_states = 0
        self.reset()

    def reset(self):
        self.line = None
        """What the output should be. It ends with the end token."""
        self.cues = {}
        """Other lines, each under some text. The last one whose text is in the prompt is said instead."""
        self.pause_before = None
        """Text in the line that it says only once `resume` is set."""
        self.resume = threading.Event()
        self.step_seconds = 0.0
        self.failure = None
        self.calls = 0
        self.widest_batch = 0
        self.prompt = []

    def open(self, context):
        self.open_states += 1
        return Tokens()

    def fork(self, state, length):
        self.open_states += 1
        return Tokens(state.seen[:length])

    def close(self, state):
        self.open_states -= 1

    def forward(self, feeds):
        self.calls += 1
        self.widest_batch = max(self.widest_batch, len(feeds))
        time.sleep(self.step_seconds)
        if self.failure and self.calls >= self.failure:
            raise RuntimeError("the model broke")
        logits = []
        for feed in feeds:
            seen = feed.state.seen
            seen += feed.tokens
            self.prompt = seen[: feed.prompt_length]
            ends = range(len(seen) - feed.rows + 1, len(seen) + 1)
            rows = [self._row(seen[:end], feed.prompt_length) for end in ends]
            logits.append(np.array(rows, dtype=np.float32).reshape(feed.rows, self.vocab_size))
        return logits

    def _row(self, tokens, prompt_length):
        start = hash(tuple(tokens[-8:])) % self.vocab_size
        row = self._noise[start : start + self.vocab_size].copy()
        if (line := self._line_after(tokens[:prompt_length])) is not None:
            output = tokens[prompt_length:]
            said = self._spell(output)
            if said == line.encode():
                row[END] = 100
            elif line.encode().startswith(said):
                rest = line.encode()[len(said) :]
                if self.pause_before and rest.startswith(self.pause_before.encode()):
                    self.resume.wait(60)
                row[self._next_token(output, line, rest)] = 100
        return row

    def _line_after(self, prompt):
        text = self._spell(prompt) if self.cues else b""
        return next((line for cue, line in reversed(self.cues.items()) if cue.encode() in text), self.line)

    def _spell(self, tokens):
        return b"".join(map(smol_tokenizer().token_bytes, tokens))

    def _next_token(self, output, line, rest):
        own = smol_tokenizer().encode(line)
        return own[len(output)] if own[: len(output)] == output else smol_tokenizer().encode(rest.decode())[0]


def load_puppet(tokenizer=None, model=None, **settings):
    return load(model or Puppet(), tokenizer=tokenizer or smol_tokenizer(), eos_tokens=[END], **settings)
