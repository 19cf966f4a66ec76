"""Write a new generation of an index atomically, and delete only the files that embedfit wrote."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec
import numpy as np

from embedfit.indexes.reader import (
    ALL_ARRAYS,
    INDEX_FILE_PATTERN,
    LOCK_FILE,
    MANIFEST_FILE,
    REQUIRED_ARRAYS,
    Manifest,
    StringArray,
    build_documents,
    compute_checksum,
    load_embeddings,
    read_manifest,
)
from embedfit.models.files import MODEL_COPY_PATTERN, ModelFiles, ModelReference
from embedfit.models.hub import ALLOW_PATTERNS
from embedfit.retrieval.base import Documents, SignalContext
from embedfit.retrieval.pipeline import build_signal_arrays
from embedfit.retrieval.quantization import build_quantization_arrays, to_int8
from embedfit.retrieval.query_knn import NO_TRAINING_QUERIES, TrainingQueryIndex
from embedfit.utils.arrays import FloatArray, IntArray, compute_offsets, write_array
from embedfit.utils.errors import InputError, ResourceError
from embedfit.utils.files import hash_file, remove_path, require_empty_directory, write_atomically
from embedfit.utils.serialization import write_json


class Entry(NamedTuple):
    """A document as an index stores it."""

    text: str
    metadata: str = ""
    """A JSON object, or an empty string."""


def check_index_directory(directory: Path) -> None:
    """Reject a directory unless it is empty, is an index, or has only the files of an interrupted first write."""
    names = [path.name for path in directory.iterdir()] if directory.is_dir() else []
    is_interrupted = LOCK_FILE in names and all(map(INDEX_FILE_PATTERN.fullmatch, names))
    if MANIFEST_FILE not in names and not is_interrupted:
        require_empty_directory(directory)


@contextmanager
def lock_index(directory: Path) -> Iterator[None]:
    """Acquire the index's write lock without waiting. Readers need no lock."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(directory / LOCK_FILE, timeout=0):
            yield
    except filelock.Timeout:
        raise ResourceError(f"{directory} is being written by another process. Retry when it has finished.") from None


def copy_model(directory: Path, model: ModelFiles) -> ModelReference:
    """Copy a model's local files into the index, which then depends on no other directory."""
    copy_name = f"model-{model.digest[:12]}"
    for name, source in model.files.items():
        target = directory / copy_name / name
        is_hub_file = model.hub_name and source.is_relative_to(model.root)
        if is_hub_file or (target.exists() and hash_file(target) == model.hashes[name]):
            continue
        with write_atomically(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
            if hash_file(temporary_path) != model.hashes[name]:
                raise InputError(f"{model.name} changed while it was in use. Run the command again.")
    adapter_names = [f"{copy_name}/adapter-{number}" for number, _ in enumerate(model.adapters, 1)]
    reference_name = "+".join([model.hub_name or copy_name, *adapter_names])
    return ModelReference(reference_name, model.root.name if model.hub_name else None, model.digest)


def find_next_generation(directory: Path, last_generation: int) -> int:
    """Return the first later generation whose directory is absent, after deleting those of interrupted writes."""
    required_files = {f"{name}.npy" for name in REQUIRED_ARRAYS}
    allowed_files = {f"{name}.npy" for name in ALL_ARRAYS}
    generation = last_generation + 1
    while os.path.lexists(data_directory := directory / f"data-{generation}"):
        is_directory = data_directory.is_dir() and not data_directory.is_symlink()
        if is_directory and required_files <= {path.name for path in data_directory.iterdir()} <= allowed_files:
            remove_path(data_directory)
        else:
            generation += 1
    return generation


def write_index(
    directory: Path,
    manifest: Manifest,
    entries: Mapping[str, Entry],
    chunk_counts: IntArray,
    spans: IntArray,
    embedding_blocks: Iterable[FloatArray],
    training_queries: TrainingQueryIndex = NO_TRAINING_QUERIES,
) -> None:
    """Write the arrays of a new generation, and then the manifest that references them."""
    with write_atomically(directory / f"data-{manifest.generation}") as data_directory:
        data_directory.mkdir()
        with (data_directory / "vectors.npy").open("wb") as file:
            shape = manifest.vectors, manifest.dimension
            if manifest.storage == "float32":
                write_array(file, shape, embedding_blocks)
            else:
                write_array(file, shape, map(to_int8, embedding_blocks), "|i1")
        np.save(data_directory / "bounds.npy", compute_offsets(chunk_counts))
        np.save(data_directory / "spans.npy", spans)
        texts, metadata = zip(*entries.values(), strict=True)
        for name, values in (("ids", entries), ("texts", texts), ("metadata", metadata)):
            strings = StringArray.from_texts(values)
            np.save(data_directory / f"{name}.npy", strings.data)
            np.save(data_directory / f"{name}-bounds.npy", strings.offsets)
        for name, array in training_queries._asdict().items():
            np.save(data_directory / f"remembered-{name}.npy", array)
        documents = build_documents(manifest, list(entries), texts, metadata)
        _write_derived_arrays(data_directory, documents, manifest, training_queries)
        checksums = {path.stem: compute_checksum(path) for path in sorted(data_directory.iterdir())}
    write_json(directory / MANIFEST_FILE, msgspec.structs.replace(manifest, checksums=checksums))


def _write_derived_arrays(
    data_directory: Path, documents: Documents, manifest: Manifest, training_queries: TrainingQueryIndex
) -> None:
    """Write the arrays of the quantization and the signals, which are too slow to build whenever an index opens."""
    arrays = {name: np.load(data_directory / f"{name}.npy", mmap_mode="r") for name in ("vectors", "bounds")}
    is_quantized = manifest.storage != "float32"
    quantization_arrays = build_quantization_arrays(arrays["vectors"], manifest.storage) if is_quantized else {}
    embeddings = load_embeddings(documents.ids, {**arrays, **quantization_arrays})
    signal_arrays = build_signal_arrays(SignalContext(documents, embeddings, training_queries), manifest.weights)
    for name, array in {**quantization_arrays, **signal_arrays}.items():
        np.save(data_directory / f"{name}.npy", array)


def delete_retired_generations(directory: Path) -> None:
    """Delete the arrays of earlier generations. The next update retries those that are open on Windows."""
    manifest = read_manifest(directory)
    undeleted_generations = []
    for generation in manifest.retired:
        data_directory = directory / f"data-{generation}"
        try:
            for name in ALL_ARRAYS:
                (data_directory / f"{name}.npy").unlink(missing_ok=True)
        except OSError:
            undeleted_generations.append(generation)
        with suppress(OSError):  # the directory remains if it contains a user's files
            data_directory.rmdir()
    if undeleted_generations != manifest.retired:
        write_json(directory / MANIFEST_FILE, msgspec.structs.replace(manifest, retired=undeleted_generations))


def delete_unused_models(directory: Path) -> None:
    """Delete the model copies that the manifest does not reference. Files of other types are preserved."""
    manifest = read_manifest(directory)
    references = [manifest.model, *(model.name for model in (manifest.query_model, manifest.reranker) if model)]
    used_names = set(MODEL_COPY_PATTERN.findall(" ".join(references)))
    for model_directory in directory.iterdir():
        name = model_directory.name
        if not MODEL_COPY_PATTERN.fullmatch(name) or name in used_names or model_directory.is_symlink():
            continue
        for path in [*sorted(model_directory.rglob("*"), reverse=True), model_directory]:
            with suppress(OSError):  # a file that is open on Windows is deleted by the next update
                if path.is_dir():
                    path.rmdir()
                elif any(map(path.match, [*ALLOW_PATTERNS, "*.onnx*"])):
                    path.unlink()
