"""The training loop that `fit` and `convert` share, with its checkpoints and its metric history."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from embedfit.config.arguments import ModelSelectionArguments, TrainerConfig
from embedfit.metrics.measures import Measure
from embedfit.training.objectives import Objective
from embedfit.training.step import GradCacheStep, SingleDeviceStrategy
from embedfit.utils.console import format_count, is_main_process, logger, report_progress
from embedfit.utils.errors import CorruptFileError, EmbedfitError, InputError, ResourceError, summarize_error
from embedfit.utils.files import translate_write_errors, write_atomically, write_lines
from embedfit.utils.process import RunPaused, defer_signals, prefetch, trim_heap
from embedfit.utils.serialization import read_history, read_versioned_json, write_json

_CHECKPOINT_FORMAT = 1
_CHECKPOINT_INTERVAL_SECONDS = 120
_STATE_FILE_NAME = "position.json"

Weights = dict[str, Tensor]


class PhaseStore(Protocol):
    """The part of a run directory's interface that training uses."""

    path: Path
    checkpoint_directory: Path

    def record_phase(self, name: str) -> AbstractContextManager[None]:
        """Record the duration of a phase."""

    def run_cached_phase[T](self, name: str, result_type: type[T], compute: Callable[[], T], /) -> T:
        """Return the stored result of a phase, or compute and store it."""


class MetricsLogger:
    """Logs each step's metrics to `history.jsonl` and an optional tracker, in the main process. It logs no texts."""

    def __init__(self, run_path: Path, tracker_name: str | None) -> None:
        self.path = run_path / "history.jsonl"
        self.is_enabled = is_main_process()
        self.tracker: Any = _start_tracker(tracker_name, run_path) if tracker_name and self.is_enabled else None
        self.step_offset = 0
        """The number of steps in earlier stages."""

    def truncate(self, step: int) -> None:
        """Remove the records after `step`, because a resumed run repeats those steps."""
        if not self.is_enabled:
            return
        global_step = self.step_offset + step
        records = [record for record in read_history(self.path.parent) if record["step"] <= global_step]
        if (missing_count := global_step - len(records)) > 0:
            logger.warning(
                "%s is damaged: it lacks %s. The weights are intact.", self.path, format_count(missing_count, "step")
            )
        write_lines(self.path, map(json.dumps, records))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        global_step = self.step_offset + step
        if self.is_enabled:
            with translate_write_errors(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": global_step, **metrics}) + "\n")
        if self.tracker:
            self.tracker.log(metrics, step=global_step)

    def close(self) -> None:
        if self.tracker:
            self.tracker.finish()


def _start_tracker(name: str, run_path: Path) -> Any:
    from accelerate import PartialState, tracking

    PartialState()
    log_directory = run_path / "logs"
    try:
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", log_directory)
        else:
            import wandb

            log_directory.mkdir(exist_ok=True)
            # By default, wandb also uploads the console output, the command line, the code and the host name.
            settings = wandb.Settings(
                console="off", disable_git=True, save_code=False, x_disable_meta=True, host="unnamed"
            )
            tracker = tracking.WandBTracker(
                "embedfit", dir=log_directory, name=run_path.resolve().name, settings=settings
            )
        tracker.start()
    except Exception as error:  # each tracker defines its own exception types
        raise ResourceError(f"Cannot start {name}: {summarize_error(error)}") from None
    return tracker


class TrainerState(msgspec.Struct, kw_only=True):
    """The progress of training. The learning rate, the data order and all randomness are derived from `step`."""

    format: int = _CHECKPOINT_FORMAT
    step: int = 0
    best_step: int = 0
    best_score: float | None = msgspec.field(default=None, name="best_value")
    validations_without_improvement: int = msgspec.field(default=0, name="stale")
    is_finished: bool = msgspec.field(default=False, name="finished")
    shard_count: int = msgspec.field(default=0, name="shards")
    """The number of processes that each saved a shard of the optimizer state, or 0 if it is not sharded."""


def copy_weights_to_cpu(parameters: dict[str, torch.nn.Parameter]) -> Weights:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}


@torch.no_grad()
def _load_weights(parameters: dict[str, torch.nn.Parameter], weights: Weights) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])


@dataclass(frozen=True)
class Checkpointer:
    """Stores tensors as safetensors. Atomically replacing the JSON state file commits a checkpoint."""

    directory: Path
    strategy: SingleDeviceStrategy

    @property
    def _shard_count(self) -> int:
        return self.strategy.processes.size if self.strategy.is_sharded else 0

    def save(self, state: TrainerState, best_weights: Weights) -> None:
        """Write a checkpoint, and only then delete the previous one, which thus survives a crash or a full disk."""
        strategy = self.strategy
        processes = strategy.processes
        state.shard_count = self._shard_count
        if processes.is_main:
            weights = {name: weight.detach() for name, weight in strategy.weights.items()}
            self._write_tensors(self._get_weights_path(state.step), weights)
            best_path = self._get_weights_path(state.best_step)
            if best_weights and not best_path.exists():
                self._write_tensors(best_path, best_weights)
        if (processes.is_main or strategy.is_sharded) and not state.is_finished:
            self._write_tensors(self._get_optimizer_path(state.step), strategy.state_dict())
        processes.barrier()
        if processes.is_main:
            write_json(self.directory / _STATE_FILE_NAME, state)
            for path in self.directory.glob("*.safetensors"):
                step = int(path.stem.split("-")[1])
                if step != state.step and path != self._get_weights_path(state.best_step):
                    path.unlink()

    def load(self) -> tuple[TrainerState, Weights]:
        """Restore the weights and the optimizer, if there is a checkpoint. Return the state and the best weights."""
        state_path = self.directory / _STATE_FILE_NAME
        if not state_path.exists():
            return TrainerState(), {}
        with self._translate_read_errors():
            state = read_versioned_json(state_path, TrainerState)
        _load_weights(self.strategy.weights, self._read_tensors(self._get_weights_path(state.step)))
        if not state.is_finished:
            if state.shard_count != self._shard_count:
                shard_count = state.shard_count
                launch = f"under DeepSpeed on {shard_count} processes" if shard_count else "without DeepSpeed"
                raise InputError(f"This run was started {launch}. Resume it the same way.")
            self.strategy.load_state_dict(self._read_tensors(self._get_optimizer_path(state.step)))
        best_weights = self._read_tensors(self._get_weights_path(state.best_step)) if state.best_step else {}
        return state, best_weights

    def _get_weights_path(self, step: int) -> Path:
        return self.directory / f"weights-{step}.safetensors"

    def _get_optimizer_path(self, step: int) -> Path:
        shard_index = self.strategy.processes.rank if self.strategy.is_sharded else 0
        return self.directory / f"optimiser-{step}-{shard_index}.safetensors"

    def _write_tensors(self, path: Path, tensors: Weights) -> None:
        are_views = self.strategy.is_sharded  # safetensors rejects views of one buffer, so they are copied
        with write_atomically(path) as temporary_path:
            cpu_tensors = {key: tensor.to("cpu", copy=are_views).contiguous() for key, tensor in tensors.items()}
            save_file(cpu_tensors, temporary_path)

    def _read_tensors(self, path: Path) -> Weights:
        with self._translate_read_errors():
            return {key: tensor.clone() for key, tensor in load_file(path).items()}

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, EmbedfitError) as error:
            raise CorruptFileError(
                f"The checkpoint in {self.directory} is damaged ({summarize_error(error)}). "
                "Delete that directory to restart training."
            ) from None


@dataclass(frozen=True)
class Validator:
    """The validation metric, and the settings for model selection and early stopping."""

    compute_score: Callable[[], float]
    """Scores the model's current weights."""
    measure: Measure
    base_score: float
    settings: ModelSelectionArguments

    def is_better(self, score: float, reference_score: float | None) -> bool:
        return reference_score is None or (score - reference_score) * self.measure.sign > 0


@dataclass(frozen=True, kw_only=True)
class Trainer:
    objective: Objective[Any]
    training_step: GradCacheStep
    settings: TrainerConfig
    max_steps: int | None
    """If None, only early stopping ends training."""
    checkpoint_directory: Path
    metrics_logger: MetricsLogger
    validator: Validator | None = None
    stop_after_epoch: int | None = None
    progress_label: str = "Training"

    def train(self) -> tuple[TrainerState, Weights]:
        """Train, resuming from the last checkpoint. Return the final state and the weights that validated best."""
        strategy = self.training_step.strategy
        checkpointer = Checkpointer(self.checkpoint_directory, strategy)
        state, best_weights = checkpointer.load()
        if not state.is_finished:
            if state.step:
                logger.info(f"Resuming after step {state.step}.")
            self.metrics_logger.truncate(state.step)
            trim_heap()
            with torch.random.fork_rng([strategy.device] if strategy.device.type == "cuda" else []):
                best_weights = self._run_steps(state, best_weights, checkpointer)
        self.training_step.release()
        trim_heap()
        return state, best_weights

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate of the one-based `step`."""
        peak_rate = self.settings.lr
        total_steps = self.max_steps or self.objective.steps_per_epoch
        warmup_steps = math.ceil(self.settings.warmup * total_steps)
        if step <= warmup_steps:
            return peak_rate * step / warmup_steps
        if self.settings.schedule == "constant":
            return peak_rate
        return peak_rate * (total_steps - step + 1) / (total_steps - warmup_steps + 1)

    def _run_steps(self, state: TrainerState, best_weights: Weights, checkpointer: Checkpointer) -> Weights:
        strategy = self.training_step.strategy
        validator = self.validator
        steps_per_epoch = self.objective.steps_per_epoch
        last_save_time = time.monotonic()
        progress = report_progress(self.progress_label if self.max_steps else None, self.max_steps or 0, state.step)
        self.training_step.set_remaining_steps((self.max_steps or 0) - state.step)
        batches = prefetch(self.objective.get_batch, count(state.step))
        with defer_signals() as signal_numbers, progress as advance_progress, closing(batches):
            for step, batch in enumerate(batches, state.step + 1):
                learning_rate = self.compute_learning_rate(step)
                loss = self.training_step.accumulate(batch, step)
                if not (math.isfinite(loss) and strategy.update(learning_rate)):
                    raise InputError(
                        f"The loss or its gradient is not finite at step {step}, so training stopped. The last "
                        "checkpoint is intact. Start a new run with a lower --lr, or with --precision float32."
                    )
                state.step = step
                state.is_finished = step == self.max_steps
                is_epoch_end = step % steps_per_epoch == 0

                metrics = {"loss": loss, "lr": learning_rate, "epoch": step / steps_per_epoch}
                if validator and (
                    is_epoch_end or state.is_finished or _is_multiple(step, validator.settings.validate_every)
                ):
                    trim_heap()
                    metrics["validation"] = validator.compute_score()
                    if self._record_validation(metrics["validation"], state, validator):
                        best_weights = copy_weights_to_cpu(strategy.weights)
                self.metrics_logger.log(step, metrics)
                advance_progress(1)

                # Timers and signals differ between processes, but all of them must save and pause together.
                local_request = (self._is_checkpoint_due(step, last_save_time), max(signal_numbers, default=0))
                requests = strategy.processes.all_gather(local_request)
                is_checkpoint_due = any(is_due for is_due, _ in requests)
                signal_number = max(number for _, number in requests)
                if is_checkpoint_due or signal_number or is_epoch_end or state.is_finished:
                    trim_heap()
                    checkpointer.save(state, best_weights)
                    trim_heap()
                    last_save_time = time.monotonic()
                if signal_number or (is_epoch_end and step // steps_per_epoch == self.stop_after_epoch):
                    raise RunPaused(f"after step {step}", signal_number)
                if state.is_finished:
                    break
        return best_weights

    def _is_checkpoint_due(self, step: int, last_save_time: float) -> bool:
        if self.settings.checkpoint_every:
            return _is_multiple(step, self.settings.checkpoint_every)
        return time.monotonic() - last_save_time > _CHECKPOINT_INTERVAL_SECONDS

    def _record_validation(self, score: float, state: TrainerState, validator: Validator) -> bool:
        """Update `state` and apply early stopping. Return whether `score` is the best of the trained weights."""
        is_best = validator.is_better(score, state.best_score)
        if is_best:
            state.best_step = state.step
            state.best_score = score
        if is_best and validator.is_better(score, validator.base_score):
            state.validations_without_improvement = 0
        else:
            state.validations_without_improvement += 1
        epoch = state.step / self.objective.steps_per_epoch
        logger.info(f"Step {state.step}, epoch {epoch:.3g}: validation {validator.measure} {score:.4f}")
        patience = validator.settings.patience
        if patience and state.validations_without_improvement >= patience and epoch >= validator.settings.min_epochs:
            state.is_finished = True
        return is_best


def _is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0
