"""unspool itself, through its public calls."""

from unittest import mock

import unspool
from benchmarks.peers.gguf_types import quantised
from benchmarks.peers.runner import Job, Runner
from unspool.backends.protocol import Feed
from unspool.checkpoint import open_checkpoint

PRECISION_HELP = "one of unspool's, or a GGUF type such as Q4_K_M, for the peers' file; by default, as `load` chooses"


def load(model: str, precision: str | None, **options) -> unspool.Engine:
    """As `unspool.load`, but a precision in capitals names the peers' GGUF file of that type."""
    if precision and precision.isupper():
        return unspool.load(quantised(open_checkpoint(model), precision), **options)
    return unspool.load(model, precision=precision, **options)


class Unspool(Runner):
    package = "unspool"
    depth_settings = ("",)

    @classmethod
    def version(cls):
        return getattr(unspool, "__version__", "unknown")

    @classmethod
    def convert(cls, checkpoint, precision):
        return quantised(checkpoint, precision) if precision.isupper() else checkpoint.folder

    def __init__(self, path, precision, threads, setting):
        precision = None if precision.isupper() else precision  # A GGUF type: as the file has it.
        self.engine = unspool.load(path, backend="native", precision=precision, threads=threads, defaults="none")
        self.cached_prompt = []

    def reset(self, job):
        self.engine.clear_cache()
        self.cached_prompt = []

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

    def extend(self, prompt):
        (result,) = self._results(Job([prompt], 1))
        self.cached_prompt = prompt
        return len(prompt) - result.stats.cached_tokens

    def logits(self, tokens, rows):
        state = self._cached_state(tokens[: len(tokens) - rows + 1]) if tokens == self.cached_prompt else None
        with self.engine.borrow_backend() as backend:
            state = backend.open(None) if state is None else state
            try:
                return backend.forward([Feed(state, tokens[state.length :], rows)])[0]
            finally:
                backend.close(state)

    def _cached_state(self, prompt):
        """A fork of the state that the prefix cache gives a request, which lacks at least the prompt's last token."""
        backend, forks = self.engine.backend, []
        forward = backend.forward

        def fork_and_forward(feeds):
            if not forks:
                forks.append(backend.fork(feeds[0].state, feeds[0].state.length))
            return forward(feeds)

        with mock.patch.object(backend, "forward", fork_and_forward):
            self._results(Job([prompt], 1))
        return forks[0]

    def answer(self, prompt, max_tokens, end_token):
        return self.engine.generate(prompt, max_tokens=max_tokens, stop_tokens=[end_token]).tokens

    def extract(self, prompts, schema, max_tokens):
        constraint = unspool.JsonSchema(schema)
        return [self.engine.generate(prompt, constraint=constraint, max_tokens=max_tokens).text for prompt in prompts]
