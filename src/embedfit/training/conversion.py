"""Plan and run the conversion of a decoder into an encoder. Stage names are stored, so they must not change."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from random import Random

import numpy as np

from embedfit.config.arguments import (
    ConversionArguments,
    ConversionStage,
    ConversionStageArguments,
    ConversionStageConfig,
    OptimizerArguments,
    TrainerConfig,
)
from embedfit.config.options import ConvertOptions
from embedfit.config.parsing import flatten_settings
from embedfit.data.loading import TextReader, describe_source
from embedfit.data.sampling import Reservoir
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.torch.adapters import make_trainable
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.bidirectional import find_required_sink_token, is_bidirectional, set_causal
from embedfit.text.normalization import split_sentences
from embedfit.text.spans import Span, count_tokens
from embedfit.training.model import TrainableModel
from embedfit.training.objectives import Objective, estimate_mean_tokens
from embedfit.training.plan import (
    GPU_BUDGET,
    METHOD_PROFILES,
    compute_default_learning_rate,
    compute_memory_tokens,
    get_device_budget,
    should_use_bfloat16,
)
from embedfit.training.step import GradCacheStep
from embedfit.training.text_objectives import MaskedNextToken, SimCse
from embedfit.training.timing import benchmark_forward
from embedfit.training.trainer import MetricsLogger, PhaseStore, Trainer
from embedfit.utils.console import discard_progress, format_count, format_duration
from embedfit.utils.errors import InputError
from embedfit.utils.serialization import Json

_STANDARDIZATION_SAMPLE_SIZE = 256
_MAX_STANDARDIZATION_SCALE = 4  # relative to the median dimension, so that a nearly constant one adds no noise
_MAX_CHARACTERS_PER_TOKEN = 8
# The training length on devices other than GPUs.
_MIN_STEPS = 20
_MAX_STEPS = 300
_TOKENS_PER_STEP = 4000  # the sum over both stages


@dataclass(frozen=True, kw_only=True)
class ConversionPlan:
    settings: ConversionArguments
    stage_configs: dict[ConversionStage, ConversionStageConfig]
    """For both stages, even if one does not run."""
    trainer_configs: dict[ConversionStage, TrainerConfig]
    objectives: dict[ConversionStage, Objective[str]]
    """For the stages that run, in order."""
    was_causal: bool
    sink_token_id: int | None
    sentences: list[str]
    text_digest: str

    @property
    def stage_names(self) -> list[str]:
        """The steps that modify the bidirectional model, in order."""
        names: list[str] = [*self.objectives]
        if self.settings.standardise and "simcse" in names:
            names.insert(-1, "standardised")
        return names

    def to_recipe(self) -> Json:
        """Return the resolved settings under their recipe keys."""
        trainer_config = self.trainer_configs["mntp"]
        recipe = flatten_settings(self.settings, OptimizerArguments.from_object(trainer_config))
        for stage, config in self.stage_configs.items():
            recipe |= {f"{stage}_{name}": value for name, value in flatten_settings(config).items()}
        return recipe | {"memory_tokens": trainer_config.memory_tokens, "bfloat16_steps": trainer_config.bfloat16_steps}


def plan_conversion(model: TrainableModel, options: ConvertOptions, reader: TextReader) -> ConversionPlan:
    """Sample the text, and check that the model can be converted. This makes its attention bidirectional."""
    backend = model.backend
    stage_configs = _resolve_stage_configs(backend, options)
    memory_tokens = options.memory_tokens or compute_memory_tokens(backend, "lora", options, model.processes)
    bfloat16_steps = should_use_bfloat16(
        backend, options.bfloat16_steps, deterministic=options.deterministic, process_count=model.processes.size
    )
    trainer_configs = {
        stage: TrainerConfig.from_object(
            options,
            method="lora",
            lr=config.lr,
            batch_size=config.batch_size,
            memory_tokens=memory_tokens,
            bfloat16_steps=bfloat16_steps,
        )
        for stage, config in stage_configs.items()
    }
    was_causal = not is_bidirectional(backend)
    set_causal(backend, False)
    passages, sentences = _sample_texts(reader, options, stage_configs)
    sink_token_id = None
    if was_causal and options.anchor:
        sink_token_id = find_required_sink_token(backend, max(sentences, key=len))
    objectives: dict[ConversionStage, Objective[str]] = {}
    if "mntp" in options.stage:
        objectives["mntp"] = MaskedNextToken(passages, backend, options, stage_configs["mntp"], options.seed)
    if "simcse" in options.stage:
        simcse = SimCse(sentences, backend, stage_configs["simcse"], options.temperature, options.seed)
        simcse.check_views_differ(options.dropout, options.attention_dropout)
        objectives["simcse"] = simcse
    return ConversionPlan(
        settings=ConversionArguments.from_object(options),
        stage_configs=stage_configs,
        trainer_configs=trainer_configs,
        objectives=objectives,
        was_causal=was_causal,
        sink_token_id=sink_token_id,
        sentences=sentences,
        text_digest=hashlib.sha256(repr((passages, sentences)).encode()).hexdigest(),
    )


def describe_conversion(plan: ConversionPlan, encoder: Encoder, validation_texts: list[str]) -> str:
    backend = encoder.backend
    lines = [f"Plan: make {backend.model_files.name} bidirectional, on {backend.device}"]
    if plan.sink_token_id is not None:
        lines.append(f"  anchor: {backend.tokenizer.backend.id_to_token(plan.sink_token_id)} starts every text")
    forward_tokens = 0.0
    for stage, objective in plan.objectives.items():
        config = plan.stage_configs[stage]
        steps = format_count(config.steps, "step")
        lines.append(f"  {stage}: {steps}, batch size {config.batch_size}, learning rate {config.lr:.2g}")
        tokens_per_step = count_tokens(objective.get_batch(0).spans)
        forward_tokens += config.steps * tokens_per_step * METHOD_PROFILES["lora"].step_cost
    if validation_texts:
        validation_count = len(plan.stage_names) + (2 if plan.was_causal else 1)
        forward_tokens += validation_count * len(validation_texts) * estimate_mean_tokens(encoder, validation_texts)
    seconds = forward_tokens * benchmark_forward(encoder, plan.sentences) / encoder.processes.size
    lines.append(f"  estimated time: about {format_duration(seconds)}\n")
    return "\n".join(lines)


def convert_in_stages(
    run: PhaseStore, plan: ConversionPlan, model: TrainableModel, tracker_name: str | None
) -> Iterator[str]:
    """Convert `model` in place, and yield the name of each intermediate state, so that the caller can score it.

    Each trained stage is saved as an adapter on the previous one, and then merged into the weights.
    """
    backend = model.backend
    if plan.was_causal:
        set_causal(backend, True)
        yield "causal"
        set_causal(backend, False)
    if plan.sink_token_id is not None:
        backend.install_sink_token(plan.sink_token_id)
    yield "bidirectional"
    previous_stage = None
    with closing(MetricsLogger(run.path, tracker_name)) as metrics_logger:
        for stage, objective in plan.objectives.items():
            if isinstance(objective, SimCse) and plan.settings.standardise:
                sample = Random(0).sample(plan.sentences, min(_STANDARDIZATION_SAMPLE_SIZE, len(plan.sentences)))
                _add_standardization_layer(backend, objective.build_spans(sample))
                yield "standardised"
            settings = plan.trainer_configs[stage]
            steps = plan.stage_configs[stage].steps
            adapter = make_trainable(backend.model, settings)
            attention_dropout = plan.settings.attention_dropout if stage == "simcse" else 0.0
            trainer = Trainer(
                objective=objective,
                training_step=GradCacheStep(backend, settings, model.processes, attention_dropout),
                settings=settings,
                max_steps=steps,
                checkpoint_directory=run.checkpoint_directory / stage,
                metrics_logger=metrics_logger,
                progress_label=f"Training {stage}",
            )
            with run.record_phase(f"{stage} training"):
                trainer.train()
            model.save_adapter(run.path / "adapters" / stage, adapter, model.encoder.prompts, previous_stage)
            adapter.merge_adapter()
            metrics_logger.step_offset += steps
            previous_stage = stage
            yield stage


def _add_standardization_layer(backend: TorchBackend, spans: Sequence[Span]) -> None:
    """Add a dense layer that gives the embeddings of `spans` zero mean and equal variance in all dimensions.

    A few outlier dimensions dominate a language model's hidden states, so all cosine similarities are close to 1.
    Without this layer, SimCSE learns to separate sentences by those dimensions, which need not carry any meaning.
    """
    embeddings = backend.pool(spans, discard_progress)
    standard_deviations = embeddings.std(0) + np.finfo(np.float32).eps
    scales = np.minimum(np.median(standard_deviations) / standard_deviations, _MAX_STANDARDIZATION_SCALE)
    backend.add_projection(np.diag(scales), -scales * embeddings.mean(0))


def _resolve_stage_configs(
    backend: TorchBackend, arguments: ConversionStageArguments
) -> dict[ConversionStage, ConversionStageConfig]:
    """Fill in the unset `arguments`.

    A GPU gets LLM2Vec's sizes. Other devices get as many small batches as their budget allows, at higher rates.
    """
    budget = get_device_budget(backend)
    learning_rate = compute_default_learning_rate("lora", backend.hidden_size)
    defaults: dict[ConversionStage, ConversionStageConfig]
    if budget is GPU_BUDGET:
        defaults = {
            "mntp": ConversionStageConfig(steps=1000, batch_size=32, tokens=512, lr=max(learning_rate / 2, 5e-5)),
            "simcse": ConversionStageConfig(steps=1000, batch_size=128, tokens=128, lr=max(learning_rate / 6, 3e-5)),
        }
    else:
        steps = round(budget.compute / backend.model.non_embedding_parameter_count / _TOKENS_PER_STEP)
        steps = min(max(steps, _MIN_STEPS), _MAX_STEPS)
        defaults = {
            "mntp": ConversionStageConfig(steps=steps, batch_size=16, tokens=64, lr=0.75 * learning_rate),
            "simcse": ConversionStageConfig(steps=steps, batch_size=32, tokens=64, lr=0.5 * learning_rate),
        }
    return {
        stage: ConversionStageConfig(
            **{name: getattr(arguments, f"{stage}_{name}") or value for name, value in flatten_settings(config).items()}
        )
        for stage, config in defaults.items()
    }


def _sample_texts(
    reader: TextReader, options: ConvertOptions, stage_configs: dict[ConversionStage, ConversionStageConfig]
) -> tuple[list[str], list[str]]:
    """Sample, in one pass, as many passages as MNTP uses and as many sentences as SimCSE uses."""
    mntp = stage_configs["mntp"]
    simcse = stage_configs["simcse"]
    passages = Reservoir[str](mntp.steps * mntp.batch_size, options.seed)
    sentences = Reservoir[str](simcse.steps * simcse.batch_size, options.seed)
    min_characters = options.least_characters
    max_characters = _MAX_CHARACTERS_PER_TOKEN * max(mntp.tokens, simcse.tokens, 128)
    for article in reader.stream(options.text):
        for start in range(0, len(article.body), max_characters):
            passage = article.body[start : start + max_characters].strip()
            if len(passage) >= min_characters:
                passages.offer(passage)
        for sentence in split_sentences(article.body):
            if len(sentence) >= min_characters:
                sentences.offer(sentence[:max_characters])
    if len(set(sentences)) < 2:
        raise InputError(
            f"{describe_source(options.text)} has too few sentences of {min_characters} characters or more to train on."
        )
    if "mntp" in options.stage and not passages:
        raise InputError(
            f"Passages are cut at {max_characters:,} characters, and none reaches --least-characters {min_characters}. "
            "Lower that option."
        )
    return passages, sentences
