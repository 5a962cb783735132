"""Read PEFT's adapter_config.json, refusing by name what merging would get wrong."""

import math
import re
from pathlib import Path
from typing import Any

from unspool.checkpoint.locations import read_json
from unspool.errors import InputError

_READ = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "init_lora_weights", "modules_to_save", "target_modules", "target_parameters", "use_dora"),
    *("trainable_token_indices", "ensure_weight_tying", "layers_to_transform", "exclude_modules"),
}
# These concern training, or what they did is plain from the tensors' names and the model.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "layers_pattern", "bias"),
    *("lora_bias", "fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("merge_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# The others, such as PiSSA, subtract the adapter's first values from the base weights.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    def __init__(self, path: Path) -> None:
        self._path, self._values = path, read_json(path)
        if self._values.get("peft_type") != "LORA":
            raise self._refuse("peft_type", "only LORA can be applied; merge it into the model with PEFT")
        if self._values.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
            raise self._refuse(
                "init_lora_weights",
                "that method also changes the base weights; save the adapter with PEFT's "
                "path_initial_model_for_weight_conversion, or merge it",
            )
        for key, value in self._values.items():
            if value and key not in _READ | _WITHOUT_EFFECT:
                raise self._refuse(key, "that is not implemented; merge the adapter into the model with PEFT")
        self.base = self._typed("base_model_name_or_path", str)
        self.revision = self._typed("revision", str) or None
        self.uses_dora = bool(self._values.get("use_dora"))
        self.keeps_ties = bool(self._values.get("ensure_weight_tying"))

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """`name` is a module's, or a parameter's where that was the target."""
        rank, alpha = self._setting("r", "rank_pattern", name), self._setting("lora_alpha", "alpha_pattern", name)
        if rank < 1 or rank % 1:
            raise self._refuse("r", f"the rank of {name} must be a positive integer")
        return int(rank), alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(_ends_with(name, target) for target in self._typed("target_parameters", list))

    def copies(self, name: str) -> bool:
        """Whether a parameter was trained as a copy, which cuts its tie to any other."""
        return any(f"{module}." in name for module in self._typed("modules_to_save", list))

    def targets_every_layer(self, module: str) -> bool:
        """Whether PEFT adapted this module in whichever layers the model had. A pattern might choose among them."""
        targets = self._values.get("target_modules")
        is_narrowed = self._values.get("exclude_modules") or self._values.get("layers_to_transform") not in (None, [])
        return isinstance(targets, list) and not is_narrowed and any(_ends_with(module, each) for each in targets)

    def trained_tokens(self, module: str) -> list[int]:
        ids = self._values.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for name, each in ids.items() if module.endswith(name)), None)
        if not isinstance(ids, list) or not ids or not all(type(token) is int and token >= 0 for token in ids):
            raise self._refuse("trainable_token_indices", f"it must list the ids that were trained in {module}")
        return ids

    def _setting(self, key: str, patterns_key: str, name: str) -> float:
        value = self._values.get(key, 8)
        for pattern, special in self._typed(patterns_key, dict).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    key, value = patterns_key, special
                    break
            except re.error as error:
                raise self._refuse(patterns_key, f"{pattern!r} is no regular expression ({error})") from None
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise self._refuse(key, "a number is needed")
        return float(value)

    def _typed(self, key: str, kind: type) -> Any:
        value = self._values.get(key) or kind()
        if not isinstance(value, kind):
            raise self._refuse(key, f"it must be a {kind.__name__}")
        return value

    def _refuse(self, key: str, why: str) -> InputError:
        return InputError(f"{self._path}: {key} is {self._values.get(key)!r:.80}, but {why}")


def _ends_with(name: str, target: object) -> bool:
    return f".{name}".endswith(f".{target}")
