"""Saved workspaces and users' text files."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import unspool
from tests.workspace.backbone import VOCAB, Backbone, table
from tests.workspace.support import save_random
from unspool.workspace import attach, evaluate, storage
from unspool.workspace.text import read_text, read_windows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "workspace_v1"


def test_version_1_still_decodes_as_it_did():
    expected = json.loads((FIXTURE / "expected.json").read_text())
    with unspool.load(Backbone()) as plain, attach(plain, FIXTURE) as engine:
        result = engine.generate(expected["prompt"], max_tokens=len(expected["tokens"]), logprobs=0)
        adapter = evaluate(plain, expected["tokens"], FIXTURE, window=6).of_kind("adapter")[0]
    assert adapter.loss == pytest.approx(expected["adapter_loss"], abs=1e-4)
    assert result.tokens == expected["tokens"]
    assert [entry.actions for entry in result.trace] == expected["actions"]
    assert result.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)


def test_decoding_needs_no_torch():
    script = f"""
import sys, unspool, unspool.workspace
from tests.workspace.backbone import Backbone
engine = unspool.workspace.attach(unspool.load(Backbone()), {str(FIXTURE)!r})
assert any(entry.edits for entry in engine.generate([1], max_tokens=8).trace)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"salt": 2}, "hidden states differ"),
        ({"head_salt": 2}, "head differs"),
        ({"vocab_size": 30}, "30 tokens, not 24"),
    ],
)
def test_another_backbone_is_refused(settings, cause):
    with unspool.load(Backbone(**settings)) as other, pytest.raises(unspool.InputError, match=f"the toy.*{cause}"):
        attach(other, FIXTURE)


def test_int4_does_not_excuse_a_change_as_large_as_a_fine_tunes():
    tuned = Backbone()
    tuned.precision, tuned.embeddings = "int4", tuned.embeddings + table(VOCAB, 2) / 2
    with unspool.load(tuned) as other, pytest.raises(unspool.InputError, match=r"states differ by [456]\d%"):
        attach(other, FIXTURE)


@pytest.mark.parametrize(("precision", "passes", "refused"), [("exact", 0.01, 0.04), ("int8", 0.06, 0.12)])
def test_a_backbone_may_differ_only_as_far_as_its_rounding_explains(tmp_path, precision, passes, refused):
    def engine_of(change):
        backbone = Backbone()
        backbone.precision, backbone.embeddings = precision, backbone.embeddings + change * table(VOCAB, 2)
        return unspool.load(backbone)

    with engine_of(0) as plain, engine_of(passes) as rounded, engine_of(refused) as tuned:
        save_random(tmp_path, plain)
        attach(rounded, tmp_path).close()
        with pytest.raises(unspool.InputError, match=r"states differ by \d+%, and rounding explains at most"):
            attach(tuned, tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda header, tensors: header.update(version=2), "format version 2"),
        (lambda header, tensors: header.pop("shape"), "lacks 'shape'"),
        (lambda header, tensors: header["shape"].update(slots=9), "damaged.*not float32"),
        (lambda header, tensors: header["shape"].update(slots="4"), "damaged.*slots"),
        (lambda header, tensors: header["backbone"].update(tokens=[99]), "outside its vocabulary"),
        (lambda header, tensors: header.update(fixed_routes=[["mix"]]), "fixed route"),
        (lambda header, tensors: tensors.pop("mix_in.bias"), "lacks 'mix_in.bias'"),
        (lambda header, tensors: tensors["by_left"].fill(np.nan), "by_left is not finite"),
    ],
)
def test_a_damaged_workspace_is_refused(tmp_path, damage, cause):
    with safetensors.safe_open(FIXTURE / storage.FILE, "numpy") as file:
        ((key, header),) = file.metadata().items()
    header, tensors = json.loads(header), load_file(FIXTURE / storage.FILE)
    damage(header, tensors)
    save_file(tensors, tmp_path / storage.FILE, {key: json.dumps(header)})
    with pytest.raises(unspool.InputError, match=cause):
        storage.load(tmp_path)


def test_a_changed_bit_is_noticed(tmp_path):
    storage.save(tmp_path, storage.load(FIXTURE))
    storage.load(tmp_path)
    content = bytearray((tmp_path / storage.FILE).read_bytes())
    content[-4] ^= 1
    (tmp_path / storage.FILE).write_bytes(content)
    with pytest.raises(unspool.InputError, match="checksum"):
        storage.load(tmp_path)


def test_a_missing_cut_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(unspool.InputError, match="holds no workspace"):
        storage.load(tmp_path)
    (tmp_path / storage.FILE).write_bytes((FIXTURE / storage.FILE).read_bytes()[:-9])
    with pytest.raises(unspool.InputError, match="damaged"):
        storage.load(tmp_path)
    save_file({"weight": np.zeros(2)}, tmp_path / storage.FILE)
    with pytest.raises(unspool.InputError, match="not a workspace"):
        storage.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ordinary_text_files_read_alike(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("Café\n\nend\n", encoding, newline=newline)
    assert read_text(tmp_path / "text") == "Café\n\nend\n"


@pytest.mark.parametrize(
    ("content", "cause"), [("é\n".encode() + b"Caf\xe9\n", "--encoding"), ("abc".encode("utf-16-le"), "NUL")]
)
def test_what_is_not_text_is_refused(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(unspool.InputError, match=cause):
        read_text(tmp_path / "text")


def test_a_text_in_a_legacy_encoding_is_read_right_or_refused(tmp_path):
    (tmp_path / "text").write_text("Да\n", "cp1251")
    with pytest.raises(unspool.InputError, match="--encoding"):
        read_text(tmp_path / "text")
    assert read_text(tmp_path / "text", "cp1251") == "Да\n"


def test_windows_predict_each_token_once_and_fit_the_context():
    with unspool.load(Backbone(context_length=4)) as engine:
        assert read_windows(engine, range(20), 512, 11) == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [8, 9, 10]]


def test_each_window_starts_as_the_models_prompts_do(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "b": 2, "c": 3}))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    (tmp_path / "text").write_text("a b c a b c")
    with unspool.load(Backbone(), tokenizer=PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")) as engine:
        assert read_windows(engine, tmp_path / "text", 4, None) == [[0, 1, 2, 3, 1], [0, 2, 3]]
