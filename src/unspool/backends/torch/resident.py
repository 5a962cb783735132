"""Drive a model through its own cache object. Sequences that step together stay in one batch between calls.

Prompts are never padded, so padding cannot enter a recurrent state. Only stored keys and values are padded, where the
model has shown that it can cope.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor

from unspool.backends.batches import Batch, RowBatcher, RowState, Work, grouped
from unspool.backends.images import ImageContext
from unspool.backends.protocol import Array, Context, Feed, LayerId
from unspool.backends.torch import caches, fields
from unspool.backends.torch.conditions import EncoderOutput, Extras, TextAfterImages
from unspool.backends.torch.description import decoder_config, rope_switch
from unspool.backends.torch.view import Steering, View
from unspool.errors import InputError

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass(frozen=True)
class Abilities:
    """What a model has been seen to do correctly."""

    caches: bool = True
    """Without it, every step computes the whole sequence."""
    two_way_prompt: bool = False
    takes_positions: bool = False
    continues_in_chunks: bool = False
    batches: bool = False
    pads_cache: bool = False
    pads_source: bool = False


@dataclass(eq=False)
class _Batch(Batch):
    sources: list[EncoderOutput] = field(default_factory=list)
    source_inputs: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class ResidentState(RowState):
    batch: _Batch | None = None
    before_drafts: "ResidentState | None" = None
    source: EncoderOutput | None = None
    extras: Extras | None = None
    after_images: "ResidentState | None" = None
    """Kept where the cache cannot be cut back, so that another question need not compute the images again."""

    def cache_row(self) -> caches.CacheRow:
        assert self.batch is not None
        stored = self.batch.lengths[self.row]
        padding = max(self.batch.lengths) - stored
        source_length = self.source.length if self.source else 0
        return caches.CacheRow(self.batch.cache, self.row, padding, stored, self.length, source_length)


@dataclass(eq=False)
class _Work(Work):
    state: ResidentState
    inputs: dict[str, Any] = field(default_factory=dict)
    hidden_states: list[dict[LayerId, Tensor]] = field(default_factory=list)

    @property
    def done(self) -> int:
        """How many of the feed's tokens earlier calls have taken."""
        return self.state.length - len(self.state.tokens) + len(self.feed.tokens)

    @property
    def steered(self) -> int:
        """How many trailing tokens of the next call are steered."""
        return min(self.end - len(self.state.tokens) + self.feed.steered, self.size)

    @property
    def positions(self) -> Array:
        if self.feed.positions is None:
            return range(self.state.length, self.end)
        return np.asarray(self.feed.positions)[..., self.done : self.done + self.size]


class ResidentDriver(RowBatcher[_Work]):
    attention_name: str | None = None

    def __init__(self, view: View, abilities: Abilities) -> None:
        self.view = view
        self.abilities = abilities
        self.recurrent = False
        self._encoder_decoder: bool = view.model.config.is_encoder_decoder
        self._rope = rope_switch(view.model)
        self._cache_name = next((name for name in _CACHE_NAMES if name in view.parameters), "cache")
        self._holders: Counter[int] = Counter()
        """By the id of an encoder's output or of a chat's images, how many states hold it."""
        self._fixed_bytes = 0
        self._token_bytes = 0

    def use(self, view: View) -> None:
        self.view = view

    def open(self, context: Context | None) -> ResidentState:
        return self._fresh(context, EncoderOutput(context or {}) if self._encoder_decoder else None)

    def _fresh(self, context: Context | None, source: EncoderOutput | None) -> ResidentState:
        state = ResidentState(context, source=source)
        self._count_holder(state, 1)
        return state

    def _count_holder(self, state: ResidentState, change: int) -> None:
        """States in the prefix cache keep a source or pixels alive, which may outweigh their keys and values."""
        shared = state.source or state.context
        if not isinstance(shared, EncoderOutput | ImageContext):
            return
        was_held = id(shared) in self._holders
        self._holders += Counter({id(shared): change})  # This drops a count of zero.
        if was_held != (id(shared) in self._holders):
            self._used += change * caches.size_of(
                shared.tensors if isinstance(shared, ImageContext) else shared.outputs
            )

    def fork(self, state: ResidentState, length: int) -> ResidentState:
        restores = length >= state.length or self._trims(state, length)
        if not restores and state.before_drafts:
            return self.fork(state.before_drafts, length)
        origin = state if restores else state.after_images
        if origin is None or not length or (not restores and length < origin.length):
            return self._fresh(state.context, state.source)
        child = self._share(origin, length)
        if state.after_images:
            child.after_images = self._share(state.after_images, length)
        return child

    def _trims(self, state: ResidentState, length: int) -> bool:
        extras = state.extras
        is_text = extras is None or (isinstance(extras, TextAfterImages) and length >= extras.begins)
        return is_text and (state.batch is None or caches.can_trim(state.batch.cache))

    def _share(self, state: ResidentState, length: int) -> ResidentState:
        child = self._fresh(state.context, state.source)
        child.length = min(length, state.length)
        child.tokens, child.extras = state.tokens[: child.length], state.extras
        self._move(child, state.batch, state.row)
        return child

    def close(self, state: ResidentState) -> None:
        super().close(state)
        if state.after_images:
            self.close(state.after_images)
        self._count_holder(state, -1)
        state.context = state.source = state.after_images = None

    def bytes_needed(self, length: int) -> int:
        return self._fixed_bytes + length * self._token_bytes

    def supports_field(self, name: str) -> bool:
        if self._encoder_decoder or name == "spans":  # The masks are the model's own.
            return False
        if name == "positions":
            return self.abilities.takes_positions and self._rope is None
        return name == "layers" or self.abilities.caches  # Without a cache, only the tokens are fed again.

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """The rows of logits of all feeds, end to end."""
        for feed in feeds:
            refused = [name for name in feed.optional_fields() if name not in ("layers", "steer")]
            if feed.state.context and refused:
                raise InputError(f"a state with a context cannot take a feed's {refused[0]}")
            source = feed.state.source
            if source and source.outputs is None:
                source.encode(self.view)
                self._used += caches.size_of(source.outputs)
        works = [_Work(feed, feed.state) for feed in feeds]
        self._compute(works)
        for work in works:
            for layer in work.feed.layers:
                work.feed.hidden_states[layer] = torch.cat([piece[layer] for piece in work.hidden_states])
        return torch.cat([piece for work in works for piece in work.logits])

    def _cut(self, work: _Work) -> None:
        state = work.state
        has_extras = bool(state.context) and not self._encoder_decoder
        if state.length or self._encoder_decoder:
            is_text = not has_extras or isinstance(state.extras, TextAfterImages)
            if not (is_text and self.abilities.continues_in_chunks):
                work.end = state.length + 1
        elif has_extras or self.abilities.two_way_prompt:
            work.end = min(work.end, state.prompt_length or work.end)
            if self._parts_images_from_text(state):
                work.end = work.feed.state.context.end(work.tokens)
            state.extras = Extras.start(self.view, work.feed.state.context, work.tokens) if has_extras else None
        if state.extras:
            cache = state.batch.cache if state.batch else self._empty_cache()
            work.inputs = state.extras.inputs(self.view, state.tokens[: work.end], work.size, cache)

    def _parts_images_from_text(self, state: ResidentState) -> bool:
        needs_whole_prompt = self._rope or self.abilities.two_way_prompt or self.view.runs_owners_code
        return isinstance(state.context, ImageContext) and not needs_whole_prompt

    def _groups(self, works: list[_Work]) -> list[list[_Work]]:
        return grouped(works, self._call_key)

    def _call_key(self, work: _Work) -> Hashable:
        state, able = work.state, self.abilities
        if not able.batches:
            return state
        # Some images fill the cache without placeholder tokens. Such a row is longer than its tokens, so it runs alone.
        in_line = state.extras and state.batch and state.batch.cache.get_seq_length() == max(state.batch.lengths)
        extras = Extras.batch_key(work.inputs) if in_line else None
        if state.extras and extras is None:
            return state
        any_length = state.length > 0 and able.pads_cache and (work.size == 1 or self.recurrent)
        source = state.source.batch_key(able.pads_source) if state.source else None
        # A scored prompt must not make its neighbours compute a row of logits for each of their tokens.
        return None if any_length else state.length, work.size, work.rows > 1, source, extras

    def _advance(self, group: list[_Work]) -> None:
        states = [work.state for work in group]
        batch = cast(_Batch, self._gather(states))
        inputs = self._inputs(group, batch)
        if self._rope:
            self.view.reset_rope()
        layers = {layer for work in group for layer in work.feed.layers}
        embeddings = {
            (row, index - work.done): vector
            for row, work in enumerate(group)
            for index, vector in (work.feed.embeddings or {}).items()
            if work.done <= index < work.done + work.size
        }
        # Some images lengthen a row at its start, so the places count from its end.
        steering = [
            Steering(work.feed.steer, row, slice(-work.steered, None))
            for row, work in enumerate(group)
            if work.feed.steer and work.steered > 0
        ]
        keep = max(1, *(work.rows for work in group))
        logits, hidden, output = self.view.run(inputs, keep, layers, embeddings, steering)
        for row, (state, work) in enumerate(zip(states, group, strict=True)):
            work.logits.append(logits[row, logits.shape[1] - work.rows :])
            work.hidden_states.append({layer: hidden[layer][row, -work.size :] for layer in work.feed.layers})
            state.length = work.end
            if state.extras:
                state.extras = state.extras.advanced(self.view, output)
        batch.lengths = [state.length for state in states]
        if self._caches(states[0]):
            returned = (output.get(name) for name in _CACHE_NAMES)
            batch.cache = next((cache for cache in returned if cache is not None), batch.cache)
            self.recurrent = caches.is_recurrent(batch.cache)
        self._measure(batch)
        for state in states:
            if self._parts_images_from_text(state) and not isinstance(state.extras, TextAfterImages):
                self._end_images(state)

    def _end_images(self, state: ResidentState) -> None:
        assert state.extras is not None
        state.extras = TextAfterImages(state.extras, state.length)
        if not self._trims(state, state.length):
            state.after_images = self._share(state, state.length)

    def _caches(self, state: ResidentState) -> bool:
        return self.abilities.caches or state.extras is not None

    def _inputs(self, group: list[_Work], batch: _Batch) -> dict[str, Any]:
        view, first = self.view, group[0]
        prefix = "decoder_" if self._encoder_decoder else ""
        if not self._caches(first.state):
            whole = view.ids([work.state.tokens[: work.end] for work in group])
            return {f"{prefix}input_ids": whole, "use_cache": False, **batch.source_inputs}
        if first.state.extras:
            inputs = Extras.join([work.inputs for work in group])
        else:
            inputs = {f"{prefix}input_ids": view.ids([work.tokens for work in group]), **batch.source_inputs}
            if self.abilities.takes_positions:
                positions = fields.position_ids([work.positions for work in group], len(group))
                inputs[f"{prefix}position_ids"] = view.ids(positions)
        width = max(batch.lengths)
        if min(batch.lengths) < width and not self.recurrent:
            starts = view.ids([[width - length] for length in batch.lengths])
            inputs[f"{prefix}attention_mask"] = (torch.arange(width + first.size, device=view.device) >= starts).long()
        return inputs | {self._cache_name: batch.cache, "use_cache": True}

    def _empty_cache(self) -> Any:
        model = self.view.model
        if not model._supports_default_dynamic_cache():
            return None
        cache = transformers.DynamicCache(config=decoder_config(model))
        if self._encoder_decoder:
            return transformers.EncoderDecoderCache(cache, transformers.DynamicCache(config=decoder_config(model)))
        return cache

    def _new_batch(self, states: list[ResidentState]) -> _Batch:
        old = states[0].batch
        sources = [state.source for state in states if state.source]
        # Beams change places but not sources, and what comes from a source is never written again.
        same_sources = old if old and old.sources == sources else None
        if old is None or old.cache is None:
            cache = self._empty_cache() if self._caches(states[0]) else None
        else:
            cross_attention = getattr(old.cache, "cross_attention_cache", None) if same_sources else None
            cache = caches.join([state.cache_row() for state in states], cross_attention)
        inputs = (
            same_sources.source_inputs if same_sources else EncoderOutput.decoder_inputs(sources) if sources else {}
        )
        return _Batch(cache, [state.length for state in states], sources=sources, source_inputs=inputs)

    def _measure(self, batch: Batch) -> None:
        fresh = not batch.size
        if self.recurrent and not fresh:
            return
        size = caches.size_of(batch.cache)
        self._used += size - batch.size
        batch.size = size
        if fresh:
            self._token_bytes = caches.token_bytes(batch.cache)
            # The cross-attention cache is left out of the estimate, since the next source may have any length.
            beside_tokens = size // batch.rows - max(batch.lengths) * self._token_bytes
            self._fixed_bytes = 0 if self._encoder_decoder else max(beside_tokens, 0)

    def with_abilities(self, **changes: bool) -> "ResidentDriver":
        return ResidentDriver(self.view, replace(self.abilities, **changes))
