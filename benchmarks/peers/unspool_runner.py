"""unspool itself, through its public calls."""

import unspool
from benchmarks.peers.gguf_types import quantised
from benchmarks.peers.runner import Runner
from unspool.backends.protocol import Feed


class Unspool(Runner):
    package = "unspool"

    @classmethod
    def version(cls):
        return getattr(unspool, "__version__", "unknown")

    @classmethod
    def convert(cls, checkpoint, precision):
        return quantised(checkpoint, precision) if precision.isupper() else checkpoint.folder

    def __init__(self, path, precision, threads, setting):
        precision = None if precision.isupper() else precision  # A GGUF type: as the file has it.
        self.engine = unspool.load(path, backend="native", precision=precision, threads=threads, defaults="none")

    def reset(self, job):
        self.engine.clear_cache()

    def generate(self, job):
        return [result.tokens for result in self._results(job)]

    def _results(self, job):
        options = {"max_tokens": job.new_tokens, "beams": job.beams, "top_p": job.top_p, "seed": 0}
        results = self.engine.generate_batch(job.prompts, ignore_eos=True, speculate=False, **options)
        for result in results:
            if result.error:
                raise result.error
        return results

    def decode_seconds(self, job):
        (result,) = self._results(job)
        if len(result.tokens) != job.new_tokens:
            raise RuntimeError(f"got {len(result.tokens)} tokens of {job.new_tokens}")
        return result.stats.seconds - result.stats.seconds_to_first_token

    def logits(self, tokens, rows):
        with self.engine.borrow_backend() as backend:
            state = backend.open(None)
            try:
                return backend.forward([Feed(state, tokens, rows)])[0]
            finally:
                backend.close(state)

    def answer(self, prompt, max_tokens, end_token):
        return self.engine.generate(prompt, max_tokens=max_tokens, stop_tokens=[end_token]).tokens

    def extract(self, prompts, schema, max_tokens):
        constraint = unspool.JsonSchema(schema)
        return [self.engine.generate(prompt, constraint=constraint, max_tokens=max_tokens).text for prompt in prompts]
