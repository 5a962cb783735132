"""llama.cpp, through the C API that llama-cpp-python exposes, which is faster than its Python loop."""

import ctypes
import functools
import json
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.gguf_types import quantised
from benchmarks.peers.runner import Job, Runner

BATCH = 2048  # With _PIECE, llama.cpp's own defaults.
_PIECE, _SMALL_PIECE = 512, 128
_LOOKUP_MATCHES, _LOOKUP_DRAFT = (4, 3, 2), 3
_EXTRACTION_CONTEXT = 1024


@functools.cache
def library():
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _model(path: Path):
    model = library().llama_model_load_from_file(os.fsencode(path), library().llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    return model


def _lookup(tokens: list[int]) -> list[int]:
    """Prompt lookup, which both peers offer: what followed the latest earlier match of the last few tokens."""
    text = "".join(map(chr, tokens))
    for length in _LOOKUP_MATCHES:
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return tokens[start + length :][:_LOOKUP_DRAFT]
    return []


class LlamaCpp(Runner):
    package = "llama-cpp-python"
    settings = ("flash attention", "plain attention")
    prompt_settings = (f"flash attention, {_SMALL_PIECE} tokens at a time",)
    chat_settings = ("flash attention, lookup",)
    depth_settings = settings

    @classmethod
    def convert(cls, checkpoint, precision):
        return quantised(checkpoint, precision)

    def __init__(self, path, precision, threads, setting):
        self.threads, self.setting = threads, setting
        self.piece = _SMALL_PIECE if setting in self.prompt_settings else _PIECE
        self._open_model(path)
        self.batch = self.api.llama_batch_init(BATCH, 0, 1)
        self.context = self.shape = None
        self.cached_prompt = []

    def _open_model(self, path: Path) -> None:
        self.api = library()
        self.model = _model(path)
        self.vocab = self.api.llama_model_get_vocab(self.model)
        self.vocab_size = self.api.llama_vocab_n_tokens(self.vocab)

    def _new_context(self, streams: int, length: int):
        api = self.api
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch, params.n_ubatch = streams * length, streams, BATCH, self.piece
        params.n_threads = params.n_threads_batch = self.threads
        flash = self.setting.startswith("flash")
        params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.no_perf = True
        return api.llama_init_from_model(self.model, params)

    def _clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), True)

    def _trim(self, length: int) -> None:
        self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.context), 0, length, -1)

    def reset(self, job):
        # A context of just the size needed, with one cache a stream, as a user who knew the job would make it.
        shape = len(job.prompts), -(-(len(job.prompts[0]) + job.new_tokens) // 256) * 256
        if shape != self.shape:
            if self.context:
                self.api.llama_free(self.context)
            self.context, self.shape = self._new_context(*shape), shape
            self._feed([[0] * 2] * shape[0], 0)  # So that no timed run pays for the new buffers' page faults.
        self._clear()
        self.cached_prompt = []

    def _reuse(self, prompt: list[int]) -> int:
        """Keep what the prompt shares with the one before, as the peers' servers do. Return its length."""
        pairs = list(zip(self.cached_prompt, prompt[:-1], strict=False))
        shared = next((at for at, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self._trim(shared)
        self.cached_prompt = prompt
        return shared

    def extend(self, prompt):
        position = self._reuse(prompt)
        self._feed([prompt[position:]], position)
        return len(prompt) - position

    def answer(self, prompt, max_tokens, end_token):
        position, tokens = self._reuse(prompt), list(prompt)
        while len(tokens) - len(prompt) < max_tokens:
            draft = _lookup(tokens) if "lookup" in self.setting and len(tokens) > len(prompt) else []
            rows = self._feed([tokens[position:] + draft], position, 1 + len(draft))
            for row, guess in zip(rows, [*draft, None], strict=True):
                position = len(tokens)
                tokens.append(int(row.argmax()))
                if tokens[-1] == end_token:
                    return tokens[len(prompt) :][:max_tokens]
                if tokens[-1] != guess:
                    break
            if draft:
                self._trim(position)
        return tokens[len(prompt) :][:max_tokens]

    def _feed(self, runs: list[list[int]], position: int, rows: int = 1) -> list[np.ndarray]:
        """Feed one run of tokens to each stream; return the logits of each run's last `rows` tokens."""
        entries = [
            (stream, position + offset, token, offset >= len(run) - rows)
            for stream, run in enumerate(runs)
            for offset, token in enumerate(run)
        ]
        batch, logits = self.batch, []
        for start in range(0, len(entries), BATCH):
            logits = [row.copy() for row in logits]  # The next call overwrites them.
            piece = entries[start : start + BATCH]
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
        self._trim(len(prompt) - 1)
        first = self._continue([prompt[-1:]], len(prompt) - 1, 1)
        start = time.perf_counter()
        self._continue(first, len(prompt), job.new_tokens - 1)
        return time.perf_counter() - start

    def logits(self, tokens, rows):
        if tokens == self.cached_prompt:
            position = len(tokens) - rows
            self._trim(position)
        else:
            position = 0
            self.reset(Job([tokens], 0))
        return np.stack(self._feed([tokens[position:]], position, rows))

    def extract(self, prompts, schema, max_tokens):
        """Sample as llama.cpp's own server does: apply the grammar to the vocabulary only if it bans the best token."""
        from llama_cpp.llama_grammar import json_schema_to_gbnf

        api, grammar = self.api, json_schema_to_gbnf(json.dumps(schema)).encode()
        texts = []
        for prompt in prompts:
            position = self._reuse(prompt)
            sampler = api.llama_sampler_init_grammar(self.vocab, grammar, b"root")
            run, text = prompt[position:], b""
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

    depth_settings = ()
    gives_logits = False

    def __init__(self, path, precision, threads, setting):
        self.llama = library().Llama(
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
        grammar = library().LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
        answers = [self.llama(prompt, grammar=grammar, temperature=0, max_tokens=max_tokens) for prompt in prompts]
        return [answer["choices"][0]["text"] for answer in answers]
