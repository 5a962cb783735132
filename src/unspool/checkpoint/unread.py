"""Refuse a checkpoint with tensors that nothing reads, unless they are known to leave the logits of text alone."""

import re
from collections.abc import Iterable

from unspool.errors import InputError

ACTIVATION_SCALE = re.compile(r"[._](input|activation)_scale(_inv|_ub)?$|\.(q|k|v|kv|prob)_scale$|_proj\.output_scale$")
"""The scales with which a GPU would round activations and the cache to FP8."""
_HARMLESS = (
    # Encoders of pictures and sound, and what joins them to the language model.
    r"(^|\.)(visual|connector|(vision|audio|image|video|mm|multi_modal)_\w+|embed_(vision|audio))\.",
    # Prediction heads, and heads for other tasks.
    r"(^|\.)(mtp(_\w+)?|medusa_head|v_head|value_head|score|multiple_choice_head)\.",
    # Buffers that follow from the config, which older versions of transformers saved.
    r"(^|\.)rotary_emb(_\w+)?\.|(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|_float_tensor|version)$",
    r"(attn|attention)\.bias$|\.embed_positions\.weights?$|\._extra_state$",
    ACTIVATION_SCALE.pattern,
)
_IS_HARMLESS = re.compile("|".join(_HARMLESS)).search


def refuse_unread(model: str, unread: Iterable[str]) -> None:
    if names := sorted(name for name in unread if not _IS_HARMLESS(name)):
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise InputError(
            f"{model} has the tensor {names[0]}{others}, which its config.json gives no use, so the model would not "
            "run as it was saved; correct the config, or remove what is left over"
        )
