"""Downloads from a mock hub on loopback."""

import shutil

import pytest
from huggingface_hub import constants
from mock_hub import read_files, serve_files

from embedfit import InputError, ResourceError
from embedfit.models.hub import download_model


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    with serve_files(read_files(models("bert", pooling="cls", dense=True)) | {"data_config.json": b"{}"}) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server


@pytest.mark.parametrize(
    "file_name",
    [
        "2_Dense/model.safetensors",
        "model.safetensors",
        "config_sentence_transformers.json",
        "modules.json",
        "tokenizer.json",
    ],
)
def test_interrupted_download_fails_until_it_resumes(hub, file_name):
    hub.failing_file = file_name
    for _ in range(2):
        with pytest.raises(ResourceError, match="resume"):
            download_model("owner/model", None)
    hub.failing_file = None
    assert read_files(download_model("owner/model", None)) == hub.files


def test_missing_dense_weights_are_downloaded_without_a_cached_file_list(hub):
    snapshot = download_model("owner/model", None)
    shutil.rmtree(snapshot.parents[1] / "trees")
    (snapshot / "2_Dense/model.safetensors").unlink()
    assert read_files(download_model("owner/model", None)) == hub.files


def test_snapshot_that_lacks_only_unread_files_loads_without_a_request(hub):
    snapshot = download_model("owner/model", None)
    (snapshot / "data_config.json").unlink()
    hub.request_count = 0
    assert download_model("owner/model", None) == snapshot
    assert hub.request_count == 0


def test_invalid_model_name_is_an_input_error(hub):
    with pytest.raises(InputError, match="owner/two words"):
        download_model("owner/two words", None)
    assert hub.request_count == 0
