"""From the model's logits to the scores that a token is chosen by: guidance, penalties, bans, processors, mask."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from unspool.backends.protocol import Array
from unspool.constraints.token_set import TokenSet
from unspool.errors import InputError, UnspoolError
from unspool.strategies.hypothesis import Hypothesis, Steps
from unspool.strategies.plan import Plan

_NARROW = 4
"""A mask is worth passing to the head when it leaves at most one id in this many."""
_LARGEST_EXPONENT, _LARGEST_LOGIT = 40, 1e20
"""They keep a length decay finite in float32, and off a token that the model has ruled out."""


def wait_for_logits(hypotheses: list[Hypothesis]) -> Steps[None]:
    while not all(hypothesis.has_logits for hypothesis in hypotheses):
        for hypothesis in hypotheses:
            request_rows(hypothesis)
        yield None


def request_rows(hypothesis: Hypothesis) -> None:
    """Tell the sequences which rows are needed next, and which of their columns."""
    step, main = len(hypothesis.output), hypothesis.sequence
    if hypothesis.finish_reason is not None:
        main.want(hypothesis.scored, step)
        return
    vocab = None
    may_narrow = hypothesis.plan.backend.supports_vocab and not main.drafts and not hypothesis.rules.is_free
    if may_narrow and not _reads_illegal_logits(hypothesis):
        legal = hypothesis.rules.legal()
        vocab = legal.ids if legal is not None and len(legal) * _NARROW <= legal.size else None
    for sequence in hypothesis.sequences:
        sequence.want(hypothesis.scored if sequence is main else step, step + 1 + sequence.drafts)
        sequence.vocab = vocab


def process_logits(hypothesis: Hypothesis, legal: TokenSet | None) -> Array:
    """The scores for the next token. This is the model's own row, not to be written to, if nothing applies."""
    plan, options, ops = hypothesis.plan, hypothesis.plan.options, hypothesis.plan.backend.row_ops
    logits = hypothesis.row.logits
    row = _guided(hypothesis, logits)
    bans = _bans(hypothesis)
    skips_best = options.skip_best_first and hypothesis.at_first_choice
    if row is logits:
        adjusts = plan.is_penalised or bans or skips_best or options.logit_bias or options.logits_processors
        if not adjusts and legal is None:
            return row
        row = ops.adopt(row, row)
    if plan.is_penalised:
        _penalise(hypothesis, row)
    if options.logit_bias:
        _add(plan, row, {token: amount for token, amount in options.logit_bias.items() if amount > -math.inf})
    if skips_best:
        bans.update(ops.top(row, 1)[0])
    # Processors run once a step, so what they get must not depend on whether this call has a mask.
    allowed = hypothesis.rules.legal() if bans and options.logits_processors else legal
    if allowed is not None and len(allowed) <= len(bans) and bans.issuperset(allowed.ids.tolist()):
        bans.clear()
    if bans:
        ops.put(row, _columns([token for token in bans if token < len(row)]), -math.inf)
    if hypothesis.processors is not None and options.logits_processors:
        row = hypothesis.processors.process(hypothesis.history, hypothesis.row, row)
    if legal is not None:
        ops.keep(row, legal.bits)
    return row


def only_masks(hypothesis: Hypothesis) -> bool:
    """Whether `process_logits` leaves the logits of all legal tokens as they are."""
    options = hypothesis.plan.options
    adjusts = options.logit_bias or options.logits_processors or options.skip_best_first
    return not (adjusts or hypothesis.plan.is_penalised or is_guided(hypothesis) or _bans(hypothesis))


def nothing_left(step: int) -> UnspoolError:
    return InputError(f"no token is left at step {step}: the model, bans, processors and constraint rule out all")


def is_guided(hypothesis: Hypothesis) -> bool:
    plan, guide = hypothesis.plan, hypothesis.rules.guide
    if plan.negative is None:
        return False
    return plan.options.guidance_on == "all" or (guide is not None and guide.state.visual)


def _normalises(hypothesis: Hypothesis) -> bool:
    """Whether scores must be log-probabilities. Otherwise logits serve, which need only the row's legal columns."""
    options = hypothesis.plan.options
    reads_values = hypothesis.plan.scales_logits or bool(options.logits_processors)
    return options.beams > 1 or (reads_values and is_guided(hypothesis))


def _reads_illegal_logits(hypothesis: Hypothesis) -> bool:
    plan, options = hypothesis.plan, hypothesis.plan.options
    if plan.wants_every_row or options.logits_processors or _normalises(hypothesis) or hypothesis.is_scout:
        return True
    skips_best = options.skip_best_first and hypothesis.at_first_choice
    return skips_best or hypothesis.rules.poor_substitutes(None) is not None


def _guided(hypothesis: Hypothesis, logits: Array) -> Array:
    normalises = _normalises(hypothesis)
    conditional = logits - hypothesis.row.log_normaliser if normalises else logits
    if not is_guided(hypothesis):
        return conditional
    negative = hypothesis.sequences[1].rows[len(hypothesis.output)].logits
    if normalises:
        negative = negative - hypothesis.plan.backend.row_ops.log_normaliser(negative)
    with np.errstate(invalid="ignore", over="ignore"):
        mixed = negative + hypothesis.plan.options.guidance_scale * (conditional - negative)
    # A token that either branch rules out has no direction to be guided in.
    ruled_out = (negative == -math.inf) | (conditional == -math.inf)
    mixed[ruled_out] = conditional[ruled_out]
    return mixed


def _penalise(hypothesis: Hypothesis, row: Array) -> None:
    """In the order of transformers."""
    plan, options, rules = hypothesis.plan, hypothesis.plan.options, hypothesis.plan.model_rules
    if rules.bias is not None:
        _add(plan, row, rules.bias.after(plan.branch.prompt, hypothesis.output))
    if rules.source_penalty != 1:
        _discourage(plan, row, plan.given_prompt, 1 / rules.source_penalty)
    if options.repetition_penalty != 1:
        _discourage(plan, row, hypothesis.history(), options.repetition_penalty)
    if rules.length_decay and not options.ignore_eos:
        _favour_ending(plan, row, len(hypothesis.output))
    if options.frequency_penalty or options.presence_penalty:
        counts = Counter(hypothesis.output).items()
        _add(plan, row, {token: -options.frequency_penalty * n - options.presence_penalty for token, n in counts})


def _discourage(plan: Plan, row: Array, tokens: Iterable[int], penalty: float) -> None:
    """Divide the positive logits of these tokens by a penalty, and multiply the negative ones."""
    ops, columns = plan.backend.row_ops, _columns(set(tokens))
    columns = columns[columns < len(row)]
    if plan.text_tokens is not None:
        columns = columns[plan.text_tokens.mask[columns]]
    values, factor = ops.take(row, columns), np.float32(penalty)
    with np.errstate(over="ignore"):
        ops.put(row, columns, np.where(values < 0, values * factor, values / factor))


def _favour_ending(plan: Plan, row: Array, step: int) -> None:
    start, factor = plan.model_rules.length_decay
    growth = math.expm1(min(max(0, step - start) * math.log(factor), _LARGEST_EXPONENT))
    values = plan.backend.row_ops.take(row, _columns(plan.eos_tokens)).tolist()
    ends = zip(plan.eos_tokens, values, strict=True)
    _add(plan, row, {token: abs(value) * growth for token, value in ends if abs(value) < _LARGEST_LOGIT})


def _bans(hypothesis: Hypothesis) -> set[int]:
    plan, options, rules = hypothesis.plan, hypothesis.plan.options, hypothesis.plan.model_rules
    bans: set[int] = set()
    if rules.bad_words is not None:
        bans.update(rules.bad_words.after(plan.branch.prompt, hypothesis.output))
    if rules.suppressed_first and len(hypothesis.output) == _first_free_position(hypothesis):
        bans |= rules.suppressed_first
    if options.logit_bias:
        bans.update(token for token, amount in options.logit_bias.items() if amount == -math.inf)
    if not hypothesis.rules.may_end_after_next and hypothesis.rules.guide is None:
        bans |= plan.end_tokens
    if options.no_repeat_token:
        bans.add((hypothesis.output or plan.branch.prompt)[-1])
    if options.no_repeat_ngram:
        bans.update(_ngram_endings(np.array(hypothesis.history()), options.no_repeat_ngram))
    return bans


def _first_free_position(hypothesis: Hypothesis) -> int:
    """The first position after the prefix and the model's own opening tokens."""
    plan = hypothesis.plan
    openers = (position + 1 for position in plan.model_rules.forced if position < plan.budget - 1)
    return max([len(hypothesis.rules.prefix), *openers])


def _ngram_endings(history: NDArray[np.int64], size: int) -> list[int]:
    """The tokens that would repeat an n-gram of `history`."""
    ends = np.arange(size - 1, len(history))
    for back in range(1, size):
        if not len(ends):
            break
        ends = ends[history[ends - back] == history[-back]]
    return [int(token) for token in history[ends]]


def _add(plan: Plan, row: Array, amounts: Mapping[int, float]) -> None:
    if amounts:
        ops, columns = plan.backend.row_ops, _columns(amounts)
        ops.put(row, columns, ops.take(row, columns) + np.array(list(amounts.values()), dtype=np.float32))


def _columns(tokens: Collection[int]) -> NDArray[np.int64]:
    return np.fromiter(tokens, dtype=np.int64, count=len(tokens))
