"""`fit`: load, audit, plan, score the baselines, train, fit the hybrid, evaluate and save."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from embedfit.config.arguments import DEFAULT_MODEL, DataArguments
from embedfit.config.options import FitOptions
from embedfit.config.parsing import bind_options, flatten_settings, to_list
from embedfit.data.loading import DataReader, describe_source, is_path
from embedfit.data.types import RawSplit
from embedfit.data_audit.cleaning import AuditedDataset, prepare_for_training, summarize_synthetic_labels
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.contamination import TrainedQueries, build_slices
from embedfit.evaluation.evaluator import Evaluator, apply_passage_defaults, encode_datasets, warn_on_unknown_tokens
from embedfit.metrics.assessment import TRUNCATED, UNPROMPTED, SystemOutput, compute_fit_results
from embedfit.metrics.measures import parse_measures
from embedfit.metrics.results import BASE, BM25, FITTED, HYBRID, ModelSelection, Results
from embedfit.metrics.routing import choose_threshold
from embedfit.models.files import ModelFiles, ModelReference, RoutingConfig, open_model
from embedfit.report.audit import format_audit
from embedfit.report.model_card import ModelCardData, build_fit_card
from embedfit.report.verdict import add_verdict
from embedfit.retrieval.dense import DenseRetriever
from embedfit.retrieval.lexical import Bm25Retriever
from embedfit.retrieval.pipeline import PipelineConfig, SearchPipeline, save_run_config
from embedfit.runs.artifacts import RunOutcome, check_services, publish_run, upload_model
from embedfit.runs.datasets import load_snapshot, save_snapshot, save_test_split
from embedfit.runs.directory import InputRecord, RunDirectory, RunRequest, hash_sources
from embedfit.runs.receipt import SystemRecord
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, NoPairsError
from embedfit.utils.serialization import write_json

if TYPE_CHECKING:
    from embedfit.training.model import TrainableModel

_LABELING_ADVICE = """If you have only documents, generate the labels first, by the first of these methods that applies:
  from a search log:      embedfit label {0} --queries LOG --out pairs.csv
  with a language model:  embedfit label {0} --llm URL --llm-model NAME --out pairs.csv
  from nothing else:      embedfit label {0} --out pairs.csv
Then run: embedfit fit pairs.csv --corpus {0} --out RUN
Or search them with no training: embedfit index {0} --fuse --out INDEX"""


@bind_options(FitOptions)
def fit(options: FitOptions) -> Results | None:
    """Fine-tune search on `data`, and write the run to `out`. Calling it again with the same arguments resumes the run.

    The result is None after `check=True`, or after a pause by `stop_after_epoch`.
    """
    start_time = time.monotonic()
    run = RunDirectory(options.out)
    parse_measures([*options.measure, options.select or ""])

    # Load. A run whose input files are unchanged does not parse them again.
    source_digests = hash_sources(options)
    audited = None if run.is_finished else load_snapshot(run.path)
    inputs = run.find_inputs(source_digests) if audited or (run.is_finished and not options.check) else None
    raw_splits: dict[str, RawSplit] = {}
    if inputs is None:
        reader = DataReader(options)
        raw_splits = _read_splits(reader, options)
        inputs = InputRecord.from_splits(raw_splits, reader.inputs, run.path, source_digests)
    base_models = _open_base_models(options)
    reranker = None if options.reranker is None else open_model(options.reranker)
    request = RunRequest(options=options, inputs=inputs, identity_fields=_collect_facts(inputs, base_models, reranker))
    run.check_identity(request)
    check_services(options)

    results = None if options.check else run.load_results()
    if results is None:
        # Audit.
        if run.state.resolved:
            options = replace(run.restore_options(options), time=None)
        if audited is None:
            options = apply_passage_defaults(options, raw_splits["train"].corpus)
            audited = prepare_for_training(raw_splits, options, trial=options.trial)
            run.check_splits(audited)
        results = _run_fit(run, request, options, audited, base_models, reranker, start_time)
    if results:
        upload_model(run.path, options)
    return results


def _run_fit(
    run: RunDirectory,
    request: RunRequest,
    options: FitOptions,
    audited: AuditedDataset,
    base_models: list[ModelFiles],
    reranker: ModelFiles | None,
    start_time: float,
) -> Results | None:
    # These import torch, which takes seconds, so everything that can be checked without it comes first.
    from embedfit.encoding.torch.cross_encoder import check_reranker
    from embedfit.training.hybrid import fit_hybrid, supports_hybrid
    from embedfit.training.model import load_for_training
    from embedfit.training.stages import train
    from embedfit.training.timing import create_plan
    from embedfit.training.validation import get_best_model, score_base_models

    inherited_queries = TrainedQueries.from_models(base_models)
    scored, excluded_count = inherited_queries.exclude_from_split(audited, "test")
    test = Evaluator(scored.splits["test"], options, build_slices(scored, "test", options.same))
    primary_measure = test.protocol.measure[0]
    if reranker:
        check_reranker(reranker)
        if not supports_hybrid(test):
            raise InputError("--reranker needs the task search or route, and a rank-based measure.")

    # Plan.
    selection_measure = options.select or primary_measure
    if len(base_models) > 1 and not run.state.model_scores:
        run.state.model_scores = score_base_models(base_models, scored.splits["validation"], options, selection_measure)
    base_model = get_best_model(base_models, run.state.model_scores, selection_measure)
    with load_for_training(base_model, options) as model:
        base_encoder = model.encoder
        scored = scored.add_length_statistics(base_encoder.find_long_texts)
        splits = scored.splits
        logger.info(format_audit(scored.audit, examples=1))
        plan, plan_description = create_plan(splits, model, options, primary_measure, start_time)
        logger.info(plan_description)
        warn_on_unknown_tokens(base_encoder, splits["train"])
        if options.check:
            logger.info("The data, model and settings are valid. Nothing was trained or written.")
            return None
        data_arguments = DataArguments.from_object(options, task=scored.audit.task)
        settings = flatten_settings(data_arguments, base_encoder.get_arguments(), test.protocol, plan.settings)

        with run.claim(request, {"model": run.format_model_name(base_model), **settings}, model.processes):
            if model.processes.is_main:
                if audited.raw_splits:  # otherwise it was loaded from the snapshot
                    save_snapshot(run.path, audited)
                write_json(run.path / "audit.json", scored.audit)
                inherited_queries.add_datasets([splits["train"], splits["validation"]]).save(run.path)
                save_test_split(run.path, test.dataset)

            # Baselines. `base_retrievers` holds the corpus embeddings from before any weight changes.
            base_encoder.enable_cache(run.embedding_cache)
            systems = _ScoredSystems(run, test)
            systems.add(BM25, Bm25Retriever(test.documents), SystemRecord())
            base_retrievers = {"test": systems.add_base(base_encoder)}
            base_splits = {name: splits[name] for name in plan.splits_to_encode}
            base_retrievers = encode_datasets(base_encoder, base_splits, base_retrievers, f"Encoding ({BASE})")

            # Train.
            reranker_reference = ModelReference.from_model_files(reranker) if reranker else None
            adapter, selection = train(run, plan, model, splits, base_retrievers, reranker_reference, options)
            encoder = base_encoder.copy_with(prompts=plan.prompts if selection.step else base_encoder.prompts)
            model.supervised = True
            if plan.settings.method in ("lora", "affine"):
                model.save_adapter(run.path / "adapter", adapter, encoder.prompts)
            adapter.merge_adapter()

            # Score the fine-tuned model. The base's corpus embeddings stay valid unless the document encoder changed.
            retrievers = base_retrievers if selection.keeps_base_vectors or not selection.step else {}
            del base_retrievers
            retrievers["test"] = systems.add_fitted(selection, encoder, base_encoder, retrievers.get("test"))
            document_encoder = base_encoder if selection.keeps_base_vectors else encoder
            document_model = (
                ModelReference.from_model_files(model.backend.model_files) if selection.keeps_base_vectors else None
            )
            pipeline = SearchPipeline(retrievers["test"], PipelineConfig(document_model=document_model))

            # Fit the threshold and the hybrid, both on the validation split.
            validation = Evaluator(splits["validation"], replace(plan.selection_arguments, measure=[primary_measure]))
            validation_retriever = None
            if test.dataset.task.predicts_classes or (supports_hybrid(test) and not validation.dataset.synthetic):
                label = f"Encoding ({FITTED})"
                retrievers = encode_datasets(document_encoder, {"validation": validation.dataset}, retrievers, label)
                validation_retriever = retrievers["validation"].cache_queries(validation.queries, encoder)
            if validation_retriever and test.dataset.task.predicts_classes:
                threshold = run.run_cached_phase(
                    "threshold", float, partial(_fit_threshold, validation, validation_retriever)
                )
                model.routing_config = RoutingConfig(threshold=threshold, none=options.none)
                systems.outputs[FITTED] = replace(systems.outputs[FITTED], threshold=threshold)
            if supports_hybrid(test):
                pipeline = fit_hybrid(run, pipeline, reranker_reference, scored, validation, validation_retriever)
                record = msgspec.structs.replace(systems.records[FITTED], hybrid=pipeline.is_hybrid)
                systems.add(HYBRID, pipeline, record)
                selection = msgspec.structs.replace(selection, hybrid=pipeline.config.weights)

            # Evaluate.
            selection = msgspec.structs.replace(selection, race=dict(run.state.model_scores))
            results = _compute_results(systems, selection, splits, excluded_count, is_trial=options.trial)

            # Save.
            if model.processes.is_main and (selection.hybrid or document_model):
                save_run_config(run.path, pipeline.config, pipeline.context.training_queries)
            _save_model(run, model, encoder, scored, results, options)
            outcome = RunOutcome(
                results=results,
                audit=scored.audit,
                evaluator=test,
                outputs=list(systems.outputs.values()),
                systems=systems.records,
                input_encoders={BASE: base_encoder},
                output_encoders=systems.fitted_encoders,
            )
            publish_run(run, request, outcome)
            return results
    return None  # `run.claim` suppressed a planned pause


@dataclass
class _ScoredSystems:
    """The output of each system on the test split, and the records from which `verify --rerun` rebuilds them."""

    run: RunDirectory
    test: Evaluator
    outputs: dict[str, SystemOutput] = field(default_factory=dict)
    records: dict[str, SystemRecord] = field(default_factory=dict)
    fitted_encoders: dict[str, Encoder] = field(default_factory=dict)
    _base_outputs: list[SystemOutput] = field(default_factory=list)

    def add(self, name: str, retriever: Bm25Retriever | DenseRetriever | SearchPipeline, record: SystemRecord) -> None:
        self.outputs[name] = self.run.run_cached_phase(name, SystemOutput, partial(self.test.run, name, retriever))
        self.records[name] = record

    def add_base(self, encoder: Encoder) -> DenseRetriever:
        retriever, self._base_outputs = self._score_encoders(BASE, _add_truncated_variant(BASE, encoder))
        self.outputs[BASE] = self._base_outputs[0]
        self.records[BASE] = SystemRecord(model=BASE)
        return retriever

    def add_fitted(
        self, selection: ModelSelection, encoder: Encoder, base_encoder: Encoder, base_retriever: DenseRetriever | None
    ) -> DenseRetriever:
        """`base_retriever` is given if the documents keep the base's embeddings."""
        encoders = _add_truncated_variant(FITTED, encoder)
        if base_retriever is None:
            retriever, outputs = self._score_encoders(FITTED, encoders)
        elif selection.step:
            retriever = base_retriever.cache_queries(self.test.queries, encoder)
            outputs = [self.run.run_cached_phase(FITTED, SystemOutput, partial(self.test.run, FITTED, retriever))]
        else:  # the untrained model won, and is scored already
            retriever = base_retriever
            outputs = [replace(output, name=name) for output, name in zip(self._base_outputs, encoders, strict=False)]
        if encoder.prompts != base_encoder.prompts:
            encoders[UNPROMPTED] = encoder.copy_with(prompts=base_encoder.prompts)
            outputs += self._score_encoders(UNPROMPTED, {UNPROMPTED: encoders[UNPROMPTED]})[1]
        document_model = BASE if selection.keeps_base_vectors else None
        for output in outputs:
            self.outputs[output.name] = output
            self.records[output.name] = SystemRecord(model=output.name, document_model=document_model)
            self.fitted_encoders[output.name] = encoders[output.name]
        return retriever

    def _score_encoders(self, name: str, encoders: Mapping[str, Encoder]) -> tuple[DenseRetriever, list[SystemOutput]]:
        """Return the retriever of `name`, and the outputs. The truncated variant is omitted if no text is long."""
        with self.run.record_phase(f"{name} encoding"):
            retrievers = self.test.build_dense_retrievers(encoders, f"Encoding ({name})")
        outputs = self.run.run_cached_phase(name, list[SystemOutput], partial(self.test.run_all, retrievers))
        has_long_texts = outputs[0].lengths and outputs[0].lengths.long_text_count
        return retrievers[name], outputs if has_long_texts else outputs[:1]


def _add_truncated_variant(name: str, encoder: Encoder) -> dict[str, Encoder]:
    """Other runtimes truncate long texts. Under `mean`, scoring that variant costs no additional forward pass."""
    if encoder.strategy.long == "truncate":
        return {name: encoder}
    return {name: encoder, TRUNCATED: encoder.copy_with(strategy=encoder.get_strategy("truncate"))}


def _read_splits(reader: DataReader, options: FitOptions) -> dict[str, RawSplit]:
    try:
        raw_splits = reader.read(
            options.data,
            validation=options.validation,
            test=options.test,
            corpus=options.corpus,
            queries=options.queries,
        )
    except NoPairsError as error:
        documents = shlex.quote(os.fspath(options.data)) if is_path(options.data) else "DOCS"
        raise NoPairsError(f"{error}\n\n{_LABELING_ADVICE.format(documents)}") from None
    if "train" not in raw_splits:
        raise InputError(
            f"{describe_source(options.data)} has no training split, only {' and '.join(raw_splits)}, which is never "
            "trained on. Pass the training data first, and this data as --test."
        )
    return raw_splits


def _open_base_models(options: FitOptions) -> list[ModelFiles]:
    names = list(dict.fromkeys(to_list(options.model))) or [DEFAULT_MODEL]
    if len(names) > 1 and options.revision:
        raise InputError("--revision applies to one model, but several are given.")
    return [open_model(name, options.revision) for name in names]


def _collect_facts(inputs: InputRecord, models: list[ModelFiles], reranker: ModelFiles | None) -> dict[str, object]:
    """Return the hashes that identify the run. The keys are stored in `run.json`."""
    return {
        "the model": models[0].hashes if len(models) == 1 else [model.hashes for model in models],
        "the reranker": reranker and reranker.hashes,
        **{f"the {name} data": fingerprint for name, fingerprint in inputs.fingerprints.items()},
    }


def _fit_threshold(validation: Evaluator, retriever: DenseRetriever) -> float:
    output = validation.run(FITTED, retriever)
    return choose_threshold(output.ranking, validation.ground_truth.qrels, output.out_of_scope or [])


def _compute_results(
    systems: _ScoredSystems,
    selection: ModelSelection,
    splits: Mapping[str, RetrievalDataset],
    excluded_count: int,
    *,
    is_trial: bool,
) -> Results:
    contrasts = [(FITTED, BASE), (FITTED, BM25)]
    if selection.hybrid:
        contrasts.append((HYBRID, FITTED))
    if len(selection.hybrid or ()) > 1:
        contrasts.append((HYBRID, BASE))
    test = systems.test
    results = compute_fit_results(
        list(systems.outputs.values()), test.ground_truth, test.protocol, contrasts, selection
    )
    results = msgspec.structs.replace(
        results, left_out=excluded_count, model_labelled=summarize_synthetic_labels(splits)
    )
    return add_verdict(results, trial=is_trial)


def _save_model(
    run: RunDirectory,
    model: "TrainableModel",
    encoder: Encoder,
    audited: AuditedDataset,
    results: Results,
    options: FitOptions,
) -> None:
    card_data = ModelCardData.from_encoder(
        model.encoder, encoder.prompts, model.build_saved_settings(), options.data, options.credit
    )
    test_name = None if options.test is None else describe_source(options.test)
    with run.record_phase("saving"):
        card = build_fit_card(card_data, test_name, audited.audit, run.state.resolved, results)
        model.save(run.path / "model", encoder.prompts, card)
