"""Turns a request into a plan, on the caller's thread. It refuses all that it can before any model call."""

import math
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

from unspool.backends.context import content_key, private_copy, salted
from unspool.backends.images import Pictures
from unspool.backends.protocol import Array, Backend
from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Constraint, Setup
from unspool.constraints.source import QuoteSource
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.conversation.answer import Answer
from unspool.conversation.dialects import dialect_of
from unspool.defaults import ModelDefaults
from unspool.engine.prompts import Chat, Content, Prompt, PromptEncoder, check_range, prompt_limit, room
from unspool.engine.snapshots import snapshot_positions
from unspool.errors import BudgetError, InputError, PromptTooLongError, as_unspool_error
from unspool.options import ANSWER_MAX_TOKENS, DEFAULT_MAX_TOKENS, Options, settle
from unspool.strategies.ban import Ban, ban_for
from unspool.strategies.healing import Healing, open_end, spanning_tokens, with_lead
from unspool.strategies.model_rules import ModelRules, SequenceBias
from unspool.strategies.plan import Branch, Plan
from unspool.text.chat import is_chat
from unspool.text.infill import Infill, infill_ends

_UNBOUNDED = 2**31 - 1
MAX_WINDOW_TOKENS = 2**20
"""With `window`, this takes the place of the context as the bound on an output."""


@dataclass(frozen=True)
class Planner:
    encoder: PromptEncoder
    eos_tokens: tuple[int, ...]
    defaults: ModelDefaults
    cache_bytes: int
    draft_backend: Backend | None = None
    max_sequences: int = 64

    @property
    def backend(self) -> Backend:
        return self.encoder.backend

    def generation(self, given_prompt: Any, given: Mapping[str, Any], streams: bool = False) -> Plan:
        """`given` has been through `check_options`."""
        options = self._settled(given_prompt, given)
        content = self.encoder.read(given_prompt, options)
        self.check_options(options)
        prompt = self.encoder.fit(self.encoder.render(content, options), options)
        prompt, open_tokens = self._healed(prompt, options)

        branch = self.branch(prompt, options)
        options, default_limit = self._with_model_lengths(options, given, len(branch.prompt))
        if isinstance(content, Chat) or prompt.constraint is not None:
            default_limit = ANSWER_MAX_TOKENS
        branch, prefix = self._opened(branch, prompt.constraint, options)
        healing = Healing()
        if open_tokens:
            prefix, healing = with_lead(open_tokens, prefix, self._vocabulary())

        # A constraint judges the tokens' bytes, so under a constraint the text must keep a leading space too.
        starts_afresh = isinstance(content, Chat) or prompt.tokens == [self.encoder.bos_token]
        keeps_first_space = prompt.constraint is not None or not starts_afresh or bool(open_tokens)
        outline = Plan(
            backend=self.backend,
            tokenizer=self.encoder.tokenizer,
            options=options,
            branch=branch,
            given_prompt=prompt.tokens or (),
            prefixes=[prefix] * (1 if options.beams > 1 or options.particles else options.n),
            budget=self.output_room(branch, options),
            limit_is_default="max_tokens" not in given,
            continues_text=keeps_first_space and not self.backend.encoder_decoder,
            seed=secrets.randbits(31) if options.seed is None else options.seed,
            eos_tokens=self._end_tokens(prompt.content),
            healing=healing,
            streams=streams,
        )
        try:
            return self._bounded(outline, prompt, content, given.get("max_tokens"), default_limit)
        except Exception as error:
            if prompt.constraint is None or isinstance(error, InputError):
                raise
            raise as_unspool_error(error, "the constraint") from error

    def encode(self, given_prompt: Any, given: Mapping[str, Any]) -> list[int]:
        """The tokens that `generation` would feed. Without `truncate`, a prompt that is too long comes back whole."""
        options = self._settled(given_prompt, given)
        content = self.encoder.read(given_prompt, options if options.truncate else None)
        prompt = self.encoder.render(content, options, any_length=True)
        if options.truncate:
            prompt = self.encoder.fit(prompt, options)
        return self._healed(prompt, options)[0].tokens or []

    def next_logits(self, given_prompt: Any, given: Mapping[str, Any]) -> Plan:
        options = Options(**given, max_tokens=0, speculate=0)
        prompt = self.encoder.fit(self.encoder.render(self.encoder.read(given_prompt, options), options), options)
        plan = Plan(self.backend, None, options, self.branch(prompt, options), task="logits")
        self.check_memory(plan, 1)
        return plan

    def branch(self, prompt: Prompt, options: Options) -> Branch:
        """What the back end makes of a prompt and the request's further inputs."""
        settings = {} if options.routing is None else options.routing.settings_for(self.backend)
        new_branch = partial(Branch, settings=settings, layers=options.hidden_states, steer=self._steering(options))
        if prompt.tokens and isinstance(prompt.content, Chat) and prompt.content.has_images:
            if options.context or options.window:
                raise InputError("messages with images cannot have a context or a window")
            images = self.encoder.images.context(prompt.content.messages, prompt.tokens, options.cache_salt)
            if isinstance(images, Pictures):
                if not self.backend.supports_field("embeddings"):
                    raise InputError(f"the {self.backend.name} back end cannot take images for this model")
                key = salted(b"", options.cache_salt)
                return new_branch(prompt.tokens, None, key, self.backend.cuts(None), pictures=images)
            self.backend.prepare(prompt.tokens, images)
            cuts = self.backend.cuts(images)
            key = salted(images.key, options.cache_salt)
            return new_branch(prompt.tokens, images, key, cuts, images_end=images.end(prompt.tokens))

        context = private_copy(options.context) if options.context else None
        tokens, context = self.backend.prepare(prompt.tokens, context)
        if not tokens:
            raise InputError("the model needs a prompt")
        key = salted(b"" if context is None else content_key(context), options.cache_salt)
        return new_branch(list(tokens), context, key, self.backend.cuts(context))

    def with_snapshots(self, branch: Branch, content: Content, budget: int) -> Branch:
        limit = self.backend.trimmable_length
        if limit is None or len(branch.prompt) + budget <= limit or branch.cuts != "anywhere":
            return branch
        snapshots = snapshot_positions(self.encoder, content, branch.prompt)
        if branch.pictures is not None and branch.pictures.end < len(branch.prompt):
            snapshots |= {branch.pictures.end}  # The next request may ask something else about the same picture.
        return replace(branch, snapshots=snapshots)

    def output_room(self, branch: Branch, options: Options) -> int:
        tokens = room(self.backend, options.window, len(branch.prompt))
        if tokens is None:
            return _UNBOUNDED if options.window is None else MAX_WINDOW_TOKENS
        return tokens

    def tags(self, tokens: Sequence[int]) -> list[int]:
        """The control tokens that these start with, such as a language."""
        control = self.encoder.tokenizer.special_ids if self.encoder.tokenizer else frozenset()
        return list(takewhile(control.__contains__, tokens))

    def check_options(self, options: Options) -> None:
        """Refuse what this model cannot do."""
        check_range("stop_tokens", options.stop_tokens, self.backend.vocab_size)
        check_range("logit_bias", list(options.logit_bias), self.backend.vocab_size)
        if options.stop:
            self.encoder.needs_tokenizer("stop")
        if options.ban:
            self.encoder.needs_tokenizer("ban")
        if options.hidden_states:
            self._check_layers("hidden_states", "layers", options.hidden_states, beyond_blocks=1)
        if options.steer:
            self._check_layers("steer", "steer", options.steer, beyond_blocks=0)
        if options.routing is not None and not hasattr(options.routing, "settings_for"):
            raise InputError(f"routing must be an unspool.workspace.Routing, not {type(options.routing).__name__}")
        context = self.backend.context_length
        if options.window is not None and options.window > (context or _UNBOUNDED):
            raise InputError(f"window={options.window} is more than the model's context of {context}")
        if options.window is not None and (options.max_tokens or 0) > MAX_WINDOW_TOKENS:
            raise InputError(f"max_tokens is {options.max_tokens}; with window, the limit is {MAX_WINDOW_TOKENS}")
        has_visual = options.constraint is not None and options.constraint.has_visual
        if options.guidance_on == "visual" and options.guidance_scale != 1 and not has_visual:
            raise InputError("guidance_on='visual' needs a constraint of unspool.media, which says what is visual")

    def check_memory(self, plan: Plan, output_length: int) -> None:
        """Refuse a request whose cache would not fit even if it ran alone."""
        if (needed := self._cache_bytes(plan, output_length)) > self.cache_bytes:
            raise InputError(
                f"the request needs {needed} bytes of cache ({plan.sequences} sequences of "
                f"{len(plan.branch.prompt) + output_length} tokens), but cache_bytes is {self.cache_bytes}; "
                "raise it, or shorten the prompt, or lower n, beams or particles"
            )

    def _check_layers(self, option: str, field: str, layers: Iterable[int], beyond_blocks: int) -> None:
        if not self.backend.supports_field(field):
            raise InputError(f"the {self.backend.name} back end does not support {option} for this model")
        if self.backend.block_count is None:
            return
        count = self.backend.block_count + beyond_blocks
        for layer in layers:
            if not -count <= layer < count:
                raise InputError(f"{option} names the layer {layer}, but the model has only {-count} to {count - 1}")

    def _steering(self, options: Options) -> dict[int, Array] | None:
        """The vectors by their block, counted from the first."""
        count, width = self.backend.block_count, self.backend.hidden_size
        vectors: dict[int, Array] = {}
        for layer, vector in options.steer.items():
            if width not in (None, len(vector)):
                raise InputError(f"steer[{layer}] has {len(vector)} numbers, but the layer's output has {width}")
            block = layer % count if count else layer
            vectors[block] = vectors.get(block, 0) + vector
        return vectors or None

    def _settled(self, given_prompt: Any, given: Mapping[str, Any]) -> Options:
        """The model's own length limit applies only to plain text, since an answer or a value ends by itself."""
        options = settle(given, self.defaults.options)
        if is_chat(given_prompt) or options.constraint is not None:
            return replace(options, max_tokens=given.get("max_tokens"))
        return options

    def _with_model_lengths(
        self, options: Options, given: Mapping[str, Any], prompt_length: int
    ) -> tuple[Options, int]:
        """The options with the model's `min_length`, and its limit for plain text. Both count the prompt."""
        defaults = self.defaults
        if "min_tokens" not in {*given, *defaults.options} and defaults.min_length > prompt_length:
            options = replace(options, min_tokens=defaults.min_length - prompt_length + 1)
        limit = defaults.options.get("max_tokens", max(0, defaults.max_length - prompt_length))
        return options, limit or DEFAULT_MAX_TOKENS

    def _healed(self, prompt: Prompt, options: Options) -> tuple[Prompt, list[int]]:
        """Split off the tokens at the end of a text prompt that healing leaves open."""
        tokens = prompt.tokens
        is_text = isinstance(prompt.content, str) and (isinstance(options.prefix, str) or not options.prefix)
        fits_constraint = prompt.constraint is None or prompt.constraint.takes_lead
        if not (options.heal and is_text and fits_constraint and tokens) or self.backend.encoder_decoder:
            return prompt, []
        most = len(tokens) - (2 if self.defaults.opening else 1)  # A model's opening follows a prompt of one token.
        if options.max_tokens is not None:
            most = min(most, options.max_tokens - len(self.encoder.output_tokens("prefix", options.prefix)))
        cut = len(tokens) - open_end(tokens, self._vocabulary(), most)
        return replace(prompt, tokens=tokens[:cut]), tokens[cut:]

    def _opened(self, branch: Branch, constraint: Constraint | None, options: Options) -> tuple[Branch, list[int]]:
        """The prefix, after the model's own opening. Under a constraint, the opening joins the prompt instead."""
        prefix = self.encoder.output_tokens("prefix", options.prefix) if options.prefix else []
        if not self.defaults.opening or len(branch.prompt) > 1:
            return branch, prefix
        tags = self.tags(prefix)
        rest = prefix[len(tags) :]
        if constraint is not None:
            return replace(branch, prompt=branch.prompt + self.defaults.opened(tags)), rest
        if rest and isinstance(options.prefix, str):
            return branch, self.defaults.opened(tags) + rest
        return branch, prefix

    def _end_tokens(self, content: Content) -> tuple[int, ...]:
        """A chat also ends where its template ends a turn, which a model's configs do not always say."""
        if not isinstance(content, Chat | Infill):
            return self.eos_tokens
        tokenizer = self.encoder.needs_tokenizer("a chat prompt")
        names = dialect_of(self.encoder.needs_template()).ends if isinstance(content, Chat) else infill_ends(tokenizer)
        ends = {tokenizer.markers.get(name, -1) for name in names}
        ends = {token for token in ends if 0 <= token < self.backend.vocab_size}
        return (*self.eos_tokens, *sorted(ends.difference(self.eos_tokens)))

    def _bounded(self, outline: Plan, prompt: Prompt, given: Content, asked: int | None, default: int) -> Plan:
        """The plan with its budget, and all that depends on that. A limit that does not fit is lowered."""
        options, constraint, prefix = outline.options, prompt.constraint, outline.prefixes[0]
        setup = Setup(
            prompt=tuple(outline.branch.prompt),
            tokenizer=outline.tokenizer,
            eos_tokens=outline.eos_tokens,
            budget=outline.budget,
            vocab_size=self.backend.vocab_size,
            prefix=tuple(prefix),
            starts_text=self.backend.encoder_decoder,
            lead=outline.healing.lead,
            source=_quotable(given),
            looks_ahead=options.beams == 1 and not options.particles,
        )
        negative_content = None
        if options.guidance_scale != 1:
            suffix = constraint.negative_suffix(setup) if constraint else ()
            negative_content, negative = self._negative(outline, prompt, suffix)
            outline = replace(outline, negative=negative)
            setup = replace(setup, budget=min(setup.budget, self.output_room(negative, options)))

        limit = constraint.default_max_tokens(setup) if constraint and asked is None else asked
        if limit is None:
            limit = max(default, options.min_tokens)
        budget, shortage = self._budget(outline, limit, setup.budget)
        guide = text_tokens = None
        if constraint is not None:  # This comes before the check of the prefix, since it says which limit would do.
            guide = _start_guide(constraint, replace(setup, budget=budget), shortage)
            if (allowed := constraint.text_tokens()) is not None:
                text_tokens = TokenSet.of(allowed, self.backend.vocab_size)
        if len(prefix) > budget:
            raise InputError(f"the prefix has {len(prefix)} tokens, but the output may have only {budget}")

        healing = self._with_open_prefix(outline, budget, text_tokens)
        # The first mask is computed here, once for all candidates and off the loop's thread.
        if guide is not None and not prefix:
            guide.forced()
        elif guide is not None and 0 in healing.spanning:
            guide.allowed()
        return replace(
            outline,
            branch=self.with_snapshots(outline.branch, prompt.content, budget),
            negative=outline.negative and self.with_snapshots(outline.negative, negative_content, budget),
            budget=budget,
            guide=guide,
            first_partial=guide.partial() if guide is not None and outline.streams else None,
            text_tokens=text_tokens,
            model_rules=self._model_rules(outline, budget, is_constrained=guide is not None),
            healing=healing,
            ban=self._ban(outline, constraint, text_tokens) if options.ban else None,
        )

    def _budget(self, plan: Plan, limit: int, in_context: int) -> tuple[int, str | None]:
        """The longest output that the limit, the context and the cache allow, and why that is under the limit."""
        most = min(limit, in_context)
        if self._cache_bytes(plan, most) <= self.cache_bytes:
            return most, f"the prompt leaves room for only {most} tokens in the context" if most < limit else None
        self.check_memory(plan, min(most, max(1, plan.options.min_tokens, len(plan.prefixes[0]))))
        budget = bisect_right(range(1, most), self.cache_bytes, key=partial(self._cache_bytes, plan))
        return budget, f"cache_bytes leaves room for only {budget} tokens"

    def _cache_bytes(self, plan: Plan, output_length: int) -> int:
        needed = plan.bytes_needed(output_length)
        if self.draft_backend is not None and plan.speculates:
            needed += plan.width * self.draft_backend.bytes_needed(len(plan.branch.prompt) + output_length)
        return needed

    def _negative(self, plan: Plan, prompt: Prompt, suffix: Sequence[int]) -> tuple[Content, Branch]:
        """Guidance's second branch, which ends in `suffix`."""
        options, content = plan.options, None
        if options.negative_prompt is not None:
            name = "negative_prompt"
            content = self.encoder.read(options.negative_prompt, options, name)
            if isinstance(content, Chat):  # It is rendered as the prompt is.
                like = prompt.content if isinstance(prompt.content, Chat) else Chat([], options.template_args)
                content = replace(like, messages=content.messages, salt=options.cache_salt)
            whole = Prompt(content, self.encoder.encode(content, name))
            tokens = self.encoder.cut(whole, prompt_limit(self.backend, options), options.truncate, name).tokens
            tokens = [*(tokens or ()), *suffix]
        elif options.negative_context is not None:
            tokens = prompt.tokens
        elif options.context or self.backend.encoder_decoder:
            raise InputError("guidance_scale needs a negative_prompt or a negative_context")
        else:  # As in transformers, the last token alone stands for no prompt.
            tokens = list(suffix) or plan.branch.prompt[-1:]

        context = options.context if options.negative_context is None else options.negative_context
        branch = self.branch(Prompt(content, tokens), replace(options, context=context, hidden_states=()))
        if self.backend.encoder_decoder:
            branch = replace(branch, prompt=plan.branch.prompt)
        if self.output_room(branch, options) < 1:
            raise InputError(f"negative_prompt has {len(branch.prompt)} tokens, which fill the model's context")
        return content, branch

    def _model_rules(self, plan: Plan, budget: int, *, is_constrained: bool) -> ModelRules:
        defaults, forced = self.defaults, {}
        if not is_constrained:
            opening = defaults.opening[len(plan.branch.prompt) - 1 :]
            forced = {position: token for position, token in enumerate(opening) if token is not None}
            if defaults.last_token is not None and not plan.options.ignore_eos:
                forced[budget - 1] = defaults.last_token
        tags = len(self.tags(plan.prefixes[0])) if self.backend.encoder_decoder else 0
        source_ngrams = zip(*(plan.given_prompt[start:] for start in range(defaults.source_ngram)), strict=False)
        bad_words = dict.fromkeys([*defaults.bad_words, *source_ngrams], -math.inf)
        return ModelRules(
            forced=forced,
            unranked=max(tags, len(defaults.opening)) if tags else 0,
            bad_words=SequenceBias(bad_words) if bad_words else None,
            suppressed_first=defaults.suppressed_first,
            bias=SequenceBias(defaults.sequence_bias) if defaults.sequence_bias else None,
            source_penalty=defaults.source_penalty,
            length_decay=defaults.length_decay,
            renormalises=defaults.renormalises,
        )

    def _with_open_prefix(self, plan: Plan, budget: int, text_tokens: TokenSet | None) -> Healing:
        """Heal a text prefix, unless it leaves no room for anything after it."""
        options, prefix = plan.options, plan.prefixes[0]
        is_healed = isinstance(options.prefix, str) and options.heal is not False and 0 < len(prefix) < budget
        if not (is_healed or plan.healing.lead):
            return plan.healing
        spanning = spanning_tokens(prefix, self._vocabulary())
        for position, tokens in spanning.items():
            tokens = tokens.excluding(plan.end_tokens)
            spanning[position] = tokens if text_tokens is None else tokens & text_tokens
        return replace(plan.healing, spanning=spanning)

    def _ban(self, plan: Plan, constraint: Constraint | None, text_tokens: TokenSet | None) -> Ban:
        tokenizer, size = self.encoder.needs_tokenizer("ban"), self.backend.vocab_size
        if isinstance(constraint, Answer):  # The markers of thought and calls are none of the model's words.
            text_tokens = (text_tokens or TokenSet.of(range(size), size)).excluding(tokenizer.markers.values())
        ban = ban_for(plan.options.ban, tokenizer, self._vocabulary(), text_tokens)
        if not ban.passes(b"", plan.prefixes[0], plan.healing):
            raise InputError("the prefix holds a string that ban rules out")
        return ban

    def _vocabulary(self) -> Vocabulary:
        return vocabulary_for(Setup((), self.encoder.tokenizer, self.eos_tokens, 0, self.backend.vocab_size))


def _quotable(content: Content) -> Callable[[], QuoteSource] | None:
    """What the caller wrote, without our own instructions. It is gathered only if a quote needs it, and then once."""
    if isinstance(content, Chat):
        written = [message for message in content.messages if message.role in ("user", "tool")]
        return cache(lambda: QuoteSource(message.text for message in written))
    return cache(lambda: QuoteSource([content])) if isinstance(content, str) else None


def _start_guide(constraint: Constraint, setup: Setup, shortage: str | None) -> Guide:
    """`shortage` says why the budget is below the limit, if it is."""
    try:
        return Guide(constraint, setup)
    except BudgetError as error:
        if shortage is None:
            raise
        raise PromptTooLongError(f"{error} ({shortage})") from None
