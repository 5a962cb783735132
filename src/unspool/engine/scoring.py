"""Plans that score given continuations. To the loop, a continuation is a forced prefix whose rows are wanted."""

from collections.abc import Mapping, Sequence
from typing import Any

from unspool.engine.images import images_key
from unspool.engine.planner import Planner
from unspool.engine.prompts import Chat, Prompt
from unspool.errors import InputError
from unspool.options import Options
from unspool.strategies.plan import Plan

_MOST_CONTINUATIONS = 32
"""In one plan."""


def plan_pairs(
    planner: Planner, pairs: Sequence[tuple[Any, Any]], given: Mapping[str, Any]
) -> tuple[list[Plan], list[int]]:
    """Plans that compute each distinct prompt once, and for each of their candidates the position of its pair."""
    options = Options(**given)
    planner.check_options(options)
    groups: dict[object, tuple[Prompt, dict[int, list[int]]]] = {}
    for position, (given_prompt, continuation) in enumerate(pairs):
        prompt, tokens = _split(planner, given_prompt, continuation, options)
        images = images_key(prompt.content.messages) if isinstance(prompt.content, Chat) else None
        _, continuations = groups.setdefault((tuple(prompt.tokens or ()), images), (prompt, {}))
        continuations[position] = tokens

    plans: list[Plan] = []
    positions: list[int] = []
    for prompt, continuations in groups.values():
        plans += plan_scores(planner, prompt, list(continuations.values()), options)
        positions += continuations
    return plans, positions


def plan_scores(planner: Planner, prompt: Prompt, continuations: Sequence[list[int]], options: Options) -> list[Plan]:
    """Plans whose candidates are the continuations, in their order."""
    # One cut serves all continuations, so that their scores compare. The last token of each is not fed.
    prompt = planner.encoder.fit(prompt, options, output=max(1, *map(len, continuations)) - 1)
    branch = planner.branch(prompt, options)
    plans = []
    for start in range(0, len(continuations), _MOST_CONTINUATIONS):
        prefixes = continuations[start : start + _MOST_CONTINUATIONS]
        longest = max(map(len, prefixes))
        if longest > planner.output_room(branch, options) + 1:
            raise InputError(f"a continuation of {longest} tokens does not fit the model's context")
        plan = Plan(
            backend=planner.backend,
            tokenizer=planner.encoder.tokenizer,
            options=options,
            branch=planner.with_snapshots(branch, None, longest),
            given_prompt=prompt.tokens or (),
            prefixes=prefixes,
            budget=longest,
            task="score",
            continues_text=not planner.backend.encoder_decoder,
        )
        planner.check_memory(plan, longest)
        plans.append(plan)
    return plans


def _split(planner: Planner, given_prompt: Any, continuation: Any, options: Options) -> tuple[Prompt, list[int]]:
    encoder, has_encoder = planner.encoder, planner.backend.encoder_decoder
    content = encoder.read(given_prompt, options)
    encoder.check_output("the continuation", continuation, options)
    if isinstance(content, str) and isinstance(continuation, str) and not has_encoder:
        prompt_tokens, tokens = encoder.split_jointly(content, continuation)
        return Prompt(content, prompt_tokens), tokens
    tokens = encoder.output_tokens("the continuation", continuation)
    if has_encoder and isinstance(continuation, str) and tokens and planner.defaults.opening:
        tags = planner.tags(tokens)
        tokens = planner.defaults.opened(tags) + tokens[len(tags) :]
    return encoder.render(content, options), tokens
