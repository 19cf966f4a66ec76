"""`convert`: turn a decoder language model into an encoder."""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from embedfit.config.arguments import DataArguments
from embedfit.config.options import ConvertOptions
from embedfit.config.parsing import bind_options, flatten_settings
from embedfit.data.loading import DataReader, TextReader, is_path
from embedfit.data_audit.cleaning import get_validation_split_name, prepare_for_scoring
from embedfit.data_audit.findings import Audit
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.assessment import SystemOutput, compute_results
from embedfit.metrics.measures import Measure
from embedfit.metrics.results import Results, ScoringProtocol
from embedfit.models.files import ModelFiles, open_model
from embedfit.report.model_card import ModelCardData, build_conversion_card
from embedfit.report.verdict import add_verdict
from embedfit.runs.artifacts import RunOutcome, check_services, publish_run, upload_model
from embedfit.runs.directory import InputRecord, RunDirectory, RunRequest
from embedfit.runs.receipt import SystemRecord
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import write_lines

if TYPE_CHECKING:
    from embedfit.training.conversion import ConversionPlan
    from embedfit.training.model import TrainableModel


@bind_options(ConvertOptions)
def convert(options: ConvertOptions) -> Results | None:
    """Make attention bidirectional, then train with masked next-token prediction and SimCSE on `text`.

    With `validation` (graded pairs or retrieval data), the model is scored after each stage, and the best one is
    saved.
    """
    run = RunDirectory(options.out)
    text = options.text
    reader = DataReader(options)
    text_reader = TextReader(DataArguments(columns=options.text_columns, encoding=options.encoding))
    if isinstance(text, str | os.PathLike) and not any(islice(text_reader.stream(text), 1)):
        raise InputError(f"{text} contains no text.")
    if is_path(text) and Path(text).is_file():
        reader.record_input(Path(text))

    raw_splits = {}
    split_name = ""
    audit = None
    evaluator = None
    if options.validation is not None:
        raw_splits = reader.read(options.validation, unsplit="validation")
        preferred_split = get_validation_split_name(raw_splits)
        audited, split_name = prepare_for_scoring(raw_splits, options, preferred_split, options.validation)
        audit = audited.audit
        evaluator = Evaluator(audited.splits[split_name], options)

    model_files = open_model(options.model, options.revision)
    if model_files.config.dense:
        raise InputError(f"{model_files.name} has a dense layer, but only a plain language model can be converted.")
    model_files = model_files.replace_config(pooling=(options.pooling,), pool_prompt=False)
    inputs = InputRecord.from_splits(raw_splits, reader.inputs, run.path)
    facts = {"the model": model_files.hashes, "the validation data": inputs.fingerprints}  # keys are stored
    request = RunRequest(options=options, inputs=inputs, identity_fields=facts, scored_split=split_name)
    run.check_identity(
        request, pending=["the text"]
    )  # the text is identified by its sample, whose size depends on the model
    check_services(options)

    results = _run_conversion(run, request, run.restore_options(options), model_files, text_reader, audit, evaluator)
    if results:
        upload_model(run.path, options)
    return results


def _run_conversion(
    run: RunDirectory,
    request: RunRequest,
    options: ConvertOptions,
    model_files: ModelFiles,
    text_reader: TextReader,
    audit: Audit | None,
    evaluator: Evaluator | None,
) -> Results | None:
    # These import torch, which takes seconds, so everything that can be checked without it comes first.
    from embedfit.training.conversion import describe_conversion, plan_conversion
    from embedfit.training.model import load_for_training

    with load_for_training(model_files, options, language_head="mntp" in options.stage) as model:
        plan = plan_conversion(model, options, text_reader)
        request = replace(request, identity_fields={**request.identity_fields, "the text": plan.text_digest})
        run.check_identity(request)
        if not options.check and (stored_results := run.load_results()):
            return stored_results
        validation_texts = [*evaluator.queries, *evaluator.documents.texts] if evaluator else []
        logger.info(describe_conversion(plan, model.encoder, validation_texts))
        if options.check:
            logger.info("The text, model and settings are valid. Nothing was trained or written.")
            return None
        protocol = evaluator.protocol if evaluator else ScoringProtocol.from_arguments(options, default_measures=())
        data_arguments = DataArguments.from_object(options, protect=None)
        settings = flatten_settings(data_arguments, model.encoder.get_arguments(), protocol) | plan.to_recipe()

        with run.claim(request, {"model": run.format_model_name(model_files), **settings}, model.processes):
            outputs, saved_stages = _run_stages(run, plan, model, evaluator, options.log_to)
            if evaluator:
                results = add_verdict(compute_results(outputs, evaluator.ground_truth, protocol))
            else:
                verdict = ["The model was converted, but not scored. Pass --validation, or use embedfit evaluate."]
                results = Results(systems=[], comparisons=[], protocol=protocol, queries=0, clusters=0, verdict=verdict)
            _write_model_card(run, model, saved_stages, results, options)
            system_name = saved_stages[-1] if evaluator else "converted"
            outcome = RunOutcome(
                results=results,
                audit=audit,
                evaluator=evaluator,
                outputs=outputs,
                systems={system_name: SystemRecord(model=system_name)},
                input_encoders={"source": model.encoder},
                output_encoders={system_name: model.encoder},
            )
            publish_run(run, request, outcome)
            return results


def _run_stages(
    run: RunDirectory,
    plan: "ConversionPlan",
    model: "TrainableModel",
    evaluator: Evaluator | None,
    tracker_name: str | None,
) -> tuple[list[SystemOutput], list[str]]:
    """Convert the model, and save it after the best stage, which is the last one if there is no `evaluator`.

    Return each stage's validation output, and the names of the stages that the saved model went through.
    """
    from embedfit.training.conversion import convert_in_stages

    candidate_stages = plan.stage_names or ["bidirectional"]
    outputs: list[SystemOutput] = []
    saved_stages: list[str] = []
    for stage in convert_in_stages(run, plan, model, tracker_name):
        if evaluator:
            retrievers = evaluator.build_dense_retrievers({stage: model.encoder}, f"Scoring {stage}")
            outputs += run.run_cached_phase(stage, list[SystemOutput], partial(evaluator.run_all, retrievers))
            score = evaluator.compute_primary_score(outputs[-1])
            logger.info(f"{stage}: validation {evaluator.protocol.measure[0]} {score:.4f}")
        if stage not in candidate_stages:
            continue
        if evaluator and saved_stages and _is_last_output_worse(outputs, saved_stages[-1], evaluator):
            logger.info(f"{stage} scores worse than {saved_stages[-1]} on validation, so it is not saved.")
            continue
        saved_stages = candidate_stages[: candidate_stages.index(stage) + 1]
        if evaluator or saved_stages == candidate_stages:  # otherwise a later stage would certainly replace it
            with run.record_phase("saving"):
                model.save(run.path / "model", model.encoder.prompts, model_card=[])
    return outputs, saved_stages


def _is_last_output_worse(outputs: list[SystemOutput], reference_stage: str, evaluator: Evaluator) -> bool:
    reference_output = next(output for output in outputs if output.name == reference_stage)
    difference = evaluator.compute_primary_score(outputs[-1]) - evaluator.compute_primary_score(reference_output)
    return difference * Measure.parse(evaluator.protocol.measure[0]).sign < 0


def _write_model_card(
    run: RunDirectory, model: "TrainableModel", saved_stages: list[str], results: Results, options: ConvertOptions
) -> None:
    if model.processes.is_main:
        card_data = ModelCardData.from_encoder(
            model.encoder, model.encoder.prompts, model.build_saved_settings(), options.text, options.credit
        )
        write_lines(run.path / "model" / "README.md", build_conversion_card(card_data, saved_stages, results))
