import pytest


@pytest.fixture(autouse=True)
def cache(request, tmp_path, monkeypatch):
    """Tiny checkpoints pack into a folder of their own; the real models keep the shared one."""
    if "real" not in request.node.name:
        monkeypatch.setenv("UNSPOOL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packed"
