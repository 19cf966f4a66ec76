"""Read an index: a JSON manifest, and the directory of memory-mapped NumPy arrays that it references."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import overload

import msgspec
import numpy as np

from embedfit.config.arguments import EncoderArguments, Storage
from embedfit.models.files import MODEL_COPY_PATTERN, ModelFiles
from embedfit.retrieval.base import Arrays, Documents
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.retrieval.pipeline import SIGNALS, PipelineConfig
from embedfit.retrieval.quantization import QUANTIZATION_ARRAYS, load_quantized_embeddings
from embedfit.retrieval.query_knn import NO_TRAINING_QUERIES, TrainingQueryIndex
from embedfit.utils.arrays import IntArray, compute_offsets
from embedfit.utils.console import logger
from embedfit.utils.errors import CorruptFileError, EmbedfitError, InputError, summarize_error
from embedfit.utils.files import PARTIAL_SUFFIX
from embedfit.utils.migrations import migrate_index_manifest_1
from embedfit.utils.serialization import Json, read_json, read_versioned_json

FORMAT_VERSION = 2
MANIFEST_FILE = "index.json"
LOCK_FILE = "lock"
INDEX_FILE_PATTERN = re.compile(
    rf"\.?(index\.json|lock|data-\d+|{MODEL_COPY_PATTERN.pattern})({PARTIAL_SUFFIX})?", re.IGNORECASE
)
"""The names that embedfit writes in an index directory, including temporary ones."""

CLASS_KEY = "class"
"""The metadata key of a routing example's class."""

_FORMAT_1_ARRAYS = ("vectors", "bounds", "spans", "ids", "ids-bounds", "texts", "texts-bounds")
REQUIRED_ARRAYS = (*_FORMAT_1_ARRAYS, "metadata", "metadata-bounds", "remembered-vectors", "remembered-answers")
_SIGNAL_ARRAYS = [name for signal in SIGNALS.values() for name in signal.array_names]
ALL_ARRAYS = (*REQUIRED_ARRAYS, *QUANTIZATION_ARRAYS, *_SIGNAL_ARRAYS)


class Destination(msgspec.Struct, frozen=True, kw_only=True):
    """The table or collection that holds a copy of an index's documents and vectors."""

    url: str
    """Without any password."""
    index_marker: str = msgspec.field(name="mark")
    """A random identifier, with which the table's marker starts."""
    generation: int = 0
    """The generation that was last written to the table."""
    content_digest: str | None = None
    """The digest of the rows that were last written to the table."""
    owner: str | None = None
    """`hash_path` of the index directory that may write to the table."""

    @property
    def content_marker(self) -> str:
        """The table's marker after a complete write."""
        return f"{self.index_marker} {self.content_digest}" if self.content_digest else self.index_marker


def hash_path(path: Path) -> str:
    """Return a hash that identifies a path without disclosing it."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


class Manifest(PipelineConfig, frozen=True, kw_only=True):
    """`index.json`. Its primary model, `model`, is the document encoder."""

    format: int = FORMAT_VERSION
    generation: int
    """The arrays are in the directory `data-<generation>`."""
    model: str
    """A Hub name or a path relative to the index, followed by any adapters."""
    model_revision: str | None
    model_sha256: str
    settings: EncoderArguments
    documents: int
    vectors: int
    dimension: int
    storage: Storage = "float32"
    database: Destination | None = None
    numbered: bool = False
    """Whether some documents had no ids, and were numbered automatically."""
    source_roots: list[str] = msgspec.field(default_factory=list)
    """`hash_path` of each directory that the ids of files are relative to."""
    checksums: dict[str, int] = msgspec.field(default_factory=dict)
    """The CRC-32 of each array's file."""
    retired: list[int] = msgspec.field(default_factory=list)
    """Earlier generations that may still exist. Windows cannot delete a file while a search has it open."""


def build_documents(manifest: Manifest, ids: Sequence[str], texts: Sequence[str], metadata: Iterable[str]) -> Documents:
    classes = [json.loads(entry)[CLASS_KEY] for entry in metadata] if manifest.routing else ()
    return Documents(ids, texts, classes)


class CorruptIndexError(CorruptFileError):
    def __init__(self, directory: Path, cause: str) -> None:
        super().__init__(
            f"The index {directory} is damaged: {cause}. "
            f"Rebuild it with: embedfit index DOCS --out {directory} --replace"
        )


class StringArray(Sequence[str]):
    """Strings as concatenated UTF-8 bytes with offsets. Each is decoded on access."""

    def __init__(self, data: IntArray, offsets: IntArray) -> None:
        self.data = data
        self.offsets = offsets

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "StringArray":
        encoded = [text.encode() for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), compute_offsets([len(text) for text in encoded]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[row] for row in selection]
        return self.data[self.offsets[selection] : self.offsets[selection + 1]].tobytes().decode()


@dataclass(frozen=True)
class IndexReader:
    """The contents of one generation of an index."""

    manifest: Manifest
    haystack: CorpusEmbeddings
    """The corpus embeddings. `Index.stored.haystack` is a documented name."""
    texts: StringArray
    spans: IntArray
    """For each embedding, the start and end character offsets of its chunk."""
    metadata: Sequence[str]
    """For each document, a JSON object or an empty string."""
    config: PipelineConfig
    training_queries: TrainingQueryIndex
    arrays: Arrays
    """All stored arrays, including those of the hybrid's signals."""

    @cached_property
    def documents(self) -> Documents:
        return build_documents(self.manifest, self.haystack.ids, self.texts, self.metadata)

    def get_metadata(self, document: int) -> dict[str, str]:
        return msgspec.json.decode(self.metadata[document] or "{}", type=dict[str, str])


def read_manifest(directory: Path) -> Manifest:
    if not (directory / MANIFEST_FILE).is_file():
        raise InputError(f"{directory} is not an index: it has no {MANIFEST_FILE}. Build one with embedfit index.")
    try:
        return read_versioned_json(directory / MANIFEST_FILE, Manifest, [migrate_index_manifest_1])
    except EmbedfitError as error:
        format_number = _read_manifest_fields(directory).get("format")
        is_newer = isinstance(format_number, int) and format_number > FORMAT_VERSION
        if is_newer or not list_generations(directory):  # another program's index.json must never be replaced
            raise
        cause = str(error).removeprefix(f"{directory / MANIFEST_FILE} ").removeprefix("is damaged: ").rstrip(".")
        raise CorruptIndexError(directory, f"{MANIFEST_FILE}: {cause}") from None


def recover_manifest(directory: Path) -> Manifest | None:
    """Reset the invalid optional fields of a damaged manifest. Return None if a required field is invalid."""
    fields = _read_manifest_fields(directory)
    invalid_names = []
    for field in msgspec.structs.fields(Manifest):
        try:
            if field.encode_name in fields:
                msgspec.convert(fields[field.encode_name], field.type)
        except msgspec.ValidationError:
            invalid_names.append(field.encode_name)
            del fields[field.encode_name]
    try:
        manifest = msgspec.convert(fields, Manifest)
    except msgspec.ValidationError:
        return None
    if invalid_names:
        logger.info(
            f"Invalid fields of {directory / MANIFEST_FILE} are reset to their defaults: {', '.join(invalid_names)}."
        )
    return manifest


def _read_manifest_fields(directory: Path) -> Json:
    try:
        return read_json(directory / MANIFEST_FILE, Json)
    except EmbedfitError:
        return {}


def list_generations(directory: Path) -> list[int]:
    """List the generations whose arrays are present, without reading the manifest."""
    return sorted(
        int(match[1])
        for path in directory.iterdir()
        if (match := re.fullmatch(r"data-([1-9][0-9]*)", path.name))
        and not path.is_symlink()
        and all((path / f"{name}.npy").is_file() for name in _FORMAT_1_ARRAYS)
    )


def open_query_model(directory: Path, manifest: Manifest | None) -> ModelFiles | None:
    return manifest.query_model.resolve(directory).open() if manifest and manifest.query_model else None


def read_index(directory: Path) -> IndexReader:
    """Open an index, and verify it in one pass over its files."""
    manifest = read_manifest(directory)
    data_directory = directory / f"data-{manifest.generation}"
    try:
        arrays = _load_arrays(data_directory, manifest)
        ids = StringArray(arrays["ids"], arrays["ids-bounds"])
        embeddings = load_embeddings(ids, arrays, data_directory / "vectors.npy")
    except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:  # a corrupt header raises the last two
        if read_manifest(directory) != manifest:  # a concurrent update has deleted this generation
            return read_index(directory)
        raise CorruptIndexError(directory, summarize_error(error)) from None
    metadata: Sequence[str]
    if manifest.checksums:
        metadata = StringArray(arrays["metadata"], arrays["metadata-bounds"])
        training_queries = TrainingQueryIndex(arrays["remembered-vectors"], arrays["remembered-answers"])
    else:  # format 1
        metadata = [""] * len(ids)
        training_queries = NO_TRAINING_QUERIES
    return IndexReader(
        manifest,
        embeddings,
        texts=StringArray(arrays["texts"], arrays["texts-bounds"]),
        spans=arrays["spans"],
        metadata=metadata,
        config=manifest.resolve_references(directory),
        training_queries=training_queries,
        arrays=arrays,
    )


def load_embeddings(ids: Sequence[str], arrays: Arrays, vectors_path: Path | None = None) -> CorpusEmbeddings:
    """Wrap the float32 or quantized arrays of an index. `vectors_path` is the file of `arrays["vectors"]`."""
    if "scales" in arrays:
        return load_quantized_embeddings(ids, arrays, vectors_path)
    return CorpusEmbeddings(ids, arrays["vectors"], arrays["bounds"])


def compute_checksum(path: Path) -> int:
    """Return a file's CRC-32. The file is read in blocks, because a memory map would make it resident."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _load_arrays(data_directory: Path, manifest: Manifest) -> Arrays:
    """Verify and memory-map the arrays of one generation."""
    checksummed_names = manifest.checksums.keys() & ALL_ARRAYS
    for name in checksummed_names:
        if compute_checksum(data_directory / f"{name}.npy") != manifest.checksums[name]:
            raise ValueError(f"{name}.npy does not match its checksum")
    names = {*REQUIRED_ARRAYS, *checksummed_names} if manifest.checksums else _FORMAT_1_ARRAYS
    arrays = {name: np.asarray(np.load(data_directory / f"{name}.npy", mmap_mode="r")) for name in names}
    _check_shapes(arrays, manifest)
    if not manifest.checksums:
        _check_invariants(arrays)
    return arrays


def _check_shapes(arrays: Arrays, manifest: Manifest) -> None:
    expected_shapes = {
        "vectors": (manifest.vectors, manifest.dimension),
        "spans": (manifest.vectors, 2),
        **dict.fromkeys(("bounds", "ids-bounds", "texts-bounds"), (manifest.documents + 1,)),
    }
    for name, expected_shape in expected_shapes.items():
        if arrays[name].shape != expected_shape:
            raise ValueError(f"{name}.npy has shape {arrays[name].shape}, but {MANIFEST_FILE} implies {expected_shape}")


def _check_invariants(arrays: Arrays) -> None:
    """Check an index of format 1. It has no checksums, but most corruption violates one of these invariants."""
    squared_norms = np.einsum("ij,ij->i", arrays["vectors"], arrays["vectors"])
    if not np.allclose(squared_norms, 1, atol=1e-3):
        raise ValueError("some embeddings do not have unit length")
    for offsets_name, data_name in (("bounds", "vectors"), ("ids-bounds", "ids"), ("texts-bounds", "texts")):
        offsets = arrays[offsets_name]
        if offsets[0] != 0 or offsets[-1] != len(arrays[data_name]) or (np.diff(offsets) < 0).any():
            raise ValueError(f"{offsets_name}.npy has invalid offsets")
    for name in ("ids", "texts"):
        str(arrays[name].data, "utf-8")  # raises UnicodeDecodeError, which is a ValueError
