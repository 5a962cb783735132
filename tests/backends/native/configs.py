"""Tiny configs of every family. No size is a multiple of a panel or a group."""

LLAMA = {
    "model_type": "llama",
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 203, "n_embd": 75, "n_head": 5, "n_layer": 2, "n_positions": 700}
WINDOWED = LLAMA | {
    "model_type": "qwen3",
    "head_dim": 80,
    "use_sliding_window": True,
    "sliding_window": 37,
    "max_window_layers": 1,
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BASE = LLAMA | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
GRANITE = BASE | MULTIPLIERS | {"model_type": "granite"}
GRANITE_MOE = GRANITE | {"model_type": "granitemoe", "num_local_experts": 5, "intermediate_size": 70}
GRANITE_HYBRID = GRANITE_MOE | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 50,
    "mamba_n_heads": 6,
    "mamba_d_state": 21,
    "mamba_chunk_size": 32,
}
GEMMA3 = BASE | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 22,
    "sliding_window": 19,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 150,
}
GEMMA4 = BASE | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "head_dim": 6,
    "global_head_dim": 18,
    "sliding_window": 19,
    "vocab_size_per_layer_input": 203,
    "hidden_size_per_layer_input": 27,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 7.0,
}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 30}
PHI3 = BASE | {"model_type": "phi3"}
LONGROPE = PHI3 | {
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 40,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 1.2, 1.5], "long_factor": [1.1, 4, 9.5]},
}
SMOLLM3 = BASE | {"model_type": "smollm3", "no_rope_layer_interval": 2}
MINISTRAL3 = BASE | {"model_type": "ministral3", "head_dim": 14}
QWEN3_MOE = BASE | {"model_type": "qwen3_moe", "num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 70}
GPT_OSS = BASE | {"model_type": "gpt_oss", "head_dim": 18, "num_local_experts": 6, "sliding_window": 19}
QWEN3_5 = BASE | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 24,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 21,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 30,
    "shared_expert_intermediate_size": 70,
}
LFM2 = BASE | {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 5}
LFM2_MOE = BASE | {
    "model_type": "lfm2_moe",
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "num_dense_layers": 1,
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 30,
}
QWEN3_NEXT = QWEN3_5_MOE | {"model_type": "qwen3_next"}
QWEN3_VL = BASE | {"model_type": "qwen3_vl_text", "head_dim": 12}
QWEN3_VL_MOE = QWEN3_MOE | {"model_type": "qwen3_vl_moe_text"}
GEMMA4_UNIFIED = {key: value for key, value in GEMMA4.items() if "per_layer" not in key} | {
    "model_type": "gemma4_unified_text",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
}
NEMOTRON = BASE | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*ME",
    "head_dim": 11,
    "mamba_num_heads": 6,
    "mamba_head_dim": 9,
    "n_groups": 2,
    "ssm_state_size": 19,
    "chunk_size": 32,
    "moe_intermediate_size": 30,
    "moe_shared_expert_intermediate_size": 70,
}

# One config for each family, with as many of its operations as possible.
FAMILIES = {
    config["model_type"]: config
    for config in [
        *(LLAMA, LLAMA | {"model_type": "mistral", "sliding_window": 21}, LLAMA | {"model_type": "qwen2"}, WINDOWED),
        *(GPT2, GRANITE, GEMMA3, GEMMA4_MOE, LONGROPE, SMOLLM3, MINISTRAL3, QWEN3_MOE, GRANITE_MOE, GPT_OSS),
        *(QWEN3_5, QWEN3_5_MOE, LFM2, GRANITE_HYBRID, NEMOTRON),
        *(GEMMA4_UNIFIED, QWEN3_NEXT, LFM2_MOE, QWEN3_VL, QWEN3_VL_MOE),
    ]
}
# transformers has no class for Qwen3-VL's text model with a head, so test_multimodal.py compares those.
CAUSAL_LMS = [family for family in FAMILIES if not family.startswith("qwen3_vl")]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN2 = LLAMA | {"model_type": "qwen2"}
CONFIGS = {
    "llama": LLAMA,
    "tied": LLAMA | {"tie_word_embeddings": True, "rms_norm_eps": 0.1, "rope_theta": 500.0},
    "biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "wide heads": LLAMA | {"head_dim": 64, "num_key_value_heads": 6, "hidden_act": "relu"},
    "one key head": LLAMA | {"num_attention_heads": 9, "num_key_value_heads": 1, "head_dim": 34},
    "linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 3.0}},
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "yarn": LLAMA | {"rope_parameters": YARN | {"rope_theta": 300.0}},
    "yarn tuned": LLAMA
    | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2, "mscale_all_dim": 0.5}},
    "yarn factor": LLAMA | {"rope_scaling": YARN | {"attention_factor": 0.7}},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 21},
    "mistral full": LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": QWEN2 | {"sliding_window": 5, "max_window_layers": 0},
    "qwen2 window": QWEN2
    | {"use_sliding_window": True, "sliding_window": 1, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": WINDOWED,
    "qwen3 biases": LLAMA | {"model_type": "qwen3", "head_dim": 10, "attention_bias": True},
    "gpt2": GPT2,
    "gpt2 by layer": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 33, "activation_function": "gelu"},
    "gpt2 unscaled": GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1},
    "granite": GRANITE,
    "granite biases": GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granite plain": BASE | {"model_type": "granite", "rope_scaling": YARN},
    "gemma3": GEMMA3,
    "gemma3 scaled": GEMMA3
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50, "rope_theta": 900},
    "gemma3 capped": GEMMA3
    | {
        "final_logit_softcapping": 3.0,
        "attn_logit_softcapping": 2.0,
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "gemma3 by kind": GEMMA3
    | {"layer_types": [FULL, SLIDING, SLIDING], "rope_parameters": {FULL: YARN, SLIDING: {"rope_theta": 70.0}}},
    "gemma4": GEMMA4,
    "gemma4 wide": GEMMA4
    | {"use_double_wide_mlp": True, "attention_bias": True, "layer_types": [SLIDING, FULL, FULL, SLIDING]},
    "gemma4 keys as values": GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
    },
    "gemma4 experts": GEMMA4_MOE,
    "gemma4_unified": GEMMA4_UNIFIED,
    "gemma4_unified shared keys": GEMMA4_UNIFIED
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": False, "attention_bias": True},
    "phi3": PHI3 | {"sliding_window": 23},
    "phi3 partial": PHI3 | {"partial_rotary_factor": 0.7, "tie_word_embeddings": True},
    "phi3 short": LONGROPE | {"original_max_position_embeddings": 300},
    "smollm3": SMOLLM3,
    "smollm3 window": SMOLLM3
    | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9, "mlp_bias": True},
    "ministral3": MINISTRAL3,
    "ministral3 growing": MINISTRAL3
    | {
        "sliding_window": 50,
        "rope_parameters": YARN | {"original_max_position_embeddings": 35, "llama_4_scaling_beta": 0.3},
    },
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe mixed": QWEN3_MOE
    | {"norm_topk_prob": True, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    "qwen3_moe sparse step": QWEN3_MOE | {"decoder_sparse_step": 2, "num_experts": 1, "num_experts_per_tok": 1},
    "granitemoe": GRANITE_MOE,
    "granitemoe all": GRANITE_MOE | {"num_experts_per_tok": 5, "attention_bias": True, "hidden_act": "gelu"},
    "gpt_oss": GPT_OSS,
    "gpt_oss limits": GPT_OSS
    | {
        "swiglu_limit": 1.5,
        "swiglu_alpha": 0.9,
        "attention_bias": False,
        "layer_types": [FULL, SLIDING],
        "rope_scaling": YARN,
    },
    "qwen3_5": QWEN3_5,
    "qwen3_5 wide": QWEN3_5
    | {"linear_value_head_dim": 80, "linear_num_key_heads": 4, "linear_conv_kernel_dim": 2, "attention_bias": True},
    "qwen3_5 no attention": QWEN3_5 | {"layer_types": [LINEAR] * 3, "tie_word_embeddings": True},
    "qwen3_5 axes": QWEN3_5
    | {
        "rope_parameters": {
            "rope_theta": 90.0,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 2, 2],
            "mrope_interleaved": True,
        }
    },
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe many": QWEN3_5_MOE
    | {"num_experts": 32, "num_experts_per_tok": 9, "layer_types": [FULL, LINEAR, FULL]},
    "qwen3_next": QWEN3_NEXT,
    "qwen3_next mixed": QWEN3_NEXT
    | {"norm_topk_prob": False, "mlp_only_layers": [1], "linear_num_key_heads": 6, "linear_num_value_heads": 18},
    "qwen3_next one value head a key": QWEN3_NEXT | {"linear_num_key_heads": 4, "decoder_sparse_step": 2},
    "lfm2_moe": LFM2_MOE,
    "lfm2_moe unbiased": LFM2_MOE
    | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.7, "num_dense_layers": 0},
    "lfm2": LFM2,
    "lfm2 biases": LFM2
    | {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "tie_embedding": False},
    "lfm2 by kind": LFM2 | {"layer_types": [FULL, "conv", "conv"], "block_ff_dim": 90, "block_ffn_dim_multiplier": 1.3},
    "granitemoehybrid": GRANITE_HYBRID,
    "granitemoehybrid dense": GRANITE_HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 3, "mamba_proj_bias": True},
    "granitemoehybrid limits": GRANITE_HYBRID
    | {
        "time_step_limit": [0.2, 0.9],
        "mamba_conv_bias": False,
        "mamba_d_conv": 2,
        "mamba_expand": 3,
        "mamba_n_heads": 3,
    },
    "nemotron_h": NEMOTRON,
    "nemotron_h groups": NEMOTRON
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5},
    "nemotron_h latent": NEMOTRON
    | {"moe_latent_size": 37, "norm_topk_prob": False, "mlp_bias": True, "use_bias": True},
}
