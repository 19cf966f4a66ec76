"""Other devices and operating systems, simulated on the CPU. `test_device.py` tests a real accelerator."""

import ntpath
import os

import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import embedfit
from embedfit import Encoder, ResourceError
from embedfit.config.arguments import OptimizerArguments
from embedfit.encoding.torch import model as model_module
from embedfit.encoding.torch.model import EmbeddingModel
from embedfit.text.spans import build_span_layout
from embedfit.training import plan
from embedfit.training.objectives import Batch
from embedfit.training.step import GradCacheStep
from embedfit.utils.process import ProcessGroup

CUDA = torch.device("cuda")
TEXTS = [tiny.text(size % 29 + 1, size) for size in range(60)]


def compute_gradients(encoder):
    spans = build_span_layout(TEXTS, encoder.tokenize(TEXTS, "document"), encoder.strategy).spans
    train_step = GradCacheStep(encoder.backend, tiny.loop_settings(), ProcessGroup())
    train_step.accumulate(Batch(spans, lambda pooled: pooled.sin().mean()), 1)
    return {name: weight.grad for name, weight in train_step.strategy.weights.items()}


def test_training_works_without_foreach_kernels_as_on_mps(bert, task, tmp_path, monkeypatch):
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    with pytest.raises(RuntimeError, match="foreach"):
        torch.nn.utils.get_total_norm([torch.ones(1)], foreach=True)
    assert embedfit.fit(task, tmp_path, model=bert, trial=True).choice.steps == 4


def test_memory_tokens_are_proportional_to_free_gpu_memory(bert, monkeypatch):
    backend = Encoder(bert).backend
    token_budgets = []
    monkeypatch.setattr(EmbeddingModel, "device", CUDA)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    for free_bytes in (80e9, 8e9):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free_bytes=free_bytes: (free_bytes, 80e9))
        token_budgets.append(plan.compute_memory_tokens(backend, "full", OptimizerArguments(), ProcessGroup()))
    assert token_budgets[0] / token_budgets[1] == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_out_of_memory_is_retried_with_smaller_batches(bert, error):
    reference = Encoder(bert, deterministic=True)
    limited = Encoder(bert, deterministic=True)
    max_tokens = 300

    def raise_above_limit(_module, _args, kwargs):
        if kwargs["input_ids"].numel() > max_tokens:
            raise type(error)(*error.args)

    limited.backend.model.transformer.register_forward_pre_hook(raise_above_limit, with_kwargs=True)
    assert_close(compute_gradients(limited), compute_gradients(reference), atol=1e-6, rtol=1e-4)
    assert_allclose(limited.encode(TEXTS), reference.encode(TEXTS), atol=1e-6)
    max_tokens = 5
    with pytest.raises(ResourceError, match="out of memory"):
        compute_gradients(limited)
    with pytest.raises(ResourceError, match="out of memory"):
        limited.encode(TEXTS)


def test_run_resumes_with_lower_memory_tokens(bert, task, tmp_path):
    embedfit.fit(task, tmp_path, model=bert, epochs=2, stop_after_epoch=1)
    embedfit.fit(task, tmp_path, model=bert, epochs=2, memory_tokens=100)
    assert "memory_tokens = 100\n" in (tmp_path / "recipe.toml").read_text()


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "llama", "mistral"])
def test_accelerator_attention_uses_few_power_of_two_shapes(models, monkeypatch, model_type):
    reference = Encoder(models(model_type), deterministic=True)
    expected_embeddings = reference.encode(TEXTS)
    expected_gradients = compute_gradients(reference)
    shapes = set()
    compute_attention = model_module.scaled_dot_product_attention

    def record_query_shape(query, *args, **kwargs):
        shapes.add(query.shape)
        return compute_attention(query, *args, **kwargs)

    monkeypatch.setattr(model_module, "has_per_shape_overhead", lambda _: True)
    monkeypatch.setattr(model_module, "scaled_dot_product_attention", record_query_shape)
    bucketed = Encoder(models(model_type), deterministic=True)
    assert bucketed.backend.model.attention == "grouped"
    shapes.clear()
    assert_allclose(bucketed.encode(TEXTS), expected_embeddings, atol=1e-5)
    assert 0 < len(shapes) <= 5
    assert all(size.bit_count() == 1 for shape in shapes for size in shape)
    assert_close(compute_gradients(bucketed), expected_gradients, atol=1e-5, rtol=1e-3)


def test_models_and_runs_on_different_windows_drives(bert, task, tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/models", "D:/runs"))
    embedfit.fit(task, tmp_path / "run", model=bert, method="affine", trial=True)
    embedfit.index(["bala"], tmp_path / "index", tmp_path / "run" / "adapter")
    assert embedfit.search(tmp_path / "index", "bala")
