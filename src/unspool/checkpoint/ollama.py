"""Ollama's own converter writes GGUF files that differ from llama.cpp's. This gives them llama.cpp's spelling."""

import re
from typing import Any, TypeVar

T = TypeVar("T")

_NOT_TEXT = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # Encoders and a prediction head, in the same file.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
    r"\.ffn_latent_in\.": ".ffn_latent_down.",
    r"\.ffn_latent_out\.": ".ffn_latent_up.",
}
_TENSORS_OF = {
    "gptoss": {r"\.ffn_norm\.": ".post_attention_norm."},
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
    "lfm2moe": {r"^output_norm\.": "token_embd_norm."},
}
# The converter writes "default" for a pre-tokenizer that it does not know. These families have only one.
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2", "lfm2moe": "lfm2"}
_GEMMA3_1B_LAYERS, _GEMMA3_SCALED_LAYERS = 26, (34, 48, 62)


def respell(metadata: dict[str, Any], tensors: dict[str, T]) -> tuple[dict[str, Any], dict[str, T]]:
    """A file from llama.cpp's converter stays as it is."""
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    rest = {key: value for key, value in metadata.items() if not key.startswith(prefix)}

    if architecture == "gemma3" and ("rope.local.freq_base" in own or "attention.layer_norm_rms_epsilon" not in own):
        own = _complete_gemma3(own)
    own = {_KEYS.get(key, key): value for key, value in own.items()}
    if architecture == "gptoss":
        is_joined = "blk.0.ffn_gate_up_exps.weight" in tensors
        own = {"rope.scaling.type": "yarn", "expert_gate_up_interleaved": is_joined} | own
        rest["general.architecture"], prefix = "gpt-oss", "gpt-oss."
    if rest.get("tokenizer.ggml.pre") == "default":
        rest["tokenizer.ggml.pre"] = _PRE_TOKENIZERS.get(architecture, "default")
    if rest.get("tokenizer.ggml.pre") == "gemma4":
        rest["tokenizer.ggml.model"] = "gemma4"

    renamed = {}
    for name, tensor in tensors.items():
        if not name.startswith(_NOT_TEXT):
            spelt = name
            for pattern, replacement in (_TENSORS | _TENSORS_OF.get(architecture, {})).items():
                spelt = re.sub(pattern, replacement, spelt)
            renamed[name if spelt in tensors else spelt] = tensor
    return rest | {prefix + key: value for key, value in own.items()}, renamed


def _complete_gemma3(own: dict[str, Any]) -> dict[str, Any]:
    """Ollama keeps in its code, by the count of layers, what these files leave out or have wrong."""
    defaults: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if own.get("block_count") in _GEMMA3_SCALED_LAYERS:
        defaults["rope.scaling.factor"] = 8.0
    if own.get("block_count") == _GEMMA3_1B_LAYERS:
        own = own | {"final_logit_softcapping": 0.0}
    return defaults | own
