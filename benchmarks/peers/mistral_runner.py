"""mistral.rs, from its wheel, on the peers' GGUF files.

Its Python API takes one request at a time, and gives only text. So it runs no batch and has no KL, and the ids that
this runner returns are zeros, in the right number.
"""

import itertools
import os
import re

from benchmarks.peers.gguf_types import quantised
from benchmarks.peers.runner import Runner
from unspool.text.tokenizer import load_tokenizer


class MistralRs(Runner):
    package = "mistralrs"
    depth_settings = ("",)
    gives_logits = False

    @classmethod
    def convert(cls, checkpoint, precision):
        return quantised(checkpoint, precision)

    def __init__(self, path, precision, threads, setting):
        os.environ.update(RAYON_NUM_THREADS=str(threads), CANDLE_NUM_THREADS=str(threads), RUST_LOG="error")
        import mistralrs

        self.api = mistralrs
        self.model = mistralrs.Runner(mistralrs.Which.GGUF(str(path.parent), path.name), token_source="none")
        self.tokenizer = load_tokenizer(path)
        texts = (self.tokenizer.decode([token]) for token in range(self.tokenizer.vocab_size))
        self.words = [text for text in texts if re.fullmatch(" [a-z]+", text) and len(self.tokenizer.encode(text)) == 1]
        self.first_words = itertools.cycle(self.words)

    def _complete(self, text: str, count: int, ignore_eos: bool = True):
        request = self.api.CompletionRequest(text, "default", max_tokens=count, temperature=0, ignore_eos=ignore_eos)
        return self.model.send_completion_request(request).usage

    def generate(self, job):
        """Random ids do not survive as text, so each becomes a word of one token. A new first word misses the cache."""
        (prompt,) = job.prompts
        words = [next(self.first_words), *(self.words[token % len(self.words)] for token in prompt[1:])]
        usage = self._complete("".join(words), job.new_tokens)
        if usage.prompt_tokens != len(prompt):
            raise RuntimeError(f"a prompt of {len(prompt)} tokens was read as {usage.prompt_tokens}")
        return [[0] * usage.completion_tokens]

    def extend(self, prompt):
        usage = self._complete(self.tokenizer.decode(prompt, control=True), 1)
        return usage.prompt_tokens - (usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0)

    def decode_seconds(self, job):
        (prompt,) = job.prompts
        return self._complete(self.tokenizer.decode(prompt, control=True), job.new_tokens).total_completion_time_sec

    def answer(self, prompt, max_tokens, end_token):
        usage = self._complete(self.tokenizer.decode(prompt, control=True), max_tokens, ignore_eos=False)
        return [0] * usage.completion_tokens
