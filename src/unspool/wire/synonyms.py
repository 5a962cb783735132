"""Fields of OpenAI, Anthropic, vLLM and llama.cpp that have another name here, or none."""

from collections.abc import Collection
from typing import Any

from unspool.wire.failures import WireError

IGNORED = frozenset(
    # Bookkeeping, and hints on how to serve the request.
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity", "storage_routing"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "client_metadata", "diagnostics"}
    | {"max_tool_calls"}  # It counts only hosted tools.
    | {"inference_geo", "speed", "priority", "request_id", "guided_decoding_backend", "spaces_between_special_tokens"}
    | {"user_profile_id", "workspace_id", "billing_policy", "fallbacks", "server_timeout_minutes", "access_programs"}
    | {"cache_prompt", "id_slot", "slot_id", "n_keep", "timings_per_token", "return_progress", "keep_alive"}
    | {"session_id", "n_cache_reuse", "sse_ping_interval", "backend_sampling", "reasoning_control"}
    | {"cache_salt"}  # Only on the routes that run no model, such as /tokenize.
    # The settings of samplers that NEUTRAL keeps off.
    | {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"}
    | {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
)
"""Fields that cannot change the output."""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "background": (False,),
    "echo": (False,),
    "best_of": (1,),
    "context_management": ([], {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "skip_special_tokens": (True,),
    "add_special_tokens": (False,),
    "return_tokens": (False,),
    "lora": ([],),
    "n_indent": (0,),
    "n_discard": (0,),
    "t_max_predict_ms": (-1, 0),
    "t_max_prompt_ms": (-1, 0),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "preserved_tokens": ([],),
    "parse_tool_calls": (True,),
    "response_fields": ([],),
    "verbose": (False,),
    "mm_processor_kwargs": ({},),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "post_sampling_probs": (False,),
    "min_keep": (0, 1),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "adaptive_target": (-1,),
}
"""Fields that we lack, with the values that ask for nothing."""
RENAMED = {
    "guided_json": "schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "stop_token_ids": "stop_tokens",
    "bad_words": "ban",
    "thinking_token_budget": "reasoning",
    "thinking_budget_tokens": "reasoning",
    "reasoning_budget_tokens": "reasoning",
    "chat_template_kwargs": "template_args",
    "json_schema": "schema",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
}
KNOWN = IGNORED | NEUTRAL.keys() | RENAMED.keys()


def in_our_names(body: dict[str, Any], fields: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The body with only `fields` and unknown names in it, and what the client called each of them."""
    given: dict[str, Any] = {}
    called: dict[str, str] = {}
    for theirs, value in body.items():
        name = RENAMED[theirs] if RENAMED.get(theirs) in fields else theirs
        if name not in fields and (name in IGNORED or value in NEUTRAL.get(name, ())):
            continue
        if given.setdefault(name, value) != value:
            raise WireError(f"{called[name]} and {theirs} mean the same, but differ", param=theirs)
        called[name] = theirs
    return given, called
