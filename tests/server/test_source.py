"""Reloading an index, the choice of device, and server failures."""

import shutil
import time
from types import SimpleNamespace

import pytest
import tiny
import torch

import embedfit
from embedfit.config.options import ServeOptions
from embedfit.encoding import quick_start
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.indexes.index import Index
from embedfit.server.source import ServedSource

QUERY = tiny.text(6, 77)


class DatabaseUnavailableError(embedfit.EmbedfitError, OSError):
    pass


@pytest.fixture
def index_path(bert, tmp_path):
    embedfit.index({"old": tiny.text(6, 1)}, tmp_path / "index", model=bert)
    return tmp_path / "index"


def search_top_id(server):
    return server.client.post("/search", json={"query": QUERY}).json()["results"][0]["id"]


def create_failing_function(error):
    def raise_error(*args):
        raise error

    return raise_error


@pytest.mark.parametrize("error", [DatabaseUnavailableError("connection refused"), MemoryError()])
def test_failed_reload_is_retried(start_server, index_path, monkeypatch, error):
    monkeypatch.setattr("embedfit.server.source.INITIAL_RETRY_DELAY_SECONDS", 0.05)
    server = start_server(index_path)
    embedfit.index({"new": QUERY}, index_path, add=True)
    with monkeypatch.context() as outage:
        outage.setattr(Index, "reopen", create_failing_function(error))
        assert search_top_id(server) == "old"
    time.sleep(0.06)
    assert search_top_id(server) == "new"


def test_retry_is_delayed_but_new_version_loads_at_once(start_server, index_path, monkeypatch):
    monkeypatch.setattr("embedfit.server.source.INITIAL_RETRY_DELAY_SECONDS", 10)
    server = start_server(index_path)
    embedfit.index({"new": QUERY}, index_path, add=True)
    with monkeypatch.context() as outage:
        outage.setattr(Index, "reopen", create_failing_function(OSError()))
        assert search_top_id(server) == "old"
    assert search_top_id(server) == "old"
    embedfit.index({"newer": tiny.text(6, 2)}, index_path, add=True)
    assert search_top_id(server) == "new"


@pytest.mark.parametrize(
    ("owner", "method", "error", "expected_status", "expected_log"),
    [
        (TorchBackend, "_pool_batches", torch.OutOfMemoryError(), 500, "out of memory"),
        (Index, "search_encoded", MemoryError(QUERY), 500, "MemoryError"),
        (Index, "search_encoded", DatabaseUnavailableError("connection refused"), 503, "connection refused"),
    ],
)
def test_server_failure_is_logged_5xx(
    start_server, index_path, monkeypatch, caplog, owner, method, error, expected_status, expected_log
):
    server = start_server(index_path)
    with monkeypatch.context() as failure:
        failure.setattr(owner, method, create_failing_function(error))
        failure.setattr(TorchBackend, "_reduce_batch_tokens", lambda _: False)
        response = server.client.post("/search", json={"query": QUERY})
    assert (response.status_code, response.json()["error"]["type"]) == (expected_status, "server_error")
    assert expected_log in caplog.text
    assert QUERY not in caplog.text
    assert search_top_id(server) == "old"


@pytest.mark.parametrize(
    ("accelerator", "device", "expect_onnx_copy"), [("cuda", None, False), ("cuda", "cpu", True), (None, None, True)]
)
def test_server_prefers_accelerator_to_onnx_copy(
    bert, index_path, tmp_path, monkeypatch, accelerator, device, expect_onnx_copy
):
    encoder = embedfit.Encoder(bert)
    copy_path = shutil.copytree(bert, tmp_path / "copy")  # stands in for the export, which is slow to write
    (copy_path / quick_start.SETTINGS_FILE).touch()
    loaded_models = []
    monkeypatch.setattr(quick_start, "_get_export_path", lambda *_: copy_path)
    monkeypatch.setattr(
        quick_start, "open_model", lambda _: encoder.backend.model_files.replace_config(transformer=copy_path)
    )
    monkeypatch.setattr(quick_start, "sys", SimpleNamespace(modules={}))  # as if torch were not imported yet
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator and torch.device(accelerator))
    monkeypatch.setattr(Encoder, "from_model_files", lambda model, settings: loaded_models.append(model) or encoder)

    ServedSource(ServeOptions(index_path, device=device))
    Index(index_path)
    assert [model.config.transformer == copy_path for model in loaded_models] == [expect_onnx_copy, True]
