"""Compare this machine's accelerator with its CPU (`make test-device`). Without one, the CPU runs in bfloat16."""

import json
import logging

import numpy as np
import pytest
import tiny
import torch

import embedfit
from embedfit import Encoder
from embedfit.encoding.torch.fast_paths import verify_fast_path

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICE_OPTIONS = {"device": str(ACCELERATOR)} if ACCELERATOR else {"device": "cpu", "precision": "bfloat16"}
FLOAT32_OPTIONS = {**DEVICE_OPTIONS, "precision": "float32"}
TEXTS = [*tiny.TEXTS, *(tiny.text(size % 40, size) for size in range(200))]


@pytest.fixture(autouse=True)
def assert_no_fast_path_mismatch(caplog):
    yield
    warnings = [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
    assert not [record for record in warnings if record.funcName == verify_fast_path.__name__]


def read_losses(run):
    return [json.loads(line)["loss"] for line in (run / "history.jsonl").read_text().splitlines()]


def test_accelerator_is_the_default_device():
    if ACCELERATOR is None:
        pytest.skip("torch finds no accelerator, so the tests in this file use only the CPU")
    assert Encoder(tiny.MINILM).backend.model.device.type == ACCELERATOR.type


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert", "mistral", "MiniLM"])
def test_batched_and_single_embeddings_match_the_cpu(models, model_type):
    model = tiny.MINILM if model_type == "MiniLM" else models(model_type)
    texts = TEXTS[:20] if model_type == "MiniLM" else TEXTS
    expected = Encoder(model, device="cpu").encode(texts)
    for options, min_cosine in ((FLOAT32_OPTIONS, 0.99999), (DEVICE_OPTIONS, 0.995)):
        encoder = Encoder(model, **options)
        assert (encoder.encode(texts) * expected).sum(1).min() > min_cosine
        assert (np.array([encoder.encode(text) for text in texts[:12]]) * expected[:12]).sum(1).min() > min_cosine


@pytest.mark.parametrize(
    "options", [{"method": "full"}, {"method": "lora"}, {"method": "affine"}, {"memory_tokens": 100}], ids=str
)
def test_resumed_fit_matches_the_cpu(bert, task, tmp_path, options):
    options = {"model": bert, "lr": 3e-3, "epochs": 3, "batch_size": 16, "negatives": 0, **options}
    embedfit.fit(task, tmp_path / "cpu", device="cpu", **options)
    embedfit.fit(task, tmp_path / "device", stop_after_epoch=1, **DEVICE_OPTIONS, **options)
    embedfit.fit(task, tmp_path / "device", **DEVICE_OPTIONS, **options)
    np.testing.assert_allclose(read_losses(tmp_path / "device"), read_losses(tmp_path / "cpu"), atol=0.15)
    assert embedfit.verify(tmp_path / "device", rerun=True, device=DEVICE_OPTIONS["device"]).differences == []


def test_conversion_with_dropout_matches_the_cpu(models, tmp_path):
    size_options = {"mntp_steps": 3, "simcse_steps": 3, "mntp_batch_size": 8, "simcse_batch_size": 8, "mntp_tokens": 32}
    learning_rates = {"mntp_lr": 1e-3, "simcse_lr": 1e-3}
    for name, device in (("cpu", {"device": "cpu"}), ("device", DEVICE_OPTIONS)):
        embedfit.convert(models("llama"), TEXTS, tmp_path / name, **size_options, **learning_rates, **device)
    np.testing.assert_allclose(read_losses(tmp_path / "device")[:3], read_losses(tmp_path / "cpu")[:3], atol=0.1)
    assert np.isfinite(read_losses(tmp_path / "device")).all()
