"""Prepare a corpus for an index: assign stable ids to files, and select the routing examples.

A file's id is its path relative to a root, which is a directory that was indexed. The id therefore does not depend on
the file or directory that an update names. The manifest stores only a hash of each root, to disclose no local path.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from embedfit.config.options import IndexOptions
from embedfit.data.column_mapping import PAIR_ROLES, ColumnMapping, get_aliases, normalize_column_name
from embedfit.data.types import Corpus, FileCorpus, NumberedCorpus
from embedfit.indexes.reader import CLASS_KEY, Manifest, hash_path
from embedfit.models.files import RoutingConfig
from embedfit.text.normalization import normalize_class_name
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError

_SAMPLE_SIZE = 200


def find_root(path: Path, root_hashes: Sequence[str]) -> Path | None:
    """Return the earliest recorded root that is `path` or one of its ancestors."""
    ancestors = {hash_path(ancestor): ancestor for ancestor in [path, *path.parents]}
    return next((ancestors[root_hash] for root_hash in root_hashes if root_hash in ancestors), None)


def infer_root(path: Path, document_ids: Sequence[str]) -> Path | None:
    """Return the ancestor of `path` under which most of `document_ids` are files.

    This serves an index that has no recorded root, and documents that have moved. A tie goes to the outermost
    ancestor, whose longer ids cannot replace an unrelated document.
    """
    sample = document_ids[:: len(document_ids) // _SAMPLE_SIZE + 1]

    @cache
    def count_files(directory: Path) -> int:
        return sum(os.path.isfile(f"{directory}/{document_id}") for document_id in sample)  # noqa: PTH113 (any id)

    root = max([*reversed(path.parents), path], key=count_files)
    return root if 2 * count_files(root) > len(sample) else None


def rebase_ids(corpus: FileCorpus, directory: Path, root_hashes: Sequence[str]) -> FileCorpus:
    """Make the ids of `corpus`, which are relative to `directory`, relative to the root that contains each file."""
    find_cached_root: Callable[[Path], Path | None] = cache(lambda path: find_root(path, root_hashes))

    def rebase_id(document_id: str) -> str:
        path = directory / PurePosixPath(document_id)
        root = find_cached_root(path.parent) or directory
        return path.relative_to(root).as_posix() + ("/" if document_id.endswith("/") else "")

    rebased = FileCorpus()
    for document_id, document in corpus.items():
        if (rebased_id := rebase_id(document_id)) in rebased:
            raise InputError(
                f"{directory} contains a directory that was indexed earlier, and two files would have the id "
                f"{rebased_id}. Index {directory} without --add."
            )
        rebased[rebased_id] = document
    rebased.unreadable = frozenset(map(rebase_id, corpus.unreadable))
    return rebased


def select_routing_examples(
    corpus: Corpus, options: IndexOptions, manifest: Manifest | None, model_routing: RoutingConfig | None
) -> tuple[Corpus, RoutingConfig | None]:
    """Return the in-scope examples and the routing config if the index routes, and otherwise `corpus` and None.

    `manifest` is that of the existing index, and `model_routing` is set if the model was fine-tuned for routing.
    """
    columns = {column for document in corpus.values() for column in document.metadata or ()}
    explicit_names = [name for role, name in ColumnMapping(options.columns).items if role == "class"]
    default_names = ["label", "labels", *get_aliases(PAIR_ROLES, "class")]
    class_column_names = list(map(normalize_column_name, explicit_names)) or default_names
    class_columns = sorted(column for column in columns if normalize_column_name(column) in class_column_names)
    if options.task is not None:
        is_routing = options.task == "route"
    elif manifest is not None:
        is_routing = manifest.routing is not None
    else:
        has_titles = any(document.title for document in corpus.values())
        has_only_classes = isinstance(corpus, NumberedCorpus) and len(columns) == 1 and not has_titles
        is_implied = bool(explicit_names) or model_routing is not None or options.none is not None
        is_routing = bool(class_columns) and (has_only_classes or is_implied)
    if manifest is not None and options.add and is_routing != (manifest.routing is not None):
        raise InputError(f"--add cannot change the task of {options.out}. Index all documents, without --add.")
    if not is_routing:
        return corpus, None
    if len(class_columns) != 1:
        raise InputError("Routing requires exactly one class column. Name it with --columns class=NAME.")

    [class_column] = class_columns
    routing = _resolve_routing(options, manifest.routing if manifest else None, model_routing)
    examples = _select_in_scope_examples(corpus, class_column, routing)
    if not examples:
        raise InputError(f"No text has an in-scope class in the column {class_column!r}.")
    rejection = "" if routing.threshold is None else f", or no answer below the threshold {routing.threshold:.3f}"
    logger.info(f"Task: route. A search returns a class from the column {class_column!r}{rejection}.")
    if skipped_count := len(corpus) - len(examples):
        logger.info(f"Not indexed: {format_count(skipped_count, 'text')} without a class, or out of scope.")
    return examples, routing


def _select_in_scope_examples(corpus: Corpus, class_column: str, routing: RoutingConfig) -> Corpus:
    """Return the documents that have an in-scope class, with that class under the metadata key `CLASS_KEY`."""
    out_of_scope_class = normalize_class_name(routing.none or "")
    examples = type(corpus)()
    for document_id, document in corpus.items():
        metadata = dict(document.metadata or {})
        class_name = metadata.pop(class_column, None)
        if class_name and normalize_class_name(class_name) != out_of_scope_class:
            examples[document_id] = document._replace(metadata={CLASS_KEY: class_name, **metadata})
    return examples


def _resolve_routing(
    options: IndexOptions, index_routing: RoutingConfig | None, model_routing: RoutingConfig | None
) -> RoutingConfig:
    """Take the threshold from the query model, whose cosines it was calibrated on."""
    model_routing = model_routing or RoutingConfig()
    index_class = index_routing.none if index_routing else None
    model_class = model_routing.none
    default_class = (index_class or model_class) if options.model is None else (model_class or index_class)
    return RoutingConfig(threshold=model_routing.threshold, none=options.none or default_class)
