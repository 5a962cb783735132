"""What `generate` and `chat` show: the answer on standard output, and thought and figures on standard error."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import unspool
from unspool.errors import InputError, escaped

if TYPE_CHECKING:
    from unspool.engine.engine import Engine
    from unspool.results import Chunk, Result
    from unspool.text.tokenizer import Tokenizer

_EDIT_COLOURS = (None, 36, 32, 33, 31)
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(*lines: str) -> None:
    """A name or a value from a file must not be able to drive the terminal, or to forge a line of a log."""
    for line in lines:
        print(escaped(line), file=sys.stderr)


def open_engine(model: dict[str, Any], workspace: Path | None, budget: int | None, options: dict[str, Any]) -> "Engine":
    if budget is not None and workspace is None:
        raise InputError("--budget needs --workspace")
    if workspace is not None and not workspace.exists():
        raise InputError(f"there is no workspace at {workspace}")
    if sys.stderr.isatty():
        print(f"Loading {model['model']} ...", file=sys.stderr)
    engine = unspool.load(**model)
    if workspace is None:
        return engine
    from unspool.workspace import Routing, attach

    if budget is not None:
        options["routing"] = Routing(budget=budget)
    return attach(engine, workspace)


def check_generates(engine: "Engine") -> None:
    if engine.info.task != "generate":
        raise InputError(f"this model is made to {engine.info.task}, and this command needs a language model")


def show_stream(chunks: Iterable["Chunk"], *, colour_with: "Tokenizer | None" = None) -> "Result":
    """Print the first candidate as it comes, and any others after it. Of particles, the first is the answer."""
    result, is_thinking = None, False
    for chunk in chunks:
        result = chunk.result
        if chunk.index != 0:
            continue
        if chunk.reasoning:
            _show_thought(chunk.reasoning)
            is_thinking = True
        if is_thinking and (chunk.content or result):
            print("\n", file=sys.stderr, flush=True)
            is_thinking = False
        print(_printable(chunk) if colour_with is None else _coloured(chunk, colour_with), end="", flush=True)
    assert result is not None
    print()
    for candidate in result.candidates[1:] if result.weight is None else ():
        print("---", flush=True)
        if candidate.reasoning:
            _show_thought(candidate.reasoning + "\n\n")
        print(_printable(candidate))
    return result


def _show_thought(text: str) -> None:
    shown = f"\x1b[2m{_TERMINAL_CONTROLS.sub('', text)}\x1b[0m" if sys.stderr.isatty() else text
    print(shown, end="", file=sys.stderr, flush=True)


def show_figures(engine: "Engine", result: "Result", options: dict[str, Any]) -> None:
    stats, info = result.stats, engine.info
    count = sum(len(candidate.tokens) for candidate in result.candidates)
    setting = ", ".join(filter(None, (info.backend, info.precision, info.instruction_set)))
    if result.score is not None:
        setting += f"; score {result.score:.3f}"
    if options.keys() & {"temperature", "top_k", "top_p", "min_p", "n", "particles"} and "beams" not in options:
        setting += f"; seed {result.seed}"
    ending = {"length": "; cut at the token limit", "closed": "; closed early to fit the token limit"}
    print(
        f"[{stats.prompt_tokens} tokens in, {count} out, {stats.seconds:.2f} s, {count / stats.seconds:.0f} tokens/s"
        f"; {setting}{ending.get(result.finish_reason, '')}]",
        file=sys.stderr,
    )


def _coloured(chunk: "Chunk", tokenizer: "Tokenizer") -> str:
    """Each token's text in the colour of its edits. Text that was held back takes the colour of what released it."""
    rest, coloured = _printable(chunk), ""
    for number, (token, entry) in enumerate(zip(chunk.tokens, chunk.trace, strict=True), start=1):
        length = len(rest if number == len(chunk.tokens) else tokenizer.decode_continuation([token]))
        text, rest = rest[:length], rest[length:]
        colour = _EDIT_COLOURS[min(entry.get("edits", 0), len(_EDIT_COLOURS) - 1)]
        coloured += f"\x1b[{colour}m{text}\x1b[0m" if colour and text else text
    return coloured + rest


def _printable(piece: "Chunk | Result") -> str:
    if piece.text is None:
        return "".join(f"{token} " for token in piece.tokens)
    # A model's text must not be able to drive the terminal.
    content = piece.text if piece.content is None else piece.content
    return _TERMINAL_CONTROLS.sub("", content) if sys.stdout.isatty() else content
