"""Tiny random checkpoints of the real transformers classes, with weights large enough to show a fault."""

import dataclasses
import functools
import os

import torch
import transformers

DEVICE = os.environ.get("UNSPOOL_TEST_DEVICE", "cpu")
"""Where the models are put. "auto" is CUDA where there is a GPU, and else the CPU."""
if DEVICE == "auto":
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # Convolutions on a GPU would otherwise round more than the tests allow.
VOCAB = 96
WINDOW = 5
# A value is used wherever the config has a field of that name.
SMALL = {
    "vocab_size": VOCAB,
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "embed_dim", "word_embed_proj_dim", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_encoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"], 8),
    **dict.fromkeys(["v_head_dim", "state_size", "mamba_d_state", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "chunk_size", "mamba_chunk_size"], 4),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size"], WINDOW),
    **dict.fromkeys(["n_group", "n_groups", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 128),
    **dict.fromkeys(["rotary_dim", "mamba_n_heads", "linear_num_heads"], 4),
    "linear_head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "forced_eos_token_id": None,
    "is_decoder": True,
}
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 8,
}
OVERRIDES = {
    "deepseek_v3": {"num_key_value_heads": 4},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3n_text": SHARED_KEYS | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "imagegpt": {"vocab_size": 513},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 4},
    "mamba2": {"head_dim": 16},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "rwkv": {"rescale_every": 1},
}


def tiny_config(model_type, **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    small = {name: value for name, value in SMALL.items() if name in defaults}
    if defaults.get("is_encoder_decoder") is True:
        small.pop("is_decoder", None)
        small["decoder_start_token_id"] = 1
    if model_type.startswith(("qwen3_5", "qwen4", "recurrent_gemma", "bailing_hybrid")):
        small["num_hidden_layers"] = 4  # Their first attention layer comes late.
    return config_class(**small | OVERRIDES.get(model_type, {}) | settings)


def randomise(model, seed=0):
    """Default weights are so small that leaving out a feature hardly moves the logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator) * 0.3
            if parameter.ndim > 1 and "A_log" not in name:
                parameter.copy_(noise)
            else:
                parameter.add_(noise)
    return model.to(DEVICE).eval()


def build(model_type, **settings):
    torch.manual_seed(0)
    config = tiny_config(model_type, **settings)
    if model_type == "imagegpt":
        return randomise(transformers.ImageGPTForCausalImageModeling(config))
    if model_type == "emu3_text_model":
        return randomise(transformers.Emu3ForCausalLM(config))
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return randomise(auto.from_config(config))


tiny = functools.cache(build)
"""One model a type, for tests that leave it unchanged."""


def on_device(model, inputs):
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def plain_logits(model, tokens, source=None, **inputs):
    """The model's own `forward`, with no cache: [len(tokens), vocabulary]."""
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            inputs |= {"decoder_input_ids": torch.tensor([tokens])}
            inputs |= {} if source is None else {"input_ids": torch.tensor([source])}
        else:
            inputs |= {"input_ids": torch.tensor([tokens])}
        return model(**on_device(model, inputs), use_cache=False).logits[0].cpu()
