"""`Encoder`, which turns texts into normalized embeddings on any backend, and its on-disk embedding cache."""

import copy
import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from embedfit.config.arguments import EncoderArguments, LongTextStrategy, Precision, Role
from embedfit.config.options import EncoderOptions
from embedfit.config.parsing import bind_method_options
from embedfit.models.files import ModelFiles, open_model
from embedfit.text.spans import ChunkingStrategy, Span, SpanLayout, build_span_layout, partition_spans
from embedfit.text.tokens import Tokenizer, Tokens, split_blocks
from embedfit.utils.arrays import (
    FloatArray,
    IntArray,
    compute_offsets,
    concatenate_ranges,
    deduplicate,
    expand_segment_ids,
)
from embedfit.utils.console import ProgressCallback, logger, report_progress
from embedfit.utils.errors import InputError
from embedfit.utils.process import ProcessGroup, prefetch

# Texts are encoded in blocks. A block's tokens fit in RAM, and its embeddings are cached as soon as it is finished.
_MAX_BLOCK_TEXTS = 8192
_BLOCK_CHARACTERS = 2_000_000

_CACHE_FORMAT = 2
_CHECKSUM_BYTES = 4
_ROW_OVERHEAD_BYTES = 100
_KEYS_PER_LOOKUP = 500


class Backend(Protocol):
    """A runtime that computes a model's token states and pools them over spans."""

    model_files: ModelFiles
    tokenizer: Tokenizer
    max_seq_length: int
    max_position_embeddings: int
    dimension: int
    device: str
    precision: Precision

    def pool(self, spans: Sequence[Span], advance: ProgressCallback) -> FloatArray: ...

    def compute_fingerprint(self) -> str: ...


@dataclass(frozen=True)
class Embeddings:
    """The normalized embeddings of a list of texts. Every text has at least one."""

    vectors: FloatArray
    owners: IntArray
    """For each vector, the index of its text."""
    spans: IntArray
    """For each vector, the start and end of the characters that it covers."""
    tokens: IntArray
    """For each text, the number of its tokens, without the prompt and special tokens."""
    exceeds_max_seq_length: IntArray
    """For each text, 1 if it exceeds `max_seq_length`, and otherwise 0."""
    hashes: tuple[str, str] = ("", "")
    """The SHA-256 digests of the token ids and of the spans."""

    def select(self, text_indices: IntArray) -> "Embeddings":
        """Return the embeddings of the texts at `text_indices`, in that order."""
        offsets = compute_offsets(np.bincount(self.owners, minlength=len(self.tokens)))
        starts = offsets[text_indices]
        ends = offsets[text_indices + 1]
        rows = concatenate_ranges(starts, ends)
        return Embeddings(
            vectors=self.vectors[rows],
            owners=expand_segment_ids(ends - starts),
            spans=self.spans[rows],
            tokens=self.tokens[text_indices],
            exceeds_max_seq_length=self.exceeds_max_seq_length[text_indices],
            hashes=self.hashes,
        )


class _TokenizedBlock(NamedTuple):
    texts: list[str]
    tokens: list[Tokens]
    layouts: list[SpanLayout]
    """One layout for each chunking strategy."""


class Encoder:
    """Encodes texts with a Hugging Face or sentence-transformers model, an adapter, or an ONNX export."""

    @bind_method_options(EncoderOptions)
    def __init__(self, options: EncoderOptions) -> None:
        model_files = open_model(options.model, options.revision)
        self._initialize(_load_backend(model_files, options), options)

    @classmethod
    def from_model_files(cls, model_files: ModelFiles, arguments: EncoderArguments) -> Self:
        """Create an encoder for a model that `open_model` has located."""
        return cls.from_backend(_load_backend(model_files, arguments), arguments)

    @classmethod
    def from_backend(cls, backend: Backend, arguments: EncoderArguments) -> Self:
        """Create an encoder for a model that is already loaded."""
        encoder = cls.__new__(cls)
        encoder._initialize(backend, arguments)
        return encoder

    def _initialize(self, backend: Backend, arguments: EncoderArguments) -> None:
        self.backend = backend
        self.deterministic = arguments.deterministic
        self.plain_usage = arguments.plain_usage
        self.caches: tuple[EmbeddingCache, ...] = ()
        self.processes = ProcessGroup()
        self.prompts = _resolve_prompts(backend.model_files, arguments)
        saved_settings = backend.model_files.saved
        self.strategy = ChunkingStrategy(
            "mean",
            backend.max_seq_length,
            backend.max_position_embeddings,
            arguments.chunk_tokens or saved_settings.chunk_tokens,
            arguments.boundaries or saved_settings.boundaries,
        )
        self.strategy = self.get_strategy(arguments.long or saved_settings.long)

    @property
    def dimension(self) -> int:
        return self.backend.dimension

    def encode(self, texts: str | Iterable[str], role: Role = "document") -> FloatArray:
        """Return a float32 array with one normalized row for each text, or one vector for a single string.

        With `long="chunks"` a text gets its vector of `long="mean"`, and with `long="late"` that of `long="whole"`.
        """
        [embeddings] = self.embed(to_text_list(texts), role, [self.strategy.to_single_vector()])
        if self.strategy.long == "truncate" and (truncated_count := embeddings.exceeds_max_seq_length.sum()):
            logger.warning(
                "%d of %d texts were truncated to %d tokens.",
                truncated_count,
                len(embeddings.tokens),
                self.strategy.max_seq_length,
            )
        return embeddings.vectors[0] if isinstance(texts, str) else embeddings.vectors

    def encode_chunks(self, texts: str | Iterable[str], role: Role = "document") -> Embeddings:
        """Return a vector for each chunk, with the index of its text (`owners`) and its character range (`spans`)."""
        if not self.strategy.is_multi_vector:
            raise InputError('encode_chunks requires an Encoder that was created with long="chunks" or long="late".')
        return self.embed(to_text_list(texts), role, [self.strategy])[0]

    def get_strategy(self, long: LongTextStrategy) -> ChunkingStrategy:
        """Return this encoder's chunking settings with the strategy `long`, if the model supports it."""
        model_files = self.backend.model_files
        pooling = model_files.config.pooling
        if long in ("late", "whole") and pooling != ("mean",):
            raise InputError(
                f"--long {long} averages token states, but {model_files.name} pools by {' and '.join(pooling)}, "
                "so its token states were not trained to be averaged. Use --long chunks or mean."
            )
        strategy = replace(self.strategy, long=long)
        for prompt in self.prompts.values():  # Raises now if a prompt and a chunk do not fit in the model together.
            build_span_layout(["a"], self.backend.tokenizer(["a"], prompt), strategy)
        return strategy

    def copy_with(self, *, prompts: dict[Role, str] | None = None, strategy: ChunkingStrategy | None = None) -> Self:
        """Return an encoder with other `prompts` or another `strategy`. It shares the loaded model and the caches."""
        encoder = copy.copy(self)
        encoder.prompts = prompts or self.prompts
        encoder.strategy = strategy or self.strategy
        return encoder

    def get_arguments(self) -> EncoderArguments:
        """Return the arguments that recreate this encoder, with every default resolved except `device`."""
        return EncoderArguments(
            long=self.strategy.long,
            chunk_tokens=self.strategy.chunk_tokens,
            boundaries=self.strategy.boundaries,
            query_prompt=self.prompts["query"],
            document_prompt=self.prompts["document"],
            revision=self.backend.model_files.revision,
            precision=self.backend.precision,
            plain_usage=self.plain_usage,
            deterministic=self.deterministic,
        )

    def enable_cache(self, *run_caches: "EmbeddingCache") -> None:
        """Cache embeddings in `run_caches` and in the user's shared cache.

        A deterministic encoder skips the shared cache, because the rounding of its entries depends on earlier batches.
        """
        self.caches = run_caches if self.deterministic else (*run_caches, *open_shared_caches())

    def find_long_texts(self, texts: Sequence[str]) -> list[bool]:
        """Return for each text whether it exceeds `max_seq_length` as a document."""
        return [tokens.size > self.strategy.max_seq_length for tokens in self.tokenize(texts, "document")]

    def tokenize(self, texts: Sequence[str], role: Role, *, characters: bool = False) -> list[Tokens]:
        """Tokenize `texts` with the prompt of `role`. With `characters`, include the tokens' character offsets."""
        if role not in self.prompts:
            raise InputError(f'role must be "query" or "document", not {role!r}.')
        return self.backend.tokenizer(texts, self.prompts[role], characters=characters)

    def embed(
        self, texts: Sequence[str], role: Role, strategies: Sequence[ChunkingStrategy], label: str | None = None
    ) -> list[Embeddings]:
        """Embed `texts` once for each of `strategies`. `label` is the title of the progress bar.

        Each distinct text is tokenized once, and equal token sequences in a block share one forward pass.
        """
        unique_texts, inverse_indices = deduplicate(texts)
        fingerprint = self.backend.compute_fingerprint() if self.caches else ""
        builders = [_EmbeddingsBuilder(self.strategy.max_seq_length) for _ in strategies]
        needs_offsets = any(strategy.is_multi_vector for strategy in strategies)

        def tokenize_block(block_texts: list[str]) -> _TokenizedBlock:
            tokens = self.tokenize(block_texts, role, characters=needs_offsets)
            layouts = [build_span_layout(block_texts, tokens, strategy) for strategy in strategies]
            return _TokenizedBlock(block_texts, tokens, layouts)

        with report_progress(label, _count_progress_units(unique_texts)) as advance:
            for block in prefetch(tokenize_block, split_blocks(unique_texts, _BLOCK_CHARACTERS, _MAX_BLOCK_TEXTS)):
                spans, span_rows = deduplicate([span for layout in block.layouts for span in layout.spans])
                units_per_span = _count_progress_units(block.texts) * self.processes.size / max(len(spans), 1)
                pooled = self._pool_distributed(spans, fingerprint, _scale_progress(advance, units_per_span))
                offsets = compute_offsets([len(layout.spans) for layout in block.layouts])
                for index, layout in enumerate(block.layouts):
                    layout_rows = span_rows[offsets[index] : offsets[index + 1]]
                    builders[index].add_block(layout, pooled[layout_rows], block.tokens)
        results = [builder.build() for builder in builders]
        if len(unique_texts) == len(texts):
            return results
        return [embeddings.select(inverse_indices) for embeddings in results]

    def prepare_spans(self, texts: Sequence[str], role: Role) -> tuple[SpanLayout, Callable[[FloatArray], Embeddings]]:
        """Return the span layout of `texts`, and a function that turns the pooled spans into embeddings.

        This is for callers that pool the spans themselves.
        """
        tokens = self.tokenize(texts, role)
        layout = build_span_layout(texts, tokens, self.strategy.to_single_vector())

        def build_embeddings(pooled: FloatArray) -> Embeddings:
            return _build_embeddings(layout, pooled, tokens, self.strategy.max_seq_length)

        return layout, build_embeddings

    def _pool_distributed(self, spans: list[Span], fingerprint: str, advance: ProgressCallback) -> FloatArray:
        """Pool this process's partition of `spans`, and gather the other partitions."""
        if self.processes.size == 1:
            return self._pool_cached(spans, fingerprint, advance)
        rows = partition_spans(spans, self.processes.rank, self.processes.size)
        pooled = np.zeros((len(spans), self.dimension), np.float32)
        pooled[rows] = self._pool_cached([spans[row] for row in rows], fingerprint, advance)
        return self.processes.sum(pooled)

    def _pool_cached(self, spans: list[Span], fingerprint: str, advance: ProgressCallback) -> FloatArray:
        """Look up `spans` in each cache in turn, compute the rest, and write each cache's misses back to it."""
        if not self.caches:
            return self.backend.pool(spans, advance)
        keys = hash_spans(fingerprint, spans)
        vectors: dict[bytes, bytes] = {}
        misses_by_cache = []
        for cache in self.caches:
            vectors |= cache.get([key for key in keys if key not in vectors])
            misses_by_cache.append([key for key in keys if key not in vectors])
        missing_rows = [row for row, key in enumerate(keys) if key not in vectors]
        advance(len(keys) - len(missing_rows))
        if missing_rows:
            computed = self.backend.pool([spans[row] for row in missing_rows], advance)
            vectors |= {keys[row]: vector.tobytes() for row, vector in zip(missing_rows, computed, strict=True)}
        for cache, missed_keys in zip(self.caches, misses_by_cache, strict=True):
            if missed_keys:
                cache.put({key: vectors[key] for key in missed_keys})
        return np.frombuffer(b"".join(vectors[key] for key in keys), np.float32).reshape(-1, self.dimension)


def to_text_list(texts: str | Iterable[str]) -> list[str]:
    """Return `texts` as a list, and reject any item that is not a valid string."""
    text_list = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(text_list):
        if not isinstance(text, str):
            raise InputError(f"Text {index} is {text!r}, not a string.")
        _require_unicode(text, f"Text {index}")
    return text_list


def _require_unicode(text: str, description: str) -> None:
    """Reject lone surrogates, which a Python string can hold and a tokenizer cannot read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{description} is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X} at "
            f"index {error.start}. Check the encoding that it was decoded with."
        ) from None


def _load_backend(model_files: ModelFiles, arguments: EncoderArguments) -> Backend:
    """Load the model, and import only the runtime that it needs."""
    if model_files.saved.export:
        from embedfit.encoding.onnx.backend import OnnxBackend

        return OnnxBackend(model_files, model_files.saved.export, arguments)
    from embedfit.encoding.torch.backend import TorchBackend

    return TorchBackend(model_files, arguments)


def _resolve_prompts(model_files: ModelFiles, arguments: EncoderArguments) -> dict[Role, str]:
    """Return the model's prompts, overridden by those in `arguments`."""
    defaults = model_files.config.prompts
    prompts: dict[Role, str] = {
        "query": defaults["query"] if arguments.query_prompt is None else arguments.query_prompt,
        "document": defaults["document"] if arguments.document_prompt is None else arguments.document_prompt,
    }
    for role, prompt in prompts.items():
        _require_unicode(prompt, f"The {role} prompt")
    if model_files.config.has_builtin_prompts and prompts == defaults:
        logger.info(
            f"Using the prompts from the model card of {model_files.name}: "
            f"{prompts['query']!r} for queries, {prompts['document']!r} for documents."
        )
    return prompts


def _count_progress_units(texts: Sequence[str]) -> int:
    """Count one unit for each character and one for each text, so that empty texts count too."""
    return sum(map(len, texts)) + len(texts)


def _scale_progress(advance: ProgressCallback, factor: float) -> ProgressCallback:
    return lambda amount: advance(amount * factor)


def _build_embeddings(layout: SpanLayout, pooled: FloatArray, tokens: list[Tokens], max_seq_length: int) -> Embeddings:
    return Embeddings(
        vectors=layout.combine(pooled),
        owners=layout.text_indices,
        spans=layout.character_ranges,
        tokens=np.array([text_tokens.length for text_tokens in tokens], np.int64),
        exceeds_max_seq_length=np.array([text_tokens.size > max_seq_length for text_tokens in tokens], np.int64),
    )


class _EmbeddingsBuilder:
    """Concatenates the embeddings of consecutive blocks, for one chunking strategy."""

    def __init__(self, max_seq_length: int) -> None:
        self.max_seq_length = max_seq_length
        self.blocks: list[Embeddings] = []
        self.text_count = 0
        self.token_digest = hashlib.sha256()
        self.span_digest = hashlib.sha256()

    def add_block(self, layout: SpanLayout, pooled: FloatArray, tokens: list[Tokens]) -> None:
        block = _build_embeddings(layout, pooled, tokens, self.max_seq_length)
        self.blocks.append(replace(block, owners=block.owners + self.text_count))
        self.text_count += len(tokens)
        self.token_digest.update(b"".join(item.head + item.content + item.tail for item in tokens))
        span_bounds = [(len(span.sequence), span.start, span.end) for span in layout.spans]
        self.span_digest.update(np.array(span_bounds, "<i8").tobytes())

    def build(self) -> Embeddings:
        """Return the concatenated embeddings, and release the blocks."""
        embeddings = Embeddings(
            vectors=np.concatenate([block.vectors for block in self.blocks]),
            owners=np.concatenate([block.owners for block in self.blocks]),
            spans=np.concatenate([block.spans for block in self.blocks]),
            tokens=np.concatenate([block.tokens for block in self.blocks]),
            exceeds_max_seq_length=np.concatenate([block.exceeds_max_seq_length for block in self.blocks]),
            hashes=(self.token_digest.hexdigest(), self.span_digest.hexdigest()),
        )
        self.blocks.clear()
        return embeddings


@dataclass(frozen=True)
class EmbeddingCache:
    """Pooled spans in an SQLite file, which several processes can share. The keys are hashes, so no text is stored.

    When the cache exceeds `max_bytes`, its oldest rows are evicted. Each vector is stored with a checksum. A vector
    with a wrong checksum is a cache miss, so it is computed and stored again.
    """

    path: Path
    max_bytes: int | None = None

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the intact vectors that are stored for `keys`."""
        blobs: dict[bytes, bytes] = {}
        try:
            with self._open_transaction() as database:
                for start in range(0, len(keys), _KEYS_PER_LOOKUP):
                    key_batch = keys[start : start + _KEYS_PER_LOOKUP]
                    placeholders = ",".join("?" * len(key_batch))
                    statement = f"SELECT key, vector FROM vectors WHERE key IN ({placeholders})"
                    blobs.update(database.execute(statement, key_batch))
        except (sqlite3.Error, OSError) as error:
            logger.debug("Cannot read the embedding cache %s: %s", self.path, error)
            self._delete_if_corrupt(error)
        vectors = {key: blob[:-_CHECKSUM_BYTES] for key, blob in blobs.items() if isinstance(blob, bytes)}
        return {key: vector for key, vector in vectors.items() if blobs[key] == _append_checksum(key, vector)}

    def put(self, vectors: dict[bytes, bytes]) -> None:
        """Store `vectors` in one transaction. A failure only logs a warning, because no result depends on the cache."""
        try:
            with self._open_transaction() as database:
                database.execute("BEGIN IMMEDIATE")
                # The column `filled` is the running total of all bytes ever stored, so eviction needs no table scan.
                total_bytes = database.execute("SELECT coalesce(max(filled), 0) FROM vectors").fetchone()[0]
                rows = []
                for key, vector in vectors.items():
                    total_bytes += len(vector) + _ROW_OVERHEAD_BYTES
                    rows.append((total_bytes, key, _append_checksum(key, vector)))
                if self.max_bytes is not None:
                    eviction_offset = total_bytes - self.max_bytes
                    rows = [row for row in rows if row[0] > eviction_offset]
                    database.execute("DELETE FROM vectors WHERE filled <= ?", [eviction_offset])
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
        except (sqlite3.Error, OSError) as error:
            logger.warning("Cannot write the embedding cache %s (%s). Continuing without it.", self.path, error)
            self._delete_if_corrupt(error)

    def _delete_if_corrupt(self, error: Exception) -> None:
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            with suppress(OSError):  # On Windows, this fails while another process has the file open.
                self.path.unlink()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
            database.execute("PRAGMA page_size = 65536")  # Large pages waste less space after their last row.
            database.execute(
                "CREATE TABLE IF NOT EXISTS vectors (filled INTEGER PRIMARY KEY, key BLOB UNIQUE, vector BLOB)"
            )
            yield database


def _append_checksum(key: bytes, vector: bytes) -> bytes:
    return vector + zlib.crc32(key + vector).to_bytes(_CHECKSUM_BYTES)


def open_shared_caches() -> tuple[EmbeddingCache, ...]:
    """Return the user's embedding cache, or no cache if `EMBEDFIT_CACHE_GB` is 0."""
    gigabytes = os.environ.get("EMBEDFIT_CACHE_GB", "2")
    if not gigabytes.replace(".", "", 1).isdecimal():
        raise InputError(f"EMBEDFIT_CACHE_GB must be a number of gigabytes, not {gigabytes!r}.")
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "embedfit"
    path = Path(os.environ.get("EMBEDFIT_CACHE") or default_directory) / f"vectors-{_CACHE_FORMAT}.sqlite"
    return (EmbeddingCache(path, int(float(gigabytes) * 2**30)),) if float(gigabytes) else ()


def hash_spans(fingerprint: str, spans: Sequence[Span]) -> list[bytes]:
    """Return each span's cache key: a hash of the model's `fingerprint`, the span's bounds and its token ids."""
    return [
        hashlib.sha256(f"{fingerprint} {span.start} {span.end} ".encode() + span.sequence).digest()[:20]
        for span in spans
    ]
