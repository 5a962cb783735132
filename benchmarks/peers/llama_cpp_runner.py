"""llama.cpp, through the C API that llama-cpp-python exposes, which is faster than its Python loop."""

import ctypes
import functools
import json
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.runner import Job, Runner, cached

_BATCH = 2048  # llama.cpp's own defaults: it computes a batch in pieces of 512.
_SMALL_PIECE = 128
_EXTRACTION_CONTEXT = 1024


@functools.cache
def _library():
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _model(path: Path):
    model = _library().llama_model_load_from_file(os.fsencode(path), _library().llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    return model


def _write_half(checkpoint, path: Path) -> None:
    from benchmarks.peers.gguf_file import write_gguf

    write_gguf(checkpoint, path)


def _quantise(source: Path, target: Path, precision: str) -> None:
    api = _library()
    params = api.llama_model_quantize_default_params()
    params.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{precision}")
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp cannot quantise {source}")


class LlamaCpp(Runner):
    package = "llama-cpp-python"
    settings = ("flash attention", "plain attention")
    prompt_settings = (f"flash attention, {_SMALL_PIECE} tokens at a time",)

    @classmethod
    def convert(cls, checkpoint, precision):
        half = cached(checkpoint, "F16.gguf", lambda path: _write_half(checkpoint, path))
        return cached(checkpoint, f"{precision}.gguf", lambda path: _quantise(half, path, precision))

    def __init__(self, path, precision, threads, setting):
        self.api = _library()
        self.threads, self.setting = threads, setting
        self.model = _model(path)
        self.vocab = self.api.llama_model_get_vocab(self.model)
        self.vocab_size = self.api.llama_vocab_n_tokens(self.vocab)
        self.batch = self.api.llama_batch_init(_BATCH, 0, 1)
        self.context = self.shape = self.cached_prompt = None

    def reset(self, job):
        # A context of just the size needed, with one cache a stream, as a user who knew the job would make it.
        shape = len(job.prompts), -(-(len(job.prompts[0]) + job.new_tokens) // 256) * 256
        if shape != self.shape:
            self._open_context(*shape)
        self.api.llama_memory_clear(self.memory, False)
        self.cached_prompt = None

    def _open_context(self, streams: int, length: int) -> None:
        api = self.api
        if self.context:
            api.llama_free(self.context)
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch = streams * length, streams, _BATCH
        params.n_threads = params.n_threads_batch = self.threads
        flash = self.setting.startswith("flash")
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if self.setting in self.prompt_settings:
            params.n_ubatch = _SMALL_PIECE
        params.no_perf = True
        self.context, self.shape = api.llama_init_from_model(self.model, params), (streams, length)
        self.memory = api.llama_get_memory(self.context)
        # Touch the new buffers now, so that no timed run pays for their page faults.
        api.llama_memory_clear(self.memory, True)
        self._feed([[0] * 2] * streams, 0)

    def _feed(self, runs: list[list[int]], position: int, rows: int = 1) -> list[np.ndarray]:
        """Feed one run of tokens to each stream; return the logits of each run's last `rows` tokens."""
        entries = [
            (stream, position + offset, token, offset >= len(run) - rows)
            for stream, run in enumerate(runs)
            for offset, token in enumerate(run)
        ]
        batch, logits = self.batch, []
        for start in range(0, len(entries), _BATCH):
            logits = [row.copy() for row in logits]  # The next call overwrites them.
            piece = entries[start : start + _BATCH]
            batch.n_tokens = len(piece)
            for i, (stream, place, token, wanted) in enumerate(piece):
                batch.token[i], batch.pos[i], batch.logits[i] = token, place, wanted
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
            if status := self.api.llama_decode(self.context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            logits += [self._row(i) for i, entry in enumerate(piece) if entry[3]]
        return logits

    def _row(self, index: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, index), (self.vocab_size,))

    def generate(self, job):
        return self._continue(job.prompts, 0, job.new_tokens)

    def _continue(self, runs: list[list[int]], position: int, count: int) -> list[list[int]]:
        steps = []
        for _ in range(count):
            steps.append([int(row.argmax()) for row in self._feed(runs, position)])
            position += len(runs[0])
            runs = [[token] for token in steps[-1]]
        return [list(tokens) for tokens in zip(*steps, strict=True)]

    def decode_seconds(self, job):
        (prompt,) = job.prompts
        if self.cached_prompt != prompt:
            self.reset(job)
            self._feed([prompt[:-1]], 0)
            self.cached_prompt = prompt
        self.api.llama_memory_seq_rm(self.memory, 0, len(prompt) - 1, -1)
        first = self._continue([prompt[-1:]], len(prompt) - 1, 1)
        start = time.perf_counter()
        self._continue(first, len(prompt), job.new_tokens - 1)
        return time.perf_counter() - start

    def logits(self, tokens, rows):
        self.reset(Job([tokens], 0))
        return np.stack(self._feed([tokens], 0, rows))

    def extract(self, prompts, schema, max_tokens):
        """Sample as llama.cpp's own server does: apply the grammar to the vocabulary only if it bans the best token."""
        from llama_cpp.llama_grammar import json_schema_to_gbnf

        api, grammar = self.api, json_schema_to_gbnf(json.dumps(schema)).encode()
        texts, previous = [], []
        for prompt in prompts:
            differing = (i for i, pair in enumerate(zip(previous, prompt, strict=False)) if pair[0] != pair[1])
            position = next(differing, min(len(previous), len(prompt) - 1))
            api.llama_memory_seq_rm(self.memory, 0, position, -1)
            sampler = api.llama_sampler_init_grammar(self.vocab, grammar, b"root")
            run, text, previous = prompt[position:], b"", prompt
            for _ in range(max_tokens):
                (row,) = self._feed([run], position)
                token = self._best_legal(sampler, row, np.array([row.argmax()]))
                if token is None:
                    token = self._best_legal(sampler, row, np.arange(self.vocab_size))
                if api.llama_vocab_is_eog(self.vocab, token):
                    break
                api.llama_sampler_accept(sampler, token)
                piece = ctypes.create_string_buffer(256)
                size = api.llama_token_to_piece(self.vocab, token, piece, len(piece), 0, False)
                position, run, text = position + len(run), [token], text + piece.raw[:size]
            api.llama_sampler_free(sampler)
            texts.append(text.decode())
        return texts

    def _best_legal(self, sampler, row: np.ndarray, ids: np.ndarray) -> int | None:
        data = np.zeros(len(ids), [("id", np.intc), ("logit", np.single), ("p", np.single)])
        data["id"], data["logit"] = ids, row[ids]
        pointer = data.ctypes.data_as(self.api.llama_token_data_p)
        array = self.api.llama_token_data_array(data=pointer, size=len(ids), selected=-1, sorted=False)
        self.api.llama_sampler_apply(sampler, ctypes.byref(array))
        best = data[data["logit"].argmax()]
        return int(best["id"]) if np.isfinite(best["logit"]) else None


class LlamaCppPython(LlamaCpp):
    """llama-cpp-python as its users call it, for JSON under a schema."""

    def __init__(self, path, precision, threads, setting):
        self.llama = _library().Llama(
            str(path),
            n_ctx=_EXTRACTION_CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=setting == "flash attention",
            no_perf=True,
            verbose=False,
        )

    def reset(self, job):
        self.llama.reset()

    def generate(self, job):
        (prompt,) = job.prompts
        tokens = self.llama.generate(prompt, temp=0)
        return [[next(tokens) for _ in range(job.new_tokens)]]

    def extract(self, prompts, schema, max_tokens):
        grammar = _library().LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
        answers = [self.llama(prompt, grammar=grammar, temperature=0, max_tokens=max_tokens) for prompt in prompts]
        return [answer["choices"][0]["text"] for answer in answers]
