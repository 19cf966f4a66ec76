"""CUDA graphs and `torch.compile` as fast paths, and the check that every fast path must pass.

A fast path computes the same token states as the eager path, `EmbeddingModel.compute_states`, in less time. It is used
only after it has matched the eager path on a real batch.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from embedfit.encoding.torch.model import EmbeddingModel, Forward, VarlenBounds
from embedfit.text.spans import PackedBatch, pad_to_bucket
from embedfit.utils.console import logger
from embedfit.utils.errors import summarize_error

PackedForward = Callable[[Tensor, Tensor, VarlenBounds], Tensor]
"""`EmbeddingModel.run_packed`, or its compiled version."""

_MAX_INFERENCE_GRAPH_TOKENS = 2048  # Larger inference batches saturate the GPU without a graph.
_MAX_GRAPHS = 32
_MAX_GRADIENT_BYTES = 2**31  # Each training graph stores a separate copy of the gradients.
# About ten minutes on a large GPU. Compiling takes one or two minutes, and saves about a sixth of the time.
_MIN_COMPILE_FLOP = 1e17


def verify_fast_path(
    model: EmbeddingModel, build_fast_path: Callable[[], Forward], batch: PackedBatch
) -> Forward | None:
    """Build a fast path, and return it if its states and any gradients match the eager path's on `batch`."""
    try:
        expected = _compute_states_and_gradients(model, model.compute_states, batch)
        fast_path = build_fast_path()
        actual = _compute_states_and_gradients(model, fast_path, batch)
        if all(map(model.is_close, actual, expected)):
            return fast_path
        logger.warning("A fast path does not match the eager path, so it is not used.")
    except Exception as error:  # A model that cannot be captured, compiled or prepacked can raise any type.
        logger.debug("A fast path is not available: %s", summarize_error(error))
    return None


def _compute_states_and_gradients(model: EmbeddingModel, forward: Forward, batch: PackedBatch) -> list[Tensor]:
    """Return the states and, if they require gradients, the flattened gradients for a fixed output gradient."""
    states = forward(batch)
    if not states.requires_grad:
        return [states]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    output_gradient = torch.arange(states.numel(), device=states.device).sin().view_as(states) / len(states)
    states_copy = states.detach().clone()
    gradients = torch.autograd.grad(states, parameters, output_gradient.to(states.dtype), materialize_grads=True)
    return [states_copy, torch.cat([gradient.to_dense().flatten() for gradient in gradients])]


class _GraphKey(NamedTuple):
    """The padded shape and the mode of the batches that share one CUDA graph."""

    token_count: int
    sequence_count: int
    max_length: int
    training: bool


class CudaGraphRunner:
    """Computes token states with one CUDA graph for each bucket of batch shapes, and compiles long training runs.

    A small model's kernels take less time to run than to launch from Python, and a graph launches them all at once.
    If gradients are enabled, a graph includes the backward pass. `training_steps` is the number of remaining steps.

    All graphs share one memory pool, so a batch's results must be consumed before the next batch runs.
    """

    def __init__(self, model: EmbeddingModel, training_steps: int = 0) -> None:
        self.model = model
        self.graphs: dict[_GraphKey, Forward] = {}
        self._training_steps = training_steps
        self._seen_keys: set[_GraphKey] = set()
        self._compiled: PackedForward | None = None
        self._memory_pool: Any = None
        gradient_bytes = 0
        if training_steps:
            gradient_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
        self._max_graphs = min(_MAX_GRAPHS, _MAX_GRADIENT_BYTES // max(gradient_bytes, 1))

    def __call__(self, batch: PackedBatch, *, alone: bool = True) -> Tensor:
        """Return the token states. `alone` must be False if another batch runs before this one's backward pass."""
        model = self.model
        training = torch.is_grad_enabled()
        # Graphs are not deterministic: their padding changes the rounding, and their use depends on earlier batches.
        if model.attention != "fused" or torch.are_deterministic_algorithms_enabled():
            return model.compute_states(batch)
        if training and self._training_steps:
            self._maybe_compile(batch)
        can_use_graph = alone and (training or len(batch.ids) <= _MAX_INFERENCE_GRAPH_TOKENS)
        if can_use_graph and (graph := self._get_graph(batch, training)):
            return graph(batch)
        if training and self._compiled:
            return self._run_without_graph(self._compiled, batch)
        return model.compute_states(batch)

    def _get_graph(self, batch: PackedBatch, training: bool) -> Forward | None:
        """Return the graph for the bucket of `batch`, if there is one.

        A bucket is captured on its second occurrence, so that a single batch never incurs the cost of a capture.
        After one failed capture, no more are attempted.
        """
        padded_batch, max_length = pad_to_bucket(batch, self.model.pad_token_id)
        key = _GraphKey(len(padded_batch.ids), len(padded_batch.lengths), max_length, training)
        if key in self._seen_keys and key not in self.graphs and len(self.graphs) < self._max_graphs:
            if graph := verify_fast_path(self.model, partial(self._build_graph, padded_batch, max_length), batch):
                self.graphs[key] = graph
            else:
                self._max_graphs = 0
        self._seen_keys.add(key)
        return self.graphs.get(key)

    def _maybe_compile(self, batch: PackedBatch) -> None:
        """Compile the model if the training run is long enough to recover the cost. This is decided once."""
        step_count = self._training_steps
        self._training_steps = 0
        if 6 * self.model.non_embedding_parameter_count * len(batch.ids) * step_count >= _MIN_COMPILE_FLOP:
            compiled = torch.compile(self.model.run_packed, dynamic=True)
            if verify_fast_path(self.model, lambda: partial(self._run_without_graph, compiled), batch):
                self._compiled = compiled

    def _run_without_graph(self, forward: PackedForward, batch: PackedBatch) -> Tensor:
        input_ids, position_ids, offsets = self.model.to_packed_tensors(batch)
        return forward(input_ids, position_ids, VarlenBounds(offsets, int(batch.lengths.max())))

    def _build_graph(self, padded_batch: PackedBatch, max_length: int) -> Forward:
        """Capture a graph on the reversed batch, so that `verify_fast_path` detects inputs captured as constants."""
        model = self.model
        sample = replace(padded_batch, ids=padded_batch.ids[::-1].copy(), lengths=padded_batch.lengths[::-1].copy())
        module = _CapturableModule(model, self._compiled or model.run_packed, max_length)
        replay = self.capture(module, tuple(model.to_packed_tensors(sample)))

        def run_graph(batch: PackedBatch) -> Tensor:
            padded, _ = pad_to_bucket(batch, model.pad_token_id)
            return replay(*model.to_packed_tensors(padded))[: len(batch.ids)]

        return run_graph

    def capture(self, module: nn.Module, sample_inputs: tuple[Tensor, ...]) -> Callable[..., Tensor]:
        """Capture `module` as a CUDA graph."""
        with torch.cuda.device(self.model.device), warnings.catch_warnings(action="ignore"):
            # Make a model that synchronizes with the GPU fail in a trial run, instead of during the capture.
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                module(*sample_inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
            self._memory_pool = self._memory_pool or torch.cuda.graph_pool_handle()
            graphed = torch.cuda.make_graphed_callables(
                module, sample_inputs, allow_unused_input=True, pool=self._memory_pool
            )
        return cast(Callable[..., Tensor], graphed)


class _CapturableModule(nn.Module):
    """The model as `make_graphed_callables` requires it: a module with its parameters, and only tensors as inputs."""

    def __init__(self, model: EmbeddingModel, run_packed: PackedForward, max_length: int) -> None:
        super().__init__()
        self.model = model
        self.run_packed = run_packed
        self.max_length = max_length

    def forward(self, input_ids: Tensor, position_ids: Tensor, offsets: Tensor) -> Tensor:
        return self.run_packed(input_ids, position_ids, VarlenBounds(offsets, self.max_length))
