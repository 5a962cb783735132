"""A text encoder behind the back-end protocol. It gives hidden states, and keeps nothing between steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from unspool import _native
from unspool.backends.native import cpu
from unspool.backends.native.encoders.bert import MODEL_TYPES, Bert
from unspool.backends.native.families import UnsupportedError
from unspool.backends.native.model import Weight, describe
from unspool.backends.native.packing import store
from unspool.backends.native.packing.layout import find_tensor
from unspool.backends.native.sources import Source
from unspool.backends.native.sources.encoders import EncoderSafetensors
from unspool.backends.pooled import SECOND_TYPE, PooledBackend
from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed, State
from unspool.checkpoint import Checkpoint
from unspool.checkpoint.pooling import Dense, Pooling
from unspool.errors import InputError
from unspool.machine import thread_pool
from unspool.text.tokenizer import Tokenizer


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in MODEL_TYPES and not checkpoint.config.get("is_decoder")


def load_encoder(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, pooling: Pooling, precision: str | None, threads: int | None
) -> PooledBackend:
    try:
        if checkpoint.adapter is not None:
            raise UnsupportedError("an adapter cannot be applied to an encoder; merge it with PEFT")
        model, source = Bert(checkpoint.config), EncoderSafetensors(checkpoint.folder)
        if pooling.task == "rerank":
            first, second = model.classifier()
            pooling = replace(pooling, dense=(_dense(source, first, "Tanh"), _dense(source, second, "Identity")))
    except UnsupportedError as reason:
        raise InputError(f"cannot run {checkpoint.name}: {reason}") from None
    # An encoder's speed is limited by arithmetic and not by memory, so narrower weights would only lose quality.
    precision, threads = "exact" if precision == "exact" else "int8", cpu.thread_count(threads)
    sample = partial(model.sample, tokenizer.frame if tokenizer else ([], []))
    packed = store.packed_weights(checkpoint, source, model.encoder, precision, threads, sample)
    return PooledBackend(EncoderBackend(checkpoint, model, packed, precision, threads), pooling)


def _dense(source: Source, weight: Weight, activation: str) -> Dense:
    bias = find_tensor(source, str(weight.bias), weight.shape[:1]).read_all()[0]
    return Dense(find_tensor(source, weight.name, weight.shape).read_all(), bias, activation)


class EncoderBackend(Backend):
    name = "native"
    same_bits = True

    def __init__(self, checkpoint: Checkpoint, model: Bert, packed: store.Packed, precision: str, threads: int) -> None:
        self.precision, self.instruction_set, self.threads = precision, cpu.instruction_set(), threads
        self._model = model
        pool = thread_pool(_native.Pool, threads)
        self._compiled = _native.Encoder(describe(model.encoder), *packed, self.instruction_set, pool)
        self.cache_precision = packed.tensors[store.CACHE][2]
        self.weight_bytes = len(packed.data)
        self.vocab_size, self.embedding_size, self.context_length = model.vocab, model.encoder.width, model.context
        self.config = checkpoint.config

    def open(self, context: Context | None) -> State:
        return State()

    def fork(self, state: Any, length: int) -> State:
        return State()

    def cuts(self, context: Context | None) -> Cuts:
        return "after_prompt"

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        raise InputError("an encoder gives no logits")

    def hidden(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        has_types = self.config.get("type_vocab_size") != 1
        texts = [(feed.tokens, (has_types and feed.settings.get(SECOND_TYPE)) or len(feed.tokens)) for feed in feeds]
        rows = self._model.hidden_states(self._compiled, texts)
        for feed in feeds:
            feed.state.length += len(feed.tokens)
        return [rows[start:end] for start, end in pairwise(accumulate((len(feed.tokens) for feed in feeds), initial=0))]

    def shutdown(self) -> None:
        self._compiled.shutdown()
