"""`index`: create or update an index."""

import os
from pathlib import Path

from embedfit.config.arguments import DEFAULT_MODEL, EncoderArguments
from embedfit.config.options import IndexOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import DataReader, is_path
from embedfit.data.sources import is_document
from embedfit.data.types import Corpus, FileCorpus, TextSelection
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.quick_start import cache_onnx_export
from embedfit.evaluation.evaluator import apply_passage_defaults
from embedfit.indexes.documents import find_root, infer_root, rebase_ids, select_routing_examples
from embedfit.indexes.index import open_index_model, resolve_encoder_arguments
from embedfit.indexes.reader import (
    MANIFEST_FILE,
    CorruptIndexError,
    Manifest,
    hash_path,
    open_query_model,
    read_index,
    read_manifest,
    recover_manifest,
)
from embedfit.indexes.updating import Changes, IndexConfig, update_index
from embedfit.indexes.vector_store_sync import VectorStoreSync
from embedfit.indexes.writer import check_index_directory, delete_retired_generations, delete_unused_models, lock_index
from embedfit.models.files import open_model
from embedfit.retrieval.pipeline import (
    DEFAULT_FUSION_WEIGHTS,
    PipelineConfig,
    open_document_model,
    read_run_config,
    read_training_queries,
)
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, ResourceError


@bind_options(IndexOptions)
def index(options: IndexOptions) -> Changes:
    """Create or update the index at `out`, so that it contains exactly `documents`.

    With `add`, its other documents are kept. Only new and changed texts are encoded.
    """
    if options.detach and options.to:
        raise InputError("--detach and --to are mutually exclusive.")
    directory = Path(options.out)
    check_index_directory(directory)
    manifest_bytes = _read_manifest_bytes(directory)
    manifest = None if manifest_bytes is None else _load_manifest(options)
    corpus, source_roots = _read_corpus(options, manifest)
    database_sync = _create_database_sync(options, manifest)

    revision = options.revision or (manifest.settings.revision if manifest else None)
    model = None if options.model is None else open_model(options.model, revision)
    document_model = model and open_document_model(model)
    query_model = None if document_model is model else model
    if model is None:
        query_model = open_query_model(directory, manifest)
    if manifest:
        long = options.long or (model.saved.long if model and query_model else None)
        settings = resolve_encoder_arguments(directory, manifest, EncoderArguments.from_object(options, long=long))
        encoder = Encoder.from_model_files(open_index_model(directory, manifest, document_model), settings)
    else:
        encoder = Encoder.from_model_files(
            document_model or open_model(DEFAULT_MODEL, options.revision), apply_passage_defaults(options, corpus)
        )
    search_model = query_model or encoder.backend.model_files
    corpus, routing = select_routing_examples(corpus, options, manifest, search_model.saved.routes)
    model_config = read_run_config(model.run) if model else None
    run_path = model.run if model and not options.fuse else None
    config = IndexConfig(
        pipeline=PipelineConfig(weights=DEFAULT_FUSION_WEIGHTS) if options.fuse else model_config,
        training_queries=read_training_queries(run_path),
        query_model=query_model,
        routing=routing,
        database=database_sync.destination if database_sync else None,
        source_roots=source_roots,
    )
    encoder.enable_cache()  # so that an interrupted first run resumes from the cache

    with lock_index(directory):
        if _read_manifest_bytes(directory) != manifest_bytes:
            raise ResourceError(f"Another process changed {directory} during this update. Run the command again.")
        changes = update_index(options, manifest, corpus, encoder, config)
        delete_retired_generations(directory)  # only now has this process unmapped the old arrays
        delete_unused_models(directory)
        if database_sync:
            database_sync.synchronize()
        elif manifest and manifest.database:
            logger.info("The index is detached from its database. The table still exists, and is no longer updated.")
    cache_onnx_export(
        open_query_model(directory, read_manifest(directory)) or encoder.backend.model_files, encoder.get_arguments()
    )
    return changes


def _read_manifest_bytes(directory: Path) -> bytes | None:
    path = directory / MANIFEST_FILE
    return path.read_bytes() if path.exists() else None


def _load_manifest(options: IndexOptions) -> Manifest | None:
    """Read the manifest. With `--replace`, recover a damaged one, or return None to rebuild the index without it."""
    directory = Path(options.out)
    try:
        return read_manifest(directory)
    except CorruptIndexError:
        if options.add or not options.replace:
            raise
    if manifest := recover_manifest(directory):
        return manifest
    if options.model is None:
        raise InputError(f"{directory / MANIFEST_FILE} is unreadable, so the index's model is unknown. Pass --model.")
    logger.info(
        f"{directory / MANIFEST_FILE} is unreadable, so its options are lost, "
        "including --long, --vectors, --fuse and --to."
    )
    return None


def _read_corpus(options: IndexOptions, manifest: Manifest | None) -> tuple[Corpus, list[str]]:
    """Return the documents, and the hashes of the source roots that their ids are relative to."""
    reader = DataReader(options.to_data_arguments())
    root_hashes = list(manifest.source_roots) if manifest and options.add else []
    if not is_path(options.documents):
        return reader.read_texts(options.documents, TextSelection(metadata=True)), root_hashes

    path = Path(os.path.abspath(Path(options.documents).expanduser()))  # noqa: PTH100 (keeps symlinks unresolved)
    is_file = path.is_file() and is_document(path)
    root = None
    if manifest and options.add and (is_file or path.is_dir()):
        root = find_root(path, root_hashes) or infer_root(path, read_index(Path(options.out)).haystack.ids)
    if root and is_file:  # on its own, a .txt file would be read as one document per line
        files, summary = reader.read_document_files(path)
        reader.log_summary(summary)
        corpus: Corpus = files
    else:
        corpus = reader.read_texts(options.documents, TextSelection(metadata=True))
    if not isinstance(corpus, FileCorpus) or not (root or path.is_dir()):
        return corpus, root_hashes
    root_hashes = list(dict.fromkeys([*root_hashes, hash_path(root or path)]))
    if options.add:
        corpus = rebase_ids(corpus, path.parent if is_file else path, root_hashes)
    return corpus, root_hashes


def _create_database_sync(options: IndexOptions, manifest: Manifest | None) -> VectorStoreSync | None:
    destination = manifest.database if manifest else None
    if options.to:
        return VectorStoreSync.from_url(Path(options.out), options.to, destination, replace=options.replace)
    if destination and not options.detach:
        return VectorStoreSync.from_destination(Path(options.out), destination)
    return None
