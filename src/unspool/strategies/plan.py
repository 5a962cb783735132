"""A request with everything decided, as the loop receives it."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from unspool.backends.images import Pictures
from unspool.backends.protocol import Array, Backend, Context, Cuts, Sampling
from unspool.constraints.guide import Guide
from unspool.constraints.token_set import TokenSet
from unspool.options import Options
from unspool.strategies.ban import LOOKAHEAD, Ban
from unspool.strategies.healing import Healing
from unspool.strategies.model_rules import ModelRules
from unspool.text.detokenizer import Detokenizer
from unspool.text.tokenizer import Tokenizer

T = TypeVar("T")
_MOST_REFUSALS = 8


def shallow_copy(original: T) -> T:
    """As `copy.copy` at a fifth of the cost, which a beam search pays several times for each child."""
    clone = object.__new__(type(original))
    clone.__dict__.update(original.__dict__)
    return clone


@dataclass(frozen=True)
class Branch:
    """What the model is conditioned on. Guidance has a second one."""

    prompt: list[int]
    context: Context | None
    context_key: bytes | None
    """The context's content and the salt. None if the content is unknown, which keeps it out of the prefix cache."""
    cuts: Cuts
    settings: Mapping[str, Any]
    """They go into each feed."""
    images_end: int = 0
    """Where the first feed may end at the earliest, whatever `cuts` says."""
    snapshots: frozenset[int] = frozenset()
    """Where to leave a fork in the prefix cache, for a state that cannot be cut back."""
    layers: Sequence[int] = ()
    """The hidden states that go into the trace."""
    steer: Mapping[int, Array] | None = None
    """It applies from the prompt's last token on, since that one predicts the first new token."""
    pictures: Pictures | None = None
    """Those whose features the loop computes and feeds. Others are in `context`."""

    @cached_property
    def for_drafts(self) -> "Branch":
        """A draft model has other layers than the model, and sees no pictures."""
        return replace(self, layers=(), steer=None, pictures=None)

    def identified(self, tokens: list[int]) -> list[int]:
        """Tokens from the start of the prompt, as the prefix cache knows them. Pictures of one size have equal ids."""
        return tokens if self.pictures is None else self.pictures.identified(tokens)


@dataclass(frozen=True)
class Plan:
    backend: Backend
    tokenizer: Tokenizer | None
    options: Options
    branch: Branch
    given_prompt: Sequence[int] = ()
    """The caller's tokens. Where the model has an encoder they are its source, unless all of that is in `context`."""
    prefixes: Sequence[list[int]] = ([],)
    """What each candidate must start with; when scoring, the whole of it."""
    budget: int = 1
    """The most tokens that an output may have."""
    task: Literal["generate", "score", "logits"] = "generate"
    limit_is_default: bool = False
    continues_text: bool = True
    """Whether a first space is part of the output."""
    seed: int | None = None
    eos_tokens: tuple[int, ...] = ()
    negative: Branch | None = None
    guide: Guide | None = None
    """Before the first token. Each hypothesis advances a copy."""
    text_tokens: TokenSet | None = None
    model_rules: ModelRules = field(default_factory=ModelRules)
    healing: Healing = field(default_factory=Healing)
    ban: Ban | None = None
    streams: bool = False
    first_partial: Any = None
    """For a stream: what the constraint's `partial()` gives at the start. None if the value comes only at the end."""

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling(self.options.temperature, self.options.top_k, self.options.top_p, self.options.min_p)

    @cached_property
    def wants_logprobs(self) -> bool:
        options = self.options
        return self.task == "score" or options.logprobs is not None or options.beams > 1 or bool(options.particles)

    @cached_property
    def wants_every_row(self) -> bool:
        """Whether forced tokens need their rows too, for their log-probabilities or their traces."""
        may_force = self.guide is not None or any(self.prefixes)
        return self.wants_logprobs or bool(self.branch.layers) or (may_force and self.backend.traces_tokens)

    @cached_property
    def empty_detokenizer(self) -> Detokenizer | None:
        """Candidates copy it, so that the stop strings are prepared once."""
        if self.tokenizer is None:
            return None
        return Detokenizer(self.tokenizer, self.continues_text, self.options.stop, len(self.healing.lead.decode()))

    @cached_property
    def scales_logits(self) -> bool:
        """Whether a penalty depends on a logit's own value, and not only on its gap to the others."""
        rules = self.model_rules
        return self.options.repetition_penalty != 1 or rules.source_penalty != 1 or bool(rules.length_decay)

    @cached_property
    def is_penalised(self) -> bool:
        options = self.options
        return self.scales_logits or any((options.frequency_penalty, options.presence_penalty, self.model_rules.bias))

    @cached_property
    def traces_legal_mass(self) -> bool:
        return self.guide is not None and self.options.logprobs is not None

    @cached_property
    def checks_ban_after_draw(self) -> bool:
        """Whether a draw that `ban` permits would have been the same with its mask applied first."""
        truncates = self.options.temperature and self.sampling != Sampling(self.options.temperature)
        return self.ban is not None and not truncates and not self.options.logits_processors

    @property
    def most_refusals(self) -> int:
        """How many of the model's choices may be refused before the guide's completion takes over."""
        return _MOST_REFUSALS if self.ban is None else LOOKAHEAD

    @cached_property
    def speculates(self) -> bool:
        """Beams have no one next token to guess, and a window starts afresh for each."""
        options, cuts_freely = self.options, all(branch.cuts != "fixed" for branch in self.branches)
        wanted = self.backend.speculates if options.speculate == "auto" else bool(options.speculate)
        return wanted and cuts_freely and options.beams == 1 and options.window is None and self.task == "generate"

    @cached_property
    def branches(self) -> tuple[Branch, ...]:
        return (self.branch,) if self.negative is None else (self.branch, self.negative)

    @property
    def width(self) -> int:
        """How many hypotheses run at once."""
        return self.options.beams if self.options.beams > 1 else self.options.particles or len(self.prefixes)

    @cached_property
    def sequences(self) -> int:
        return self.width * len(self.branches)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(self.options.stop_tokens).union(() if self.options.ignore_eos else self.eos_tokens)

    @cached_property
    def _randomness(self) -> bytes:
        prompt = array("q", self.given_prompt or self.branch.prompt)
        return hashlib.blake2b(f"{self.seed}:".encode() + prompt.tobytes()).digest()[:32]

    def bytes_needed(self, output_length: int) -> int:
        """The most cache that the request holds, when its hypotheses have reached this length."""
        needed, total = self.backend.bytes_needed, 0
        for branch in self.branches:
            shared, length = len(branch.prompt), len(branch.prompt) + output_length
            if self.options.window is not None:
                total += self.width * needed(min(length, self.options.window))
            else:
                total += needed(length) if self.width == 1 else needed(shared) + self.width * needed(length, shared)
        return total

    def key(self, candidate: int, position: int) -> int:
        """The random bits of one draw, which depend on nothing else that is running."""
        return self.random_bits(f"{candidate}:{position}") if self.options.temperature else 0

    def random_bits(self, purpose: str) -> int:
        """64 bits that follow from the seed, the prompt and the purpose."""
        return int.from_bytes(hashlib.blake2b(self._randomness + purpose.encode(), digest_size=8).digest(), "little")
