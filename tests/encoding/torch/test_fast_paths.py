"""CUDA graphs and compilation give the results of the eager path, or are not used.

Without a GPU, masked attention substitutes for the fused kernel, and an FX trace for a CUDA graph. Like a graph, a
trace records every shape and every Python value as a constant.
"""

import logging
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from embedfit import Encoder
from embedfit.encoding.torch import fast_paths, matmul
from embedfit.encoding.torch.adapters import make_trainable
from embedfit.encoding.torch.fast_paths import CudaGraphRunner
from embedfit.text.spans import Span, pack_spans, pad_to_bucket
from embedfit.text.tokens import pack_token_ids
from embedfit.training.objectives import Batch
from embedfit.training.step import GradCacheStep
from embedfit.utils.process import ProcessGroup

HAS_CUDA = torch.cuda.is_available()
TOLERANCE = 3e-2 if HAS_CUDA else 1e-4


def create_spans(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Span(pack_token_ids(rng.integers(5, 300, length).tolist()), 0, length, view)
        for view, length in enumerate(lengths)
    ]


def create_batch(lengths, seed=0, max_tokens=1000):
    [batch] = pack_spans(create_spans(lengths, seed), max_tokens)
    return batch


def simulate_varlen_attention(query, key, value, offsets, _offsets, max_length, _max_length, *, scale, window_size):
    positions = torch.arange(len(query))
    sequence_ids = (positions[:, None] >= offsets[None, 1:]).sum(1)
    distance = positions[:, None] - positions
    left_window, right_window = (max_length - 1 if size < 0 else size for size in window_size)
    mask = (sequence_ids[:, None] == sequence_ids) & (distance <= left_window) & (-distance <= right_window)
    inputs = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=scale).transpose(0, 1)


def simulate_graph_capture(_runner, module, sample_inputs):
    def call_module(parameters, *inputs):
        return torch.func.functional_call(module, parameters, inputs)

    parameters = dict(module.named_parameters())
    traced = torch.fx.experimental.proxy_tensor.make_fx(call_module)(parameters, *sample_inputs)
    return partial(traced, parameters)


@pytest.fixture
def load_fused_encoder(monkeypatch):
    """A function that loads an encoder with fused attention and, as on a GPU, unmodified linear layers."""
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: False)
    if not HAS_CUDA:
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", simulate_varlen_attention)
        monkeypatch.setattr(CudaGraphRunner, "capture", simulate_graph_capture)

    def load_encoder(model):
        encoder = Encoder(model)
        encoder.backend.model.set_attention("fused")
        return encoder

    return load_encoder


def assert_within_tolerance(actual, expected):
    assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=70))
def test_bucket_padding_keeps_the_batch_and_adds_sequences_of_valid_length(lengths):
    batch = create_batch(lengths, max_tokens=10**6)
    padded, max_length = pad_to_bucket(batch, 1)
    assert padded.ids[: len(batch.ids)].tolist() == batch.ids.tolist()
    assert padded.lengths[: len(lengths)].tolist() == batch.lengths.tolist()
    assert padded.lengths.sum() == len(padded.ids) <= 1.25 * (len(batch.ids) + len(padded.lengths)) + 16
    assert 1 <= padded.lengths.min() <= padded.lengths.max() <= min(max(*lengths, 16), max_length)


def test_training_batches_fall_into_few_buckets():
    rng = np.random.default_rng(0)
    shapes = set()
    for _ in range(100):
        padded, max_length = pad_to_bucket(create_batch(rng.integers(10, 250, 96), max_tokens=10**6), 1)
        shapes.add((len(padded.ids), len(padded.lengths), max_length))
    assert len(shapes) <= 6


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "modernbert", "mistral"])
@torch.no_grad()
def test_one_graph_runs_every_batch_of_its_bucket(models, load_fused_encoder, model_type):
    model = load_fused_encoder(models(model_type)).backend.model
    runner = CudaGraphRunner(model)
    for seed, lengths in enumerate([[12, 9, 7], [11, 11, 8], [15, 10, 3], [10, 10, 10]]):
        batch = create_batch(lengths, seed)
        model.set_attention("fused")
        actual = runner(batch)
        model.set_attention("padded")
        assert_within_tolerance(actual, model.compute_states(batch))
    assert len(runner.graphs) == 1


@pytest.mark.parametrize(("method", "compiled"), [("full", False), ("lora", False), ("affine", False), ("full", True)])
def test_captured_and_compiled_training_matches_eager_training(bert, load_fused_encoder, monkeypatch, method, compiled):
    if not HAS_CUDA:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    if compiled:
        monkeypatch.setattr(fast_paths, "_MIN_COMPILE_FLOP", 1e6)
    config = tiny.loop_settings(method=method, epsilon=1e-3, memory_tokens=28 if compiled else 10**6)

    def train_model(*, use_fast_path):
        backend = (load_fused_encoder if use_fast_path else Encoder)(bert).backend
        make_trainable(backend.model, config)
        train_step = GradCacheStep(backend, config, ProcessGroup())
        if use_fast_path:
            train_step.set_remaining_steps(4)
        losses = []
        for step, lengths in enumerate([[12, 9, 8], [11, 11, 8], [15, 10, 4], [10, 10, 10]]):
            batch = Batch(create_spans(lengths, step), lambda pooled: (pooled[0] * pooled[1:]).sum())
            losses.append(train_step.accumulate(batch, step))
            train_step.strategy.update(1e-2)
        return torch.tensor(losses), train_step

    eager_losses, eager_step = train_model(use_fast_path=False)
    fast_losses, fast_step = train_model(use_fast_path=True)
    assert_within_tolerance(eager_losses, fast_losses)
    assert_within_tolerance(eager_step.strategy.weights, fast_step.strategy.weights)
    assert len(fast_step._graph_runner.graphs) == (0 if compiled else 1)
    assert (fast_step._graph_runner._compiled is not None) == compiled


@torch.no_grad()
def test_graph_with_constant_inputs_is_rejected(bert, load_fused_encoder, monkeypatch, caplog):
    monkeypatch.setattr(CudaGraphRunner, "capture", lambda _, module, sample_inputs: lambda *_: module(*sample_inputs))
    model = load_fused_encoder(bert).backend.model
    runner = CudaGraphRunner(model)
    batch = create_batch([9, 7])
    with caplog.at_level(logging.WARNING, "embedfit"):
        for _ in range(3):
            assert_within_tolerance(runner(batch), model.compute_states(batch))
    assert [record.funcName for record in caplog.records].count(fast_paths.verify_fast_path.__name__) == 1
    assert not runner.graphs


def test_graph_with_correct_states_and_wrong_gradients_is_rejected(bert, load_fused_encoder, monkeypatch, caplog):
    def capture_with_doubled_gradient(_runner, module, _sample_inputs):
        return lambda *inputs: 2 * module(*inputs) - module(*inputs).detach()

    monkeypatch.setattr(CudaGraphRunner, "capture", capture_with_doubled_gradient)
    runner = CudaGraphRunner(load_fused_encoder(bert).backend.model, 2)
    batch = create_batch([9, 7])
    with caplog.at_level(logging.WARNING, "embedfit"):
        for _ in range(2):
            runner(batch)
    assert [record.funcName for record in caplog.records].count(fast_paths.verify_fast_path.__name__) == 1
    assert not runner.graphs


def test_deterministic_encoder_has_no_fast_path(bert):
    assert Encoder(bert, deterministic=True).backend._fast_path is None
