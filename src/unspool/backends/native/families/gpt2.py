"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from dataclasses import replace

from unspool.backends.native.families.shared.config import Config
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import MOST_HEAD_SIZE, MOST_HEADS, MOST_LAYERS, Parts, matrix, mlp
from unspool.backends.native.model import Layer, Model, Weight

ARCHITECTURES = ("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model")
DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


def build(config: Config) -> Model:
    width = config.count(config.either("hidden_size", "n_embd"), most=2**18)
    context = config.count(config.either("max_position_embeddings", "n_positions"), most=2**24)
    count = config.count(config.either("num_attention_heads", "n_head"), most=MOST_HEADS)
    if width % count or width // count > MOST_HEAD_SIZE:
        raise config.refuse("n_head", f"it must divide the width of {width} into heads of at most {MOST_HEAD_SIZE}")
    heads = {"num_attention_heads": count, "num_key_value_heads": count, "head_dim": width // count}
    parts = Parts(config.overriding(hidden_size=width, max_position_embeddings=context, **heads), "layer_norm_epsilon")
    inner, activation = config.count("n_inner", 4 * width), parts.activation("activation_function")

    layers = []
    for index in range(config.count(config.either("num_hidden_layers", "n_layer"), most=MOST_LAYERS)):
        name = f"h.{index}"
        scale = parts.heads.size**-0.5 if config.flag("scale_attn_weights") else 1.0
        if config.flag("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        qkv, out = _conv1d(f"{name}.attn.c_attn", 3 * width, width), _conv1d(f"{name}.attn.c_proj", width, width)
        up, down = _conv1d(f"{name}.mlp.c_fc", inner, width), _conv1d(f"{name}.mlp.c_proj", width, inner)
        layers += [
            Layer(parts.layer_norm(f"{name}.ln_1"), parts.attention_of(f"{name}.attn", [qkv], out, scale=scale)),
            Layer(parts.layer_norm(f"{name}.ln_2"), mlp(f"{name}.mlp", [up], down, activation)),
        ]
    positions = replace(matrix("wpe", context, width), quantised=False)
    return replace(parts.model(layers, embedding="wte", positions=positions), norm=parts.layer_norm("ln_f"))


def _conv1d(name: str, outputs: int, inputs: int) -> Weight:
    return Weight(f"{name}.weight", (inputs, outputs), range(outputs), f"{name}.bias", transposed=True)


def _from_gguf(metadata: Metadata) -> Values:
    up = metadata.tensors.get("blk.0.ffn_up.weight")  # The converter writes four times the width, whatever it is.
    return {"layer_norm_epsilon": metadata.epsilon(), "n_inner": up and up.shape[0]}


GGUF = Gguf(("gpt2",), _from_gguf)
