"""A back end from any torch module whose `forward` has transformers' usual arguments. Its cache is its own."""

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from unspool.backends.adapters import probe
from unspool.backends.adapters.arrays import ids_like
from unspool.backends.adapters.cached import CachedBackend, Cutting
from unspool.backends.adapters.watch import Watch
from unspool.backends.batches import RowState, Work
from unspool.backends.protocol import Context, Cuts, Feed
from unspool.backends.torch.backend import using_threads
from unspool.backends.torch.description import generation_config, module_config, module_context_length
from unspool.backends.torch.view import runs_owners_code
from unspool.errors import InputError, warn

_CACHE_NAMES = ("past_key_values", "cache")
_OUTPUTS = ("logits", *_CACHE_NAMES)
_PADDING = -1


def has_usual_forward(module: Any) -> bool:
    try:
        names = inspect.signature(module.forward).parameters.keys()
    except ValueError:  # TorchScript has no signature.
        return False
    return names >= {"input_ids", "attention_mask", "position_ids"} and bool(names & set(_CACHE_NAMES))


class ModuleBackend(CachedBackend):
    """Prompts are padded on the left, so any that start together stay in one batch."""

    name = "module"
    threads: int
    _advice = "forward must treat the rows of a batch apart, and keep all its state in past_key_values"

    def __init__(self, module: Any, threads: int | None) -> None:
        self._module = module
        self._parameters = inspect.signature(module.forward).parameters
        self._cache_name = next(name for name in _CACHE_NAMES if name in self._parameters)
        self._needs_cache_object = self._pads = self._cuts_anywhere = False
        self._is_hooked = runs_owners_code(module)
        self.threads = threads or torch.get_num_threads()
        self.config, self.generation_config = module_config(module), generation_config(module)
        super().__init__(self._forward, self._empty, 1, None, None, module_context_length(self.config))
        self._watch = Watch(module)
        is_watched = super().weights_version() is not None
        try:
            with self._computing(), self._watch.trial():
                self._try_out()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot run {type(module).__name__} on tokens: {error!r}") from error
        name = type(module).__name__
        if not is_watched:
            warn(f"{name} holds compiled objects or data in which a change would go unseen, so the prefix cache is off")
        elif not self._cuts_anywhere and not self._is_hooked:
            warn(f"{name} gives other logits when its input is cut into other calls, so the prefix cache is off")
        if not self._pads:
            warn(f"{name} gives other logits after padding on the left, so only sequences of one length share a call")

    def _try_out(self) -> None:
        ids, cache = ids_like([[0]], self._module), self._empty(1)
        try:
            logits = self._forward(ids, cache)
        except (AttributeError, InputError):  # It makes no cache itself, so it must fill one of transformers'.
            self._needs_cache_object = True
            logits = self._forward(ids, self._empty(1))
        self.vocab_size = logits.shape[-1]
        self._pads = True
        self._pads = self._padding_is_ignored()
        self._cuts_anywhere = self._find_cutting(Feed(self.open(None), [0])).any_chunk

    def _padding_is_ignored(self) -> bool:
        tokens = [token % self.vocab_size for token in range(1, 6)]
        with self.scratch(None, 3) as (alone, padded, longer):
            steps = [(tokens[:2], tokens), (tokens[2:3], tokens[:1])]
            expected = np.concatenate([probe.last_logits(self, (alone, own)) for own, _ in steps])
            try:
                given = [probe.last_logits(self, (padded, own), (longer, other)) for own, other in steps]
            except Exception:
                return False
        return probe.difference(np.concatenate(given), expected) <= probe.tolerance_for(self, expected)

    def _empty(self, rows: int) -> dict[str, Any]:
        past = transformers.DynamicCache() if self._needs_cache_object else None
        return {"past_key_values": past, "attention_mask": ids_like([[]] * rows, self._module)}

    def _forward(self, ids: Tensor, cache: dict[str, Any], context: Context | None = None) -> Tensor:
        mask = cache["attention_mask"] = torch.cat([cache["attention_mask"], (ids != _PADDING).long()], 1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": mask, "position_ids": positions}
        inputs[self._cache_name] = cache["past_key_values"]
        more = {"use_cache": True} if "use_cache" in self._parameters else {}
        logits, past = _logits_and_cache(self._module(**inputs, **more, **(context or {})))
        if not isinstance(logits, Tensor):
            raise InputError(f"{type(self._module).__name__} does not generate tokens: its forward() gives no logits")
        if past is not None:
            cache["past_key_values"] = past
        elif not (self._needs_cache_object and cache["past_key_values"].get_seq_length()):
            raise InputError(
                f"{type(self._module).__name__} neither returns nor fills past_key_values: wrap it with from_cached, "
                "or with from_function(batched=True) if it has no cache"
            )
        return logits

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with using_threads(self.threads), super()._computing():
            yield

    def _find_torch_objects(self) -> list[Any]:
        return [self._module]

    def weights_version(self) -> Hashable | None:
        self._is_hooked = runs_owners_code(self._module)
        return None if self._is_hooked else super().weights_version()

    def cuts(self, context: Context | None) -> Cuts:
        # A hook takes the last position for the new token, and a context may have an entry for each of the prompt's.
        if context or runs_owners_code(self._module):
            return "fixed"
        return "anywhere" if self._cuts_anywhere else "after_prompt"

    def _start_key(self, feed: Feed) -> Hashable:
        return (_width(feed.state), len(feed.tokens)) if self._pads and feed.state.length else None

    def _find_cutting(self, feed: Feed, tokens: Sequence[int] = ()) -> Cutting:
        return Cutting() if self._is_hooked else super()._find_cutting(feed, tokens)

    def _can_reach(self, state: RowState, length: int) -> bool:
        """Padding takes room in the context too."""
        padded_length = _width(state) - state.length + length
        return state.length > 0 and padded_length <= (self.context_length or padded_length)

    def _longest_piece(self, work: Work) -> int:
        state, length = work.state, len(work.state.tokens)
        if state.length and length <= (self.context_length or length) and not self._can_reach(state, length):
            self._restart(work.feed)
        return super()._longest_piece(work)

    def _call_key(self, work: Work) -> Hashable:
        is_padded = self._pads and not work.state.length and not work.state.context
        return _width(work.state), None if is_padded else work.size, work.state.context_keys

    def _ids(self, group: list[Work]) -> list[list[int]]:
        longest = max(work.size for work in group)
        return [[_PADDING] * (longest - len(ids)) + ids for ids in super()._ids(group)]


def _width(state: RowState) -> int:
    """The length of a sequence's cache, with its padding."""
    return 0 if state.batch is None else int(state.batch.cache["attention_mask"].shape[1])


def _logits_and_cache(output: Any) -> tuple[Any, Any]:
    if isinstance(output, Tensor):
        return output, None
    if isinstance(output, tuple) and not hasattr(output, "logits"):
        parts = [part for part in output if part is not None and getattr(part, "ndim", None) != 0]  # Without a loss.
        return parts[0], parts[1] if len(parts) > 1 else None
    named = output if isinstance(output, Mapping) else {name: getattr(output, name, None) for name in _OUTPUTS}
    return named.get("logits"), next((past for past in map(named.get, _CACHE_NAMES) if past is not None), None)
