"""Training step time, against sentence-transformers' trainer."""

import tempfile
import time
from itertools import pairwise

import numpy as np
import torch
import transformers

import embedfit
from benchmarks.harness import (
    has_bfloat16_cpu,
    has_gpu,
    load_scifact,
    load_splits,
    measure_seconds,
    report_ratios,
    scale_workload,
)
from embedfit.config.arguments import DataArguments, EncoderArguments, OptimizerArguments, SamplingConfig, TrainerConfig
from embedfit.data.loading import DataReader
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.models.files import open_model
from embedfit.training import plan
from embedfit.training.objectives import create_objective
from embedfit.training.step import MAX_PARTIAL_RECOMPUTE_RATIO, GradCacheStep
from embedfit.utils.process import ProcessGroup


def get_warmup_steps():
    return 5 if has_gpu() else 1


def build_trainer_config(backend, method, *, bfloat16=False):
    """Return a trainer configuration with the activation memory that a fit would use."""
    memory_tokens = plan.compute_memory_tokens(backend, method, OptimizerArguments(), ProcessGroup())
    if plan.has_spare_ram(backend, ProcessGroup()):
        memory_tokens = int(MAX_PARTIAL_RECOMPUTE_RATIO * memory_tokens)
    return TrainerConfig(
        method=method, lr=2e-5, batch_size=1, memory_tokens=memory_tokens, seed=0, bfloat16_steps=bfloat16
    )


def measure_steps(training_step, objective, steps):
    """Return the loss of the first step, and the durations of the steps after the warm-up."""
    losses = []
    training_step.set_remaining_steps(steps + get_warmup_steps())

    def run_step():
        losses.append(training_step.accumulate(objective.get_batch(len(losses)), len(losses)))
        training_step.strategy.update(2e-5)

    times = [measure_seconds(run_step) for _ in range(steps + get_warmup_steps())]
    return losses[0], times[-steps:]


def _measure_embedfit_steps(model, pairs, steps, *, bfloat16=False):
    backend = TorchBackend(open_model(model), EncoderArguments(), training=True)
    dataset = load_splits(pairs)["train"]
    encoder = embedfit.Encoder.from_backend(backend, EncoderArguments(long="truncate"))
    objective = create_objective(
        dataset, encoder, None, SamplingConfig(loss="contrastive", negatives=0, stand_in_titles=0), len(pairs), 0.05, 0
    )
    return measure_steps(
        GradCacheStep(backend, build_trainer_config(backend, "full", bfloat16=bfloat16), ProcessGroup()),
        objective,
        steps,
    )


def _measure_baseline_steps(model, pairs, steps, dropout, **training_options):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    baseline = st.SentenceTransformer(model)
    step_end_times = []
    for module in baseline.modules():
        if isinstance(module, torch.nn.Dropout) and not dropout:
            module.p = 0

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            measure_seconds(lambda: None)  # synchronizes with the GPU
            step_end_times.append(time.perf_counter())

    data = datasets.Dataset.from_list([{"anchor": anchor, "positive": positive} for anchor, positive in pairs])
    with tempfile.TemporaryDirectory() as scratch:
        logging_options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
        gpu_options = (
            {"bf16": True, "dataloader_num_workers": 6, "dataloader_persistent_workers": True} if has_gpu() else {}
        )
        arguments = st.SentenceTransformerTrainingArguments(
            scratch,
            per_device_train_batch_size=len(pairs),
            max_steps=steps + get_warmup_steps(),
            **logging_options,
            **gpu_options,
            **training_options,
        )
        trainer = st.SentenceTransformerTrainer(
            baseline, arguments, data, loss=MultipleNegativesRankingLoss(baseline), callbacks=[StepTimer()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.state.log_history[0]["loss"], [later - earlier for earlier, later in pairwise(step_end_times)][
        -steps:
    ]


def benchmark_step(options):
    """Run the same pairs in every step. embedfit caches their tokens, as it does after the first epoch."""
    abstracts, claims = load_scifact(options)
    arguments = DataReader(DataArguments()).read(options.data / "arguana.zip")["test"].rows[:: 20 if has_gpu() else 40]
    short_batch_size = 64 if has_gpu() else 32
    long_batch_size = min(scale_workload(options, 32), short_batch_size)
    workloads = {
        "long (arguments)": [(row.query, row.document.text) for row in arguments if row.document][:long_batch_size],
        "long (abstracts)": list(zip(abstracts[:long_batch_size], abstracts[500:], strict=False)),
        "short (claims)": list(zip(claims[:short_batch_size], claims[500:], strict=False)),
    }
    for name, pairs in workloads.items():
        steps = options.rounds * (scale_workload(options, 3) if name.startswith("short") else 1)
        loss, times = _measure_embedfit_steps(options.model, pairs, steps)
        baseline_loss, no_dropout_times = _measure_baseline_steps(options.model, pairs, steps, 0.0)
        np.testing.assert_allclose(loss, baseline_loss, rtol=5e-2 if has_gpu() else 1e-3, atol=1e-5)
        default_times = _measure_baseline_steps(options.model, pairs, steps, 0.1)[1]
        baselines = {
            "sentence-transformers, defaults (dropout 0.1)": default_times,
            "the same with dropout off, as in embedfit": no_dropout_times,
        }
        bfloat16_baselines = {}
        if has_bfloat16_cpu():
            bfloat16_times = _measure_baseline_steps(options.model, pairs, steps, 0.0, bf16=True, use_cpu=True)[1]
            bfloat16_baselines = {"sentence-transformers in bfloat16, with dropout off": bfloat16_times}
        report_ratios(f"Training step, {len(pairs)} pairs, {name}", times, baselines | bfloat16_baselines)
        if bfloat16_baselines:
            report_ratios(
                "The same in bfloat16",
                _measure_embedfit_steps(options.model, pairs, steps, bfloat16=True)[1],
                bfloat16_baselines,
            )
