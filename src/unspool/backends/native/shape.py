"""Read a transformers config into the shape that the compiled model runs. Defaults are those of transformers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unspool.backends.native.rope import read_rope
from unspool.backends.native.settings import Settings, UnsupportedError

__all__ = ["Shape", "UnsupportedError", "read_shape"]

_CLASSES = {
    "llama": ("LlamaForCausalLM", "LLaMAForCausalLM"),
    "mistral": ("MistralForCausalLM",),
    "qwen2": ("Qwen2ForCausalLM",),
    "qwen3": ("Qwen3ForCausalLM",),
    "gpt2": ("GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"),
}
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_UNIMPLEMENTED = {
    "quantization_config": "only float weights are read",
    "auto_map": "a checkpoint's own code is not run",
    "transformers_weights": "only model.safetensors and its shards are read",
    "configuration_files": "only config.json is read",
    "add_cross_attention": "cross-attention is not implemented",
    "is_encoder_decoder": "only decoders are implemented",
    "pruned_heads": "pruned heads are not implemented",
    "per_layer_config": "all layers must be alike",
    "attention_chunk_size": "chunked attention is not implemented",
}
_MOST_VOCAB, _MOST_WIDTH, _MOST_LAYERS, _MOST_HEADS, _MOST_HEAD_SIZE = 2**24, 2**20, 4096, 1024, 1024


class Shape(NamedTuple):
    """csrc/weights.h describes the fields up to `rotary_scale`; the rest say which tensors to read."""

    vocab: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    gated: bool
    layer_norm: bool
    activation: str
    epsilon: float
    windows: tuple[int, ...]
    query_scales: tuple[float, ...]
    frequencies: tuple[float, ...]
    rotary_scale: float
    family: str
    tied: bool
    biased: tuple[str, ...]
    """Which of "qkv", "out", "up" and "down" have a bias."""

    def products_per_token(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (len(self.windows) * (attention + (3 if self.gated else 2) * self.inner) + self.vocab)


def read_shape(values: Mapping[str, Any]) -> Shape:
    """Raise UnsupportedError, naming the key, unless everything that the config asks for is implemented."""
    config = Settings(values)
    family = config.choice("model_type", _CLASSES)
    classes = config.get("architectures") or [_CLASSES[family][0]]
    if not isinstance(classes, list) or not any(name in _CLASSES[family] for name in classes):
        raise config.refuse("architectures", f"only {_CLASSES[family][0]} is implemented")
    for key, why in _UNIMPLEMENTED.items():
        if config.get(key):
            raise config.refuse(key, why)
    config.refuse_nulls("rms_norm_eps" if family != "gpt2" else "layer_norm_epsilon")
    if not config.get("is_causal", True):
        raise config.refuse("is_causal", "only causal attention is implemented")
    return _read_gpt2(config) if family == "gpt2" else _read_llama(config, family)


def _read_gpt2(config: Settings) -> Shape:
    def either(alias: str, key: str) -> str:
        return alias if alias in config.values else key

    width = config.count(either("hidden_size", "n_embd"), 768, most=_MOST_WIDTH // 4)
    heads = config.count(either("num_attention_heads", "n_head"), 12, most=_MOST_HEADS)
    layers = config.count(either("num_hidden_layers", "n_layer"), 12, most=_MOST_LAYERS)
    if width % heads or width // heads > _MOST_HEAD_SIZE:
        raise config.refuse("n_head", f"it must divide the width of {width} into heads of at most {_MOST_HEAD_SIZE}")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx")
    return Shape(
        vocab=config.count("vocab_size", 50257, most=_MOST_VOCAB),
        width=width,
        inner=config.count("n_inner", 4 * width, most=_MOST_WIDTH),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        context=config.count(either("max_position_embeddings", "n_positions"), 1024, most=_MOST_VOCAB),
        gated=False,
        layer_norm=True,
        activation=_ACTIVATIONS[config.choice("activation_function", _ACTIVATIONS, "gelu_new")],
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        windows=(0,) * layers,
        query_scales=tuple(scale / (layer + 1 if by_layer else 1) for layer in range(layers)),
        frequencies=(),
        rotary_scale=1.0,
        family="gpt2",
        tied=config.flag("tie_word_embeddings", True),
        biased=("qkv", "out", "up", "down"),
    )


def _read_llama(config: Settings, family: str) -> Shape:
    """Llama and the families that differ from it only in biases, norms and windows."""
    qwen = family in ("qwen2", "qwen3")
    width = config.count("hidden_size", 4096, most=_MOST_WIDTH)
    heads = config.count("num_attention_heads", 32, most=_MOST_HEADS)
    layers = config.count("num_hidden_layers", 32, most=_MOST_LAYERS)
    absent = "num_key_value_heads" not in config.values
    kv_heads = config.count("num_key_value_heads", (32 if qwen else 8) if absent and family != "llama" else heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    head_size = config.count("head_dim", 128 if family == "qwen3" else width // heads, most=_MOST_HEAD_SIZE)
    if head_size % 2:
        raise config.refuse("head_dim", f"rotary positions need an even head size, not {head_size}")
    context = config.count("max_position_embeddings", {"llama": 2048, "mistral": 131072}.get(family, 32768))
    frequencies, rotary_scale = read_rope(config, head_size, context)
    biased: tuple[str, ...] = ("qkv",) if family == "qwen2" else ()
    if family in ("llama", "qwen3") and config.flag("attention_bias"):
        biased += ("qkv", "out")
    if family == "llama" and config.flag("mlp_bias"):
        biased += ("up", "down")
    return Shape(
        vocab=config.count("vocab_size", 151936 if qwen else 32000, most=_MOST_VOCAB),
        width=width,
        inner=config.count(
            "intermediate_size", {"llama": 11008, "mistral": 14336}.get(family, 22016), most=_MOST_WIDTH
        ),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        gated=True,
        layer_norm=False,
        activation=_ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "silu")],
        epsilon=config.number("rms_norm_eps", 1e-6),
        windows=_read_windows(config, family, layers),
        query_scales=(head_size**-0.5,) * layers,
        frequencies=frequencies,
        rotary_scale=rotary_scale,
        family=family,
        tied=config.flag("tie_word_embeddings"),
        biased=biased,
    )


def _read_windows(config: Settings, family: str, layers: int) -> tuple[int, ...]:
    enabled = family == "mistral" or (family != "llama" and config.flag("use_sliding_window"))
    window = (
        config.count("sliding_window", 4096) if enabled and config.values.get("sliding_window", 1) is not None else 0
    )
    if family == "llama" and config.get("sliding_window"):
        raise config.refuse("sliding_window", "Llama has no sliding window")
    kinds = config.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" or not window else config.count("max_window_layers", 28, least=0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    known = ("full_attention", "sliding_attention") if window else ("full_attention",)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise config.refuse("layer_types", f"it must give {' or '.join(known)} for each of the {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
