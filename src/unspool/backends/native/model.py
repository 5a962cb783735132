"""A model as a list of layers. It says which tensors to read and what to compute with them, and holds no weights.

The compiled code gets it as plain data, through `describe`. Each operation here is one file in csrc/ops/.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any, Self, TypeAlias


@dataclass(frozen=True)
class Weight:
    """Some rows of a checkpoint's tensor, by its name in transformers less the model's prefix."""

    name: str
    shape: tuple[int, ...]
    """As it is stored."""
    rows: Sequence[int]
    """In ascending order. In a stack of matrices, these rows are taken from each."""
    bias: str | None = None
    transposed: bool = False
    """Whether it is stored as [inputs, outputs]."""
    head_size: int | None = None
    """The rows are padded to a multiple of 16 after each head, or else once at their end."""

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def split(self, *sizes: int) -> list[Self]:
        return [self[sum(sizes[:index]) :][:size] for index, size in enumerate(sizes)]

    def in_heads(self, head_size: int) -> Self:
        return replace(self, head_size=head_size)


@dataclass(frozen=True)
class Matrix:
    """Weights with one input, joined row after row. Packing and calibration know it by its name."""

    name: str
    parts: tuple[Weight, ...]
    interleaved: bool = False
    """Whether the parts take turns, 64 rows at a time, as a gate and what it gates do."""
    stack: int = 1
    """How many experts have one of these."""
    same_input: bool = True
    """Whether the experts' matrices are all multiplied by the same vector."""
    quantised: bool = True


@dataclass(frozen=True)
class Vector:
    """Values that stay in float32. Parts with several columns give one vector for each column."""

    name: str
    parts: tuple[Weight, ...]
    offset: float = 0.0


@dataclass(frozen=True)
class Norm:
    gain: Vector | None
    epsilon: float
    bias: Vector | None = None
    centred: bool = False
    """Layer norm, or else RMS norm."""


@dataclass(frozen=True)
class Rope:
    """Turns the pairs (i, i + len(frequencies)) of each head, and leaves the rest of it alone."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    qkv: Matrix
    """The queries; the keys and values, unless they are another layer's; the output gates, if there are any."""
    out: Matrix
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int = 0
    """How many positions a token sees; 0 for all."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Vector | None = None
    """For each head, a score that joins the softmax and has no value."""
    gated: bool = False
    keys_of: str | None = None
    """The name of an earlier layer's `qkv`, whose keys and values this layer reads."""
    scale_growth: float = 0.0
    growth_period: int = 1
    """The scale is multiplied by 1 + scale_growth * log(1 + position // growth_period)."""


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), where neither passes `limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    up: Matrix
    """With the gate first, if there is one."""
    down: Matrix
    inner: int
    activation: str | ClampedSwiglu
    gated: bool


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    experts: int
    chosen: int
    normalised: bool = True
    """Whether the chosen experts' weights are made to sum to 1."""
    sigmoid: bool = False
    """Whether an expert's score is its logit's sigmoid, or else the softmax."""
    choice_bias: Vector | None = None
    """Added to the scores for the choice, but not for the weights."""
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    expert_scales: Vector | None = None
    norm: Norm | None = None
    """Normalises the router's input, in place of the layer's norm."""
    logit_scale: float = 1.0
    gates_shared: bool = False
    """Whether the matrix has a second part, whose sigmoid is the shared expert's weight."""
    epsilon: float = field(default=1e-20, repr=False)
    """Added to the sum by which the experts' weights are normalised. It is left out of the repr, as in Model."""


@dataclass(frozen=True)
class Latent:
    """A narrower space in which the experts work."""

    into: Matrix
    out_of: Matrix
    width: int


@dataclass(frozen=True)
class Experts:
    router: Router
    experts: Mlp
    shared: Mlp | None = None
    """An expert that every token goes to."""
    latent: Latent | None = None


@dataclass(frozen=True)
class Convolution:
    """Causal and depthwise."""

    weights: Vector
    taps: int
    bias: Vector | None


@dataclass(frozen=True)
class ShortConv:
    into: Matrix
    """The input gate, the output gate and the input."""
    convolution: Convolution
    out: Matrix


@dataclass(frozen=True)
class Recurrence:
    """Each head keeps a matrix from keys to values, which decays by exp(-step * exp(log_decay_rate)) at each token."""

    into: Matrix
    """Queries, keys and values, which are convolved; output gates; and what each head's step is made from."""
    convolution: Convolution
    activation: str
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    log_decay_rates: Vector
    step_bias: Vector
    norm: Norm
    out: Matrix


@dataclass(frozen=True)
class GatedDelta(Recurrence):
    """`into` ends with the logit of each head's rate of writing."""


@dataclass(frozen=True)
class Mamba2(Recurrence):
    skip: Vector
    least_step: float
    most_step: float


@dataclass(frozen=True)
class PerLayerInput:
    """out(activation(gate(x)) * (norm(projection(the token's embedding)) + this layer's part of its row of table))"""

    table: Matrix
    layer: int
    layers: int
    size: int
    projection: Matrix
    norm: Norm
    gate: Matrix
    activation: str
    out: Matrix


@dataclass(frozen=True)
class Parallel:
    """The sum of what these layers would add."""

    layers: tuple["Layer", ...]


Op: TypeAlias = Attention | Mlp | Experts | ShortConv | GatedDelta | Mamba2 | PerLayerInput | Parallel


@dataclass(frozen=True)
class Layer:
    """x = sum_norm(x + scale * output_norm(op(norm(x)))) * sum_scale. A transformer's block is two of these."""

    norm: Norm | None
    op: Op
    output_norm: Norm | None = None
    scale: float = 1.0
    sum_scale: Vector | None = None
    sum_norm: Norm | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Head:
    matrix: Matrix
    scale: float = 1.0
    soft_cap: float = 0.0


@dataclass(frozen=True)
class Model:
    vocab: int
    width: int
    context: int
    layers: tuple[Layer, ...]
    norm: Norm
    head: Head
    embedding: Matrix
    tied: bool
    embedding_scale: float = 1.0
    positions: Matrix | None = None
    long_rope: tuple[int, Rope] | None = None
    """A sequence that is longer than this has another rotary embedding, at all its positions."""
    # Packed weights are cached by the model's repr, which leaves out the fields below: they change no weight.
    block_starts: tuple[int, ...] = field(default=(), repr=False)
    """The index of each block's first layer. transformers numbers hidden states by block."""
    scales_given_embeddings: bool = field(default=False, repr=False)
    """Whether `embedding_scale` also multiplies a feed's own embeddings, or else is part of the table."""
    mrope_section: tuple[int, ...] = field(default=(), repr=False)
    """How many rotary pairs follow time, height and width, in turns, when a feed has three rows of positions."""

    def with_head(self, **changes: Any) -> Self:
        return replace(self, head=replace(self.head, **changes))

    def with_rope(self, rope: Rope) -> Self:
        layers = (
            replace(layer, op=replace(layer.op, rope=rope)) if isinstance(layer.op, Attention) else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers), long_rope=None)


@dataclass(frozen=True, kw_only=True)
class PredictionHead(Model):
    """Layers that guess token t + 1 from token t and the hidden state h that another model has for token t - 1.

    The logits are head(g), where g = norm(layers(into([embedding_norm(embedding(token)); hidden_norm(h)]))). For the
    guess after that, g takes the place of h. The embedding is the other model's, whose keys the layers may read too.
    """

    into: Matrix
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None
    out: Matrix | None = None
    """Takes g to the other model's width. Without it, the widths are equal and `head` is the other model's too."""

    def own_tensors(self) -> tuple[Any, ...]:
        """Its parts, without those that are the other model's."""
        own = self.embedding_norm, self.hidden_norm, self.into, self.layers, self.norm
        return own if self.out is None else (*own, self.out, self.head)


@dataclass(frozen=True)
class Table:
    """A vector for each id."""

    matrix: Matrix
    rows: int


@dataclass(frozen=True)
class Projection:
    """activation(matrix(norm(x)))"""

    inputs: int
    outputs: int
    norm: Norm | None = None
    matrix: Matrix | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Encoder:
    """Layers in which every token sees all the others. Its family calls the tables and projections by their index."""

    width: int
    layers: tuple[Layer, ...]
    tables: tuple[Table, ...]
    projections: tuple[Projection, ...]
    pooled: bool = False
    """Pooling averages out every rounding error but those of the weights, so packing then takes more care of them."""


def walk(node: Any) -> Iterator[Any]:
    """Every dataclass in a model, down to its tensors, in the order of the fields."""
    if isinstance(node, tuple):
        for item in node:
            yield from walk(item)
    elif is_dataclass(node):
        yield node
        if not isinstance(node, Matrix | Vector | Rope):
            yield from walk(tuple(vars(node).values()))


def describe(node: Any) -> Any:
    """What csrc/spec.h reads."""
    if isinstance(node, Matrix | Vector):
        return node.name
    if isinstance(node, Rope):
        return {"frequencies": list(node.frequencies), "scale": node.scale}
    if isinstance(node, tuple):
        return [describe(item) for item in node]
    if is_dataclass(node):
        given = {key: describe(item) for key, item in vars(node).items() if item is not None}
        return {"class": type(node).__name__} | given
    return node
