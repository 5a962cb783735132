"""Turn a call into plans. All that can be refused is refused here, on the caller's thread, before any model call."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from unspool.backends.protocol import Backend
from unspool.constraints.guide import Guide
from unspool.constraints.protocol import Constraint, Setup
from unspool.constraints.source import Source
from unspool.constraints.token_set import TokenSet
from unspool.constraints.vocabulary import Vocabulary, vocabulary_for
from unspool.conversation import plan_chat, plan_text
from unspool.conversation.answer import Answer
from unspool.conversation.dialects import dialect_of
from unspool.conversation.prompt import with_schema
from unspool.defaults import ModelDefaults
from unspool.engine.context import content_key, private_copy
from unspool.engine.images import has_images, images_key
from unspool.engine.memory import Memory
from unspool.engine.prompts import PromptEncoder, check_range
from unspool.engine.snapshots import snapshot_positions
from unspool.errors import BudgetError, InputError, PromptTooLongError, as_unspool_error, warn
from unspool.options import ANSWER_MAX_TOKENS, DEFAULT_MAX_TOKENS, Options, settle
from unspool.results import Stats
from unspool.strategies.ban import ban_for
from unspool.strategies.healing import Healing, open_end, spanning_tokens, with_lead
from unspool.strategies.plan import Branch, Plan
from unspool.text.chat import is_chat
from unspool.text.limits import MAX_CHARACTERS, check_chat_length
from unspool.text.messages import Message, read_messages

_UNBOUNDED = 2**31 - 1
MAX_WINDOW_TOKENS = 2**20
"""With `window`, this takes the place of the context as the bound on an output."""
_MOST_CONTINUATIONS = 32


@dataclass(frozen=True)
class Order:
    """A plan, with what the caller's side still has to do with its result."""

    plan: Plan
    limit_is_default: bool = False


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

    @property
    def _memory(self) -> Memory:
        return Memory(self.cache_bytes, self.draft_backend)

    def generation(self, prompt: Any, given: Mapping[str, Any]) -> Order:
        """`given` has been through `check_options`."""
        options = self.settled(prompt, given)
        prompt = self.encoder.bounded(prompt, options)
        quotable = self._quotable(prompt)
        prompt, options = self.prepared(prompt, options)
        self._check_against_model(options)
        source, open_tokens = self.healed(prompt, self.source(prompt, options), options)
        branch = self._branch(prompt, source, options)
        inherited = self.defaults.inherited(len(branch.prompt))
        branch, prefix = self._opened(branch, options)
        prefix, healing = with_lead(open_tokens, prefix, self._vocabulary()) if open_tokens else (prefix, Healing())
        if "guidance_scale" not in given and (options.negative_prompt is not None or options.negative_context):
            warn("a negative prompt or context does nothing without guidance_scale")
        if "min_tokens" not in given:
            options = replace(options, min_tokens=inherited.get("min_tokens", 0))
        tags = len(self._tags(prefix))
        plan = Plan(
            backend=self.backend,
            tokenizer=self.encoder.tokenizer,
            options=options,
            branch=branch,
            given_prompt=branch.prompt if source is None else source,
            prefixes=[prefix] * (1 if options.beams > 1 or options.particles else options.n),
            budget=self._room(branch, options),
            unranked=max(tags, len(self.defaults.opening)) if tags and self.backend.encoder_decoder else 0,
            continues_text=bool(open_tokens) or self._continues_text(prompt, source, options),
            seed=secrets.randbits(31) if options.seed is None else options.seed,
            eos_tokens=frozenset(self._end_tokens(prompt)),
            suppressed=self.defaults.suppressed,
            suppressed_first=self.defaults.suppressed_first,
            healing=healing,
            stats=Stats(prompt_tokens=len(source or ())),
        )
        is_answer = is_chat(prompt) or options.constraint is not None
        default = ANSWER_MAX_TOKENS if is_answer else inherited.get("max_tokens") or DEFAULT_MAX_TOKENS
        try:
            self._bound(plan, given.get("max_tokens"), default, quotable)
        except Exception as error:
            if options.constraint is None or isinstance(error, InputError):
                raise
            raise as_unspool_error(error, "the constraint") from error
        self._open_prefix(plan)
        if options.ban:
            plan.ban = ban_for(options.ban, self._text_setup(), self._bannable(plan))
            plan.ban.check_prefix(prefix, plan.healing)
        plan.branch = self._with_snapshots(plan.branch, prompt, options, plan.budget)
        if plan.negative is not None:
            plan.negative = self._with_snapshots(plan.negative, options.negative_prompt, options, plan.budget)
        return Order(plan, limit_is_default="max_tokens" not in given)

    def settled(self, prompt: Any, given: Mapping[str, Any]) -> Options:
        """A model's own length is for plain text. It would cut an answer, which has an end of its own."""
        options = settle(given, self.defaults.options)
        if is_chat(prompt) or options.constraint is not None:
            return replace(options, max_tokens=given.get("max_tokens"))
        return options

    def scoring(self, pairs: Sequence[tuple[Any, Any]], given: Mapping[str, Any]) -> list[tuple[Order, list[int]]]:
        """One order for each distinct prompt, with the positions of its pairs."""
        options = Options(**given)
        self._check_against_model(options)
        pairs = [(self.encoder.bounded(prompt, options), continuation) for prompt, continuation in pairs]
        groups: dict[tuple[tuple[int, ...] | None, bytes], list[tuple[int, list[int]]]] = {}
        for position, (prompt, continuation) in enumerate(pairs):
            source, tokens = self._split(prompt, continuation, options)
            identity = None if source is None else tuple(source), images_key(prompt)
            groups.setdefault(identity, []).append((position, tokens))
        orders: list[Order] = []
        places: list[list[int]] = []
        for (key, _), members in groups.items():
            positions, continuations = zip(*members, strict=True)
            orders += self._scoring_of(pairs[positions[0]][0], key, continuations, options)
            places += [
                list(positions[at : at + _MOST_CONTINUATIONS]) for at in range(0, len(members), _MOST_CONTINUATIONS)
            ]
        return list(zip(orders, places, strict=True))

    def scoring_after(self, prompt: list[int], continuations: Sequence[list[int]]) -> list[Order]:
        """Orders whose candidates are the continuations, in their order."""
        return self._scoring_of(prompt, prompt, continuations, Options())

    def _scoring_of(
        self, prompt: Any, tokens: Sequence[int] | None, continuations: Sequence[list[int]], options: Options
    ) -> list[Order]:
        # One cut serves all of a prompt's continuations, so that their scores compare. The last token is not fed.
        fed = max(1, *map(len, continuations)) - 1
        source = None
        if tokens is not None:
            prompt, source = self._fit_scored(prompt, list(tokens), options, fed)
        branch = self._branch(prompt, source, options)
        orders = []
        for start in range(0, len(continuations), _MOST_CONTINUATIONS):
            prefixes = continuations[start : start + _MOST_CONTINUATIONS]
            longest = max(map(len, prefixes))
            if longest > self._room(branch, options) + 1:
                raise InputError(f"a continuation of {longest} tokens does not fit the model's context")
            own = self._with_snapshots(branch, None, options, longest)
            plan = Plan(self.backend, self.encoder.tokenizer, options, own, branch.prompt, prefixes, longest)
            plan.scoring, plan.continues_text = True, not self.backend.encoder_decoder
            plan.stats.prompt_tokens = len(source or ())
            self._memory.check(plan, longest)
            orders.append(Order(plan))
        return orders

    def next_logits(self, prompt: Any, given: Mapping[str, Any]) -> Order:
        prompt, options = self.prepared(prompt, Options(**given, max_tokens=0, speculate=0))
        source = self.source(prompt, options)
        branch = self._branch(prompt, source, options)
        plan = Plan(self.backend, None, options, branch, branch.prompt, [()], budget=1, only_logits=True)
        self._memory.check(plan, 1)
        return Order(plan)

    def healed(self, prompt: Any, source: list[int] | None, options: Options) -> tuple[list[int] | None, list[int]]:
        """Split off the tokens at the end of a text prompt that healing leaves open."""
        is_text = isinstance(prompt, str) and (isinstance(options.prefix, str) or not options.prefix)
        fits_constraint = options.constraint is None or options.constraint.takes_lead
        if not (options.heal and is_text and fits_constraint and source) or self.backend.encoder_decoder:
            return source, []
        most = len(source) - (2 if self.defaults.opening else 1)  # A model's opening follows a prompt of one token.
        if options.max_tokens is not None:
            most = min(most, options.max_tokens - len(self.encoder.output_tokens("prefix", options.prefix)))
        cut = len(source) - open_end(source, self._vocabulary(), most)
        return source[:cut], source[cut:]

    def prepared(self, prompt: Any, options: Options) -> tuple[Any, Options]:
        """A chat as the checked messages that the template is to render, with the options that follow from it."""
        self.encoder.check_output("prefix", options.prefix, options)
        if options.truncate:  # Without it, `Engine.encode` gives a long prompt whole.
            prompt = self.encoder.bounded(prompt, options)
        prompt, options = self._conversation(prompt, options)
        if is_chat(prompt):
            prompt = self.encoder.fit_chat(prompt, options, *self._output_room(options))
        return prompt, options

    def _conversation(self, prompt: Any, options: Options) -> tuple[Any, Options]:
        """Thought and calls become part of the constraint."""
        tokenizer = self.encoder.tokenizer
        if not is_chat(prompt):
            return prompt, plan_text(prompt, options, tokenizer.template if tokenizer else None)
        messages, prefix = read_messages(prompt), options.prefix
        check_chat_length(messages)
        template = self.encoder.needs_template()
        if not isinstance(prefix, str):
            assert tokenizer is not None
            prefix = tokenizer.decode(self.encoder.output_tokens("prefix", prefix), control=True)
        return plan_chat(self._with_schema(messages, options), options, template, prefix)

    def _with_schema(self, messages: list[Message], options: Options) -> list[Message]:
        """A schema that nobody asked to show must not make the prompt too long."""
        if (shown := with_schema(messages, options)) is None:
            return messages
        context = self.backend.context_length
        if options.show_schema or context is None:
            return shown
        text = "\n".join(message.text for message in (shown[-1:] if options.truncate else shown))
        room = context - min(DEFAULT_MAX_TOKENS, context // 2)
        if len(text.encode(errors="replace")) < room or (
            len(text) < MAX_CHARACTERS and len(self.encoder.needs_tokenizer("a chat prompt").encode(text)) < room
        ):
            return shown
        warn("the schema does not fit into the model's context, so the model does not see its descriptions")
        return messages

    def _quotable(self, prompt: Any) -> Source | None:
        """What the caller wrote, without our own instructions. Ids are decoded only if a quote needs them."""
        if is_chat(prompt):
            return Source(message.text for message in read_messages(prompt) if message.role in ("user", "tool"))
        return Source([prompt]) if isinstance(prompt, str) else None

    def source(self, prompt: Any, options: Options, name: str = "the prompt") -> list[int] | None:
        if prompt is None and self.backend.encoder_decoder:
            return None
        prompt = self.encoder.bounded(prompt, options, name)
        tokens = self.encoder.encode(prompt, options.template_args, name)
        return self.encoder.fit(prompt, tokens, options, *self._output_room(options), name)

    def _output_room(self, options: Options) -> tuple[int, int]:
        """How many tokens the output needs, and how many a truncated prompt should leave it."""
        room = self.backend.context_length or _UNBOUNDED
        wanted = min(DEFAULT_MAX_TOKENS, room // 2) if options.max_tokens is None else options.max_tokens
        return int(options.max_tokens != 0), max(1, wanted if wanted < room else room // 2)

    def _fit_scored(self, prompt: Any, tokens: list[int], options: Options, fed: int) -> tuple[Any, list[int]]:
        if is_chat(prompt) and options.truncate:
            prompt, options = self._conversation(prompt, options)
            prompt = self.encoder.fit_chat(prompt, options, fed, fed)
            tokens = self.encoder.encode(prompt, options.template_args)
        return prompt, self.encoder.fit(prompt, tokens, options, fed, fed)

    def _end_tokens(self, prompt: Any) -> tuple[int, ...]:
        """A chat also ends where its template ends a turn, which a model's configs do not always say."""
        if not is_chat(prompt):
            return self.eos_tokens
        markers = self.encoder.needs_tokenizer("a chat prompt").markers
        ends = (markers.get(name, -1) for name in dialect_of(self.encoder.needs_template()).ends)
        return (*self.eos_tokens, *(token for token in ends if 0 <= token < self.backend.vocab_size))

    def _split(self, prompt: Any, continuation: Any, options: Options) -> tuple[list[int] | None, list[int]]:
        self.encoder.check_output("the continuation", continuation, options)
        if not self.backend.encoder_decoder and isinstance(prompt, str) and isinstance(continuation, str):
            return self.encoder.split_jointly(prompt, continuation)
        tokens = self.encoder.output_tokens("the continuation", continuation)
        if self.backend.encoder_decoder:
            if isinstance(continuation, str) and tokens and self.defaults.opening:
                tags = self._tags(tokens)
                tokens = self.defaults.opened(tags) + tokens[len(tags) :]
            if prompt is None:
                return None, tokens
        prompt, options = self._conversation(prompt, options)
        return self.encoder.encode(prompt, options.template_args), tokens

    def _opened(self, branch: Branch, options: Options) -> tuple[Branch, list[int]]:
        """The prefix, after the model's own opening. Under a constraint, the opening joins the prompt instead."""
        prefix = self.encoder.output_tokens("prefix", options.prefix) if options.prefix else []
        if not self.defaults.opening or len(branch.prompt) > 1:
            return branch, prefix
        tags = self._tags(prefix)
        rest = prefix[len(tags) :]
        if options.constraint is not None:
            return replace(branch, prompt=branch.prompt + self.defaults.opened(tags)), rest
        return branch, self.defaults.opened(tags) + rest if rest and isinstance(options.prefix, str) else prefix

    def _open_prefix(self, plan: Plan) -> None:
        """Heal a text prefix, unless it leaves no room for anything after it."""
        options, prefix = plan.options, plan.prefixes[0]
        is_healed = isinstance(options.prefix, str) and options.heal is not False and 0 < len(prefix) < plan.budget
        if not (is_healed or plan.healing.lead):
            return
        spanning = spanning_tokens(prefix, self._vocabulary())
        for position, tokens in spanning.items():
            tokens = tokens.excluding(plan.end_tokens)
            spanning[position] = tokens if plan.text_tokens is None else tokens & plan.text_tokens
        plan.healing = replace(plan.healing, spanning=spanning)

    def _bannable(self, plan: Plan) -> TokenSet | None:
        """The tokens that `ban` reads. Markers of thought and calls are none of the model's words."""
        if not isinstance(plan.options.constraint, Answer) or plan.tokenizer is None:
            return plan.text_tokens
        size = self.backend.vocab_size
        return (plan.text_tokens or TokenSet.of(range(size), size)).excluding(plan.tokenizer.markers.values())

    def _text_setup(self) -> Setup:
        return Setup((), self.encoder.tokenizer, self.eos_tokens, 0, self.backend.vocab_size)

    def _vocabulary(self) -> Vocabulary:
        return vocabulary_for(self._text_setup())

    def _tags(self, tokens: list[int]) -> list[int]:
        control = self.encoder.tokenizer.special_ids if self.encoder.tokenizer else frozenset()
        return list(takewhile(control.__contains__, tokens))

    def _branch(self, prompt: Any, source: list[int] | None, options: Options) -> Branch:
        """`source` is what `prompt` has been encoded as."""
        settings = {} if options.routing is None else options.routing.settings_for(self.backend)
        if source and has_images(prompt):
            if options.context or options.window:
                raise InputError("messages with images cannot have a context or a window")
            images = self.encoder.images.context(read_messages(prompt), source)
            self.backend.prepare(source, images)
            return Branch(source, images, images.key, self.backend.cuts(images), images.end(source), settings=settings)
        tokens, context = self.backend.prepare(source, private_copy(options.context) if options.context else None)
        if not tokens:
            raise InputError("the model needs a prompt")
        return Branch(list(tokens), context, content_key(context), self.backend.cuts(context), settings=settings)

    def _with_snapshots(self, branch: Branch, prompt: Any, options: Options, budget: int) -> Branch:
        limit = self.backend.trimmable_length
        if limit is None or len(branch.prompt) + budget <= limit or branch.cuts != "anywhere":
            return branch
        return replace(branch, snapshots=snapshot_positions(self.encoder, prompt, branch.prompt, options.template_args))

    def _room(self, branch: Branch, options: Options) -> int:
        if options.window is not None:
            return MAX_WINDOW_TOKENS
        if self.backend.context_length is None:
            return _UNBOUNDED
        return self.backend.context_length - len(branch.prompt)

    def _continues_text(self, prompt: Any, source: list[int] | None, options: Options) -> bool:
        """Whether a first space is part of the output. A constraint counts it, as it knows tokens by their bytes."""
        starts_afresh = is_chat(prompt) or source == [self.encoder.bos_token]
        return not self.backend.encoder_decoder and (options.constraint is not None or not starts_afresh)

    def _bound(self, plan: Plan, asked: int | None, default: int, quotable: Source | None) -> None:
        """Settle the budget, and with it all that depends on it. Any limit is a ceiling, and no demand for room."""
        options, constraint, prefix = plan.options, plan.options.constraint, plan.prefixes[0]
        ends = (*self.eos_tokens, *sorted(plan.eos_tokens.difference(self.eos_tokens)))
        setup = Setup(tuple(plan.branch.prompt), plan.tokenizer, ends, plan.budget, self.backend.vocab_size, (*prefix,))
        setup = replace(setup, starts_text=self.backend.encoder_decoder, lead=plan.healing.lead, source=quotable)
        setup = replace(setup, looks_ahead=options.beams == 1 and not options.particles)
        if options.guidance_scale != 1:
            plan.negative = self._negative(plan, constraint.negative_suffix(setup) if constraint else ())
            setup = replace(setup, budget=min(setup.budget, self._room(plan.negative, options)))
        own = constraint.default_max_tokens(setup) if constraint and asked is None else None
        limit = next(value for value in (asked, own, max(default, options.min_tokens)) if value is not None)
        in_context = min(limit, setup.budget)
        plan.budget = self._memory.longest_output(plan, in_context)
        shortage = f"the prompt leaves room for only {in_context} tokens in the context" if in_context < limit else None
        if plan.budget < in_context:
            shortage = f"cache_bytes leaves room for only {plan.budget} tokens"
        if constraint is None:
            plan.forced = self._forced(plan)
        else:  # First, since its refusal says what limit would do.
            self._constrain(plan, constraint, replace(setup, budget=plan.budget), shortage)
        if len(prefix) > plan.budget:
            raise InputError(f"the prefix has {len(prefix)} tokens, but the output may have only {plan.budget}")

    def _constrain(self, plan: Plan, constraint: Constraint, setup: Setup, shortage: str | None) -> None:
        """`shortage` says why the budget is below the limit, if it is."""
        try:
            plan.guide = Guide(constraint, setup)
        except BudgetError as error:
            if shortage is None:
                raise
            raise PromptTooLongError(f"{error} ({shortage})") from None
        if (text_tokens := constraint.text_tokens()) is not None:
            plan.text_tokens = TokenSet.of(text_tokens, self.backend.vocab_size)

    def _forced(self, plan: Plan) -> dict[int, int]:
        opening = self.defaults.opening[len(plan.branch.prompt) - 1 :]
        forced = {position: token for position, token in enumerate(opening) if token is not None}
        if self.defaults.last_token is not None and not plan.options.ignore_eos:
            forced[plan.budget - 1] = self.defaults.last_token
        return forced

    def _negative(self, plan: Plan, suffix: Sequence[int]) -> Branch:
        options = plan.options
        if options.negative_prompt is not None:
            source = self.source(options.negative_prompt, options, "negative_prompt")
            source = source and [*source, *suffix]
        elif options.negative_context is not None:
            source = list(plan.given_prompt) if plan.stats.prompt_tokens else None
        elif options.context or self.backend.encoder_decoder:
            raise InputError("guidance_scale needs a negative_prompt or a negative_context")
        else:  # As in transformers, the last token alone stands for no prompt.
            source = list(suffix) or plan.branch.prompt[-1:]
        context = options.context if options.negative_context is None else options.negative_context
        branch = self._branch(options.negative_prompt, source, replace(options, context=context))
        if self.backend.encoder_decoder:
            branch = replace(branch, prompt=plan.branch.prompt)
        if self._room(branch, options) < 1:
            raise InputError(f"negative_prompt has {len(branch.prompt)} tokens, which fill the model's context")
        return branch

    def _check_against_model(self, options: Options) -> None:
        check_range("stop_tokens", options.stop_tokens, self.backend.vocab_size)
        check_range("logit_bias", list(options.logit_bias), self.backend.vocab_size)
        if options.stop:
            self.encoder.needs_tokenizer("stop")
        if options.ban:
            self.encoder.needs_tokenizer("ban")
        if options.routing is not None and not hasattr(options.routing, "settings_for"):
            raise InputError(f"routing must be an unspool.workspace.Routing, not {type(options.routing).__name__}")
        if (options.window or 0) > (self.backend.context_length or _UNBOUNDED):
            raise InputError(
                f"window={options.window} is more than the model's context of {self.backend.context_length}"
            )
        if options.window is not None and (options.max_tokens or 0) > MAX_WINDOW_TOKENS:
            raise InputError(f"max_tokens is {options.max_tokens}; with window, the limit is {MAX_WINDOW_TOKENS}")
        has_visual = options.constraint is not None and options.constraint.has_visual
        if options.guidance_on == "visual" and options.guidance_scale != 1 and not has_visual:
            raise InputError("guidance_on='visual' needs a constraint of unspool.media, which says what is visual")
