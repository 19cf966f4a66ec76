"""One training step. `GradCacheStep` computes a batch's gradient in bounded memory, and a strategy applies it.

The strategies cover a single device, DDP and DeepSpeed ZeRO.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from embedfit.config.arguments import OptimizerArguments, TrainerConfig
from embedfit.encoding.torch import devices, matmul
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.devices import DistributedGroup, is_deepspeed_launch, retry_on_oom
from embedfit.encoding.torch.fast_paths import CudaGraphRunner
from embedfit.encoding.torch.model import EmbeddingModel, Forward
from embedfit.text.spans import MIN_BATCH_TOKENS, PackedBatch, Span, count_tokens, partition_spans
from embedfit.training.objectives import Batch
from embedfit.utils.arrays import IntArray, deduplicate
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError
from embedfit.utils.process import ProcessGroup

MAX_PARTIAL_RECOMPUTE_RATIO = 1.75
"""A batch of up to this multiple of `memory_tokens` keeps the activations that fit. Larger ones would gain little."""

_MAX_WORKER_GRADIENT_BYTES = 2**31  # the total over worker threads, each of which holds a full gradient
_OUT_OF_MEMORY_ADVICE = (
    "Free some memory, or run the same command with a lower --memory-tokens. "
    "A new run needs less memory with --activation-checkpointing or --method lora."
)


class SeededBatch(NamedTuple):
    packed: PackedBatch
    dropout_seed: int


MicroBatch = list[SeededBatch]
"""Packed batches that share one backward pass."""

BackwardInputs = Callable[[], tuple[Tensor, Tensor]]
"""Returns a micro-batch's output, recomputing it if necessary, and the gradient of the loss with respect to it."""


class MicroBatchRunner(nn.Module):
    """Runs a micro-batch with seeded dropout, so that a second forward pass is identical without saved RNG state."""

    def __init__(self, model: EmbeddingModel, has_dropout: bool) -> None:
        super().__init__()
        self.model = model
        self.has_dropout = has_dropout
        self.fast_path: Forward | None = None

    def forward(self, micro_batch: MicroBatch) -> Tensor:
        outputs = []
        for packed, dropout_seed in micro_batch:
            if self.has_dropout:
                torch.manual_seed(dropout_seed)
            outputs.append(self.model(packed, self.fast_path))
        return torch.cat(outputs)


class SingleDeviceStrategy:
    """Trains in one process, and owns the optimizer. On a CPU without dropout, micro-batches run in worker threads."""

    is_sharded = False
    """Whether each process holds only its shard of the optimizer state."""

    def __init__(self, runner: MicroBatchRunner, settings: OptimizerArguments) -> None:
        model = runner.model
        self.runner = runner
        self.max_grad_norm = settings.clip
        self.device = model.device
        self.processes = ProcessGroup()
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        matrices = [weight for weight in self.weights.values() if weight.ndim > 1]
        vectors = [weight for weight in self.weights.values() if weight.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        # With offloading, DeepSpeed substitutes its own AdamW, which does not accept `fused`.
        self.optimizer: Any = torch.optim.AdamW(groups, eps=settings.epsilon, fused=not self.is_sharded)
        self.scaler = torch.GradScaler(self.device.type, enabled=model.compute_dtype == torch.float16)
        if runner.has_dropout or settings.activation_checkpointing:  # both use the global random generator
            self.worker_count = 1
        else:
            gradient_bytes = sum(weight.nbytes for weight in self.weights.values())
            max_workers = max(_MAX_WORKER_GRADIENT_BYTES // gradient_bytes, 1)
            self.worker_count = min(devices.count_worker_threads(self.device), max_workers)

    def group_batches(self, batches: list[SeededBatch], *, fits_in_memory: bool) -> list[MicroBatch]:
        """Group this process's batches. `fits_in_memory` means that all their activations can be kept at once."""
        return [[batch] for batch in batches]

    def forward(self, micro_batch: MicroBatch, *, is_last: bool) -> Tensor:
        with torch.enable_grad():
            output: Tensor = self.runner(micro_batch)
        return output

    def reduce_pooled(self, pooled: Tensor) -> Tensor:
        """Sum `pooled` over the processes, each of which filled different rows."""
        return pooled

    def backward(self, passes: Sequence[BackwardInputs]) -> None:
        """Accumulate the gradients of all micro-batches in the weights."""
        if self.worker_count == 1:
            for get_inputs in passes:
                torch.autograd.backward(*get_inputs())
            return
        weights = list(self.weights.values())

        def compute_gradients(get_inputs: BackwardInputs) -> tuple[Tensor, ...]:
            output, output_gradient = get_inputs()
            return torch.autograd.grad(output, weights, output_gradient, allow_unused=True)

        # Gradients are added in micro-batch order, so that the sum is bitwise reproducible.
        for gradients in devices.map_in_threads(compute_gradients, passes, self.worker_count):
            for weight, gradient in zip(weights, gradients, strict=True):
                if gradient is not None:
                    if weight.grad is None:
                        weight.grad = torch.zeros_like(weight)
                    weight.grad += gradient

    def update(self, learning_rate: float) -> bool:
        """Clip the gradient and step the optimizer. If the gradient is not finite, skip the step and return False."""
        self._set_learning_rate(learning_rate)
        self.scaler.unscale_(self.optimizer)
        grad_norm = nn.utils.clip_grad_norm_(self.weights.values(), self.max_grad_norm or math.inf)
        can_step = self.scaler.is_enabled() or bool(grad_norm.isfinite())  # the scaler itself skips overflowed steps
        if can_step:
            retry_on_oom(partial(self.scaler.step, self.optimizer), lambda: False, _OUT_OF_MEMORY_ADVICE)
            self.scaler.update()
        self.optimizer.zero_grad(set_to_none=self.worker_count == 1)
        return can_step

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state of the optimizer and the gradient scaler as a flat dictionary, for safetensors."""
        tensors = {
            f"{index}.{name}": torch.as_tensor(value)
            for index, parameter_state in self.optimizer.state_dict()["state"].items()
            for name, value in parameter_state.items()
        }
        if scaler_state := self.scaler.state_dict():
            values = [scaler_state["scale"], scaler_state["_growth_tracker"]]
            tensors["scaler"] = torch.tensor(values, dtype=torch.float64)
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        if "scaler" in tensors:
            scale, growth_tracker = tensors.pop("scaler").tolist()
            scaler_state = {**self.scaler.state_dict(), "scale": scale, "_growth_tracker": int(growth_tracker)}
            self.scaler.load_state_dict(scaler_state)
        optimizer_state: dict[int, dict[str, Any]] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            optimizer_state.setdefault(int(index), {})[name] = tensor if tensor.is_floating_point() else int(tensor)
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": optimizer_state})

    def release(self) -> None:
        """Free the optimizer state and the gradients."""
        self.optimizer.state.clear()
        self.runner.zero_grad()


class DDPStrategy(SingleDeviceStrategy):
    """DistributedDataParallel. All processes run the same number of backward passes, and synchronize in the last."""

    def __init__(self, runner: MicroBatchRunner, settings: OptimizerArguments, processes: DistributedGroup) -> None:
        super().__init__(runner, settings)
        self.processes: DistributedGroup = processes
        self.worker_count = 1
        self.wrapped_runner = self._wrap_runner()

    def _wrap_runner(self) -> Any:
        return self.processes.accelerator.prepare_model(self.runner)

    def group_batches(self, batches: list[SeededBatch], *, fits_in_memory: bool) -> list[MicroBatch]:
        """Pad the list with empty micro-batches, so that it has the same length in all processes."""
        micro_batches = [batches] if fits_in_memory else [[batch] for batch in batches]
        padding_count = max(self.processes.all_gather(len(micro_batches))) - len(micro_batches)
        return micro_batches + [[]] * padding_count

    def forward(self, micro_batch: MicroBatch, *, is_last: bool) -> Tensor:
        with nullcontext() if is_last else self.processes.accelerator.no_sync(self.wrapped_runner):
            output: Tensor = self.wrapped_runner(micro_batch)
        return output

    def reduce_pooled(self, pooled: Tensor) -> Tensor:
        return self.processes.sum_tensor(pooled)

    def backward(self, passes: Sequence[BackwardInputs]) -> None:
        for number, get_inputs in enumerate(passes, 1):
            output, output_gradient = get_inputs()
            # DDP averages the processes' gradients, but they are terms of one sum, so scale by the world size.
            surrogate_loss = (output * output_gradient).sum() * self.processes.size
            self._run_backward(surrogate_loss, is_last=number == len(passes))

    def _run_backward(self, loss: Tensor, *, is_last: bool) -> None:
        loss.backward()

    def release(self) -> None:
        super().release()
        self.wrapped_runner = None
        self.processes.accelerator.free_memory()


class DeepSpeedStrategy(DDPStrategy):
    """DeepSpeed ZeRO. The Accelerate config sets the stage and offloading; embedfit sets clipping and precision."""

    is_sharded = True

    def _wrap_runner(self) -> Any:
        accelerator = self.processes.accelerator
        compute_dtype = self.runner.model.compute_dtype
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        if config["zero_optimization"]["stage"] > 2 or compute_dtype == torch.float16:
            raise InputError("Under DeepSpeed, use ZeRO stage 1 or 2, in bfloat16 or float32.")
        config |= {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.max_grad_norm,
            "bf16": {"enabled": compute_dtype == torch.bfloat16},
            "fp16": {"enabled": False},
        }
        # In bfloat16, DeepSpeed casts the whole model. Restore the precision of frozen weights and rotary buffers.
        frozen_weights = {weight: weight.data for weight in self.runner.parameters() if not weight.requires_grad}
        buffers_by_module = [(module, dict(module.named_buffers(recurse=False))) for module in self.runner.modules()]
        self._original_dtypes = {name: weight.dtype for name, weight in self.weights.items()}
        engine, _ = accelerator.prepare(self.runner, self.optimizer)
        for weight, data in frozen_weights.items():
            weight.data = data
        for module, buffers in buffers_by_module:
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        self.optimizer = engine.optimizer.optimizer  # optimizes this process's float32 shard of the weights
        return engine

    def forward(self, micro_batch: MicroBatch, *, is_last: bool) -> Tensor:
        self.wrapped_runner.set_gradient_accumulation_boundary(is_last)
        output: Tensor = self.wrapped_runner(micro_batch)
        return output

    def _run_backward(self, loss: Tensor, *, is_last: bool) -> None:
        self.wrapped_runner.backward(loss)
        if not is_last:
            self.wrapped_runner.step()  # before the accumulation boundary, this only increments a counter

    def update(self, learning_rate: float) -> bool:
        self._set_learning_rate(learning_rate)
        self.wrapped_runner.step()
        return math.isfinite(self.wrapped_runner.get_global_grad_norm() or 0)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | self._get_weight_shards()

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for key, shard in self._get_weight_shards().items():
            shard.copy_(tensors.pop(key))
        super().load_state_dict(tensors)

    def _get_weight_shards(self) -> dict[str, Tensor]:
        """Return this process's float32 master weights, by their keys in a checkpoint."""
        shards = self.wrapped_runner.optimizer.single_partition_of_fp32_groups
        return {f"share {index}": shard.data for index, shard in enumerate(shards)}

    def release(self) -> None:
        self.wrapped_runner.destroy()
        super().release()
        for name, weight in self.weights.items():  # DeepSpeed made them views of one flat buffer
            weight.data = weight.data.to(self._original_dtypes[name], copy=True)


def create_strategy(
    runner: MicroBatchRunner, settings: OptimizerArguments, processes: ProcessGroup
) -> SingleDeviceStrategy:
    if isinstance(processes, DistributedGroup):
        strategy_class = DeepSpeedStrategy if is_deepspeed_launch() else DDPStrategy
        return strategy_class(runner, settings, processes)
    strategy = SingleDeviceStrategy(runner, settings)
    # With dense gradients, each worker thread would allocate a gradient of the size of the embedding matrix.
    runner.model.transformer.get_input_embeddings().sparse = strategy.worker_count > 1
    return strategy


class GradCacheStep:
    """Computes the gradient of a batch with gradient caching.

    The first pass pools all spans. The loss is differentiated with respect to the pooled rows, and the second pass
    backpropagates that gradient through the model. Activations are kept for up to `memory_tokens` tokens, and the
    others are recomputed in the second pass. Each process encodes its shard of the sequences but computes the whole
    loss, so the result equals that of one process with unlimited memory.
    """

    def __init__(
        self,
        backend: TorchBackend,
        settings: TrainerConfig,
        processes: ProcessGroup,
        attention_dropout: float = 0.0,
    ) -> None:
        model = backend.model
        set_dropout(model, settings.dropout, attention_dropout or settings.dropout)
        if settings.activation_checkpointing:
            model.transformer.gradient_checkpointing_enable({"use_reentrant": False})
        has_dropout = bool(settings.dropout or attention_dropout or settings.lora_dropout)
        self.backend = backend
        self.processes = processes
        self.seed = settings.seed
        self.memory_tokens = settings.memory_tokens
        self.strategy = create_strategy(MicroBatchRunner(model, has_dropout), settings, processes)
        self._requires_eager = has_dropout or settings.activation_checkpointing or processes.size > 1
        self._graph_runner: CudaGraphRunner | None = None
        self._uses_bfloat16 = settings.bfloat16_steps

    def set_remaining_steps(self, step_count: int) -> None:
        """Enable CUDA graphs, and compilation if `step_count` steps amortize its cost. Other devices ignore this."""
        if not self._requires_eager:
            self._graph_runner = CudaGraphRunner(self.backend.model, max(step_count, 1))

    def release(self) -> None:
        """Free the CUDA graphs, the optimizer state and the gradients."""
        self._discard_graphs()
        self.strategy.release()

    def accumulate(self, batch: Batch, step: int) -> float:
        """Accumulate the gradient of `batch` in the weights, and return its loss."""
        model = self.backend.model
        with model.patch_linear_layers(matmul.build_bfloat16_forward) if self._uses_bfloat16 else nullcontext():
            return retry_on_oom(
                partial(self._run_passes, batch, step),
                partial(self._reduce_memory_tokens, count_tokens(batch.spans)),
                _OUT_OF_MEMORY_ADVICE,
            )

    def _discard_graphs(self) -> None:
        self._graph_runner = None
        self.strategy.runner.fast_path = None

    def _reduce_memory_tokens(self, batch_tokens: int) -> bool:
        """Halve `memory_tokens`, and return whether to retry the step. Several processes cannot retry in sync."""
        self.memory_tokens = min(self.memory_tokens, batch_tokens) // 2
        if self.processes.size > 1 or self.memory_tokens < MIN_BATCH_TOKENS // 2:
            return False
        logger.info(f"Out of memory. Retrying with the activations of at most {self.memory_tokens:,} tokens.")
        self._discard_graphs()
        self.strategy.runner.zero_grad()
        return True

    def _run_passes(self, batch: Batch, step: int) -> float:
        strategy = self.strategy
        if not self.backend.model.training:
            self.backend.model.train()
        spans, inverse_indices = deduplicate(batch.spans)
        micro_batches, output_rows = self._build_micro_batches(spans, step)
        retained_count = self._count_retained_micro_batches(micro_batches, spans)
        indices = range(len(micro_batches))
        if self._graph_runner:
            strategy.runner.fast_path = partial(self._graph_runner, alone=len(micro_batches) == retained_count == 1)

        def forward_with_grad(index: int) -> Tensor:
            return strategy.forward(micro_batches[index], is_last=index == indices[-1])

        def run_first_pass(index: int) -> Tensor:
            if index < retained_count:
                return forward_with_grad(index)
            with torch.no_grad():
                output: Tensor = strategy.runner(micro_batches[index])
            return output

        outputs = dict(enumerate(devices.map_in_threads(run_first_pass, indices, strategy.worker_count)))
        pooled = torch.zeros(len(spans), self.backend.dimension, device=strategy.device)
        for index, rows in enumerate(output_rows):
            pooled[rows] = outputs[index].detach()[: len(rows)].float()
        pooled = strategy.reduce_pooled(pooled).requires_grad_()
        loss = batch.compute_loss(pooled.index_select(0, torch.as_tensor(inverse_indices, device=strategy.device)))
        [pooled_gradient] = torch.autograd.grad(strategy.scaler.scale(loss), pooled)

        def run_second_pass(index: int) -> tuple[Tensor, Tensor]:
            output = outputs.pop(index) if index < retained_count else forward_with_grad(index)
            rows = output_rows[index]
            return output, pooled_gradient[rows].to(output.dtype) if len(rows) else torch.zeros_like(output)

        strategy.backward([partial(run_second_pass, index) for index in indices])
        return float(loss.detach())

    def _build_micro_batches(self, spans: list[Span], step: int) -> tuple[list[MicroBatch], list[IntArray]]:
        """Return this process's micro-batches, and for each one the indices of its spans in `spans`."""
        processes = self.processes
        local_rows = np.array(partition_spans(spans, processes.rank, processes.size), np.int64)
        packed_batches = self.backend.build_batches([spans[row] for row in local_rows], self.memory_tokens)
        seeds = np.random.SeedSequence([self.seed, step, processes.rank]).generate_state(len(packed_batches)).tolist()
        batches = [SeededBatch(packed, seed) for packed, seed in zip(packed_batches, seeds, strict=True)]
        fits_in_memory = count_tokens(spans) / processes.size <= self.memory_tokens
        micro_batches = []
        output_rows = []
        for micro_batch in self.strategy.group_batches(batches, fits_in_memory=fits_in_memory):
            if micro_batch:
                micro_batches.append(micro_batch)
                output_rows.append(local_rows[np.concatenate([batch.packed.span_indices for batch in micro_batch])])
            else:  # every process must join every backward pass, so run a dummy batch that fills no rows
                micro_batches.append([SeededBatch(self.backend.build_batches(spans[:1])[0], 0)])
                output_rows.append(local_rows[:0])
        return micro_batches, output_rows

    def _count_retained_micro_batches(self, micro_batches: list[MicroBatch], spans: list[Span]) -> int:
        """Return how many micro-batches keep their activations. The others are recomputed in the second pass."""
        tokens_per_process = count_tokens(spans) / self.processes.size
        if tokens_per_process <= self.memory_tokens:
            return len(micro_batches)
        if self.processes.size > 1 or tokens_per_process > MAX_PARTIAL_RECOMPUTE_RATIO * self.memory_tokens:
            return 0
        token_counts = [sum(len(batch.packed.ids) for batch in micro_batch) for micro_batch in micro_batches]
        return int(np.searchsorted(np.cumsum(token_counts), self.memory_tokens, side="right"))


def set_dropout(model: nn.Module, hidden_dropout: float, attention_dropout: float) -> None:
    """Set the dropout probabilities, which are stored in `Dropout` modules or in attributes. Skip those of LoRA."""
    for module_name, module in model.named_modules():
        is_attention = any(marker in type(module).__name__ for marker in ("Attention", "Attn"))
        for child_name, child in module.named_children():
            if isinstance(child, nn.Dropout) and "lora_" not in module_name:
                drops_attention = is_attention and child_name in ("dropout", "attn_dropout")
                child.p = attention_dropout if drops_attention else hidden_dropout
        for attribute, value in vars(module).items():
            if "dropout" in attribute and isinstance(value, float | int) and not isinstance(value, bool):
                setattr(module, attribute, attention_dropout if is_attention else hidden_dropout)
