"""The Mamba-2 layer of Granite 4 and Nemotron-H, which spell its sizes differently."""

import math
from typing import Any, NamedTuple

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, convolution, linear, matrix, vector
from unspool.backends.native.model import Mamba2, Matrix, Norm, Weight


class MambaShape(NamedTuple):
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    convolution_bias: bool
    bias: bool
    activation: str
    step_limits: tuple[float, float]


def mamba2(parts: Parts, name: str, shape: MambaShape) -> Mamba2:
    inner, keys = shape.heads * shape.head_size, shape.groups * shape.state_size

    def queries_keys_values(convolved: Weight) -> list[Weight]:
        x, b, c = convolved.split(inner, keys, keys)
        return [c.in_heads(shape.state_size), b.in_heads(shape.state_size), x.in_heads(shape.head_size)]

    channels = inner + 2 * keys
    projection = linear(f"{name}.in_proj", inner + channels + shape.heads, parts.width, shape.bias)
    gates, convolved, steps = projection.split(inner, channels, shape.heads)
    return Mamba2(
        into=Matrix(f"{name}.in_proj", (*queries_keys_values(convolved), gates.in_heads(shape.head_size), steps)),
        convolution=convolution(
            f"{name}.conv1d", shape.taps, shape.convolution_bias, queries_keys_values(projection[:channels])
        ),
        activation=shape.activation,
        heads=shape.heads,
        key_heads=shape.groups,
        key_size=shape.state_size,
        value_size=shape.head_size,
        log_decay_rates=vector(f"{name}.A_log", shape.heads),
        step_bias=vector(f"{name}.dt_bias", shape.heads),
        norm=Norm(vector(f"{name}.norm.weight", inner, inner // shape.groups), parts.epsilon),
        out=matrix(f"{name}.out_proj", parts.width, inner, shape.bias),
        skip=vector(f"{name}.D", shape.heads),
        least_step=shape.step_limits[0],
        most_step=shape.step_limits[1],
    )


def read_groups(config: Config, key: str, heads: int) -> int:
    groups = config.count(key)
    if heads % groups:
        raise config.refuse(key, f"it must divide the {heads} Mamba heads")
    return groups


def read_step_limits(config: Config, key: str) -> tuple[float, float]:
    given: Any = config.get(key, [0, math.inf])
    if isinstance(given, list) and len(given) == 2:
        # JSON has no infinity, so transformers writes it as an object.
        low, high = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in given)
        if {type(low), type(high)} <= {int, float} and 0 <= low < 1e30 and low <= high:
            return float(low), float(min(high, 1e30))
    raise config.refuse(key, "it must be two numbers in rising order")
