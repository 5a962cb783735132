"""`unspool cache`: list packed weights, and remove them."""

import hashlib
import os
from typing import TYPE_CHECKING, Annotated

import typer

from unspool.errors import InputError

if TYPE_CHECKING:
    from unspool.backends.native.packing.store import PackedFile

app = typer.Typer()


@app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """List packed weights with their sizes, or remove some. A model is packed again when it is next loaded."""
    if context.invoked_subcommand is None:
        list_files()


@app.command("list")
def list_files() -> None:
    """List the packed files, the largest first."""
    from unspool.backends.native.packing.store import entries, packed_folder

    if not (found := entries()):
        print(f"There are no packed weights in {packed_folder()}")
        return
    print(f"{'ID':8}  {'SIZE':>9}  {'PRECISION':9}  MODEL")
    for entry in found:
        print(f"{_id(entry):8}  {_total([entry]):>9}  {entry.precision:9}  {entry.model}")
    print(f"{_total(found)} in {packed_folder()}")


@app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(help="Ids from the list, or models as it names them.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every packed file.")] = False,
) -> None:
    """Remove packed files. The models' own files stay, and a running engine is not disturbed."""
    from unspool.backends.native.packing.store import entries

    if bool(names) == everything:
        raise InputError("give either the ids or models that `unspool cache` lists, or --all")
    found = entries()
    chosen = set(found) if everything else set()
    for name in names or ():
        spellings = {name, os.path.abspath(os.path.expanduser(name))}
        matches = [entry for entry in found if spellings & {_id(entry), entry.model, *entry.model.split(" + ")}]
        if not matches:
            raise InputError(f"{name!r} is no id or model that `unspool cache` lists; nothing was removed")
        chosen.update(matches)
    for entry in chosen:
        entry.path.unlink(missing_ok=True)
    print(f"Removed {_total(list(chosen))}")


def _id(entry: "PackedFile") -> str:
    """A model's files at all precisions begin with the same digits, so those would not do."""
    return hashlib.sha256(entry.path.name.encode()).hexdigest()[:8]


def _total(entries: "list[PackedFile]") -> str:
    from rich.filesize import decimal

    return decimal(sum(entry.size for entry in entries))
