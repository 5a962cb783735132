"""Names on the Hub, against a stand-in for its client that keeps the same folders."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError
from safetensors.numpy import save

import unspool
from tests.backends.native.checkpoints import all_logits, load, random_tensors, write
from tests.backends.native.configs import LLAMA
from tests.checkpoint.test_gguf import written
from tests.support.gguf_files import tiny_model
from unspool import InputError
from unspool.checkpoint import locate
from unspool.checkpoint.locations import projector_files


class Hub:
    """It has one repository."""

    def __init__(self):
        self.files, self.commit, self.calls, self.error = {}, "a" * 40, 0, None

    def list_repo_files(self, repository, revision=None):
        self.calls += 1
        if self.error:
            raise self.error
        return list(self.files)

    def snapshot_download(self, repository, allow_patterns, ignore_patterns=(), local_files_only=False, revision=None):
        root = Path(constants.HF_HUB_CACHE) / "models--owner--repo"
        snapshot = root / "snapshots" / self.commit
        if local_files_only and snapshot.exists():
            return snapshot
        ignored = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns
        files = {root / "refs" / "main": self.commit.encode()}
        for name in self.list_repo_files(repository):
            if any(fnmatch(name, p) for p in allow_patterns) and not any(fnmatch(name, p) for p in ignored):
                files[snapshot / name] = self.files[name]
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        snapshot.mkdir(parents=True, exist_ok=True)
        return snapshot


@pytest.fixture
def client(tmp_path, monkeypatch):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.snapshot_download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", hub.list_repo_files)
    return hub


def test_one_gguf_file_of_a_repository(tmp_path, client):
    path = tiny_model(tmp_path / "m.gguf")
    tiny_model(tmp_path / "m-Q8_0.gguf", split_max_tensors=5)
    client.files = {"m-Q4_K_M.gguf": path.read_bytes(), "mmproj-m-Q8_0.gguf": b"", "config.json": b"{}"}
    expected = written(path)
    assert written("owner/repo") == expected
    client.files |= {f"Q8_0/{part.name}": part.read_bytes() for part in tmp_path.glob("m-Q8_0-*")}
    client.files["m-BF16.gguf"] = b""
    for name in ("owner/repo:Q4_K_M", "owner/repo:q8_0", "owner/repo/m-Q4_K_M.gguf"):
        assert written(name) == expected
    assert not list(tmp_path.glob("hub/**/*BF16*")) and not list(tmp_path.glob("hub/**/mmproj*"))

    for name, message in [
        ("owner/repo", "several GGUF files.*m-BF16.gguf, m-Q4_K_M.gguf"),
        ("owner/repo:F16", "no GGUF file for 'F16'.*m-BF16.gguf"),
        ("owner/repo/x.gguf", "has no file x.gguf; it has .*m-Q4_K_M.gguf"),
    ]:
        client.commit = "b" * 40
        with pytest.raises(InputError, match=message):
            unspool.load(name, revision="main")


def test_a_downloaded_file_needs_no_network(tmp_path, client):
    client.files = {"m-Q4_K_M.gguf": tiny_model(tmp_path / "m.gguf").read_bytes()}
    expected, calls = written("owner/repo:Q4_K_M"), client.calls
    assert written("owner/repo:Q4_K_M") == expected and client.calls == calls


def test_a_remembered_snapshot_follows_the_clients_cache(tmp_path, client, monkeypatch):
    client.files = {"tokenizer.json": b"{}", "additional_chat_templates/tool_use.jinja": b"", "onnx/config.json": b""}
    first = locate("owner/repo", None, weights=False)
    assert {path.name for path in first.iterdir()} == {"tokenizer.json", "additional_chat_templates"}
    client.commit = "b" * 40
    assert locate("owner/repo", None, weights=False) == first

    client.snapshot_download("owner/repo", ["*"])  # As another program would.
    assert locate("owner/repo", None, weights=False).name == client.commit
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert locate("owner/repo", None, weights=False).is_relative_to(tmp_path / "elsewhere")


@pytest.mark.parametrize("name", ["owner/repo", "owner/repo:Q8_0", "owner/repo/x.gguf"])
def test_a_gated_repository_says_how_to_get_in(client, name):
    client.error = GatedRepoError("403 Client Error", response=MagicMock())
    with pytest.raises(InputError, match=r"gated: accept its licence.*log in"):
        unspool.load(name)


@pytest.mark.parametrize("name", ["mtp.safetensors", "extra/part[1].safetensors"])
def test_every_file_that_the_index_names_is_fetched(tmp_path, client, name):
    tensors = random_tensors(LLAMA)
    apart = {"model.norm.weight": tensors.pop("model.norm.weight")}
    places = dict.fromkeys(tensors, "model-00001-of-00001.safetensors") | dict.fromkeys(apart, name)
    client.files = {
        "config.json": json.dumps(LLAMA).encode(),
        "model.safetensors.index.json": json.dumps({"weight_map": places}).encode(),
        "model-00001-of-00001.safetensors": save(tensors),
        "consolidated.safetensors": b"",
    }
    with pytest.raises(InputError, match=f"names {re.escape(name)}, .* the repository lacks it"):
        unspool.load("owner/repo")
    client.files[name] = save(apart)
    assert np.array_equal(all_logits(load("owner/repo"), [1, 2]), all_logits(load(write(tmp_path / "model")), [1, 2]))
    assert not list(tmp_path.glob("hub/**/consolidated*"))


def test_one_projector_is_fetched_on_demand(tmp_path, client):
    client.files = {"m-Q4_K_M.gguf": b"", "mmproj-F32.gguf": b"", "mmproj-F16.gguf": b"", "mmproj-other-F16.gguf": b""}
    model = locate("owner/repo", None, weights=True)
    assert projector_files("owner/repo", model) == [model.with_name("mmproj-F16.gguf")]
    client.error = ConnectionError()
    assert projector_files("owner/repo", model) == list(model.parent.glob("mmproj*"))


def test_the_folders_of_sentence_transformers_modules_are_fetched(client):
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    client.files = dict.fromkeys(
        ["config.json", "model.safetensors", "1_Pooling/config.json", "onnx/config.json"], b"{}"
    )
    client.files["modules.json"] = json.dumps(modules).encode()
    assert [path.parent.name for path in locate("owner/repo", None, weights=True).glob("*/*")] == ["1_Pooling"]
