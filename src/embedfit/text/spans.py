"""Chunking of long texts into token spans, and packing of spans into batches.

A long-text strategy only selects the spans to pool and how to combine them into vectors (`build_span_layout`). The
backends then run the spans in batches that have a token budget and no padding (`pack_spans`).
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from markdown_it import MarkdownIt

from embedfit.config.arguments import Boundaries, LongTextStrategy
from embedfit.text.normalization import find_sentence_ends
from embedfit.text.tokens import BYTES_PER_TOKEN, Tokens, unpack_token_ids
from embedfit.utils.arrays import BoolArray, FloatArray, IntArray, compute_offsets, normalize_rows
from embedfit.utils.errors import InputError

MIN_BATCH_TOKENS = 128
"""For a smaller batch, the launch overhead exceeds the computation."""

_LINE_BREAK = re.compile(r"\r\n?|\n")
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False}).disable(["inline", "reference"])

_MAX_TITLE_CHARACTERS = 1000
_MAX_HEADING_FRACTION = 1 / 8  # of a chunk's tokens, for the title and again for the section heading
_WINDOW_OVERLAP_FRACTION = 0.25

# The limits on padding, as fractions of a sequence's length.
_MAX_PADDING_FRACTION = 0.5
_MAX_PADDING_FRACTION_IN_LARGE_BATCH = 0.05  # a batch with a third of its budget loses little by ending early


# Markdown headings


class HeadingOffsets(NamedTuple):
    """The position of a heading, in characters or in tokens."""

    start: int
    end: int
    """The offset after the heading's text."""
    body_start: int
    """The offset after its underline. For an ATX heading this equals `end`."""


def find_headings(text: str) -> list[HeadingOffsets]:
    """Return the character offsets of top-level ATX and underlined headings. Lines in code blocks are not headings."""
    line_breaks = [match.span() for match in _LINE_BREAK.finditer(text)]
    line_starts = [0, *(end for _, end in line_breaks)]
    line_ends = [*(start for start, _ in line_breaks), len(text)]
    headings = []
    for opening, content in pairwise(_BLOCK_PARSER.parse(text)):
        if opening.type == "heading_open" and not opening.level and opening.map and content.map and content.content:
            end = line_ends[content.map[1] - 1]
            headings.append(HeadingOffsets(line_starts[opening.map[0]], end, line_ends[opening.map[1] - 1]))
    return headings


def _find_heading_tokens(text: str, tokens: Tokens) -> list[HeadingOffsets]:
    """Return the token offsets of the title, which is the first sentence or line, and of each later heading."""
    if tokens.character_offsets is None or not tokens.length:
        return []
    first_token_end = int(tokens.character_offsets[0, 1])
    max_title_end = first_token_end + _MAX_TITLE_CHARACTERS
    title_end = next((end for end in find_sentence_ends(text[:max_title_end]) if end >= first_token_end), max_title_end)
    headings = find_headings(text)
    body_start = max([title_end, *(heading.body_start for heading in headings if heading.start < title_end)])
    character_offsets = [(0, title_end, body_start), *(heading for heading in headings if heading.start >= title_end)]
    token_offsets = np.searchsorted(tokens.character_offsets[:, 1], character_offsets, side="right")
    return [HeadingOffsets(*offsets) for offsets in token_offsets.tolist()]


# Chunking


class Span(NamedTuple):
    """The positions `start:end` of a token sequence, whose hidden states are pooled."""

    sequence: bytes
    start: int
    end: int
    view: int = 0
    """Equal sequences share one forward pass unless their views differ. Each view gets a different dropout mask."""


@dataclass(frozen=True)
class ChunkingStrategy:
    """How a text that is longer than `max_seq_length` is embedded."""

    long: LongTextStrategy
    max_seq_length: int
    max_position_embeddings: int
    chunk_tokens: int | None = None
    boundaries: Boundaries = "tokens"

    @property
    def is_multi_vector(self) -> bool:
        """Whether a text can have several vectors."""
        return self.long in ("chunks", "late")

    def to_single_vector(self) -> "ChunkingStrategy":
        """Return the corresponding strategy with one vector per text, which queries require."""
        if not self.is_multi_vector:
            return self
        return ChunkingStrategy(
            "mean" if self.long == "chunks" else "whole", self.max_seq_length, self.max_position_embeddings
        )


@dataclass(frozen=True)
class SpanLayout:
    """The spans of a list of texts, and how they are combined into vectors."""

    spans: list[Span]
    weights: FloatArray
    """The weight of each span in its vector."""
    vector_indices: IntArray
    """The vector index of each span, in ascending order."""
    text_indices: IntArray
    """The text index of each vector, in ascending order."""
    character_ranges: IntArray
    """The start and end character offsets of each vector in its text."""
    normalize_spans: bool
    """Whether pooled spans are L2-normalized before the weighted sum."""

    def combine(self, pooled: FloatArray) -> FloatArray:
        """Combine the pooled spans into L2-normalized vectors."""
        if len(self.spans) > len(self.text_indices):
            weighted = (normalize_rows(pooled) if self.normalize_spans else pooled) * self.weights[:, None]
            sums = np.add.reduceat(weighted, np.searchsorted(self.vector_indices, np.arange(len(self.text_indices))))
            # A vector with one span is not weighted, so that a short text has the same bits under every strategy.
            is_only_span = np.bincount(self.vector_indices)[self.vector_indices] == 1
            sums[self.vector_indices[is_only_span]] = pooled[is_only_span]
            pooled = sums
        return normalize_rows(pooled)


class _ChunkSpan(NamedTuple):
    chunk_index: int
    span: Span
    weight: int


class _Window(NamedTuple):
    """One forward pass over the content tokens `start:end`, which supplies the states of `pool_start:pool_end`."""

    start: int
    end: int
    pool_start: int
    pool_end: int


def build_span_layout(texts: Sequence[str], tokenized: Sequence[Tokens], strategy: ChunkingStrategy) -> SpanLayout:
    """Apply `strategy` to tokenized texts. A multi-vector strategy requires tokens with character offsets."""
    spans: list[Span] = []
    weights: list[int] = []
    vector_indices: list[int] = []
    text_indices: list[int] = []
    character_ranges = []
    splits_at_headings = strategy.is_multi_vector and strategy.boundaries == "headings"
    for text_index, (text, tokens) in enumerate(zip(texts, tokenized, strict=True)):
        headings = _find_heading_tokens(text, tokens) if splits_at_headings else []
        boundaries = _find_chunk_boundaries(text, tokens, strategy, headings)
        if strategy.long in ("late", "whole"):
            chunk_spans = _iter_late_chunk_spans(tokens, boundaries, strategy)
        else:
            chunk_spans = _iter_independent_chunk_spans(tokens, boundaries, headings, strategy)
        for chunk_index, span, weight in chunk_spans:
            spans.append(span)
            weights.append(weight)
            vector_indices.append(len(text_indices) + (chunk_index if strategy.is_multi_vector else 0))
        if strategy.is_multi_vector and tokens.length and tokens.character_offsets is not None:
            offsets = tokens.character_offsets
            ranges = [(offsets[start, 0], offsets[end - 1, 1]) for start, end in pairwise(boundaries)]
        else:
            ranges = [(0, len(text))]
        character_ranges += ranges
        text_indices += [text_index] * len(ranges)
    return SpanLayout(
        spans,
        np.array(weights, np.float32),
        np.array(vector_indices, np.int64),
        np.array(text_indices, np.int64),
        np.array(character_ranges, np.int64).reshape(-1, 2),
        normalize_spans=strategy.long == "mean",
    )


def _get_chunk_size(tokens: Tokens, strategy: ChunkingStrategy) -> int:
    """Return the maximum number of content tokens in a chunk."""
    default_size = strategy.max_seq_length - tokens.overhead
    if default_size < 1:
        raise InputError(
            f"The prompt fills the model's max_seq_length of {strategy.max_seq_length} tokens. Use a shorter prompt."
        )
    if not (strategy.is_multi_vector and strategy.chunk_tokens):
        return default_size
    max_size = strategy.max_position_embeddings - tokens.overhead
    if strategy.long == "chunks" and strategy.chunk_tokens > max_size:
        raise InputError(f"This model accepts at most {max_size} content tokens per sequence. Lower --chunk-tokens.")
    return strategy.chunk_tokens


def _find_chunk_boundaries(
    text: str, tokens: Tokens, strategy: ChunkingStrategy, headings: list[HeadingOffsets]
) -> list[int]:
    """Return the content token offset at which each chunk starts, followed by the end of the last chunk."""
    chunk_size = _get_chunk_size(tokens, strategy)
    length = tokens.length
    if strategy.long == "whole" or not length:
        return [0, length]
    if strategy.long == "truncate":
        return [0, min(chunk_size, length)]
    if not strategy.is_multi_vector or strategy.boundaries == "tokens" or tokens.character_offsets is None:
        return [*range(0, length, chunk_size), length]

    sentence_end_characters = np.array(find_sentence_ends(text), np.int64)
    sentence_ends = np.searchsorted(tokens.character_offsets[:, 1], sentence_end_characters, side="right")
    # A heading starts a section, unless the previous heading has no body.
    section_starts = [
        heading.start for previous, heading in pairwise(headings) if previous.body_start < heading.start < length
    ]
    # Each chunk after the first reserves tokens for the title and its heading.
    prefix_size = 2 * int(_MAX_HEADING_FRACTION * chunk_size) if headings and strategy.long == "chunks" else 0
    boundaries = [0]
    for section_end in [*section_starts, length]:
        while (max_end := boundaries[-1] + chunk_size - (prefix_size if boundaries[-1] else 0)) < section_end:
            sentence_count = np.searchsorted(sentence_ends, max_end, side="right")
            last_sentence_end = int(sentence_ends[sentence_count - 1]) if sentence_count else 0
            boundaries.append(last_sentence_end if last_sentence_end > boundaries[-1] else max_end)
        boundaries.append(section_end)
    return boundaries


def _iter_independent_chunk_spans(
    tokens: Tokens, boundaries: list[int], headings: list[HeadingOffsets], strategy: ChunkingStrategy
) -> Iterator[_ChunkSpan]:
    """Yield one sequence per chunk, prefixed with its title and heading and weighted by its content token count."""
    for chunk_index, (start, end) in enumerate(pairwise(boundaries)):
        sequence = tokens.build_sequence(start, end)
        if headings and start:
            max_heading_tokens = int(_MAX_HEADING_FRACTION * _get_chunk_size(tokens, strategy))
            prefix = _build_heading_prefix(tokens, headings, start, max_heading_tokens)
            sequence = tokens.head + prefix + sequence[len(tokens.head) :]
        sequence_length = len(sequence) // BYTES_PER_TOKEN
        span = Span(sequence, min(tokens.pooling_start, sequence_length - 1), sequence_length)
        yield _ChunkSpan(chunk_index, span, weight=max(end - start, 1))


def _build_heading_prefix(tokens: Tokens, headings: list[HeadingOffsets], chunk_start: int, max_tokens: int) -> bytes:
    """Return the token ids of the title and the chunk's section heading, each truncated to `max_tokens`.

    The section heading is omitted if the chunk starts with it.
    """
    prefix_headings = [headings[0]]
    section_index = bisect_right(headings, chunk_start, key=lambda heading: heading.start) - 1
    if section_index and headings[section_index].end <= chunk_start:
        prefix_headings.append(headings[section_index])
    return b"".join(
        tokens.content[heading.start * BYTES_PER_TOKEN : heading.end * BYTES_PER_TOKEN][: max_tokens * BYTES_PER_TOKEN]
        for heading in prefix_headings
    )


def _iter_late_chunk_spans(tokens: Tokens, boundaries: list[int], strategy: ChunkingStrategy) -> Iterator[_ChunkSpan]:
    """Yield chunks as spans of one forward pass, weighted by length. A chunk has one span per window that it meets."""
    head_length = len(tokens.head) // BYTES_PER_TOKEN
    chunk_index = 0
    for window in _iter_windows(tokens.length, strategy.max_position_embeddings - tokens.overhead):
        sequence = tokens.build_sequence(window.start, window.end)
        sequence_length = len(sequence) // BYTES_PER_TOKEN
        shift = head_length - window.start  # from a content offset to a position in `sequence`
        while True:
            content_start = max(boundaries[chunk_index], window.pool_start)
            content_end = min(boundaries[chunk_index + 1], window.pool_end)
            # The head belongs to the first chunk, and the tail to the last.
            span_start = tokens.pooling_start if content_start == 0 else content_start + shift
            span_end = sequence_length if content_end == tokens.length else content_end + shift
            span_start = min(span_start, span_end - 1)
            yield _ChunkSpan(chunk_index, Span(sequence, span_start, span_end), weight=span_end - span_start)
            if content_end == boundaries[chunk_index + 1]:
                chunk_index += 1
            if content_end == window.pool_end:
                break


def _iter_windows(length: int, window_size: int) -> Iterator[_Window]:
    """Yield overlapping windows that cover `length` tokens. Adjacent windows each pool half of their overlap."""
    overlap = int(window_size * _WINDOW_OVERLAP_FRACTION)
    start = pool_start = 0
    while (end := start + window_size) < length:
        pool_end = end - overlap // 2
        yield _Window(start, end, pool_start, pool_end)
        start = end - overlap
        pool_start = pool_end
    yield _Window(start, length, pool_start, length)


# Packing


@dataclass(frozen=True)
class PackedBatch:
    """Concatenated sequences, longest first, and the spans to pool from them."""

    ids: IntArray
    lengths: IntArray
    """The length of each sequence."""
    starts: IntArray
    """The start offset of each span in `ids`."""
    ends: IntArray
    span_indices: IntArray
    """The index of each span in the list that was passed to `pack_spans`."""

    @property
    def positions(self) -> IntArray:
        """The position of each token within its sequence."""
        return np.arange(len(self.ids)) - np.repeat(compute_offsets(self.lengths)[:-1], self.lengths)

    def to_padded(self, pad_token_id: int) -> tuple[IntArray, BoolArray]:
        """Return the sequences as a right-padded matrix, and its attention mask."""
        mask = np.arange(self.lengths.max()) < self.lengths[:, None]
        ids = np.full(mask.shape, pad_token_id, np.int64)
        ids[mask] = self.ids
        return ids, mask


_SequenceGroup = tuple[bytes, list[int]]
"""A sequence that needs one forward pass, and the indices of the spans that are pooled from it."""


def group_by_sequence(spans: Sequence[Span]) -> list[_SequenceGroup]:
    """Group `spans` by sequence and view, longest sequence first."""
    span_indices: dict[tuple[bytes, int], list[int]] = {}
    for index, span in enumerate(spans):
        span_indices.setdefault((span.sequence, span.view), []).append(index)
    groups = ((sequence, indices) for (sequence, _), indices in span_indices.items())
    return sorted(groups, key=lambda group: -len(group[0]))


def count_tokens(spans: Sequence[Span]) -> int:
    """Count the tokens that the model must process, with each distinct sequence and view counted once."""
    return sum(len(sequence) for sequence, _ in {(span.sequence, span.view) for span in spans}) // BYTES_PER_TOKEN


def partition_spans(spans: Sequence[Span], rank: int, world_size: int) -> list[int]:
    """Return the indices of the spans for process `rank`. All processes get about the same number of tokens."""
    return [index for _, span_indices in group_by_sequence(spans)[rank::world_size] for index in span_indices]


def pack_spans(
    spans: Sequence[Span], token_budget: int, *, worker_count: int = 1, padded: bool = False
) -> list[PackedBatch]:
    """Pack `spans` into batches of at most `token_budget` tokens. A longer sequence is a batch by itself.

    Batches are sized so that `lanes` worker threads get equal work, even from a small input. With `padded`, padding
    counts toward the budget and is limited.
    """
    total_tokens = count_tokens(spans)
    batches_per_worker = math.ceil(total_tokens / (worker_count * token_budget) or 1)
    target_tokens = max(total_tokens / (worker_count * batches_per_worker), MIN_BATCH_TOKENS)
    batches: list[list[_SequenceGroup]] = []
    batch_tokens = max_length = 0
    for sequence, span_indices in group_by_sequence(spans):
        length = len(sequence) // BYTES_PER_TOKEN
        padded_length = max_length if padded else length
        is_small_batch = batch_tokens < token_budget / 3
        max_padding_fraction = _MAX_PADDING_FRACTION if is_small_batch else _MAX_PADDING_FRACTION_IN_LARGE_BATCH
        if (
            not batches
            or batch_tokens + padded_length > token_budget
            or batch_tokens >= target_tokens
            or padded_length - length > max_padding_fraction * length
        ):
            batches.append([])
            batch_tokens = 0
            max_length = padded_length = length
        batches[-1].append((sequence, span_indices))
        batch_tokens += padded_length
    return [_build_batch(groups, spans) for groups in batches]


def pad_to_bucket(batch: PackedBatch, pad_token_id: int) -> tuple[PackedBatch, int]:
    """Append padding sequences until the token and sequence counts are bucket sizes, so that batches share shapes.

    Return the padded batch, and a power of two that bounds its sequence lengths. A padding sequence has at most 16
    tokens or the length of the longest real sequence, so that the model accepts it.
    """
    token_count = len(batch.ids)
    sequence_count = len(batch.lengths)
    max_length = max(int(batch.lengths.max()), 16)
    padded_sequence_count = round_up_to_power_of_two(sequence_count + 1)
    while True:
        extra_sequences = padded_sequence_count - sequence_count
        min_token_count = token_count + extra_sequences
        bucket_step = max(round_up_to_power_of_two(min_token_count) // 16, 16)
        extra_tokens = math.ceil(min_token_count / bucket_step) * bucket_step - token_count
        if extra_tokens <= extra_sequences * max_length:
            break
        padded_sequence_count *= 2
    extra_lengths = (extra_tokens + np.arange(extra_sequences)) // extra_sequences
    padded_batch = replace(
        batch,
        ids=np.concatenate([batch.ids, np.full(extra_tokens, pad_token_id)]),
        lengths=np.concatenate([batch.lengths, extra_lengths]),
    )
    return padded_batch, round_up_to_power_of_two(max_length)


def round_up_to_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _build_batch(groups: list[_SequenceGroup], spans: Sequence[Span]) -> PackedBatch:
    lengths = np.array([len(sequence) // BYTES_PER_TOKEN for sequence, _ in groups])
    span_indices = [index for _, indices in groups for index in indices]
    sequence_starts = np.repeat(compute_offsets(lengths)[:-1], [len(indices) for _, indices in groups])
    return PackedBatch(
        ids=unpack_token_ids(b"".join(sequence for sequence, _ in groups)).astype(np.int64),
        lengths=lengths,
        starts=sequence_starts + np.array([spans[index].start for index in span_indices], np.int64),
        ends=sequence_starts + np.array([spans[index].end for index in span_indices], np.int64),
        span_indices=np.array(span_indices),
    )
