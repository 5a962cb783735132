"""The capability probe: find the fastest way to drive a model that gives the logits of its plain `forward`.

Each way is tried on a few tokens, since flags on the class do not tell: models read their cache's length, ignore masks,
or keep state in their modules.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from unspool.backends.protocol import Context, Feed
from unspool.backends.torch import attention, caches
from unspool.backends.torch.description import decoder_config, input_vocab_size, rope_switch
from unspool.backends.torch.packed import PackedDriver
from unspool.backends.torch.resident import Abilities, ResidentDriver
from unspool.backends.torch.view import View, runs_owners_code
from unspool.errors import InputError, warn

Driver: TypeAlias = PackedDriver | ResidentDriver
Call: TypeAlias = dict[int, int]
"""How many more tokens each of the sequences is fed."""

_NARROW = (torch.float16, torch.bfloat16)
_SLACK = 50
_LENGTHS = (7, 7)
_APART: list[Call] = [{0: 3}, {1: 2}, {0: 1}, {1: 1}, {0: 1}]
_CHUNKS: list[Call] = [{0: 1}, {0: 3}, {0: 2}]
_LEVEL: list[Call] = [{0: 2, 1: 2}, {1: 1, 0: 1}]
_RAGGED: list[Call] = [{0: 5, 1: 2}, {1: 1, 0: 1}, {0: 1, 1: 1}]
_PACKED: list[Call] = [{0: 4, 1: 2}, {1: 3, 0: 1}]


class _Widened(dict[str, Any]):
    """Gives 16-bit weights in float32, one at a time. In 16 bits, rounding is as large as some faults."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.float() if value is not None and value.dtype in _NARROW else value


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32, which the owner may have turned on, rounds as 16 bits do."""
    matmul = torch.backends.cuda.matmul
    was_on = matmul.fp32_precision == "tf32"
    if was_on:
        matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        if was_on:
            matmul.fp32_precision = "tf32"


class CapabilityProbe:
    """It runs a copy of the model without the owner's hooks, which may count calls or be random."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # Quantised weights, and a `forward` that was replaced, can only run in their own type.
        self._exact = model.dtype not in _NARROW or not (
            getattr(model, "is_quantized", False) or any("forward" in vars(module) for module in model.modules())
        )
        self._view = self._make_view(None)
        self._name = type(model).__name__
        self._failure = ""
        self._tokens = _ordinary_tokens(model)
        self._two_way = False
        self._use_sources(4, 4)
        try:
            self.vocab_size: int = self._expected(0, 1).shape[-1]
        except Exception as error:
            raise InputError(f"cannot run {self._name} on tokens: {type(error).__name__}: {error}") from error
        if self._expected(0, 1).isnan().any():
            raise InputError(f"{self._name} gives NaN logits on ordinary tokens; check its weights")

    def _make_view(self, attention_name: str | None) -> View:
        widen = self._exact and self._model.dtype in _NARROW
        if widen and "flash" in str(self._model.config._attn_implementation):
            attention_name = attention_name or "eager"
        view = View(self._model, attention_name, hooks=False)
        for module in view.model.modules() if widen else ():
            module._parameters, module._buffers = _Widened(module._parameters), _Widened(module._buffers)
        return view

    def _use_sources(self, *lengths: int) -> None:
        self._known: dict[tuple[int, int], Tensor] = {}
        self._contexts: list[Context | None] = [
            {"input_ids": np.array([tokens[::-1][:length]])} if self._model.config.is_encoder_decoder else None
            for tokens, length in zip(self._tokens, lengths, strict=True)
        ]

    @_without_tf32()
    def _expected(self, index: int, prompt_length: int) -> Tensor:
        """The logits of one pass over a whole sequence."""
        key = index, prompt_length if self._two_way else 0
        if key not in self._known:
            view, tokens = self._view, self._tokens[index]
            inputs: dict[str, Any] = {"input_ids": view.ids([tokens]), "use_cache": False}
            if context := self._contexts[index]:
                inputs |= {"input_ids": view.ids(context["input_ids"]), "decoder_input_ids": inputs["input_ids"]}
            if self._two_way:
                inputs["token_type_ids"] = view.ids([[int(place >= prompt_length) for place in range(len(tokens))]])
            self._known[key] = view.run(inputs, len(tokens)).logits[0].float()
        return self._known[key]

    @_without_tf32()
    def reads_positions(self) -> bool:
        """Some models take `position_ids` and ignore them, as those with ALiBi do."""
        view, tokens = self._view, self._tokens[0]
        inputs = {"input_ids": view.ids([tokens]), "attention_mask": view.ids([[1] * len(tokens)]), "use_cache": False}
        usual, spread = (view.ids([range(0, step * len(tokens), step)]) for step in (1, 2))
        return not torch.equal(*(view.run(inputs | {"position_ids": each}, 1).logits for each in (usual, spread)))

    def packed(self) -> PackedDriver | None:
        wanted = {"position_ids", "cache"}
        if self._model.config.is_encoder_decoder or not wanted <= self._view.parameters:
            return None
        view = self._make_view(attention.NAME)
        drivers = [PackedDriver(view, fused=True)] if view.device.type == "cuda" else []
        return next((driver for driver in [*drivers, PackedDriver(view)] if self._passes(driver, _PACKED)), None)

    def resident(self) -> ResidentDriver:
        prefix = "decoder_" if self._model.config.is_encoder_decoder else ""
        driver = ResidentDriver(self._view, Abilities(takes_positions=f"{prefix}position_ids" in self._view.parameters))
        choices = [driver, driver.with_abilities(takes_positions=False)]
        passing = (each for slack in (1, _SLACK) for each in choices if self._passes(each, _APART, slack))
        if (chosen := next(passing, None)) is None:
            if runs_owners_code(self._view.model):
                # A patch that treats the last position apart fails any comparison, so it gets `generate()`'s own calls.
                return driver
            looks_ahead = getattr(decoder_config(self._model), "use_bidirectional_attention", False)
            if self._two_way or not looks_ahead or "token_type_ids" not in self._view.parameters:
                return self._without_cache()
            self._two_way = True  # As in PaliGemma, where `token_type_ids` mark the prompt.
            return self.resident()
        driver = chosen.with_abilities(two_way_prompt=self._two_way)
        if rope_switch(self._model):
            return driver  # Its frequencies depend on the longest sequence in a call, at lengths not tried here.
        if not self._two_way and self._chunks_read_state(driver):
            driver = self._adding(driver, "continues_in_chunks", _CHUNKS)
        driver = self._adding(driver, "batches", _LEVEL, lambda state: caches.can_join(state.batch.cache))
        if not driver.abilities.batches:
            return driver
        # Llama 4 scales queries by the cache's length, which only shows after thousands of tokens.
        if self._exact and not getattr(decoder_config(self._model), "attn_temperature_tuning", False):
            driver = self._adding(driver, "pads_cache", _RAGGED)
        if prefix:
            self._use_sources(3, 6)
            driver = self._adding(driver, "pads_source", _LEVEL)
        return driver

    def _chunks_read_state(self, driver: ResidentDriver) -> bool:
        """Mamba scans a chunk from a zero state, which may hardly move the logits. So plant a NaN, which must show."""
        driver = driver.with_abilities(continues_in_chunks=True)
        state, tokens = driver.open(self._contexts[0]), self._tokens[0]
        try:
            driver.forward([Feed(state, tokens[:2])])
            stored = caches.recurrent_states(state.batch.cache) if state.batch else []
            for tensor in stored:
                tensor.fill_(torch.nan)
            return not stored or bool(driver.forward([Feed(state, tokens[2:4])]).isnan().any())
        except Exception:
            return False

    def _without_cache(self) -> ResidentDriver:
        reason = self._failure
        driver = ResidentDriver(self._view, Abilities(caches=False, continues_in_chunks=True))
        if not self._passes(driver, _APART, _SLACK):
            raise InputError(
                f"cannot decode with {self._name}, which must be a causal model: fed step by step, {self._failure}"
            )
        message = f"{self._name} runs without a cache, so each step computes the whole sequence (with one, {reason})"
        warn(message)
        return driver

    def _adding(
        self, driver: ResidentDriver, ability: str, calls: list[Call], check: Callable[[Any], bool] = bool
    ) -> ResidentDriver:
        better = driver.with_abilities(**{ability: True})
        return better if self._passes(better, calls, check=check) else driver

    @_without_tf32()
    def _passes(self, driver: Driver, calls: list[Call], slack: int = 1, check: Callable[[Any], bool] = bool) -> bool:
        """`slack` widens the tolerance, for where failing would mean running without a cache, or not at all."""
        states: list[Any] = [driver.open(context) for context in self._contexts]
        given, expected = [], []
        prompt_lengths: dict[int, int] = {}
        try:
            for call in calls:
                feeds = []
                for index, count in call.items():
                    state = states[index]
                    states[index] = driver.fork(state, state.length)
                    run = slice(state.length, state.length + count)
                    feeds.append(Feed(states[index], self._tokens[index][run], rows=count))
                    expected.append(self._expected(index, prompt_lengths.setdefault(index, count))[run])
                    states.append(state)  # The parent stays open, so that the fork must copy before it writes.
                given.append(driver.forward(feeds))
            self._failure = "its logits differ from those of one pass over the whole sequence"
            return check(states[0]) and self._agree(torch.cat(given).float(), torch.cat(expected), slack)
        except Exception as error:
            self._failure = f"it raises {type(error).__name__}: {error}"
            return False
        finally:
            for state in states:
                driver.close(state)

    def _agree(self, given: Tensor, expected: Tensor, slack: int) -> bool:
        # Some models ban ids with a huge negative logit, which must not set the scale.
        usable = expected > -1e4
        if given.shape != expected.shape or not usable.any():
            return False
        given, expected = given.where(usable, 0), expected.where(usable, 0)
        error, scale = (given - expected).abs(), expected.abs().max()
        if self._exact:
            return bool(error.max() <= 1e-4 * slack * scale)
        # In 16 bits, rounding may send a token to another expert, so only the mean says anything.
        return bool(error.mean() <= torch.finfo(self._model.dtype).eps * 2 * slack**0.5 * scale)


def _ordinary_tokens(model: Any) -> list[list[int]]:
    """Two sequences without padding or placeholders."""
    configs = (model.config, decoder_config(model))
    settings = [item for config in configs for item in vars(config).items()]
    special = {value for key, value in settings if key.endswith(("_id", "_index")) and isinstance(value, int)}
    size = min(input_vocab_size(model, 1000), getattr(configs[1], "vocab_size", None) or 1000, 1000)
    usable = [token for token in range(size) if token not in special] or [0]
    generator = np.random.default_rng(0)
    return [generator.choice(usable, length).tolist() for length in _LENGTHS]
