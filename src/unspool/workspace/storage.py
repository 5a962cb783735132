"""The saved workspace: one versioned safetensors file that names its backbone."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save as serialise

from unspool.errors import InputError
from unspool.files import write_whole
from unspool.workspace.backbone import Identity, head_sample_size
from unspool.workspace.bank import Floats
from unspool.workspace.config import ACTIONS, WorkspaceConfig

FILE = "workspace.safetensors"
VERSION = 1
_KEY = "unspool.workspace"
_PROBES = ("hidden", "logits")


@dataclass(frozen=True)
class Saved:
    config: WorkspaceConfig
    backbone: Identity
    weights: Mapping[str, Floats]
    adapter: Mapping[str, Floats]
    """The baseline for evaluation; empty if none was trained."""
    fixed_routes: list[list[int]]
    """For each budget from 1, the best actions to give every token: evaluation's other baseline."""
    training: Mapping[str, Any]
    """The settings, and digests of the text and of its opening."""


def save(folder: Path, saved: Saved) -> None:
    backbone = {name: value for name, value in vars(saved.backbone).items() if name not in _PROBES}
    header = {"version": VERSION, "shape": asdict(saved.config), "backbone": backbone, "training": saved.training}
    header["fixed_routes"] = [[ACTIONS[action] for action in route] for route in saved.fixed_routes]
    tensors = {**saved.weights, **{f"backbone.{name}": getattr(saved.backbone, name) for name in _PROBES}}
    tensors |= {f"adapter.{name}": value for name, value in saved.adapter.items()}
    tensors = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()}
    header["checksum"] = _checksum(tensors)
    write_whole(folder / FILE, serialise(tensors, {_KEY: json.dumps(header)}))


def _checksum(tensors: Mapping[str, Floats]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def load(folder: str | os.PathLike[str]) -> Saved:
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / FILE
    if not path.is_file():
        raise InputError(
            f"{os.fspath(folder)!r} holds no {FILE}: make it, or finish it, with `unspool workspace train`"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "null"))
            if header is not None and header["version"] == VERSION:
                return _assemble(header, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from error
    except (safetensors.SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}") from error
    if header is None:
        raise InputError(f"{path} is not a workspace")
    raise InputError(f"{path} has format version {header['version']!r}, and this unspool reads {VERSION}")


def _assemble(header: dict[str, Any], tensors: dict[str, Floats]) -> Saved:
    config = WorkspaceConfig(**header["shape"])
    backbone = Identity(**header["backbone"], hidden=tensors["backbone.hidden"], logits=tensors["backbone.logits"])
    if not backbone.tokens or not all(type(id_) is int and 0 <= id_ < backbone.vocab_size for id_ in backbone.tokens):
        raise ValueError("the backbone's probe holds tokens outside its vocabulary")
    sizes = config.weights() | {
        "backbone.hidden": (len(backbone.tokens), config.hidden),
        "backbone.logits": head_sample_size(backbone.vocab_size, len(backbone.tokens)),
    }
    adapter = config.adapter_weights() if any(name.startswith("adapter.") for name in tensors) else {}
    for name, size in (sizes | {f"adapter.{name}": size for name, size in adapter.items()}).items():
        if tensors[name].shape != size or tensors[name].dtype != np.float32:
            raise ValueError(f"{name} is {tensors[name].dtype} {tensors[name].shape}, not float32 {size}")
        if not np.isfinite(tensors[name]).all():
            raise ValueError(f"{name} is not finite")
    if "checksum" in header and header["checksum"] != _checksum(tensors):
        raise ValueError("its weights do not match their checksum")
    routes = [[ACTIONS.index(name) for name in route] for route in header["fixed_routes"]]
    if [len(route) for route in routes] != list(range(1, config.r_max + 1)):
        raise ValueError("it needs one fixed route for each budget")
    return Saved(
        config,
        backbone,
        {name: tensors[name] for name in config.weights()},
        {name: tensors[f"adapter.{name}"] for name in adapter},
        routes,
        dict(header["training"]),
    )
