"""One server for models of several kinds: native, from a GGUF file, and on torch."""

import transformers

import unspool
from tests.backends.native import encoders
from tests.checkpoint.test_projectors import write_model
from tests.server.test_lifetime import metrics
from tests.server.test_several_models import ASK, complete, statuses


def test_a_gguf_file_and_a_model_on_torch_are_served_and_make_room(serve_several, tmp_path, monkeypatch):
    monkeypatch.setitem(encoders.KINDS, "opt", ({"ffn_dim": 100}, "$A", "$A $B"))
    encoders.save(tmp_path / "opt", "opt", transformers.AutoModelForCausalLM, eos_token_id=None)
    paths = {"gguf": write_model(tmp_path / "tiny.gguf", "<image>"), "torch": tmp_path / "opt"}
    flags = [word for name, path in paths.items() for word in ("--model", path, "--name", name)]
    on_torch = (paths["torch"] / "model.safetensors").stat().st_size
    server = serve_several("embed", *flags, "--cache-bytes", 10**6, "--max-memory-bytes", 10**6 + on_torch + 1000)
    alone = {}
    for name, path in paths.items():
        with unspool.load(path) as engine:
            assert engine.backend.name == {"gguf": "native"}.get(name, name)
            alone[name] = engine.generate(ASK["prompt"], max_tokens=8, temperature=0).text
    assert all(alone.values())

    for name in ("torch", "gguf", "torch"):
        assert complete(server, name) == alone[name]
        assert [each for each, status in statuses(server).items() if status == "loaded"] == [name]
    assert metrics(server)["unspool_weight_bytes", "torch"] == on_torch
    assert server.post("/v1/embeddings", {"input": "a"})[1]["model"] == "embed"
    assert server.post("/v1/embeddings", {"input": "a", "model": "gguf"})[0] == 400
