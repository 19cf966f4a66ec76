"""The `export` command, which writes a model as ONNX or with fewer dimensions, and verifies the result."""

import os
from pathlib import Path
from random import Random

import msgspec

from embedfit.config.arguments import EncoderArguments, EvaluationArguments
from embedfit.config.options import ExportOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import get_validation_split_name, prepare_for_scoring
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.onnx.backend import import_runtime
from embedfit.evaluation.contamination import build_slices, find_export_sources
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.results import Results
from embedfit.models.files import open_model
from embedfit.pipelines.evaluate import score_systems
from embedfit.retrieval.quantization import fit_projection
from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError, require_extra
from embedfit.utils.files import require_empty_directory, write_atomically

_MAX_PROJECTION_DOCUMENTS = 20_000


class ExportSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `export`."""

    format: int = 1
    megabytes: float
    """The size of the exported weights."""
    fused_attention: bool
    largest_difference: float
    """The maximum absolute difference between the export's and the model's embeddings of the probe texts."""
    least_cosine: float
    """The minimum cosine similarity between those embeddings."""
    validation: Results | None = None


@bind_options(ExportOptions)
def export(options: ExportOptions) -> ExportSummary:
    """Export a model to a directory that `Encoder` and the other commands can load. An ONNX export needs no torch.

    With `validation`, the result also compares the scores of the model and the export.
    """
    _validate_options(options)
    is_onnx = options.format == "onnx"
    # Read the data first, so that invalid data fails before the export.
    evaluator = None if options.validation is None else _build_evaluator(options)
    projection_texts = [] if options.dimensions is None else _sample_projection_texts(options, evaluator)
    model_files = open_model(options.model, options.revision)
    if model_files.exported:
        raise InputError(f"{model_files.name} is already an export. Pass the model that it was exported from.")

    from embedfit.encoding.onnx.export import can_fuse_attention, verify_export, write_onnx
    from embedfit.encoding.torch.backend import TorchBackend, build_saved_settings, save_model

    arguments = EncoderArguments(device="cpu", precision="float32", plain_usage=options.plain_usage)
    backend = TorchBackend(model_files, arguments, training=True)
    routing_config = model_files.saved.routes
    if options.dimensions is not None:
        projection = _compute_projection(Encoder.from_backend(backend, arguments), projection_texts, options.dimensions)
        backend.add_projection(projection)
        if routing_config and routing_config.threshold is not None:
            logger.info("The export has no out-of-scope threshold, because the projection changes the similarities.")
            routing_config = msgspec.structs.replace(routing_config, threshold=None)
    encoder = Encoder.from_backend(backend, arguments)
    saved_settings = msgspec.structs.replace(
        build_saved_settings(backend, encoder.strategy, routing_config),
        sources=find_export_sources(model_files, Path(options.out)),
    )

    logger.info("Exporting.")
    with write_atomically(Path(options.out).resolve()) as temporary_directory:
        if is_onnx:
            accuracy = write_onnx(backend, temporary_directory, saved_settings, int8=options.int8)
        else:
            save_model(backend, temporary_directory, encoder.prompts, saved_settings)
            accuracy = verify_export(encoder, temporary_directory)
        weight_paths = [*temporary_directory.glob("onnx/*"), *temporary_directory.glob("*.safetensors")]
        weight_bytes = sum(path.stat().st_size for path in weight_paths)

    validation_results = None
    if evaluator:
        original = Encoder.from_model_files(open_model(model_files.root) if model_files.run else model_files, arguments)
        original.enable_cache()
        validation_results = score_systems(
            evaluator, [{model_files.name: original}, {os.fspath(options.out): Encoder(options.out)}]
        ).results
    return ExportSummary(
        megabytes=weight_bytes / 1e6,
        fused_attention=is_onnx and can_fuse_attention(backend),
        largest_difference=accuracy.max_difference,
        least_cosine=accuracy.min_cosine,
        validation=validation_results,
    )


def _validate_options(options: ExportOptions) -> None:
    """Check the options, the output directory and the required packages."""
    if options.int8 and options.format != "onnx":
        raise InputError("--int8 requires --format onnx.")
    require_empty_directory(Path(options.out))
    if options.format == "onnx":
        import_runtime()
        require_extra("onnxscript", "onnx")


def _build_evaluator(options: ExportOptions) -> Evaluator:
    reader = DataReader(options)
    raw_splits = reader.read(options.validation, corpus=options.corpus, queries=options.queries, unsplit="test")
    dataset, split_name = prepare_for_scoring(
        raw_splits, options, get_validation_split_name(raw_splits), options.validation
    )
    slices = build_slices(dataset, split_name, options.same)
    return Evaluator(dataset.splits[split_name], EvaluationArguments(), slices)


def _sample_projection_texts(options: ExportOptions, evaluator: Evaluator | None) -> list[str]:
    """Return up to `_MAX_PROJECTION_DOCUMENTS` distinct documents, from the validation data or from `corpus`."""
    if evaluator is None and options.corpus is None:
        raise InputError("--dimensions fits a projection on your documents. Give them with --corpus.")
    texts = (
        evaluator.documents.texts
        if evaluator
        else [document.text for document in DataReader(options).read_texts(options.corpus).values()]
    )
    unique_texts = list(dict.fromkeys(texts))
    if len(unique_texts) <= _MAX_PROJECTION_DOCUMENTS:
        return unique_texts
    return Random(0).sample(unique_texts, _MAX_PROJECTION_DOCUMENTS)


def _compute_projection(encoder: Encoder, texts: list[str], dimensions: int) -> FloatArray:
    if not 0 < dimensions < encoder.dimension:
        raise InputError(f"--dimensions must be from 1 to {encoder.dimension - 1} for this model, not {dimensions}.")
    encoder.enable_cache()
    [embeddings] = encoder.embed(texts, "document", [encoder.strategy], "Encoding")
    if len(embeddings.vectors) < dimensions:
        raise InputError(
            f"The corpus gives {format_count(len(embeddings.vectors), 'vector')}, too few to fit a projection to "
            f"{dimensions} dimensions. Pass more documents."
        )
    return fit_projection(embeddings.vectors, dimensions)
