"""Open the vision tower of a model that runs natively: from its own files, or from the projector beside a GGUF file."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from unspool import _native
from unspool.backends.images import Tile, Vision
from unspool.backends.native.backend import NativeBackend
from unspool.backends.native.encoders.gemma3 import Gemma3
from unspool.backends.native.encoders.idefics3 import Idefics3
from unspool.backends.native.encoders.qwen3_vl import Qwen3Vl
from unspool.backends.native.families.shared.config import Config, UnsupportedError
from unspool.backends.native.model import describe
from unspool.backends.native.packing import store
from unspool.backends.native.sources import Source
from unspool.backends.native.sources.adapted import changes_vision
from unspool.backends.native.sources.encoders import EncoderSafetensors
from unspool.backends.native.sources.projector import Projector, find_projector
from unspool.checkpoint import read_json
from unspool.checkpoint.tensors import Bytes
from unspool.errors import UnspoolError
from unspool.text.tokenizer import Tokenizer

_TOWERS: dict[str, type[Idefics3 | Gemma3 | Qwen3Vl]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    "gemma3": Gemma3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen3Vl),
}


class NativeVision(Vision):
    """It raises UnsupportedError for what only torch can run. `settings` replace the model's image processor's."""

    def __init__(self, backend: NativeBackend, tokenizer: Tokenizer, settings: Mapping[str, Any] | None) -> None:
        checkpoint, width, pool = backend.checkpoint, backend.embedding_size or 0, backend.pool
        if pool is None:
            raise UnspoolError("the engine was closed")
        backend.refuse_changed()
        if checkpoint.adapter is not None and changes_vision(checkpoint.adapter):
            raise UnsupportedError("its adapter changes the vision tower")
        if checkpoint.gguf:
            file = find_projector(checkpoint, width)
            config, own = file.config(), file.settings()
        else:
            config, folder = checkpoint.config, checkpoint.folder
            own = read_json(folder / "processor_config.json").get("image_processor", {})
            own = own or read_json(folder / "preprocessor_config.json")
        family = _TOWERS[Config(config).choice("model_type", _TOWERS)]
        if not (settings or own):
            raise UnsupportedError("it has no preprocessor_config.json")
        tower = self._tower = family(Config(config), Config(settings or own), width)
        source: Source = Projector(file, tower) if checkpoint.gguf else EncoderSafetensors(checkpoint.folder, config)

        marks = self._marks = {name: tokenizer.named.get(name, usual) for name, usual in tower.MARKS.items()}
        self.placeholder = marks[tower.PLACEHOLDER]
        # Gemma 3's GGUF files lack the token. Its embedding is replaced anyway, so any that no text holds will do.
        if tokenizer.markers.get(marks["image_token"], backend.vocab_size) >= backend.vocab_size:
            if tower.PLACEHOLDER == "image_token" or "<pad>" not in tokenizer.markers:
                raise UnsupportedError(f"its vocabulary lacks the token {marks['image_token']}")
            marks["image_token"] = "<pad>"
        self.token = tokenizer.markers[marks["image_token"]]
        self.two_way, self.has_axes = tower.two_way, tower.has_axes

        # A tower's speed is limited by arithmetic and not by memory, so narrower weights would only lose quality.
        precision = "exact" if backend.precision == "exact" else "int8"
        alone = replace(checkpoint, adapter=None)
        packed = store.packed_weights(alone, source, tower.encoder, precision, backend.threads, tower.sample)
        self._compiled = _native.Encoder(describe(tower.encoder), *packed, str(backend.instruction_set), pool)
        backend.towers.append(self._compiled)
        backend.weight_bytes += len(packed.data)

    def cut(self, image: Any) -> tuple[str, list[Bytes]]:
        return self._tower.cut(image, self._marks)

    def tile(self, pixels: Bytes, key: bytes) -> Tile:
        return Tile(key, self._tower.grid(pixels), partial(self._tower.encode, self._compiled, pixels))
