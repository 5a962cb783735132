"""The back end that puts a workspace between another back end's hidden states and its head."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from unspool.backends.protocol import Array, Backend, Context, Cuts, Feed
from unspool.errors import InputError
from unspool.workspace import storage
from unspool.workspace.backbone import to_host
from unspool.workspace.bank import Bank, Floats, Pages
from unspool.workspace.network import Network, Row, normalise
from unspool.workspace.routing import NAMES, Routing, plan
from unspool.workspace.shape import STOP

if TYPE_CHECKING:
    from unspool.engine.engine import Engine

_INHERITED = (
    *("vocab_size", "input_vocab_size", "context_length", "precision", "instruction_set", "threads", "config"),
    *("generation_config", "supports_vocab", "same_bits", "speculates", "step_tokens", "row_ops"),
)
_DEFAULT_ROUTING = Routing()


def attach(engine: "Engine", folder: str | os.PathLike[str]) -> "Engine":
    """Return an engine that decodes with the workspace in `folder`. The given engine stays as it is."""
    saved = storage.load(folder)
    with engine.borrow_backend() as backbone:
        if isinstance(backbone, WorkspaceBackend):
            raise InputError("this engine has a workspace already: attach to the engine that `load` returned")
        saved.backbone.check(backbone)
        backend = WorkspaceBackend(backbone, Network(saved.shape, saved.weights))
    return engine.wrapped(backend)


@dataclass(slots=True)
class _State:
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
        self._pages = Pages(network.shape.width)
        self.name = f"{backbone.name}+workspace"
        for name in _INHERITED:
            setattr(self, name, getattr(backbone, name))

    def open(self, context: Context | None) -> _State:
        return _State(self._backbone.open(context), Bank(self._pages))

    def fork(self, state: _State, length: int) -> _State:
        inner = self._backbone.fork(state.inner, length)
        return _State(inner, state.bank.fork(inner.length))

    def close(self, state: _State) -> None:
        state.bank.close()
        self._backbone.close(state.inner)

    def forward(self, feeds: Sequence[Feed]) -> Sequence[Array]:
        rows = [row for feed in feeds for row in self._rows(feed)]  # First, since a caller's function may raise.
        inner = [Feed(f.state.inner, f.tokens, f.rows, None, f.tentative, f.prompt_length) for f in feeds]
        pieces = self._backbone.hidden(inner)
        hidden = np.concatenate([to_host(piece) for piece in pieces])
        normalised = normalise(hidden)
        entries = self._network.entries(normalised)
        wanted: list[int] = []
        for feed, end in zip(feeds, accumulate(len(feed.tokens) for feed in feeds), strict=True):
            feed.state.bank.extend(entries[end - len(feed.tokens) : end])
            wanted += range(end - feed.rows, end)
        hidden = hidden[wanted]
        trace = iter(self._edit(hidden, normalised[wanted], rows))
        for feed in feeds:
            feed.trace.extend(next(trace) for _ in range(feed.rows))
        return self._logits(feeds, self.row_ops.adopt(hidden, pieces[0]))

    def _rows(self, feed: Feed) -> list[Row]:
        routing = _DEFAULT_ROUTING if feed.routing is None else feed.routing
        end = feed.state.length + len(feed.tokens)
        return [
            Row(
                plan(routing, max(0, visible - feed.prompt_length), self._network.shape.r_max), feed.state.bank, visible
            )
            for visible in range(end - feed.rows + 1, end + 1)
        ]

    def _edit(self, hidden: Floats, normalised: Floats, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Route each row, add its readout to `hidden` in place, and return its trace."""
        trace: list[dict[str, Any]] = [{"actions": [], "edits": 0} for _ in rows]
        routed = [index for index, row in enumerate(rows) if row.plan.rounds]
        if not routed:
            return trace
        change, taken = self._network.route(normalised[routed], [rows[index] for index in routed])
        for index, actions in zip(routed, taken, strict=True):
            trace[index] = {"actions": [NAMES[code] for code in actions], "edits": len(actions) - actions.count(STOP)}
        if edited := [place for place, actions in enumerate(taken) if actions[0] != STOP]:
            hidden[[routed[place] for place in edited]] += self._network.readout(change[edited])
        return trace

    def _logits(self, feeds: Sequence[Feed], hidden: Array) -> list[Array]:
        """One pass over the head for all feeds that want the whole vocabulary, and one for each subset."""
        ends = accumulate(feed.rows for feed in feeds)
        spans = [range(end - feed.rows, end) for feed, end in zip(feeds, ends, strict=True)]
        whole = [row for feed, span in zip(feeds, spans, strict=True) if feed.vocab is None for row in span]
        shared = self._backbone.head(hidden[whole]) if whole else None
        logits, taken = [], 0
        for feed, span in zip(feeds, spans, strict=True):
            if not feed.rows:
                logits.append(np.empty((0, self.vocab_size if feed.vocab is None else len(feed.vocab)), np.float32))
            elif feed.vocab is not None:
                logits.append(self._backbone.head(hidden[span.start : span.stop], feed.vocab))
            else:
                assert shared is not None
                logits.append(shared[taken : taken + feed.rows])
                taken += feed.rows
        return logits

    def check_routing(self, routing: Any) -> None:
        if not isinstance(routing, Routing):
            raise InputError(f"routing must be an unspool.workspace.Routing, not {type(routing).__name__}")

    def prepare(self, prompt: list[int] | None, context: Context | None) -> tuple[list[int] | None, Context | None]:
        return self._backbone.prepare(prompt, context)

    def cuts(self, context: Context | None) -> Cuts:
        return self._backbone.cuts(context)

    def weights_version(self) -> Hashable | None:
        return self._backbone.weights_version()

    def used_bytes(self) -> int:
        return self._backbone.used_bytes() + self._pages.used_bytes()

    def bytes_needed(self, length: int, shared: int = 0) -> int:
        return self._backbone.bytes_needed(length, shared) + self._pages.bytes_needed(length, shared)
