"""From a model's name to its folder or its GGUF file, on this machine or on the Hub."""

import glob
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unspool.checkpoint.cache import CacheEntry
from unspool.checkpoint.gguf_file import PART, part_names
from unspool.errors import InputError, first_line

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
_IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model", "*/*.safetensors"]  # Named templates are wanted from there.
_HUB_NAME = re.compile(r"(?P<repository>[^/:]+/[^/:]+)(?::(?P<tag>[^:]+)|/(?P<file>.+\.gguf))", re.IGNORECASE)
_NOT_MODELS = re.compile(r"(^|[-_./])mmproj|(^|[./])imatrix[^/]*$|(^|/)\.", re.IGNORECASE)
_TRY_ONLINE = "if the download is incomplete, try again online"
_GENERIC_WORD = re.compile(r"|mmproj|model|gguf|b?fp?(16|32)|q\d|[0k]")
"""The words in a projector's name that do not say which model it is for."""


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object; a missing file is an empty one."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a checkpoint's weights; none if they are not safetensors."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.is_file():
        return []
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise InputError(f"{index} must have a weight_map from tensor names to file names")
    names = sorted(set(shards.values()))
    for name in names:
        if Path(name).anchor or ".." in Path(name).parts or not os.path.isfile(folder / name):
            raise InputError(f"{index} names {name!r}, which is not a file in {folder}")
    return [folder / name for name in names]


def module_folders(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each of a model's sentence-transformers modules."""
    path = folder / "modules.json"
    try:
        modules = [(each["type"].rpartition(".")[2], Path(each["path"])) for each in json.loads(path.read_bytes())]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} must list each module's type and path: {error}") from error
    if any(place.anchor or ".." in place.parts for _, place in modules):
        raise InputError(f"{path} names a module outside {folder}")
    return [(kind, folder / place) for kind, place in modules]


def locate(model: str | os.PathLike[str], revision: str | None, *, weights: bool) -> Path:
    """Return a model's folder or its GGUF file, downloading it if needed. Without `weights`, a tokenizer will do."""
    name = os.fspath(model)
    local = Path(name).expanduser()
    if os.path.isfile(local):
        return local
    if name and os.path.isdir(local):
        files = [] if _is_enough(local, weights) else _gguf_models(_listing(local))
        return local / _choose(name, files, None) if files else local
    if file := tagged_file(name):
        return file
    is_file = name.lower().endswith(".gguf") and (name.count("/") < 2 or os.path.isdir(local.parent))
    if is_file or name.startswith((".", "/", "~")) or not isinstance(model, str):
        raise InputError(f"unknown model {name!r}: there is no such folder or file")
    return _from_hub(name, revision, weights)


def projector_files(name: str, model: Path) -> list[Path]:
    """The `mmproj` files that may belong to a GGUF model, the best first. For a model from the Hub, one is fetched."""
    folders = [model.parent, model.parent.parent] if PART.search(model.name) else [model.parent]
    found = _projectors([str(path) for folder in folders for path in folder.glob("*mmproj*")], model)
    snapshot = next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)
    if found or snapshot is None or not snapshot.parent.parent.name.startswith("models--"):
        return list(map(Path, found))
    hub_id = snapshot.parent.parent.name.removeprefix("models--").replace("--", "/")
    repository = _Repository(name, hub_id, snapshot.name)
    return [repository.fetch([glob.escape(file)]) / file for file in _projectors(repository.listing(), model)[:1]]


def _projectors(files: list[str], model: Path) -> list[str]:
    """A folder may hold several models, so a projector that is named after another one is left out."""

    def words(file: str | Path) -> set[str]:
        return {word for word in re.split(r"[-_.]", Path(file).name.lower()) if not _GENERIC_WORD.fullmatch(word)}

    fitting = [file for file in files if re.search(r"mmproj[^/]*\.gguf$", file) and words(file) <= words(model)]
    return sorted(fitting, key=lambda file: (-len(words(file)), "16" not in Path(file).name[-8:], file))


def tagged_file(name: str) -> Path | None:
    """The GGUF file that a name like `folder:Q4_K_M` stands for."""
    parent, _, tag = name.rpartition(":")
    if parent and os.path.isdir(folder := Path(parent).expanduser()):
        return folder / _choose(parent, _gguf_models(_listing(folder)), tag)
    return None


def _is_enough(folder: Path, weights: bool) -> bool:
    """Whether a folder has what is needed without a GGUF file. Many have only a config.json beside theirs."""
    if weights:
        return has_any(folder, "*.safetensors", "pytorch_model*.bin", ADAPTER_CONFIG)
    return has_any(folder, "tokenizer*", "vocab.json", "*.model")


def has_any(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _listing(folder: Path) -> list[str]:
    """A folder's files, and the parts of split GGUF files, which large models keep in a folder for each type."""
    return [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*-of-*.gguf"))]


def _gguf_models(files: Iterable[str]) -> list[str]:
    """One file for each model: no later parts, vision projectors or importance matrices."""
    models = [file for file in files if file.lower().endswith(".gguf") and not _NOT_MODELS.search(file)]
    return sorted({part_names(file)[0] for file in models})


def _choose(source: str, files: list[str], tag: str | None) -> str:
    """A tag ends a file's name, or else is a whole word of it: Q4_K is not Q4_K_M, and F16 is not BF16."""
    if not files:
        raise InputError(f"{source!r} has no GGUF file; leave out ':{tag}'")
    chosen = files
    if tag is not None:
        stems = {file: PART.sub(".gguf", file)[: -len(".gguf")] for file in files}
        for pattern in (rf"(^|[-_./]){re.escape(tag)}$", rf"(^|[-./]){re.escape(tag)}[-./]"):
            if chosen := [file for file in files if re.search(pattern, stems[file], re.IGNORECASE)]:
                break
    if len(chosen) == 1:
        return chosen[0]
    problem = f"{'several GGUF files' if chosen else 'no GGUF file'}{f' for {tag!r}' if tag else ''}"
    choices = chosen or files
    raise InputError(f"{source!r} has {problem}; choose one, as in '{source}/{choices[0]}': {', '.join(choices)}")


@dataclass
class _Repository:
    name: str
    """The model as the caller named it, for messages."""
    id: str
    revision: str | None

    def listing(self) -> list[str]:
        """Its files, or those of them that are on this machine when the Hub cannot be asked."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self.id, revision=self.revision)
        except Exception as error:
            with suppress(InputError):
                return _listing(self.fetch([], local_files_only=True))
            raise self._refusal(error) from error

    def fetch(self, patterns: list[str], **settings: Any) -> Path:
        """Download the files that match, and return the snapshot's folder."""
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.id, revision=self.revision, allow_patterns=patterns, **settings))
        except Exception as error:
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> InputError:
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            return InputError(
                f"{self.id!r} is gated: accept its licence on its page of the Hub, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        reason = first_line(error)
        return InputError(f"unknown model {self.name!r}: not a folder or file, and the Hub did not give it ({reason})")


def _from_hub(name: str, revision: str | None, weights: bool) -> Path:
    """A finished download gets a cache entry, so that later starts need neither the network nor the slow Hub client.

    Naming a revision asks the Hub again.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    entry = CacheEntry(f"{name} with weights" if weights else name, Path(HF_HUB_CACHE))
    if revision is None and (path := _cached_snapshot(entry)):
        return path
    if match := _HUB_NAME.fullmatch(name):
        snapshot, file = _download_gguf(_Repository(name, match["repository"], revision), match["tag"], match["file"])
    else:
        snapshot, file = _download(_Repository(name, name, revision), weights)
    if revision in (None, "main") and (file or has_any(snapshot, "tokenizer*", ADAPTER_WEIGHTS)):
        entry.write(json.dumps([str(snapshot), file, part_names(file) if file else os.listdir(snapshot)]))
    return snapshot / file


def _cached_snapshot(entry: CacheEntry) -> Path | None:
    """The entry's snapshot, if it is whole and still the one that the Hub client would use offline."""
    try:
        folder, file, needed = json.loads(entry.read() or "")
        snapshot = Path(folder)
        is_current = (snapshot.parent.parent / "refs" / "main").read_text().strip() == snapshot.name
    except (OSError, ValueError):
        return None
    return snapshot / file if is_current and all((snapshot / name).exists() for name in needed) else None


def _download(repository: _Repository, weights: bool) -> tuple[Path, str]:
    """The snapshot, and the GGUF file in it if the repository has nothing else."""
    patterns = [*_SMALL_FILES, "model*.safetensors", ADAPTER_WEIGHTS] if weights else [*_SMALL_FILES]
    folder = repository.fetch(patterns, ignore_patterns=_IN_SUBFOLDERS)
    if weights and not any(folder.glob("model*.safetensors")):
        folder = repository.fetch(["*.safetensors", "pytorch_model*.bin"], ignore_patterns="*/*")
    if weights and (modules := [place.name for _, place in module_folders(folder) if place != folder]):
        files = [f"{glob.escape(module)}/{file}" for module in modules for file in ("config.json", "model.safetensors")]
        folder = repository.fetch(files)
    if missing := _missing_shards(folder) if weights else []:
        folder = repository.fetch([glob.escape(shard) for shard in missing])
        missing = _missing_shards(folder)
    if not missing and (_is_enough(folder, weights) or (weights and weight_files(folder))):
        return folder, ""
    if files := _gguf_models(repository.listing()):
        return _download_gguf(repository, None, _choose(repository.id, files, None))
    if missing:
        raise InputError(
            f"the index of {repository.id!r} names {missing[0]}, which is not in {folder}: "
            "the repository lacks it, or the download is incomplete and the Hub cannot be reached"
        )
    # Offline, the client returns whatever part of the model another program has left in its cache.
    if weights:
        raise InputError(f"{repository.id!r} has no weights in {folder}; {_TRY_ONLINE}")
    return folder, ""


def _download_gguf(repository: _Repository, tag: str | None, file: str | None) -> tuple[Path, str]:
    parts = part_names(file or _choose(repository.id, _gguf_models(repository.listing()), tag))
    folder = repository.fetch([glob.escape(part) for part in parts])
    if missing := [part for part in parts if not (folder / part).is_file()]:
        others = [other for other in _gguf_models(repository.listing()) if other != parts[0]]
        advice = f"it has {', '.join(others)}" if others else _TRY_ONLINE
        raise InputError(f"{repository.id!r} has no file {missing[0]}; {advice}")
    return folder, parts[0]


def _missing_shards(folder: Path) -> list[str]:
    """The files that the index names, whatever they are called. A single file of weights comes before any index."""
    if (folder / "model.safetensors").exists():
        return []
    index = read_json(folder / "model.safetensors.index.json") or read_json(folder / "pytorch_model.bin.index.json")
    shards = index.get("weight_map")
    names = set(map(str, shards.values())) if isinstance(shards, dict) else set()
    return sorted(shard for shard in names if not (folder / shard).exists())
