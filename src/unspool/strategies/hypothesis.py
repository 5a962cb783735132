"""One candidate output: its tokens, and the parts that follow them.

Its `TokenRules` say what may come next, its sequences get logits from the model, and its detokenizer makes the text.
"""

import copy
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from unspool.errors import UnspoolError
from unspool.results import FinishReason, Result, Stats, TraceEntry
from unspool.strategies.logprobs import Logprobs, log_mass
from unspool.strategies.plan import Plan, shallow_copy
from unspool.strategies.processors import Processors
from unspool.strategies.rules import TokenRules
from unspool.strategies.sequence import Row, Sequence
from unspool.text.detokenizer import Detokenizer

T = TypeVar("T")
Steps: TypeAlias = Generator[Callable[[], Any] | None, Any, T]
"""Work that can pause. It yields None to wait for the model, or a slow function to be sent that function's result."""


@dataclass
class Partial:
    """What the constraint's `partial()` gave after some tokens, for a stream."""

    value: Any
    tokens: int
    characters: float
    """How much text must have been sent before this may be, since a stop string can still cut the rest."""
    previous: "Partial | None"


class Hypothesis:
    def __init__(self, plan: Plan, stats: Stats, index: int = 0) -> None:
        self.plan = plan
        self.stats = stats
        self.index = index
        self.output: list[int] = []
        self.trace: list[TraceEntry] = []
        self.rules = TokenRules(plan, index)
        self.sequences = [Sequence(plan.backend, branch, plan.options.window) for branch in plan.branches]
        """One, or two under guidance."""
        self.sequence = self.sequences[0]
        self.draft_sequence: Sequence | None = None
        self.logprobs = Logprobs(plan) if plan.wants_every_row else None
        has_processors = plan.options.logits_processors or plan.options.stop_when is not None
        self.processors = Processors(plan.options) if has_processors else None
        self.detokenizer = copy.copy(plan.empty_detokenizer)
        self.partial: Partial | None = None
        self.at_first_choice = True
        self.is_scout = False
        """Whether it only looks ahead for another hypothesis, and so needs to see what the constraint rules out."""
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.cut_tokens: list[int] | None = None
        """The tokens of the value before a stop string, where one has ended a constrained output."""
        self.finish(self.rules.finish_reason())

    @property
    def row(self) -> Row:
        """The model's prediction of the next token."""
        return self.sequence.rows[len(self.output)]

    @property
    def has_logits(self) -> bool:
        step = len(self.output)
        return step in self.sequence.rows and step in self.sequences[-1].rows

    @property
    def scored(self) -> int:
        """How many tokens have all that the result says of them."""
        return len(self.output if self.logprobs is None else self.logprobs.values)

    @property
    def done(self) -> bool:
        return self.finish_reason is not None and self.scored == len(self.output)

    @property
    def value_tokens(self) -> list[int]:
        """The output without the end token or stop string that ended it."""
        if self.cut_tokens is not None:
            return self.cut_tokens
        return self.output[:-1] if isinstance(self.stop_reason, int) else self.output

    def history(self) -> list[int]:
        return self.plan.branch.prompt + self.output

    def take(self, token: int, *, forced: bool = False) -> Steps[bool]:
        """Append a token, unless the rules refuse it."""
        rules, step = self.rules, len(self.output)
        is_end, had_value, prefix = rules.is_end(token, forced=forced), rules.has_value, rules.prefix
        entry = TraceEntry(source="forced" if forced else "sampled")
        if self.plan.traces_legal_mass and rules.guide is not None and not forced:
            entry["legal_mass"] = math.exp(log_mass(self.row, rules.legal()))

        if is_end or rules.is_quick(token):
            is_taken = rules.advance(token, forced, is_end)
        else:
            is_taken = yield partial(rules.advance, token, forced, is_end)
        if not is_taken:
            return False
        self._append(token, entry)

        if is_end and forced and step + 1 == self.plan.budget:
            self.finish("length")
        elif is_end:
            self.finish("stop", token)
        elif self.detokenizer is not None and (self.plan.text_tokens is None or token in self.plan.text_tokens):
            yield from self._add_text(self.detokenizer, token, prefix, had_value)
        if self.finish_reason is None and self._caller_stops(prefix):
            self.finish("stop")
        if self.finish_reason is None:
            self.finish(rules.finish_reason())
            self._keep_partial()
        return True

    def follow_completion(self) -> Steps[None]:
        """Take the next token of the guide's completion, when the model's own choices have been refused."""
        token = yield self.rules.completion_token
        if token is None and self.rules.has_value:
            self.finish("closed")
        elif token is None or not (yield from self.take(token, forced=True)):
            raise UnspoolError(f"the constraint has no way to finish from step {len(self.output)}")

    def read_rows(self) -> None:
        """Use the rows that have come for tokens already in the output, and let them go."""
        rows = self.sequence.rows
        step = len(self.output) - 1 if self.logprobs is None else self.scored
        while step < len(self.output) and step in rows:
            row, entry = rows.pop(step), self.trace[step]
            if self.logprobs is not None:
                self.logprobs.add(row, self.output[step])
                if entry["source"] == "forced" and (self.rules.guide is not None or step < len(self.rules.prefix)):
                    self.logprobs.weigh_as_only_choice(row, entry)
            entry.update(row.trace or ())
            step += 1

    def finish(self, reason: FinishReason | None, cause: str | int | None = None) -> None:
        """End the output, if there is a reason to."""
        if reason is None:
            return
        rules = self.rules
        rules.note_closing(rules.guide is not None and rules.guide.closed)
        self.finish_reason = "closed" if reason == "stop" and rules.closed_at is not None else reason
        self.stop_reason = cause
        for sequence in self.sequences:
            sequence.drop_drafts()
            sequence.end_row = min(sequence.end_row, len(self.output))
        self.release_draft_sequence()
        if self.detokenizer is not None:
            self.detokenizer.flush()

    def release_draft_sequence(self) -> None:
        if self.draft_sequence is not None:
            self.draft_sequence.release()
            self.draft_sequence = None

    def release(self) -> None:
        self.release_draft_sequence()
        for sequence in self.sequences:
            sequence.release()

    def fork(self) -> "Hypothesis":
        """A copy whose sequences have no states yet."""
        clone = shallow_copy(self)
        clone.output, clone.trace = self.output.copy(), self.trace.copy()
        clone.rules = self.rules.fork()
        clone.sequences = [sequence.fork() for sequence in self.sequences]
        clone.sequence = clone.sequences[0]
        clone.draft_sequence = None
        clone.logprobs = self.logprobs and self.logprobs.fork()
        clone.processors = self.processors and self.processors.fork()
        clone.detokenizer = self.detokenizer and shallow_copy(self.detokenizer)
        return clone

    def fork_states(self, parent: "Hypothesis") -> None:
        """Give a fork states of its own, without the parent's drafts."""
        for sequence, parents in zip(self.sequences, parent.sequences, strict=True):
            sequence.drop_drafts()
            if parents.state is not None:
                sequence.state = sequence.backend.fork(parents.state, min(parents.state.length, len(sequence.tokens)))

    def result(self) -> Result:
        assert self.finish_reason is not None
        result = Result(None, self.output.copy(), self.finish_reason, self.stop_reason, seed=self.plan.seed)
        result.text = self.detokenizer.text if self.detokenizer else None
        result.stats, result.trace = self.stats, self.trace.copy()
        if self.logprobs is not None and self.plan.wants_logprobs:
            result.logprobs, result.score = self.logprobs.values.copy(), sum(self.logprobs.values, 0.0)
            result.top_logprobs = self.logprobs.top.copy() if self.plan.options.logprobs else None
            result.is_greedy = self.logprobs.is_greedy if self.plan.task == "score" else None
        return result

    def _append(self, token: int, entry: TraceEntry) -> None:
        is_forced, was_drafted = entry["source"] == "forced", self.sequence.append(token)
        for negative in self.sequences[1:]:
            negative.append(token)
            negative.rows.pop(len(self.output), None)
        if was_drafted and not is_forced:
            entry["source"] = "drafted"
        self.stats.accepted_tokens += was_drafted and not (is_forced and self.is_scout)
        self.at_first_choice &= is_forced
        self.output.append(token)
        self.trace.append(entry)
        self.read_rows()

    def _caller_stops(self, prefix: list[int]) -> bool:
        """`stop_when` sees every token, since it may keep state, but it ends an output only where a stop string may."""
        if self.processors is None or not self.processors.stops(self.history):
            return False
        is_long_enough = len(self.output) > len(prefix) and len(self.output) >= self.plan.options.min_tokens
        guide = self.rules.guide
        return is_long_enough and (guide is None or (guide.complete and not guide.state.ignores_stops))

    def _add_text(self, detokenizer: Detokenizer, token: int, prefix: list[int], had_value: bool) -> Steps[None]:
        """No stop string may begin in the prefix, or where the constraint ignores stops."""
        plan, guide = self.plan, self.rules.guide
        if not plan.options.stop:
            detokenizer.add(token)
            return
        rest_of_prefix = prefix[len(self.output) - 1 :]
        if rest_of_prefix[:1] not in ([], [token]):  # Of a healed token, only the part that repeats the prefix.
            detokenizer.protect(coming=rest_of_prefix)
        detokenizer.add(token)
        if rest_of_prefix[:1] == [token] or (guide is not None and guide.state.ignores_stops):
            detokenizer.protect()
        if len(self.output) < plan.options.min_tokens:
            return
        for start, stop in detokenizer.new_stops():
            if guide is not None and (had_value or guide.complete):
                self.cut_tokens = yield partial(self._value_in, detokenizer.text[:start])
            if guide is None or self.cut_tokens is not None:
                detokenizer.cut(start)
                self.finish("stop", stop)
                return

    def _value_in(self, text: str) -> list[int] | None:
        """The tokens of the output cut to `text`, if they are a complete value."""
        guide, tokenizer, text_tokens = self.rules.guide, self.plan.tokenizer, self.plan.text_tokens
        assert guide is not None and tokenizer is not None
        text = self.plan.healing.lead.decode() + text
        kept, decoded = self.output.copy(), text + "?"
        while kept and not text.startswith(decoded):
            kept.pop()
            decoded = tokenizer.decode_continuation([t for t in kept if text_tokens is None or t in text_tokens])
        if rest := text[len(decoded) :]:
            kept += tokenizer.encode_continuation(rest)
        return kept if guide.accepts(kept) else None

    def _keep_partial(self) -> None:
        guide, detokenizer = self.rules.guide, self.detokenizer
        if guide is None or self.plan.first_partial is None:
            return
        characters = 0.0
        if detokenizer is not None and self.plan.options.stop:
            characters = math.inf if detokenizer.is_pending else len(detokenizer.text)
        self.partial = Partial(guide.partial(), len(self.output), characters, self.partial)
