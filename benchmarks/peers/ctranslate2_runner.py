"""CTranslate2."""

import json
import os
import sys

import numpy as np

from benchmarks.peers.runner import Runner, UnsupportedError, cached


class CTranslate2(Runner):
    package = "ctranslate2"

    @classmethod
    def convert(cls, checkpoint, precision):
        def build(path):
            from ctranslate2.converters import TransformersConverter

            try:
                TransformersConverter(str(checkpoint.folder)).convert(str(path), quantization=precision)
            except (ValueError, OSError) as error:
                raise UnsupportedError(str(error)) from error

        return cached(checkpoint, f"ctranslate2-{precision}", build)

    def __init__(self, path, precision, threads, setting):
        # Its converters would import these, and with them a second OpenMP runtime.
        sys.modules.setdefault("torch", None)
        sys.modules.setdefault("transformers", None)
        import ctranslate2

        self.generator = ctranslate2.Generator(os.fspath(path), compute_type=precision, intra_threads=threads)
        self.names = json.loads((path / "vocabulary.json").read_bytes())

    def generate(self, job):
        results = self.generator.generate_batch(
            [[self.names[token] for token in prompt] for prompt in job.prompts],
            max_length=job.new_tokens,
            min_length=job.new_tokens,
            beam_size=job.beams,
            include_prompt_in_result=False,  # Otherwise it feeds the prompt one token at a time.
        )
        return [result.sequences_ids[0] for result in results]

    def logits(self, tokens, rows):
        return np.array(self.generator.forward_batch([tokens]))[0, -rows:]
