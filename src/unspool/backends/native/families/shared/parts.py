"""The parts that families have in common, read from a config under Llama's names for keys and tensors."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.rope import read_rope
from unspool.backends.native.model import (
    Attention,
    ClampedSwiglu,
    Convolution,
    Head,
    Layer,
    Matrix,
    Mlp,
    Model,
    Norm,
    Op,
    Rope,
    Router,
    Vector,
    Weight,
)

MOST_LAYERS, MOST_HEADS, MOST_HEAD_SIZE, MOST_EXPERTS, MOST_TAPS, MOST_POSITIONS = 4096, 1024, 1024, 4096, 64, 2**30
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
FeedForward: TypeAlias = Callable[["Parts", str, int], Op]
"""Builds the feed-forward operation of a block, given its name and the block's number."""

_GATED_MLP = ("gate_proj", "up_proj", "down_proj")
_FORMER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Weight:
    return Weight(f"{name}.weight", (outputs, inputs), range(outputs), f"{name}.bias" if bias else None)


def matrix(name: str, outputs: int, inputs: int, bias: bool = False) -> Matrix:
    return Matrix(name, (linear(name, outputs, inputs, bias),))


def stacked(name: str, experts: int, outputs: int, inputs: int) -> Weight:
    return Weight(name, (experts, outputs, inputs), range(outputs))


def vector(name: str, size: int, head_size: int | None = None, offset: float = 0.0) -> Vector:
    return Vector(name, (Weight(name, (size,), range(size), head_size=head_size),), offset)


def mlp(name: str, ups: Sequence[Weight], down: Weight, activation: str | ClampedSwiglu, experts: int = 1) -> Mlp:
    """`ups` are the gate and the up projection, or the second alone."""
    up_matrix = Matrix(f"{name}.up", tuple(ups), interleaved=True, stack=experts)
    down_matrix = Matrix(f"{name}.down", (down,), stack=experts, same_input=experts == 1)
    return Mlp(up_matrix, down_matrix, len(ups[0].rows), activation, gated=len(ups) == 2)


class Parts:
    """`gain_offset` is 1 for a family whose norms multiply by one more than their weights."""

    def __init__(self, config: Config, epsilon_key: str = "rms_norm_eps", gain_offset: float = 0.0) -> None:
        config.refuse_null(epsilon_key)
        self.config = config
        self.width = config.count("hidden_size")
        self.vocab = config.count("vocab_size", most=2**24)
        self.epsilon = config.number(epsilon_key)
        self._gain_offset = gain_offset

    @cached_property
    def depth(self) -> int:
        return self.config.count("num_hidden_layers", most=MOST_LAYERS)

    @cached_property
    def heads(self) -> Heads:
        config = self.config
        queries = self.head_count("num_attention_heads")
        keys = queries if config.is_null("num_key_value_heads") else config.count("num_key_value_heads", queries)
        if queries % keys:
            raise config.refuse("num_key_value_heads", f"it must divide the {queries} attention heads")
        return Heads(queries, keys, self.head_size("head_dim", self.width // queries))

    @cached_property
    def rope(self) -> Rope:
        """The usual rotary embedding, which turns whole heads."""
        return read_rope(self.config, self.heads.size)

    def head_count(self, key: str) -> int:
        return self.config.count(key, most=MOST_HEADS)

    def head_size(self, key: str, fallback: int | None = None) -> int:
        return self.config.count(key, fallback, most=MOST_HEAD_SIZE)

    def layer_types(self, known: Collection[str], usual: Iterable[str], key: str = "layer_types") -> list[str]:
        """Each block's kind, where `usual` holds for a config that does not say."""
        usual = list(usual)
        given = self.config.get(key, usual)
        if isinstance(given, list) and len(given) == len(usual):
            kinds = [_FORMER_LAYER_TYPES.get(str(kind), str(kind)) for kind in given]
            if set(kinds) <= set(known):
                return kinds
        raise self.config.refuse(key, f"it must give {' or '.join(known)} for each of the {len(usual)} layers")

    def every(self, period: int, rare: str, common: str) -> list[str]:
        """Layer types in which the last of each period is the rare one."""
        return [common if (index + 1) % period else rare for index in range(self.depth)]

    def window(self) -> int:
        """The size of the sliding window, or 0 if there is none."""
        if self.config.is_null("sliding_window") or self.config.get("sliding_window") is None:
            return 0
        return self.config.count("sliding_window", most=MOST_POSITIONS)

    def windows(self, window: int, usual: Iterable[str]) -> list[int]:
        """Each block's window, which is 0 in a block with full attention."""
        kinds = self.layer_types([FULL, SLIDING] if window else [FULL], usual)
        return [window if kind == SLIDING else 0 for kind in kinds]

    def activation(self, key: str = "hidden_act") -> str:
        return _ACTIVATIONS[self.config.choice(key, _ACTIVATIONS, "silu")]

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(vector(f"{name}.weight", size or self.width, offset=self._gain_offset), self.epsilon)

    def layer_norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self.width
        return Norm(vector(f"{name}.weight", size), self.epsilon, vector(f"{name}.bias", size), centred=True)

    def head_norms(self, name: str, suffix: str = "norm") -> dict[str, Any]:
        """The fields of an Attention that normalises its queries and keys."""
        query_norm, key_norm = (self.norm(f"{name}.{letter}_{suffix}", self.heads.size) for letter in "qk")
        return {"query_norm": query_norm, "key_norm": key_norm}

    def projections(self, name: str, bias: bool = False) -> list[Weight]:
        counts = {"q_proj": self.heads.queries, "k_proj": self.heads.keys, "v_proj": self.heads.keys}
        return [linear(f"{name}.{role}", count * self.heads.size, self.width, bias) for role, count in counts.items()]

    def out(self, name: str, bias: bool = False) -> Weight:
        return linear(name, self.width, self.heads.queries * self.heads.size, bias)

    def attention(self, name: str, bias: bool = False, **more: Any) -> Attention:
        """Attention with Llama's four matrices. `more` gives further fields of Attention."""
        return self.attention_of(name, self.projections(name, bias), self.out(f"{name}.o_proj", bias), **more)

    def attention_of(self, name: str, projections: Iterable[Weight], out: Weight, **more: Any) -> Attention:
        qkv = Matrix(f"{name}.qkv", tuple(part.in_heads(self.heads.size) for part in projections))
        return Attention(qkv, Matrix(f"{name}.out", (out,)), *self.heads, **{"scale": self.heads.size**-0.5, **more})

    def convolution(self, name: str, taps_key: str, bias: bool, inputs: Sequence[Weight]) -> Convolution:
        """Its channels are laid out like `inputs`, the rows of the matrix that makes them, counted from 0."""
        channels, taps = sum(len(part.rows) for part in inputs), self.config.count(taps_key, most=MOST_TAPS)

        def laid_out(tensor: str, *shape: int) -> Vector:
            return Vector(tensor, tuple(Weight(tensor, shape, part.rows, head_size=part.head_size) for part in inputs))

        biases = laid_out(f"{name}.bias", channels) if bias else None
        return Convolution(laid_out(f"{name}.weight", channels, 1, taps), taps, biases)

    def mlp(
        self, name: str, inner: int = 0, bias: bool = False, activation: str = "", roles: Sequence[str] = _GATED_MLP
    ) -> Mlp:
        """`roles` name the gate, if there is one, and the up and down projections. The config fills in the rest."""
        inner = inner or self.config.count("intermediate_size")
        ups = [linear(f"{name}.{role}", inner, self.width, bias) for role in roles[:-1]]
        return mlp(name, ups, linear(f"{name}.{roles[-1]}", self.width, inner, bias), activation or self.activation())

    def experts(self, name: str, count: int, inner: int, activation: str | None = None) -> Mlp:
        ups = stacked(f"{name}.gate_up_proj", count, 2 * inner, self.width).split(inner, inner)
        down = stacked(f"{name}.down_proj", count, self.width, inner)
        return mlp(name, ups, down, activation or self.activation(), count)

    def router(
        self, name: str, count_key: str, chosen_key: str = "num_experts_per_tok", bias: bool = False, **more: Any
    ) -> Router:
        """The router is never quantised, since a small rounding error could send a token to another expert."""
        experts = self.config.count(count_key, most=MOST_EXPERTS)
        logits = replace(matrix(name, experts, self.width, bias), quantised=False)
        return Router(logits, experts, self.config.count(chosen_key, most=experts), **more)

    def block(self, name: str, mixer: Op, feed_forward: Op, scale: float = 1.0) -> list[Layer]:
        return [
            Layer(self.norm(f"{name}.input_layernorm"), mixer, scale=scale),
            Layer(self.norm(f"{name}.post_attention_layernorm"), feed_forward, scale=scale),
        ]

    def model(self, layers: Iterable[Layer], norm: str = "norm", embedding: str = "embed_tokens", **more: Any) -> Model:
        return Model(
            vocab=self.vocab,
            width=self.width,
            context=self.config.count("max_position_embeddings", most=MOST_POSITIONS),
            layers=tuple(layers),
            norm=self.norm(norm),
            head=Head(matrix("lm_head", self.vocab, self.width)),
            embedding=matrix(embedding, self.vocab, self.width),
            tied=self.config.flag("tie_word_embeddings"),
            **more,
        )
