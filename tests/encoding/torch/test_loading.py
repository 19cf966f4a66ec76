"""Loading rejects incomplete checkpoints, pickles and remote code."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from embedfit import Encoder, InputError

TEXTS = tiny.TEXTS[2:6]


@pytest.fixture
def model_directory(bert, tmp_path):
    return Path(shutil.copytree(bert, tmp_path / "model"))


def test_missing_weights_are_rejected_except_for_the_pooler(model_directory):
    path = model_directory / "model.safetensors"
    state_dict = load_file(path)
    save_file({key: tensor for key, tensor in state_dict.items() if "pooler" not in key}, path)
    assert Encoder(model_directory).dimension == 32
    save_file({key: tensor for key, tensor in state_dict.items() if "layer.1.output" not in key}, path)
    with pytest.raises(InputError, match="lacks 4 weights"):
        Encoder(model_directory)


def test_pickled_weights_are_rejected(model_directory):
    torch.save(load_file(model_directory / "model.safetensors"), model_directory / "pytorch_model.bin")
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="never loads pickles"):
        Encoder(model_directory)


def test_suggested_conversion_of_pickled_weights_keeps_pooling_and_dense_layers(models, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    monkeypatch.chdir(tmp_path)
    original = models("bert", pooling="cls", dense=True)
    for path in Path(shutil.copytree(original, "pickled")).rglob("model.safetensors"):
        torch.save(load_file(path), path.with_name("pytorch_model.bin"))
        path.unlink()
    with pytest.raises(InputError) as error:
        Encoder("pickled")
    suggested_code = str(error.value).rpartition(": ")[2]
    exec(suggested_code, {"SentenceTransformer": SentenceTransformer})
    assert_allclose(Encoder("converted").encode(TEXTS), Encoder(original).encode(TEXTS), atol=1e-6)


@pytest.mark.parametrize("plain_usage", [False, True])
def test_remote_code_is_not_run(model_directory, plain_usage):
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    tiny.edit_json(model_directory / "config.json", model_type="custom", auto_map=auto_map)
    marker_path = model_directory / "executed"
    (model_directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    with pytest.raises(InputError):
        Encoder(model_directory, plain_usage=plain_usage)
    assert not marker_path.exists()


def test_hub_kernels_are_disabled(bert, monkeypatch):
    requested_values = []
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "set_use_kernels",
        lambda _model, use_kernels, *_args, **_kwargs: requested_values.append(use_kernels),
    )
    Encoder(bert).backend.model.train()
    assert requested_values == [False]
