"""The cached ONNX export, with which a search starts without torch."""

import json

import pytest
import tiny
from tiny import TEXTS

import embedfit


def test_indexing_caches_an_export_that_search_loads_without_torch(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("EMBEDFIT_CACHE_GB", "1")
    embedfit.index(TEXTS[2:], tmp_path / "index", model=fitted, fuse=True)
    code = "import sys; sys.modules['torch'] = None; import embedfit.__main__"
    process = tiny.run_python(code, "search", tmp_path / "index", TEXTS[3], "--json")
    assert process.returncode == 0, process.stderr
    actual = [(hit["id"], hit["score"]) for hit in json.loads(process.stdout)]
    expected_hits = embedfit.search(tmp_path / "index", TEXTS[3])
    assert expected_hits
    assert actual == [(hit.id, pytest.approx(hit.score, abs=1e-3)) for hit in expected_hits]
