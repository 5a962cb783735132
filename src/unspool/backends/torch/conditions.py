"""What a sequence depends on beside its tokens: an encoder's output, or a processor's tensors."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from unspool.backends.images import ImageContext
from unspool.backends.protocol import Context
from unspool.backends.torch import caches
from unspool.backends.torch.description import start_token
from unspool.backends.torch.view import View
from unspool.errors import InputError

_PLAIN = transformers.GenerationConfig()
_PER_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids")
_OURS = (
    "cache",
    "cache_params",
    "encoder_outputs",
    "inputs_embeds",
    "labels",
    "logits_to_keep",
    "past_key_values",
    "return_dict",
    "state",
    "use_cache",
)


def check_request(model: Any, prompt: list[int] | None, context: Context | None) -> tuple[list[int], Context | None]:
    """Return the decoder's first tokens and the context, with an encoder's source moved into it."""
    name = type(model).__name__
    inputs = {key: value for key, value in (context or {}).items() if value is not None}
    if reserved := [key for key in inputs if key in _OURS or key.startswith("decoder_")]:
        raise InputError(f"context cannot set {reserved[0]}")
    reads_text = not model.config.is_encoder_decoder or model.main_input_name == "input_ids"
    if reads_text:
        prompt = _take_tokenizer_output(inputs, prompt)
    try:
        if inputs:
            model._validate_model_kwargs(dict(inputs))
    except ValueError:
        unknown = sorted(set(inputs) - set(inspect.signature(model.forward).parameters))
        raise InputError(f"{name} does not take {unknown} as context") from None
    if not reads_text:
        if prompt or model.main_input_name not in inputs:
            raise InputError(f"{name} needs None as the prompt and context={{{model.main_input_name!r}: ...}}")
        shape = np.shape(inputs[model.main_input_name])
        if len(shape) < 2 or shape[0] != 1:
            raise InputError(f"{model.main_input_name} must be a batch of one, [1, ...], not {list(shape)}")
    elif not prompt:
        raise InputError(f"{name} needs a prompt")
    for key in _PER_TOKEN:
        if key in inputs and prompt and np.shape(inputs[key])[-2:] != (1, len(prompt)):
            raise InputError(f"{key} must have shape [1, {len(prompt)}], not {list(np.shape(inputs[key]))}")
    if not model.config.is_encoder_decoder:
        return prompt or [], context if isinstance(context, ImageContext) else inputs or None
    start = start_token(model)
    if start is None:
        raise InputError(f"{name} has no decoder_start_token_id in its config")
    if reads_text:
        inputs["input_ids"] = np.array([prompt], np.int64)
    return [start], inputs


def _take_tokenizer_output(inputs: dict[str, Any], prompt: list[int] | None) -> list[int] | None:
    """Let a processor's whole output be the context."""
    if "input_ids" in inputs:
        given: list[int] = torch.as_tensor(inputs.pop("input_ids")).flatten().tolist()
        if prompt is not None and given != prompt:
            raise InputError("the input_ids in context differ from the prompt")
        prompt = given
    if "attention_mask" in inputs and not torch.as_tensor(inputs.pop("attention_mask")).all():
        raise InputError("the attention_mask in context has padding: call the processor on one prompt, unpadded")
    return prompt


def _on_device(view: View, context: Context) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, Mapping):
            return {key: convert(item) for key, item in value.items()}
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        if isinstance(value, Tensor):
            return value.to(view.device, view.model.dtype if value.is_floating_point() else None)
        return value

    return {
        key: view.ids(value) if key in _PER_TOKEN and isinstance(value, list) else convert(value)
        for key, value in context.items()
    }


class EncoderOutput:
    """The encoder's output for one request, computed once and shared by all its sequences."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.outputs: Any = None
        self._mask: Tensor | None = None

    @property
    def length(self) -> int:
        return int(self.outputs[0].shape[-2])

    def encode(self, view: View) -> None:
        inputs = _on_device(view, self.context)
        model, name = view.model, view.model.main_input_name
        # Some models merge an image into the source in this hook, not in their encoder.
        prepared = model._maybe_prepare_encoder_kwargs_for_generation(inputs.pop(name), inputs, name, _PLAIN)
        self.outputs, self._mask = prepared["encoder_outputs"], prepared.get("attention_mask")

    def batch_key(self, pads: bool) -> Hashable:
        """Sources with one key can share a call."""
        if len(self.context) > 1:
            return self
        return None if pads else self.length

    @staticmethod
    def decoder_inputs(sources: Sequence["EncoderOutput"]) -> dict[str, Any]:
        first = sources[0]
        states = caches.pad([source.outputs[0][0] for source in sources], left=False)
        mask = None if first._mask is None else first._mask.expand(len(sources), -1)
        if any(source.length != first.length for source in sources):
            lengths = torch.tensor([source.length for source in sources], device=states.device)
            mask = (torch.arange(states.shape[1], device=states.device) < lengths[:, None]).long()
        return {"encoder_outputs": type(first.outputs)(last_hidden_state=states), "attention_mask": mask}


class Extras:
    """The further inputs of a decoder-only model, carried from step to step by the model's own hooks for that.

    Only the model knows what its images do to positions and masks, and which inputs belong to the prompt alone.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    @classmethod
    def start(cls, view: View, context: Context, prompt: list[int]) -> "Extras":
        model, ids = view.model, view.ids([prompt])
        if isinstance(context, ImageContext):
            context = context.inputs(prompt)
        values = _on_device(view, context) | {"attention_mask": torch.ones_like(ids)}
        if "position_ids" in view.parameters and "position_ids" not in values:
            values["position_ids"] = model._prepare_position_ids_for_generation(ids, values)
        values["attention_mask"] = None
        values = model._maybe_prepare_encoder_kwargs_for_generation(ids, values, "input_ids", _PLAIN)
        return cls(values | {"use_cache": True})

    def inputs(self, view: View, tokens: list[int], count: int, cache: Any) -> dict[str, Any]:
        """The arguments of `forward`, without the cache, for the last `count` of `tokens`."""
        first = count == len(tokens)
        inputs = view.model.prepare_inputs_for_generation(
            view.ids([tokens]),
            next_sequence_length=None if first else count,
            is_first_iteration=first,
            cache=cache,
            **self._values,
        )
        return {key: value for key, value in inputs.items() if value is not None and key != "cache"}

    def advanced(self, view: View, output: Any) -> "Extras":
        values = view.model._update_model_kwargs_for_generation(output, dict(self._values))
        # Keeping the images would cost memory for nothing.
        return Extras({key: value for key, value in values.items() if key not in ("cache", "mm_encoder_outputs")})

    @staticmethod
    def batch_key(inputs: dict[str, Any]) -> Hashable | None:
        """Steps with one key can share a call; None where the step has inputs that only the model understands."""
        marks: list[Hashable] = []
        for key, value in sorted(inputs.items()):
            if key in _PER_TOKEN:
                marks.append((key, value.shape))
            elif isinstance(value, bool | int | str):
                marks.append((key, value))
            elif key != "input_ids":
                return None
        return tuple(marks)

    @staticmethod
    def join(inputs: Sequence[dict[str, Any]]) -> dict[str, Any]:
        per_token = [key for key in ("input_ids", *_PER_TOKEN) if key in inputs[0]]
        return inputs[0] | {key: torch.cat([each[key] for each in inputs], -2) for key in per_token}


class TextAfterImages(Extras):
    """The text after a chat's images. Its inputs depend on its length alone, so it can be chunked or cut back."""

    def __init__(self, extras: Extras, begins: int) -> None:
        super().__init__(extras._values)
        self.begins = begins

    def inputs(self, view: View, tokens: list[int], count: int, cache: Any) -> dict[str, Any]:
        values = dict(self._values)
        for key in _PER_TOKEN:
            if (first := values.get(key)) is not None:
                steps = torch.arange(len(tokens) - self.begins, device=first.device)
                later = first[..., -1:] + steps if key == "position_ids" else first.new_zeros((1, len(steps)))
                values[key] = torch.cat([first[..., : self.begins], later], -1)
        return Extras(values).inputs(view, tokens, count, cache)

    def advanced(self, view: View, output: Any) -> Extras:
        return self
