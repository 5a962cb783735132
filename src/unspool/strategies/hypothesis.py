"""One candidate output: its tokens, text and constraint, and the rules by which it ends."""

import copy
import math
from typing import Any, Literal, TypeAlias

import numpy as np

from unspool.backends.protocol import Array
from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Lookahead
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, UnspoolError
from unspool.results import LOWEST_LOGPROB, FinishReason, Result, TraceEntry
from unspool.strategies.lane import Lane
from unspool.strategies.plan import Plan

Refusal: TypeAlias = Literal["budget", "dead end"]
WAY_OUT = -1
"""Stands for `take_way_out` where a strategy lists tokens."""
_NARROW = 4
"""A mask is worth passing to the head when it leaves at most one id in this many."""
_LOWEST_FLOATS = frozenset({-(2 - 2**-23) * 2.0**127, -(2 - 2**-7) * 2.0**127, -(2 - 2**-10) * 2.0**15})
"""Of float32, bfloat16 and float16."""


def not_finite(step: int) -> UnspoolError:
    return UnspoolError(f"the logits hold NaN or infinity at step {step}")


class Hypothesis:
    def __init__(self, plan: Plan, index: int) -> None:
        self.plan = plan
        self.index = index
        self.prefix = plan.prefixes[index]
        self.output: list[int] = []
        self.trace: list[TraceEntry] = []
        self.logprobs: list[float] = []
        """May lag behind `output`: forced tokens are scored by the next model call."""
        self.top_logprobs: list[dict[int, float]] = []
        self.is_greedy = True
        self.at_first_choice = True
        self.closed_at: int | None = None
        """The position from which a limit has changed the output."""
        self.broke_ban = False
        self.is_scout = False
        """Whether it only looks ahead for another hypothesis, and so needs to see what the constraint rules out."""
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.lane = Lane(plan.backend, plan.branch, plan.options.window)
        self.negative = Lane(plan.backend, plan.negative, plan.options.window) if plan.negative else None
        self.draft_lane: Lane | None = None
        self.draft_failed = False
        self.guide = plan.guide and plan.guide.copy()
        self.transcript = copy.copy(plan.empty_transcript)
        self.forced_log_mass = 0.0
        """For particles: the log-probability of forced tokens that is not yet part of a weight."""
        self._ban_tail = b""
        self._tried: dict[int, Guide] = {}
        """The guide after each token that `refusal` has passed at this step, for whichever twin takes it."""
        self._legal: tuple[int, TokenSet | None] = (-1, None)
        self._value_tokens: list[int] | None = None
        self._normaliser = (-1, 0.0)
        self._check_limits()

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return (self.lane,) if self.negative is None else (self.lane, self.negative)

    @property
    def scored(self) -> int:
        """How many tokens have all that the result says of them."""
        return len(self.logprobs if self.plan.wants_logprobs else self.output)

    @property
    def done(self) -> bool:
        return self.finish_reason is not None and self.scored == len(self.output)

    @property
    def has_logits(self) -> bool:
        step = len(self.output)
        return step in self.lane.rows and (self.negative is None or step in self.negative.rows)

    @property
    def is_guided(self) -> bool:
        if self.negative is None:
            return False
        return self.plan.options.guidance_on == "all" or bool(self.guide and self.guide.state.visual)

    @property
    def may_end_after_next(self) -> bool:
        return len(self.output) + 1 >= self.plan.options.min_tokens

    @property
    def first_free_position(self) -> int:
        """The first position after the prefix and the model's own opening tokens."""
        openers = (position + 1 for position in self.plan.forced if position < self.plan.budget - 1)
        return max(len(self.prefix), *openers, 0)

    @property
    def is_free(self) -> bool:
        """Whether nothing but `ban` limits the next token."""
        return self.guide is None and len(self.output) >= len(self.prefix)

    def is_banned(self, token: int) -> bool:
        return self.plan.ban is not None and self.plan.ban.completes(self._ban_tail, token)

    def lookahead(self, token: int) -> Lookahead | None:
        """How to look ahead before taking a legal token, if at all."""
        if self.guide is None or len(self.output) < len(self.prefix):
            return None
        return self.guide.lookahead(token)

    def poor_substitutes(self, wanted: int | None) -> TokenSet | None:
        if self.guide is None or len(self.output) < len(self.prefix):
            return None
        return self.guide.poor_substitutes(wanted)

    def lift_constraint(self) -> None:
        self.guide, self._legal = None, (-1, None)

    def stop_if_complete(self) -> None:
        if self.guide is not None and self.guide.complete:
            self._finish("stop")

    def history(self) -> list[int]:
        return self.plan.branch.prompt + self.output

    def forced_token(self) -> int | None:
        step = len(self.output)
        if step < len(self.prefix):
            is_open = step in self.plan.healing.spanning and len(self.legal() or ()) > 1
            return None if is_open else self.prefix[step]
        if self.guide is None:
            return self.plan.forced.get(step)
        forced = self.guide.forced()
        return int(forced[0]) if len(forced) else None

    def legal(self) -> TokenSet | None:
        """What the constraint, healing and `ban` let the model choose from."""
        if self._legal[0] != (step := len(self.output)):
            self._legal = step, self._legal_in_prefix() if step < len(self.prefix) else self._legal_after_prefix()
        return self._legal[1]

    def log_legal_mass(self, temperature: float = 1.0) -> float:
        """The log of the probability that the model itself gives to the legal tokens."""
        if (legal := self.legal()) is None:
            return 0.0
        step, ops = len(self.output), self.plan.backend.row_ops
        logits = self.lane.rows[step].logits
        masked = ops.adopt(logits, logits)
        ops.keep(masked, legal.bits)
        return self.log_share(step, self.log_sum(masked, temperature), temperature)

    def log_sum(self, row: Array, temperature: float) -> float:
        return self.plan.backend.row_ops.log_normaliser(row if temperature == 1 else _tempered(row, temperature))

    def refusal(self, token: int) -> Refusal | None:
        """Why `take` would refuse a legal token, if it would."""
        if self.guide is None or self._ends(token, forced=False):
            return None
        if self._leads_into_ban(token):
            return "dead end"
        probe = self.guide.copy()
        if probe.try_advance(token):
            self._tried[token] = probe
            return None
        return "budget" if probe.closed else "dead end"

    def take(self, token: int, *, forced: bool = False) -> bool:
        """Append a token, unless the constraint could then not finish within the budget, or only against `ban`."""
        plan, guide, step = self.plan, self.guide, len(self.output)
        ends = self._ends(token, forced)
        was_complete = guide is not None and guide.complete
        entry, tried = TraceEntry(), self._tried.pop(token, None)
        if guide is not None and not forced:
            self._check_not_blanked(token)
            if not ends and tried is None and self._leads_into_ban(token):
                return False
            if plan.traces_legal_mass:
                entry["legal_mass"] = math.exp(self.log_legal_mass())
        if tried is not None:
            self.guide = tried
        elif guide is not None and not ends and not guide.try_advance(token):
            self.note_closing(guide.closed)
            return False
        self.note_closing(self.guide is not None and self.guide.gave_up)
        self._tried = {}
        if plan.ban is not None:
            self.broke_ban |= not ends and plan.ban.completes(self._ban_tail, token, self._hidden_bytes())
            self._ban_tail = plan.ban.after(self._ban_tail, token, self._hidden_bytes())
        drafted = self.lane.append(token)
        if self.negative is not None:
            self.negative.append(token)
            self.negative.rows.pop(step, None)
        self.plan.stats.accepted_tokens += drafted and not (forced and self.is_scout)
        self.at_first_choice &= forced
        self.output.append(token)
        self.trace.append(TraceEntry(source="forced" if forced else "drafted" if drafted else "sampled", **entry))
        self.read_rows()
        if ends:
            self._value_tokens = self.output[:-1]
            at_limit = forced and step + 1 == self.plan.budget
            self._finish("length" if at_limit else "stop", None if at_limit else token)
        elif not self._add_text(token, was_complete):
            self._check_limits()
        return True

    def way_out(self) -> int | None:
        """The next token of the held completion, or one in its place that keeps `ban`; None for a complete value."""
        guide, ban = self.guide, self.plan.ban
        assert guide is not None
        if len(self.output) < len(self.prefix):
            return self.prefix[len(self.output)]
        held = None if guide.complete else guide.fallback()
        if held is None or ban is None or not (self.is_banned(held) or self._leads_into_ban(held)):
            return held
        others = ban.stand_ins(self._ban_tail, held, guide.allowed())
        return next((token for token in others if self.refusal(token) is None), held)

    def take_way_out(self) -> None:
        """Go on along the held completion, when the model's own choices have been refused."""
        assert self.guide is not None
        token = self.way_out()
        if token is None and self.guide.complete:
            self._finish("closed")
        elif token is None or not self.take(token, forced=True):
            raise UnspoolError(f"the constraint has no way to finish from step {len(self.output)}")

    def read_rows(self) -> None:
        """Use the rows that have come for tokens already in the output, and let them go."""
        rows = self.lane.rows
        step = len(self.logprobs) if self.plan.wants_logprobs else len(self.output) - 1
        while step < len(self.output) and step in rows:
            if self.plan.wants_logprobs:
                self._score(step)
            self.trace[step].update(rows.pop(step).trace or ())
            step += 1

    def logprob(self, step: int, token: int) -> float:
        logit = self.plan.backend.row_ops.take(self.lane.rows[step].logits, np.array([token]))[0]
        return float(logit - np.float32(self.normaliser(step)))

    def normaliser(self, step: int) -> float:
        if self._normaliser[0] != step:
            value = self.plan.backend.row_ops.log_normaliser(self.lane.rows[step].logits)
            if not math.isfinite(value):
                raise not_finite(step)
            self._normaliser = (step, value)
        return self._normaliser[1]

    def ask(self) -> None:
        """Tell the lanes which rows are needed next."""
        step = len(self.output)
        if self.finish_reason is not None:
            self.lane.want(self.scored, step)
            return
        vocab = None
        may_narrow = self.plan.backend.supports_vocab and not self.lane.drafts and not self.is_free
        if may_narrow and not self._needs_whole_row():
            legal = self.legal()
            vocab = legal.ids if legal is not None and len(legal) * _NARROW <= legal.size else None
        for lane in self.lanes:
            lane.want(self.scored if lane is self.lane else step, step + 1 + lane.drafts)
            lane.vocab = vocab

    @property
    def normalises(self) -> bool:
        """Raw logits serve wherever a shift changes nothing, so that a part of the row gives the same bits as all."""
        options = self.plan.options
        reads_values = options.repetition_penalty != 1 or bool(options.logits_processors)
        return options.beams > 1 or (reads_values and self.is_guided)

    def _needs_whole_row(self) -> bool:
        """Whether the next choice reads logits of tokens that the constraint rules out."""
        options = self.plan.options
        skips_best = options.skip_best_first and self.at_first_choice
        reads_all = self.plan.wants_logprobs or bool(options.logits_processors) or self.normalises
        return reads_all or skips_best or self.is_scout or self.poor_substitutes(None) is not None

    def _check_not_blanked(self, token: int) -> None:
        """Refuse a choice among tokens that the model has all switched off, which would be noise."""
        ops, step = self.plan.backend.row_ops, len(self.output)
        logits = self.lane.rows[step].logits
        if float(ops.take(logits, np.array([token]))[0]) not in _LOWEST_FLOATS:
            return
        legal = self.legal()
        if legal is not None and float(ops.take(logits, legal.ids).max()) in _LOWEST_FLOATS:
            raise InputError(
                f"at step {step} the model gives the lowest float to every legal token, so it cannot choose among "
                "them; transformers' Chameleon does that to image codes, and docs/media.md shows how to undo it"
            )

    def release_draft_lane(self) -> None:
        if self.draft_lane is not None:
            self.draft_lane.release()
            self.draft_lane = None

    def release(self) -> None:
        self.release_draft_lane()
        for lane in self.lanes:
            lane.release()

    def fork_states(self, parent: "Hypothesis") -> None:
        """Give a twin states of its own, without the parent's drafts."""
        for lane, parents in zip(self.lanes, parent.lanes, strict=True):
            lane.drop_drafts()
            if parents.state is not None:
                lane.state = lane.backend.fork(parents.state, min(parents.state.length, len(lane.tokens)))

    def twin(self) -> "Hypothesis":
        """A copy whose lanes have no states yet."""
        twin = copy.copy(self)
        twin.output, twin.trace = self.output.copy(), self.trace.copy()
        twin.logprobs, twin.top_logprobs = self.logprobs.copy(), self.top_logprobs.copy()
        twin.lane, twin.negative = self.lane.twin(), self.negative and self.negative.twin()
        twin.draft_lane = None
        twin.guide, twin.transcript = self.guide and self.guide.copy(), copy.copy(self.transcript)
        return twin

    def result(self) -> Result:
        plan = self.plan
        assert self.finish_reason is not None
        result = Result(None, self.output.copy(), self.finish_reason, self.stop_reason, seed=plan.seed)
        result.text = self.transcript.text if self.transcript else None
        result.stats, result.trace = plan.stats, self.trace.copy()
        if plan.wants_logprobs:
            result.logprobs, result.score = self.logprobs.copy(), sum(self.logprobs, 0.0)
            result.top_logprobs = self.top_logprobs.copy() if plan.options.logprobs else None
            result.is_greedy = self.is_greedy if plan.scoring else None
        return result

    def value(self) -> Any:
        return self.guide and self.guide.constraint.parse_with(self.guide.setup, self.value_tokens)

    @property
    def value_tokens(self) -> list[int]:
        """The output without the end token or stop string that ended it."""
        return self.output if self._value_tokens is None else self._value_tokens

    def _legal_in_prefix(self) -> TokenSet:
        """The prefix's own token, and those that healing offers in its place."""
        plan, step = self.plan, len(self.output)
        tokens = plan.healing.spanning.get(step) or TokenSet.of((), plan.backend.vocab_size)
        if self.guide is not None:
            tokens &= self.guide.allowed()
        if plan.ban is not None and (hidden := plan.healing.hidden_at(step)):
            tokens = plan.ban.permitted_after(hidden, tokens)
        elif plan.ban is not None:
            tokens &= plan.ban.permitted(self._ban_tail)
        return tokens.including([self.prefix[step]])

    def _legal_after_prefix(self) -> TokenSet | None:
        plan, guide = self.plan, self.guide
        permitted = None if plan.ban is None else plan.ban.permitted(self._ban_tail)
        if guide is None:
            return None if permitted is None else permitted.including(plan.end_tokens)
        tokens = guide.allowed() if permitted is None else guide.allowed() & permitted
        if guide.complete and self.may_end_after_next:
            tokens = tokens.including(plan.end_tokens)
        return tokens if permitted is None or len(tokens) else guide.allowed()

    def note_closing(self, is_closed: bool) -> None:
        if is_closed and self.closed_at is None:
            self.closed_at = len(self.output)

    def _hidden_bytes(self) -> int:
        """How much of a healed prompt the next token has yet to spell."""
        step = len(self.output)
        return len(self.plan.healing.hidden_at(step)) if step < len(self.prefix) else 0

    def _ends(self, token: int, forced: bool) -> bool:
        if len(self.output) < len(self.prefix) or token not in self.plan.end_tokens:
            return False
        return self.guide is None or (self.guide.complete and not forced and self.may_end_after_next)

    def _leads_into_ban(self, token: int) -> bool:
        ban, step = self.plan.ban, len(self.output)
        if ban is None or self.guide is None or (step < len(self.prefix) and token == self.prefix[step]):
            return False
        return ban.leads_into(self._ban_tail, self.guide, token, self._hidden_bytes())

    def log_share(self, step: int, log_part: float, temperature: float) -> float:
        """A part of a row's mass over all of it. It has a floor, so that weights still compare where all are nil."""
        whole = self.normaliser(step) if temperature == 1 else self.log_sum(self.lane.rows[step].logits, temperature)
        if not math.isfinite(whole):
            raise not_finite(step)
        return min(0.0, max(LOWEST_LOGPROB, log_part - whole))

    def _weigh_forced(self, step: int) -> None:
        """A forced token is the only legal one."""
        plan = self.plan
        if plan.traces_legal_mass:
            self.trace[step]["legal_mass"] = min(1.0, math.exp(self.logprobs[step]))
        if plan.options.particles:
            logit = self.logprobs[step] + self.normaliser(step)
            self.forced_log_mass += self.log_share(step, logit / plan.options.temperature, plan.options.temperature)

    def _score(self, step: int) -> None:
        token, count = self.output[step], self.plan.options.logprobs or 0
        self.logprobs.append(self.logprob(step, token))
        if self.trace[step]["source"] == "forced" and (self.guide is not None or step < len(self.prefix)):
            self._weigh_forced(step)
        if count or self.plan.scoring:
            best, values = self.plan.backend.row_ops.top(self.lane.rows[step].logits, max(count, 1))
            self.is_greedy &= best[0] == token
            logprobs = np.array(values[:count], dtype=np.float32) - np.float32(self.normaliser(step))
            self.top_logprobs.append(dict(zip(best, logprobs.tolist(), strict=False)))

    def _add_text(self, token: int, was_complete: bool) -> bool:
        """Return whether a stop string ended the output."""
        plan, transcript = self.plan, self.transcript
        if transcript is None:
            return False
        if plan.text_tokens is not None and token not in plan.text_tokens:
            return False
        step = len(self.output) - 1
        if heals := step < len(self.prefix) and token != self.prefix[step]:
            transcript.protect(coming=self.prefix[step:])
            self.prefix = self.output.copy()
        transcript.add(token)
        in_thought = self.guide is not None and getattr(self.guide.state, "in_thought", False)
        if in_thought or (step < len(self.prefix) and not heals):
            transcript.protect()
        if not plan.options.stop or len(self.output) < plan.options.min_tokens:
            return False
        for start, stop in transcript.new_stops():
            if self.guide is None or self._is_value(transcript.text[:start], was_complete):
                transcript.cut(start)
                self._finish("stop", stop)
                return True
        return False

    def _is_value(self, text: str, was_complete: bool) -> bool:
        """Whether the output cut to `text` is a complete value; a stop string is left out, so it cannot help."""
        guide, tokenizer = self.guide, self.plan.tokenizer
        assert guide is not None and tokenizer is not None
        if not (was_complete or guide.complete):
            return False
        text = self.plan.healing.lead.decode() + text
        kept, decoded = self.output.copy(), text + "?"
        while kept and not text.startswith(decoded):
            kept.pop()
            is_text = self.plan.text_tokens
            decoded = tokenizer.decode_continuation([t for t in kept if is_text is None or t in is_text])
        kept += tokenizer.encode_continuation(text[len(decoded) :]) if text[len(decoded) :] else []
        if not guide.accepts(kept):
            return False
        self._value_tokens = kept
        return True

    def _check_limits(self) -> None:
        guide, step = self.guide, len(self.output)
        if step < len(self.prefix):
            return
        if self.plan.scoring:
            self._finish("stop")
        elif guide is None:
            if step >= self.plan.budget:
                self._finish("length")
        elif not len(guide.forced()) and not len(guide.allowed()):
            if not guide.complete:
                raise UnspoolError(f"the constraint allows no token at step {step}, and is not complete")
            self._finish("stop")
        elif step >= self.plan.budget:
            if not guide.complete:
                raise UnspoolError(f"the constraint is not complete after {step} tokens, and gave no way to finish")
            self._finish("length" if getattr(guide.state, "in_free_text", False) else "closed")

    def _finish(self, reason: FinishReason, cause: str | int | None = None) -> None:
        self.note_closing(self.guide is not None and self.guide.closed)
        is_closed = reason == "stop" and self.closed_at is not None
        self.finish_reason, self.stop_reason = "closed" if is_closed else reason, cause
        for lane in self.lanes:
            lane.drop_drafts()
            lane.end_row = min(lane.end_row, len(self.output))
        self.release_draft_lane()
        if self.transcript is not None:
            self.transcript.flush()


def _tempered(row: Array, temperature: float) -> Array:
    with np.errstate(over="ignore"):  # The lowest float becomes -inf, which is what it stands for.
        return row * (1 / temperature)
