"""Gemma 4: Gemma 3 with per-layer embeddings, later layers that borrow keys and values, and perhaps experts."""

from dataclasses import replace

from unspool.backends.native.families import gemma3_text
from unspool.backends.native.families.shared.config import Config, UnsupportedError
from unspool.backends.native.families.shared.gguf import Gguf, Metadata, Values
from unspool.backends.native.families.shared.parts import FULL, MOST_HEAD_SIZE, SLIDING, Parts, linear, matrix, vector
from unspool.backends.native.families.shared.rope import KINDS, read_rope
from unspool.backends.native.model import (
    Attention,
    Experts,
    Layer,
    Matrix,
    Model,
    Norm,
    Parallel,
    PerLayerInput,
    PredictionHead,
)

ARCHITECTURES = ("Gemma4ForCausalLM",)
HANDLES = ("per_layer_config",)
DEFAULTS = gemma3_text.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


def build(config: Config) -> Model:
    if config.get("use_bidirectional_attention", "vision") != "vision":
        raise config.refuse("use_bidirectional_attention", "only causal attention is implemented")
    parts = Parts(config)
    kinds = _layer_types(parts)
    first_borrower = len(kinds) - config.count("num_kv_shared_layers", 0, least=0, most=len(kinds) - 1)
    if set(kinds[:first_borrower]) != set(kinds):
        raise config.refuse("num_kv_shared_layers", "each kind of layer needs an earlier one with keys of its own")

    layers: list[Layer] = []
    lenders: dict[str, Attention] = {}
    for index, kind in enumerate(kinds):
        name, borrows = f"layers.{index}", index >= first_borrower
        mixer = _attention(config, index, kind, lenders[kind] if borrows else None)
        if not borrows:
            lenders[kind] = mixer
        layers.append(gemma3_text.sandwiched(parts, name, mixer))
        layers.append(_feed_forward(parts, name, doubled=borrows and config.flag("use_double_wide_mlp")))
        if not config.is_null("hidden_size_per_layer_input") and config.count("hidden_size_per_layer_input", least=0):
            layers.append(_per_layer_input(parts, index))
        layers[-1] = replace(layers[-1], sum_scale=vector(f"{name}.layer_scalar", 1))
    return gemma3_text.model(parts, layers)


def build_assistant(config: Config, text_defaults: Values, model: Model) -> PredictionHead:
    """An assistant for `model`. Each of its layers reads the keys and values of the model's last layer of that kind.

    It may also have clusters of the vocabulary. They only choose which logits to compute, so they are not read.
    """
    attentions = [layer.op for layer in model.layers if isinstance(layer.op, Attention) and layer.op.keys_of is None]
    if not attentions or not all(op.value_norm for op in attentions):
        raise UnsupportedError("it was made for a Gemma 4 model")
    if config.count("backbone_hidden_size") != model.width:
        raise config.refuse("backbone_hidden_size", f"the model's hidden_size is {model.width}")
    section = config.section("text_config")
    text = section.with_defaults(text_defaults)
    parts = Parts(text)
    if parts.vocab != model.vocab:
        raise text.refuse("vocab_size", f"the model's is {model.vocab}")
    for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        section.refuse_if_set(key, "an assistant has no such layers")

    layers = []
    lenders = {SLIDING if op.window else FULL: op for op in attentions}
    for index, kind in enumerate(_layer_types(parts)):
        if kind not in lenders:
            raise text.refuse("layer_types", f"the model has no {kind} layer")
        name, mixer = f"layers.{index}", _attention(text, index, kind, lenders[kind])
        if (own := _keys(mixer)) != (theirs := _keys(lenders[kind])):
            raise UnsupportedError(f"its {kind} layers read {own}, but the model's have {theirs}")
        feed_forward = replace(_feed_forward(parts, name, doubled=False), sum_scale=vector(f"{name}.layer_scalar", 1))
        layers += [gemma3_text.sandwiched(parts, name, mixer), feed_forward]
    return PredictionHead(
        **vars(replace(parts.model(layers), tied=config.flag("tie_word_embeddings", True))),
        into=matrix("pre_projection", parts.width, 2 * model.width),
        out=matrix("post_projection", model.width, parts.width),
    )


def _keys(op: Attention) -> str:
    window = f" in a sliding_window of {op.window}" if op.window else ""
    return f"{op.kv_heads} key-value heads of size {op.head_size}{window}"


def _layer_types(parts: Parts) -> list[str]:
    kinds = parts.layer_types([FULL, SLIDING] if parts.window() else [FULL], parts.every(6, FULL, SLIDING))
    return [*kinds[:-1], FULL]  # transformers gives the last layer full attention, whatever the config says.


def _layer_config(config: Config, index: int, kind: str) -> Config:
    """Full layers have larger heads. Configs say so by layer, or with two keys for all of them."""
    own = {}
    if "per_layer_config" in config.values:
        by_layer = config.section("per_layer_config")
        if not all(key.isdecimal() for key in by_layer.values):
            raise config.refuse("per_layer_config", "its keys must be the numbers of layers")
        own = dict(by_layer.section(next((key for key in by_layer.values if int(key) == index), "")).values)
        if set(own) - {"head_dim", "num_key_value_heads"}:
            raise config.refuse("per_layer_config", "only head_dim and num_key_value_heads may differ by layer")
    elif kind == FULL:
        own["head_dim"] = config.count("global_head_dim", most=MOST_HEAD_SIZE)
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.overriding(**own)


def _attention(config: Config, index: int, kind: str, lender: Attention | None) -> Attention:
    parts = Parts(_layer_config(config, index, kind))
    name, bias = f"layers.{index}.self_attn", config.flag("attention_bias")
    section = config.section("rope_parameters").section(kind)
    section.number("rope_theta")  # This family has no other place for it.
    settings = parts.head_norms(name) | {
        "scale": 1.0,
        "rope": read_rope(config, parts.heads.size, section, kinds=(*KINDS, "proportional")),
        "window": parts.window() if kind == SLIDING else 0,
        "value_norm": Norm(None, parts.epsilon),
    }
    queries, keys, values = parts.projections(name, bias)
    projections = [queries, keys, keys if kind == FULL and config.flag("attention_k_eq_v") else values]
    if lender is not None:
        projections = [queries]
        settings |= {"keys_of": lender.qkv.name, "key_norm": None}
    return parts.attention_of(name, projections, parts.out(f"{name}.o_proj", bias), **settings)


def _feed_forward(parts: Parts, name: str, doubled: bool) -> Layer:
    config, activation = parts.config, parts.activation("hidden_activation")
    inner = config.count("intermediate_size") * (2 if doubled else 1)
    dense = gemma3_text.sandwiched(parts, name, parts.mlp(f"{name}.mlp", inner, activation=activation))
    if not config.flag("enable_moe_block"):
        return dense
    router = parts.router(f"{name}.router.proj", "num_experts", "top_k_experts", logit_scale=parts.width**-0.5)
    router = replace(
        router,
        norm=Norm(vector(f"{name}.router.scale", parts.width), parts.epsilon),
        expert_scales=vector(f"{name}.router.per_expert_scale", router.experts),
    )
    experts = parts.experts(f"{name}.experts", router.experts, config.count("moe_intermediate_size"), activation)
    before, after = f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm"
    sparse = Layer(parts.norm(f"{before}_2"), Experts(router, experts), parts.norm(f"{after}_2"))
    return Layer(None, Parallel((replace(dense, output_norm=parts.norm(f"{after}_1")), sparse)), parts.norm(after))


def _per_layer_input(parts: Parts, index: int) -> Layer:
    config, name = parts.config, f"layers.{index}"
    if config.get("vocab_size_per_layer_input") != parts.vocab:
        raise config.refuse("vocab_size_per_layer_input", "it must equal vocab_size")
    size = config.count("hidden_size_per_layer_input", most=2**20 // parts.depth)
    projections = linear("per_layer_model_projection", parts.depth * size, parts.width)
    op = PerLayerInput(
        table=matrix("embed_tokens_per_layer", parts.vocab, parts.depth * size),
        layer=index,
        layers=parts.depth,
        size=size,
        projection=Matrix(f"{name}.per_layer_model_projection", (projections[index * size :][:size],)),
        norm=parts.norm("per_layer_projection_norm", size),
        gate=matrix(f"{name}.per_layer_input_gate", size, parts.width),
        activation=parts.activation("hidden_activation"),
        out=matrix(f"{name}.per_layer_projection", parts.width, size),
    )
    return Layer(None, op, parts.norm(f"{name}.post_per_layer_input_norm"))


def _from_gguf(metadata: Metadata) -> Values:
    config, inner = gemma3_text.from_gguf(metadata), metadata.by_layer("feed_forward_length")
    sizes = {FULL: metadata.head_size(), SLIDING: metadata.count("attention.key_length_swa")}
    metadata.expect("rope.dimension_count_swa", sizes[SLIDING])
    layers = list(enumerate(zip(config["layer_types"], metadata.kv_heads(), strict=True)))
    unfused = [index for index, _ in layers if f"blk.{index}.attn_k.weight" in metadata.tensors]
    return config | {
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": heads} for index, (kind, heads) in layers
        },
        "attention_k_eq_v": any(f"blk.{index}.attn_v.weight" not in metadata.tensors for index in unfused),
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": metadata.tensors["token_embd.weight"].shape[0],
        "enable_moe_block": metadata.has("ffn_gate_inp.weight"),
        "num_experts": metadata.get("expert_count"),
        "top_k_experts": metadata.get("expert_used_count"),
    }


GGUF = Gguf(("gemma4",), _from_gguf)
