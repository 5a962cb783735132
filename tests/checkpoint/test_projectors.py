"""A GGUF model sees pictures through the `mmproj` file beside it."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_allclose

import unspool
from tests.backends.native.towers import CONFIGS, picture, save, turn
from tests.checkpoint.test_gguf import LAYOUTS
from tests.support.gguf_files import llama, seeded_tensors, vocabulary, write_gguf
from unspool.backends.native.families import read_gguf, read_model
from unspool.backends.native.vision import NativeVision
from unspool.checkpoint.gguf_file import GgufFile
from unspool.checkpoint.locations import projector_files

MARKS = ["<image>", "<pad>", "<start_of_image>", "<end_of_image>", "<|image_pad|>", "<fake_token_around_image>"]
TEMPLATE = "{% for part in messages[0].content %}{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}?"
FAMILIES = {
    "idefics3": ("<image>", {"clip.projector_type": "idefics3", "clip.vision.preproc_image_size": 16}),
    "gemma3": ("<start_of_image>", {"clip.projector_type": "gemma3", "clip.vision.projector.scale_factor": 2}),
    "qwen3_vl": (
        "<|image_pad|>",
        {
            "clip.projector_type": "qwen3vl_merger",
            "clip.vision.image_size": 10,
            "clip.vision.block_count": 3,
            "clip.vision.is_deepstack_layers": [False, True, True],
            "clip.vision.image_min_pixels": 16,
            "clip.vision.image_max_pixels": 200,
        },
    ),
}


def write_model(path, mark):
    """A Llama as wide as the towers' outputs."""
    words = vocabulary(longest=2)
    words["tokenizer.ggml.tokens"] += MARKS
    words["tokenizer.ggml.token_type"] += [3] * len(MARKS)
    words["tokenizer.chat_template"] = TEMPLATE.replace("MARK", mark)
    metadata, tensors = llama(CONFIGS["idefics3"]["text_config"] | {"vocab_size": len(words["tokenizer.ggml.tokens"])})
    return write_gguf(path, metadata | words, tensors)


def write_projector(path, kind, model, processor, swapped=False, **changes):
    """The names come from the `gguf` package's table, with the exceptions that llama.cpp's converter makes."""
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4), {}
    for name, values in model.state_dict().items():
        name, values = name.removeprefix("model.").replace("_weight", ".weight"), values.numpy()
        parts = name.split(".")
        if "deepstack" in name:
            tensors[f"v.deepstack.{int(parts[2]) + 1}.{parts[3].removeprefix('linear_')}.{parts[4]}"] = values
        elif "merger" in name:
            tensors[{"norm": "v.post_ln.", "linear_fc1": "mm.0.", "linear_fc2": "mm.2."}[parts[2]] + parts[3]] = values
        elif values.ndim == 5:
            tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = np.moveaxis(values, 2, 0).copy()
        elif parts[0] not in ("text_model", "language_model", "lm_head") and ".head." not in name:
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
            (stored,) = {table.get_name(prefix + name, (".weight", ".bias")) for prefix in ("", "model.")} - {None}
            if swapped:
                stored = stored.replace("_up", "_down") if "_up" in stored else stored.replace("_down", "_up")
            tensors[stored] = values + np.float32("soft_emb_norm" in name)
    vision = {"image_size": 8, "patch_size": 2, "embedding_length": 40, "feed_forward_length": 70, "block_count": 2}
    vision |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6, "projection_dim": 72}
    vision |= {key: list(getattr(processor.image_processor, key)) for key in ("image_mean", "image_std")}
    metadata = {f"clip.vision.{key}": value for key, value in (vision | changes).items()}
    write_gguf(path, {"general.architecture": "clip", "clip.use_gelu": True} | metadata | FAMILIES[kind][1], tensors)


def features(engine):
    vision = NativeVision(engine.backend, engine.tokenizer, None)
    tiles = [vision.tile(pixels, b"") for pixels in vision.cut(picture(31, 20))[1]]
    for tile in tiles:
        while tile.features is None:
            tile.work()
    return np.concatenate([tile.features for tile in tiles])


@pytest.mark.parametrize(("kind", "swapped"), [*((kind, False) for kind in FAMILIES), ("gemma3", True)])
def test_a_projector_equals_the_checkpoint_that_it_was_made_from(tmp_path, kind, swapped):
    write_projector(tmp_path / "mmproj-F16.gguf", kind, *save(tmp_path / "original", kind), swapped)
    with unspool.load(tmp_path / "original", precision="exact") as engine:
        expected = features(engine)
    with unspool.load(write_model(tmp_path / "tiny.gguf", FAMILIES[kind][0]), precision="exact") as engine:
        assert_allclose(features(engine), expected, atol=1e-4)
        if kind != "qwen3_vl":  # Llama has no M-RoPE.
            first, second = engine.logits([[turn(picture(9, 9, seed))] for seed in (0, 1)])
            assert np.abs(first - second).max() > 0.01


def test_a_missing_or_foreign_projector_is_named(tmp_path):
    with unspool.load(write_model(tmp_path / "tiny.gguf", "<image>"), precision="exact") as engine:
        with pytest.raises(unspool.InputError, match="there is no mmproj file"):
            engine.generate([turn(picture(9, 9))])
        write_projector(
            tmp_path / "mmproj.gguf", "idefics3", *save(tmp_path / "original", "idefics3"), projection_dim=9
        )
        with pytest.raises(unspool.InputError, match=r"mmproj\.gguf is for a model of another width"):
            engine.generate([turn(picture(9, 9))])


def test_a_projector_that_is_named_after_another_model_is_left_out(tmp_path):
    names = ["mmproj-Cat-2B-f16.gguf", "Cat-2B.mmproj-Q8_0.gguf", "mmproj-model-BF16.gguf", "mmproj-Cat-4B-f16.gguf"]
    for name in names:
        (tmp_path / name).touch()
    assert [path.name for path in projector_files("cat", tmp_path / "Cat-2B-Q4_K_M.gguf")] == names[:3]


def test_a_file_gives_the_sections_of_its_rotary_embedding(tmp_path):
    layouts = [
        layout for layout in LAYOUTS.values() if layout["metadata"]["general.architecture"] in ("qwen3vl", "qwen35")
    ]
    assert layouts
    for layout in layouts:
        key = layout["metadata"]["general.architecture"] + ".rope.dimension_sections"
        path = write_gguf(tmp_path / "model.gguf", layout["metadata"] | {key: [3, 2, 1, 0]}, seeded_tensors(layout))
        assert read_model(read_gguf(GgufFile(path))[0]).mrope_section == (3, 2, 1)
