"""The back end that puts a workspace between another back end's hidden states and its head."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.backends.protocol import Array, Backend, Context, Feed, check_fields
from unspool.errors import InputError
from unspool.workspace import storage
from unspool.workspace.backbone import to_host
from unspool.workspace.bank import Bank, Floats, Pages
from unspool.workspace.config import STOP
from unspool.workspace.network import Network, Position, added, normalise, pick
from unspool.workspace.routing import NAMES, Routing, actions_at, budget_at

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

_INHERITED = (
    *("vocab_size", "input_vocab_size", "embedding_size", "context_length", "trimmable_length", "step_tokens"),
    *("precision", "cache_precision", "instruction_set", "threads", "config", "generation_config", "draft_bytes"),
    *("supports_vocab", "supports_field", "same_bits", "speculates", "row_ops"),
    *("block_count", "hidden_size", "batches_by_length"),
    *("prepare", "cuts", "weights_version", "relative_reads", "rest"),
)
"""The backbone's attributes and methods that a workspace leaves as they are."""
_DEFAULT_ROUTING = Routing()


def attach(engine: "Engine", folder: str | os.PathLike[str]) -> "Engine":
    """Return an engine that decodes with the workspace in `folder`. The given engine stays as it is."""
    saved = storage.load(folder)
    require_plain(engine)
    saved.backbone.check(engine)
    with engine.borrow_backend() as backbone:
        backend = WorkspaceBackend(backbone, Network(saved.config, saved.weights))
    return engine.wrapped(backend)


def require_plain(engine: "Engine") -> None:
    if isinstance(engine.backend, WorkspaceBackend):
        raise InputError("this engine has a workspace already: pass the engine that `load` returned")


@dataclass(slots=True)
class _WorkspaceState:
    inner: Any
    bank: Bank

    @property
    def length(self) -> int:
        return self.bank.length


class WorkspaceBackend(Backend):
    """The bank depends on the backbone alone, never on the routing, so any request may reuse any other's prefix."""

    def __init__(self, backbone: Backend, network: Network) -> None:
        self._backbone = backbone
        self._network = network
        self._pages = Pages(network.config.width)
        self.name = f"{backbone.name}+workspace"
        for name in _INHERITED:
            setattr(self, name, getattr(backbone, name))

    def open(self, context: Context | None) -> _WorkspaceState:
        return _WorkspaceState(self._backbone.open(context), Bank(self._pages))

    def fork(self, state: _WorkspaceState, length: int) -> _WorkspaceState:
        inner = self._backbone.fork(state.inner, length)
        return _WorkspaceState(inner, state.bank.fork(inner.length))

    def close(self, state: _WorkspaceState) -> None:
        state.bank = Bank(self._pages)
        self._backbone.close(state.inner)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        # The backbone's weights push everything else out of the CPU's caches, so each NumPy call here costs about ten
        # microseconds. The usual step, with one row a feed, therefore gathers and copies nothing that it need not.
        check_fields(self, feeds)
        rows = self._routed_rows(feeds)  # First, since a caller's function may raise.
        inner = [replace(feed, state=feed.state.inner, vocab=None, trace=[]) for feed in feeds]
        pieces = self._backbone.hidden(inner)
        self.step_tokens = self._backbone.step_tokens  # It may shrink with depth.
        hidden = to_host(pieces[0]) if len(pieces) == 1 else np.concatenate([to_host(piece) for piece in pieces])
        normalised = normalise(hidden)
        entries = self._network.entries(normalised)
        wanted: list[int] = []
        end = 0
        for feed in feeds:
            start, end = end, end + len(feed.tokens)
            feed.state.bank.extend(entries[start:end])
            wanted += range(end - feed.rows, end)
        if len(wanted) < end:
            hidden, normalised = hidden[wanted], normalised[wanted]
        if rows:
            hidden = self._edited(hidden, normalised, rows, [entry for f in feeds for entry in f.trace])
        if not isinstance(pieces[0], np.ndarray):
            hidden = self.row_ops.adopt(hidden, pieces[0])
        return self._logits(feeds, hidden)

    def _routed_rows(self, feeds: Sequence[Feed]) -> dict[int, Position]:
        """Start each wanted row's trace, and return those with a budget, by their place among all wanted rows."""
        rows, place = {}, 0
        for feed in feeds:
            routing = feed.settings.get("routing", _DEFAULT_ROUTING)
            bank = feed.state.bank
            end = bank.length + len(feed.tokens)
            feed.trace.clear()
            for visible in range(end - feed.rows + 1, end + 1):
                feed.trace.append({"actions": [], "edits": 0})
                position = max(0, visible - feed.prompt_length)
                if rounds := budget_at(routing, position, self._network.config.r_max):
                    rows[place] = Position(routing, rounds, actions_at(routing, position), bank, visible)
                place += 1
        return rows

    def _edited(
        self, hidden: Floats, normalised: Floats, rows: dict[int, Position], trace: list[dict[str, Any]]
    ) -> Floats:
        """Route the rows and fill in their trace. Return `hidden` with the readout of those that were edited."""
        places = list(rows)
        change, taken = self._network.route(pick(normalised, places), list(rows.values()))
        for place, actions in zip(places, taken, strict=True):
            trace[place].update(actions=[NAMES[code] for code in actions], edits=len(actions) - actions.count(STOP))
        if edited := [index for index, actions in enumerate(taken) if actions[0] != STOP]:
            hidden = added(hidden, [places[index] for index in edited], self._network.readout(pick(change, edited)))
        return hidden

    def _logits(self, feeds: Sequence[Feed], hidden: Array) -> list[Array]:
        """One pass over the head for all feeds that want the whole vocabulary, and one for each subset."""
        bounds = list(pairwise(accumulate((feed.rows for feed in feeds), initial=0)))
        whole = [row for feed, span in zip(feeds, bounds, strict=True) if feed.vocab is None for row in range(*span)]
        shared = self._backbone.head(pick(hidden, whole)) if whole else hidden[:0]
        logits: list[Array] = []
        for feed, (start, end) in zip(feeds, bounds, strict=True):
            if not feed.rows:
                logits.append(np.empty((0, self.vocab_size if feed.vocab is None else len(feed.vocab)), np.float32))
            elif feed.vocab is not None:
                logits.append(self._backbone.head(hidden[start:end], feed.vocab))
            else:
                logits.append(shared[: feed.rows])
                shared = shared[feed.rows :]
        return logits

    def used_bytes(self) -> int:
        return self._backbone.used_bytes() + self._pages.used_bytes()

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._backbone.bytes_needed(length, shared) + self._pages.bytes_needed(length, shared)

    def bytes_to_feed(self, feed: Feed) -> int:
        bank = self._pages.bytes_needed(feed.state.length + len(feed.tokens), feed.state.length)
        return bank + self._backbone.bytes_to_feed(replace(feed, state=feed.state.inner))
