"""`evaluate`: score and compare models and long-text strategies on one split."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import msgspec

from embedfit.config.arguments import DEFAULT_MODEL, DataArguments, EncoderArguments
from embedfit.config.options import EvaluateOptions
from embedfit.config.parsing import bind_options, flatten_settings, to_list
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import prepare_for_scoring, summarize_synthetic_labels
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.compression import (
    CompressedRetriever,
    iter_compressed_retrievers,
    measure_query_latency,
    measure_throughput,
)
from embedfit.evaluation.contamination import TrainedQueries, build_slices
from embedfit.evaluation.evaluator import Evaluator, apply_passage_defaults, warn_on_unknown_tokens
from embedfit.metrics.assessment import SystemOutput, compute_results
from embedfit.metrics.results import BM25, Results, VectorSize
from embedfit.models.files import ModelFiles, open_model
from embedfit.report.verdict import add_verdict
from embedfit.retrieval.lexical import Bm25Retriever
from embedfit.retrieval.pipeline import DEFAULT_FUSION_WEIGHTS, PipelineConfig, SearchPipeline
from embedfit.runs.artifacts import RunOutcome, publish_run
from embedfit.runs.directory import InputRecord, RunDirectory, RunRequest
from embedfit.runs.receipt import SystemRecord
from embedfit.utils.errors import InputError
from embedfit.utils.files import redact_path
from embedfit.utils.process import ProcessGroup
from embedfit.utils.serialization import Json

Model = ModelFiles | Encoder | None
"""A model to evaluate. None is BM25."""


@bind_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Results:
    """Score each model with each long-text strategy, and compare every system with the first one."""
    run = None if options.out is None else RunDirectory(options.out)
    reader = DataReader(options)
    default_split = "test" if options.test is None else "train"
    raw_splits = reader.read(
        options.data, test=options.test, corpus=options.corpus, queries=options.queries, unsplit=default_split
    )
    audited, split_name = prepare_for_scoring(raw_splits, options, options.split, options.data)
    models = _open_models(options)
    model_files = [files for files in map(_get_model_files, models.values()) if files]
    trained_queries = TrainedQueries.from_models([] if options.keep_trained else model_files)
    audited, excluded_count = trained_queries.exclude_from_split(audited, split_name)
    evaluator = Evaluator(audited.splits[split_name], options, build_slices(audited, split_name, options.same))
    encoder_options = apply_passage_defaults(options, raw_splits[split_name].corpus)
    compute_outcome = partial(
        score_systems, evaluator, fuse=options.fuse, sizes=options.sizes, excluded_count=excluded_count
    )
    if run is None:
        return compute_outcome(load_systems(models, encoder_options)).results

    model_names = [run.format_model_name(files) if files else BM25 for files in map(_get_model_files, models.values())]
    inputs = InputRecord.from_splits(raw_splits, reader.inputs, run.path)
    # The keys of `facts` are stored in `run.json`.
    facts: Json = {"the data": inputs.fingerprints, "the models": [files.hashes for files in model_files]}
    if encoder_arguments := [model.get_arguments() for model in models.values() if isinstance(model, Encoder)]:
        facts["the encoders"] = encoder_arguments
    facts |= {
        "split": split_name,
        "fuse": options.fuse,
        "model": model_names,
        "keep_trained": options.keep_trained or None,
        "sizes": options.sizes or None,
    }
    options = EvaluateOptions.from_object(options, split=split_name, measure=evaluator.protocol.measure)
    request = RunRequest(options=options, inputs=inputs, identity_fields=facts, scored_split=split_name)
    run.check_identity(request)
    if stored_results := run.load_results():
        return stored_results
    systems = load_systems(_redact_model_names(models), encoder_options)
    settings = flatten_settings(
        DataArguments.from_object(options, task=audited.audit.task),
        EncoderArguments.from_object(encoder_options),
        evaluator.protocol,
    )
    with run.claim(request, {"model": model_names, **settings}, ProcessGroup()):
        with run.record_phase("scoring"):
            outcome = replace(compute_outcome(systems), audit=audited.audit)
        publish_run(run, request, outcome)
    return outcome.results


def _open_models(options: EvaluateOptions) -> dict[str, Model]:
    models: dict[str, Model] = {}
    for model in to_list(options.model) or [DEFAULT_MODEL]:
        if isinstance(model, Encoder):
            models[_make_unique_name(model.backend.model_files.name, models)] = model
        elif isinstance(model, str | os.PathLike):
            models[os.fspath(model)] = None if model == BM25 else open_model(model, options.revision)
        else:
            raise InputError(
                f"--model must be a Hub name, a directory or an embedfit.Encoder, not a {type(model).__name__}."
            )
    return models


def _get_model_files(model: Model) -> ModelFiles | None:
    return model.backend.model_files if isinstance(model, Encoder) else model


def _make_unique_name(name: str, existing_names: Collection[str]) -> str:
    """Return `name`, with the suffix " (2)", " (3)" and so on if it is in `existing_names`."""
    candidates = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_names)


def _redact_model_names(models: Mapping[str, Model]) -> dict[str, Model]:
    """Return `models` under names that contain no directory of the user, because run directories get shared."""
    renamed: dict[str, Model] = {}
    for model in models.values():
        model_files = _get_model_files(model)
        name = _make_unique_name(model_files.get_reference(redact_path), [BM25, *renamed]) if model_files else BM25
        renamed[name] = model
    return renamed


def load_systems(models: Mapping[str, Model], options: EvaluateOptions) -> list[dict[str, Encoder]]:
    """Return, for each model, an encoder for each long-text strategy, by system name. BM25 has no encoders.

    All models are loaded before any is scored, so that an invalid model fails early.
    """
    strategies = list(dict.fromkeys(to_list(options.long)))
    first_strategy = strategies[0] if strategies else None
    has_several_models = sum(model is not None for model in models.values()) > 1
    systems: list[dict[str, Encoder]] = []
    for name, model in models.items():
        if model is None:
            systems.append({})
            continue
        if isinstance(model, Encoder):  # An `Encoder` keeps its other settings.
            encoder = model.copy_with(strategy=model.get_strategy(first_strategy) if first_strategy else None)
        else:
            encoder = Encoder.from_model_files(model, EncoderArguments.from_object(options, long=first_strategy))
        encoder.enable_cache()
        if len(strategies) > 1:
            prefix = f"{name} " if has_several_models else ""
            systems.append(
                {prefix + long: encoder.copy_with(strategy=encoder.get_strategy(long)) for long in strategies}
            )
        else:
            systems.append({name: encoder})
    return systems


def score_systems(
    evaluator: Evaluator,
    systems: list[dict[str, Encoder]],
    *,
    fuse: bool = False,
    sizes: bool = False,
    excluded_count: int = 0,
) -> RunOutcome:
    """Score `systems`, in the form that `load_systems` returns, one model at a time to limit memory use.

    `sizes` adds each system's compressed variants. `fuse` adds each system's fusion with BM25, after all others.
    """
    outputs: list[SystemOutput] = []
    fused_outputs: list[SystemOutput] = []
    vector_sizes: list[VectorSize] = []
    records: dict[str, SystemRecord] = {}
    all_encoders = {name: encoder for encoders in systems for name, encoder in encoders.items()}
    bm25 = Bm25Retriever(evaluator.documents)
    for encoders in systems:
        if not encoders:
            outputs.append(evaluator.run(BM25, bm25))
            records[BM25] = SystemRecord()
            continue
        warn_on_unknown_tokens(next(iter(encoders.values())), evaluator.dataset)
        pipelines = SearchPipeline.from_model_variants(encoders, evaluator.documents, evaluator.queries)
        dense_records = {}
        for name, pipeline in pipelines.items():
            document_model = None
            if pipeline.config.document_model and pipeline.dense.document_encoder:
                document_model = f"{name} documents"
                all_encoders[document_model] = pipeline.dense.document_encoder
            dense_records[name] = SystemRecord(model=name, document_model=document_model)
            records[name] = msgspec.structs.replace(dense_records[name], hybrid=pipeline.is_hybrid)
            # The threshold applies to cosine similarities, not to a hybrid's fused scores.
            threshold = None if pipeline.is_hybrid else pipeline.threshold
            outputs.append(replace(evaluator.run(name, pipeline), threshold=threshold))
        if sizes:
            for name, pipeline in pipelines.items():
                for retriever, vector_size in _measure_sizes(evaluator, name, pipeline):
                    vector_sizes.append(vector_size)
                    if vector_size.system != name:
                        outputs.append(evaluator.run(vector_size.system, retriever))
                        records[vector_size.system] = msgspec.structs.replace(
                            dense_records[name], dimensions=retriever.dimensions, storage=retriever.storage
                        )
        if fuse:
            for name, pipeline in pipelines.items():
                fused_name = f"{name} with bm25"
                config = PipelineConfig(weights=DEFAULT_FUSION_WEIGHTS)
                fused_pipeline = SearchPipeline(pipeline.dense, config, stored_arrays=bm25.to_arrays())
                fused_outputs.append(evaluator.run(fused_name, fused_pipeline))
                records[fused_name] = msgspec.structs.replace(dense_records[name], fuse=True)
    outputs += fused_outputs
    results = msgspec.structs.replace(
        compute_results(outputs, evaluator.ground_truth, evaluator.protocol),
        left_out=excluded_count,
        sizes=vector_sizes,
        model_labelled=summarize_synthetic_labels({"test": evaluator.dataset}),
    )
    return RunOutcome(
        results=add_verdict(results), evaluator=evaluator, outputs=outputs, systems=records, input_encoders=all_encoders
    )


def _measure_sizes(
    evaluator: Evaluator, model_name: str, pipeline: SearchPipeline
) -> Iterator[tuple[CompressedRetriever, VectorSize]]:
    """Yield each compressed retriever with its size and speed.

    The uncompressed retriever is the system `model_name` itself, unless that system is a hybrid.
    """
    encoder = pipeline.dense.query_encoder
    throughput = measure_throughput(encoder, evaluator.documents.texts)
    latency = measure_query_latency(encoder, evaluator.queries)
    for index, retriever in enumerate(iter_compressed_retrievers(pipeline.dense)):
        is_model_system = index == 0 and not pipeline.is_hybrid
        vector_size = VectorSize(
            system=model_name if is_model_system else f"{model_name}, {retriever.label}",
            model=model_name,
            vectors=retriever.label,
            bytes_a_vector=retriever.bytes_per_vector,
            documents_a_second=throughput,
            query_milliseconds=latency,
        )
        yield retriever, vector_size
