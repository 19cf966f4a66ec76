"""Worker threads, and the choice of precision on simulated GPUs."""

import pytest
import tiny
import torch
import transformers
from numpy.testing import assert_allclose

from embedfit import Encoder, InputError
from embedfit.encoding.torch import backend, devices
from embedfit.models.files import open_model

CUDA = torch.device("cuda")


def test_worker_threads_give_the_same_embeddings_and_keep_the_thread_count(bert):
    texts = [tiny.text(20, seed) for seed in range(80)]
    encoder = Encoder(bert)
    expected = encoder.encode(texts)
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_allclose(encoder.encode(texts), expected, atol=1e-6)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(previous_thread_count)


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)])
@pytest.mark.parametrize("is_large_checkpoint", [False, True])
def test_default_precision_depends_on_compute_capability(bert, monkeypatch, capability, expected, is_large_checkpoint):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    if is_large_checkpoint:
        monkeypatch.setattr(devices, "_LARGE_CHECKPOINT_BYTES", 0)
        monkeypatch.setattr(devices, "read_config", lambda _: {"dtype": "bfloat16"})
    assert devices.choose_dtypes(open_model(bert), CUDA, None, False) == (expected, expected)
    if expected == torch.float16:
        with pytest.raises(InputError, match="does not support bfloat16"):
            devices.choose_dtypes(open_model(bert), CUDA, "bfloat16", False)


def test_model_that_overflows_in_float16_runs_in_float32(bert, tmp_path, monkeypatch):
    model = transformers.AutoModel.from_pretrained(bert)
    model.encoder.layer[0].intermediate.dense.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(
        backend, "choose_dtypes", lambda model_files, _device, *args: devices.choose_dtypes(model_files, CUDA, *args)
    )
    assert Encoder(bert).backend.precision == "float16"
    assert Encoder(tmp_path).backend.precision == "float32"
