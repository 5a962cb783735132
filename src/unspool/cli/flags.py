"""Flags that several commands share: those that load a model, and those that are a request's options."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from unspool.errors import InputError
from unspool.options import OPTIONS, check_options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
Command = Callable[..., Any]
Workspace = Annotated[Path | None, typer.Option(metavar="DIR", help="A trained workspace to decode with.")]
Budget = Annotated[int | None, typer.Option(min=0, help="The most workspace rounds a token.")]
Encoding = Annotated[str | None, typer.Option(help="The input's encoding, such as cp1251, where it is unsure.")]


class _Flag(NamedTuple):
    kind: Any
    help: str
    default: Any = None


_MODEL = {
    "model": _Flag(str, "A Hub id, a folder, a GGUF file, or owner/repo:Q4_K_M.", DEFAULT_MODEL),
    "adapter": _Flag(str, "A PEFT LoRA folder or Hub id, applied to the model."),
    "backend": _Flag(str, "auto, native or torch."),
    "precision": _Flag(str, "int8, int6, int4 or exact."),
    "device": _Flag(str, "A torch device, such as cuda."),
    "threads": _Flag(int, "By default, the cores that this process may use."),
    "tokenizer": _Flag(str, "An id or a folder, where it is not the model's."),
    "revision": _Flag(str, "A branch, tag or commit on the Hub."),
    "draft_model": _Flag(str, "For speculation: a smaller model, a Gemma 4 assistant, or 'none' for no shipped head."),
    "cache_bytes": _Flag(int, "The most memory for cached state."),
    "cache_dir": _Flag(str, "A folder that keeps the prefix cache across restarts. It holds users' text."),
    "cache_dir_bytes": _Flag(int, "The most that --cache-dir holds; 8 GiB by default."),
    "max_sequences": _Flag(int, "The most sequences that run at once; 64 by default."),
    "eos_tokens": _Flag(list[int], "An end token's id, instead of the model's own; repeat for more."),
    "bos_token": _Flag(int, "The id that an empty prompt starts with."),
    "defaults": _Flag(str, "'none' ignores the model's generation config."),
    "trust_remote_code": _Flag(bool, "Run code that comes with the model."),
}
_OTHER_NAMES = {"adapter": "lora"}
"""For a command whose own flag has the name, as `workspace train --adapter` does."""
_DECODING = {name: _Flag(kind.flag, help) for name, (kind, help) in OPTIONS.items() if kind.flag}
_CONSTRAINT = {
    "schema": _Flag(Path, "A JSON Schema file that the output must match."),
    "regex": _Flag(str, "A regular expression that the output must match."),
    "choice": _Flag(list[str], "One of the allowed outputs; repeat for more."),
    "grammar": _Flag(Path, "A Lark or GBNF file that the output must match."),
    "quote": _Flag(bool, "The output must be a span of the prompt's own text."),
}


def model_flags(command: Command) -> Command:
    """Give a command the flags of `unspool.load`, gathered in its parameter `model`."""
    return _gathered(command, "model", {"Model": _MODEL}, dict)


def models_flags(command: Command) -> Command:
    """As `model_flags`, but `--model` may be repeated, and gives a list."""
    repeated = _Flag(list[str], f"{_MODEL['model'].help} Repeat for more.", [DEFAULT_MODEL])
    return _gathered(command, "model", {"Model": _MODEL | {"model": repeated}}, dict)


def option_flags(command: Command) -> Command:
    """Give a command a request's options as flags, gathered in its parameter `options`."""
    return _gathered(command, "options", {"Decoding": _DECODING, "Constraints": _CONSTRAINT}, _options)


def read_numbers(text: str, flag: str) -> list[float]:
    try:
        return [float(item) for item in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} must be numbers with commas between them, not {text!r}") from None


def _gathered(
    command: Command, target: str, panels: dict[str, dict[str, _Flag]], gather: Callable[[dict[str, Any]], Any]
) -> Command:
    own = inspect.signature(command, eval_str=True).parameters
    kept = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own.values() if parameter.name != target]
    renamed = {name: other for name, other in _OTHER_NAMES.items() if name in own}
    names = {name: renamed.get(name, name) for flags in panels.values() for name in flags}
    added = [
        inspect.Parameter(
            names[name],
            inspect.Parameter.KEYWORD_ONLY,
            default=typer.Option(flag.default, *_spellings(names[name]), help=flag.help, rich_help_panel=panel),
            annotation=flag.kind | None,
        )
        for panel, flags in panels.items()
        for name, flag in flags.items()
    ]

    @functools.wraps(command)
    def with_flags(**values: Any) -> Any:
        flags = {name: values.pop(spelled) for name, spelled in names.items()}
        given = {name: value for name, value in flags.items() if value is not None and value not in ([], ())}
        return command(**values, **{target: gather(given)})

    with_flags.__dict__["__signature__"] = inspect.Signature(kept + added)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in kept + added}
    return with_flags


def _spellings(name: str) -> list[str]:
    return ["--" + name.replace("_", "-"), *{"n": ["-n"], "model": ["-m"]}.get(name, [])]


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for name, (kind, _) in OPTIONS.items():
        if name in given and kind.from_flag:
            given[name] = kind.from_flag(_spellings(name)[0], given[name])
    if fields := {name: given.pop(name) for name in _CONSTRAINT if name in given}:
        from unspool.constraints import from_fields

        given["constraint"] = from_fields(**fields)
    check_options(given)  # Before the model loads.
    return given
