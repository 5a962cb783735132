"""BERT and RoBERTa: learned positions and token types, and a layer norm after each sum."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from unspool import _native
from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, linear, matrix
from unspool.backends.native.model import Encoder, Layer, Projection, Table, Weight
from unspool.checkpoint.tensors import Floats

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 1,
}
_WORDS, _TYPES, _POSITIONS = range(3)


class Bert:
    def __init__(self, values: Mapping[str, Any]) -> None:
        config = self._config = Config(values, _DEFAULTS)
        config.choice("position_embedding_type", ["absolute"], "absolute")
        for key in ("auto_map", "add_cross_attention", "pruned_heads", "quantization_config"):
            config.refuse_if_set(key, "an encoder with that is not implemented")
        parts = Parts(config, "layer_norm_eps")
        width = parts.width
        layers = []
        for index in range(parts.depth):
            name = f"encoder.layer.{index}"
            qkv = [linear(f"{name}.attention.self.{role}", width, width, True) for role in ("query", "key", "value")]
            mixer = parts.attention_of(name, qkv, linear(f"{name}.attention.output.dense", width, width, True))
            feed_forward = parts.mlp(name, bias=True, roles=("intermediate.dense", "output.dense"))
            if index == 0:  # Every later block magnifies its errors, most of all in a language that the model lacks.
                first, second = (replace(each, quantised=False) for each in (feed_forward.up, feed_forward.down))
                feed_forward = replace(feed_forward, up=first, down=second)
            for op, output in ((mixer, "attention.output"), (feed_forward, "output")):
                layers.append(Layer(None, op, sum_norm=parts.layer_norm(f"{name}.{output}.LayerNorm")))

        positions = config.count("max_position_embeddings", most=2**24)
        sizes = {"word": parts.vocab, "token_type": config.count("type_vocab_size"), "position": positions}
        tables = [
            Table(replace(matrix(f"embeddings.{kind}_embeddings", rows, width), quantised=kind == "word"), rows)
            for kind, rows in sizes.items()
        ]
        norm = Projection(width, width, parts.layer_norm("embeddings.LayerNorm"))
        self.encoder = Encoder(width, tuple(layers), tuple(tables), (norm,), pooled=True)
        self.vocab = parts.vocab
        # RoBERTa counts positions on from the id of its padding token, which itself does not count.
        self._padding = -1 if values["model_type"] == "bert" else config.count("pad_token_id", least=0)
        self.context = positions - self._padding - 1

    def classifier(self) -> tuple[Weight, Weight]:
        """The two layers that make a score of the first token's state, with a tanh between them."""
        width, labels = self.encoder.width, self._config.get("id2label")
        if (len(labels) if labels else self._config.get("num_labels", 2)) != 1:
            raise self._config.refuse("id2label", "a model that reranks has one label")
        names = ("pooler.dense", "classifier") if self._padding < 0 else ("classifier.dense", "classifier.out_proj")
        return linear(names[0], width, width, True), linear(names[1], 1, width, True)

    def hidden_states(self, compiled: _native.Encoder, texts: Sequence[tuple[Sequence[int], int]]) -> Floats:
        """[tokens, width] for all the texts. Each comes with the position at which its tokens of type 1 begin."""
        lengths = [len(tokens) for tokens, _ in texts]
        ids = np.array([token for tokens, _ in texts for token in tokens], np.int32)
        starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        types = np.arange(len(ids)) - starts >= np.repeat([second for _, second in texts], lengths)
        counts = ids != self._padding
        before = np.cumsum(counts) - counts
        positions = (before - before[starts] + 1) * counts + self._padding

        rows = np.zeros((len(ids), self.encoder.width), np.float32)
        for table, chosen in ((_WORDS, ids), (_TYPES, types), (_POSITIONS, positions)):
            compiled.add_rows(table, chosen.astype(np.int32), rows)
        rows = compiled.project(0, rows)
        compiled.run(rows, lengths, 0, len(self.encoder.layers))
        return rows

    def sample(self, frame: tuple[list[int], list[int]], compiled: _native.Encoder) -> Floats:
        """Run on random tokens between the tokenizer's markers, for calibration.

        Low ids are single characters and common words, so each text draws from a range of its own.
        """
        generator, (before, after), texts = np.random.PCG64(0), frame, []
        for halvings, length in product(range(8), (8, 12, 16, 24, 32, 48, 64, 128)):
            drawn = generator.random_raw(length) % max(2, self.vocab >> halvings)
            tokens = [token for token in before + drawn.tolist() + after if token < self.vocab][: self.context]
            texts.append((tokens, len(tokens)))
        return self.hidden_states(compiled, texts)
