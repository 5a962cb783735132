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
from unspool.backends.adapters.base import Work
from unspool.backends.adapters.cached import CachedBackend, Cutting
from unspool.backends.protocol import Array, Context, Cuts, Feed
from unspool.backends.torch.backend import using_threads
from unspool.backends.torch.description import module_context_length
from unspool.backends.torch.view import fingerprint, has_owners_hooks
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
        self._needs_cache_object = self._pads = self._is_hooked = False
        self._fingerprint: list[Any] = []
        self._version = 0
        self.threads = threads or torch.get_num_threads()
        self.config = dict(getattr(getattr(module, "config", None), "__dict__", {}))
        super().__init__(self._forward, self._empty, 1, None, False, module_context_length(module))
        try:
            with self._computing():
                self._try_out()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot run {type(module).__name__} on tokens: {error!r}") from error

    def _try_out(self) -> None:
        ids, cache = ids_like([[0]], self._module), self._empty(1)
        try:
            logits = self._forward(ids, cache)
        except (AttributeError, InputError):  # It makes no cache itself, so it must fill one of transformers'.
            self._needs_cache_object = True
            logits = self._forward(ids, self._empty(1))
        self.vocab_size = logits.shape[-1]
        self._prefix_cache = self._find_cutting(Feed(self.open(None), [0])).any_start
        self._pads = True
        self._pads = self._padding_is_ignored()
        if not self._pads:
            name = type(self._module).__name__
            warn(f"{name} gives other logits after padding on the left, so only sequences of one length share a call")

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
        config = getattr(getattr(self._module, "config", None), "__dict__", None)
        if (marks := fingerprint(self._module) + fingerprint(config)) != self._fingerprint:
            self._fingerprint, self._version = marks, self._version + 1
        self._is_hooked = has_owners_hooks(self._module)
        return self._version if self._prefix_cache and not self._is_hooked else None

    def cuts(self, context: Context | None) -> Cuts:
        # A hook takes the last position for the new token, and a context may have an entry for each of the prompt's.
        return "fixed" if context or has_owners_hooks(self._module) else super().cuts(context)

    def run(self, feeds: Sequence[Feed]) -> list[Array]:
        starting = [feed.state for feed in feeds if feed.state.length < feed.prompt_length]
        if self._pads and len({(state.batch, state.row) if state.batch else state for state in starting}) > 1:
            for state in starting:  # What the prefix cache saves them once, running apart would cost in every step.
                self._restart(state)
        return super().run(feeds)

    def _find_cutting(self, feed: Feed) -> Cutting:
        return Cutting() if self._is_hooked else super()._find_cutting(feed)

    def _longest_piece(self, work: Work) -> int:
        state = work.state
        padded_length = _width(work) + len(state.tokens) - state.length
        if state.length and len(state.tokens) <= (self.context_length or padded_length) < padded_length:
            self._restart(state)  # Padding takes room in the context too.
        return super()._longest_piece(work)

    def _call_key(self, work: Work) -> Hashable:
        is_padded = self._pads and not work.state.length and not work.state.context
        return _width(work), None if is_padded else work.size, work.state.context_keys

    def _ids(self, group: list[Work]) -> list[list[int]]:
        longest = max(work.size for work in group)
        return [[_PADDING] * (longest - len(ids)) + ids for ids in super()._ids(group)]


def _width(work: Work) -> int:
    """The length of a sequence's cache, with its padding."""
    return 0 if work.state.batch is None else int(work.state.batch.cache["attention_mask"].shape[1])


def _logits_and_cache(output: Any) -> tuple[Any, Any]:
    if isinstance(output, Tensor):
        return output, None
    if isinstance(output, tuple) and not hasattr(output, "logits"):
        parts = [part for part in output if part is not None and getattr(part, "ndim", None) != 0]  # Without a loss.
        return parts[0], parts[1] if len(parts) > 1 else None
    named = output if isinstance(output, Mapping) else {name: getattr(output, name, None) for name in _OUTPUTS}
    return named.get("logits"), next((past for past in map(named.get, _CACHE_NAMES) if past is not None), None)
