"""The Mamba-2 layer of Granite 4 and Nemotron-H."""

import math
from typing import Any, NamedTuple

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.parts import Parts, linear, matrix, vector
from unspool.backends.native.model import Mamba2, Matrix, Norm, Weight


class MambaKeys(NamedTuple):
    """The config's key for each setting. The defaults are Granite's spellings."""

    groups: str = "mamba_n_groups"
    state_size: str = "mamba_d_state"
    taps: str = "mamba_d_conv"
    convolution_bias: str = "mamba_conv_bias"
    bias: str = "mamba_proj_bias"
    activation: str = "hidden_act"
    step_limits: str = "time_step_limit"


def mamba2(parts: Parts, name: str, heads: int, head_size: int, keys: MambaKeys) -> Mamba2:
    config = parts.config
    groups, state_size = config.count(keys.groups), parts.head_size(keys.state_size)
    if heads % groups:
        raise config.refuse(keys.groups, f"it must divide the {heads} Mamba heads")
    least_step, most_step = _step_limits(config, keys.step_limits)
    inner, states = heads * head_size, groups * state_size

    def queries_keys_values(convolved: Weight) -> list[Weight]:
        x, b, c = convolved.split(inner, states, states)
        return [c.in_heads(state_size), b.in_heads(state_size), x.in_heads(head_size)]

    channels = inner + 2 * states
    projection = linear(f"{name}.in_proj", inner + channels + heads, parts.width, config.flag(keys.bias))
    gates, convolved, steps = projection.split(inner, channels, heads)
    channel_layout = queries_keys_values(projection[:channels])
    return Mamba2(
        into=Matrix(f"{name}.in_proj", (*queries_keys_values(convolved), gates.in_heads(head_size), steps)),
        convolution=parts.convolution(f"{name}.conv1d", keys.taps, config.flag(keys.convolution_bias), channel_layout),
        activation=parts.activation(keys.activation),
        heads=heads,
        key_heads=groups,
        key_size=state_size,
        value_size=head_size,
        log_decay_rates=vector(f"{name}.A_log", heads),
        step_bias=vector(f"{name}.dt_bias", heads),
        norm=Norm(vector(f"{name}.norm.weight", inner, inner // groups), parts.epsilon),
        out=matrix(f"{name}.out_proj", parts.width, inner, config.flag(keys.bias)),
        skip=vector(f"{name}.D", heads),
        least_step=least_step,
        most_step=most_step,
    )


def _step_limits(config: Config, key: str) -> tuple[float, float]:
    given: Any = config.get(key, [0, math.inf])
    if isinstance(given, list) and len(given) == 2:
        # JSON has no infinity, so transformers writes it as an object.
        low, high = (math.inf if limit == {"__float__": "Infinity"} else limit for limit in given)
        if {type(low), type(high)} <= {int, float} and 0 <= low < 1e30 and low <= high:
            return float(low), float(min(high, 1e30))
    raise config.refuse(key, "it must be two numbers in rising order")
