"""Text normalization, BM25 terms, sentence splitting, and the detection of overlapping and near-duplicate texts.

Overlap detection is exact, and uses prefix filtering instead of comparing all pairs. If text B contains a fraction t
of the shingles of text A, then it contains at least one of any (1 - t)|A| + 1 of them. So A is compared only with the
texts that contain one of its rarest shingles. Boilerplate is never rare, and a text with enough unique shingles needs
no comparison.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, pairwise

import numpy as np
from scipy import sparse

from embedfit.config.arguments import TextEquality
from embedfit.utils.arrays import (
    BoolArray,
    IntArray,
    UnionFind,
    compute_offsets,
    concatenate_ranges,
    expand_segment_ids,
)

# Normalization

# Kana, Han, Thai, Lao, Myanmar and Khmer are written without spaces.
_UNSPACED_RUN = re.compile("[\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]+")
_SENTENCE_PUNCTUATION = re.compile(r"[.,:](?!\d)|[;!?。、]")


class _PunctuationTable(dict[int, int | str]):
    """A lazily filled `str.translate` table that replaces punctuation and symbols with spaces."""

    def __missing__(self, code_point: int) -> int | str:
        self[code_point] = " " if unicodedata.category(chr(code_point))[0] in "PS" else code_point
        return self[code_point]


_PUNCTUATION_TO_SPACE = _PunctuationTable()


def normalize_text(text: str, same: TextEquality = "text") -> str:
    """Return the form in which texts are compared: NFKC-normalized and case-folded, with whitespace collapsed.

    If `same` is "words", punctuation and symbols are removed too, unless the text contains nothing else.
    """
    folded = unicodedata.normalize("NFKC", text).casefold()
    if same == "words" and (words := folded.translate(_PUNCTUATION_TO_SPACE).split()):
        return " ".join(words)
    return " ".join(folded.split())


def normalize_class_name(name: str) -> str:
    """Normalize a class name. A trailing period is treated as a typing error, and does not create a new class."""
    normalized = normalize_text(name)
    return normalized.rstrip(" .") or normalized


def normalize_punctuation(text: str, same: TextEquality = "text") -> str:
    """Apply `normalize_text` and remove sentence punctuation, except before a digit, since 1.5 differs from 15."""
    normalized = normalize_text(text, same)
    return " ".join(_SENTENCE_PUNCTUATION.sub("", normalized).split()) or normalized


class TextHasher:
    """Hashes the normalized form of texts. Each text is normalized once, and only hashes are cached."""

    def __init__(self, equality: TextEquality) -> None:
        self._equality = equality
        self._cache: dict[int, int] = {}

    def __call__(self, text: str) -> int:
        if (text_hash := self._cache.get(hash(text))) is None:
            text_hash = self._cache[hash(text)] = hash(normalize_text(text, self._equality))
        return text_hash


def split_words(normalized_text: str) -> list[str]:
    """Split a text at whitespace. In scripts without spaces, each character bigram is a word."""
    if normalized_text.isascii():
        return normalized_text.split()
    return _UNSPACED_RUN.sub(_expand_to_bigrams, normalized_text).split()


def _expand_to_bigrams(match: re.Match[str]) -> str:
    """Return the character bigrams of a match, separated and surrounded by spaces."""
    text = match[0]
    bigrams = (text[start : start + 2] for start in range(max(len(text) - 1, 1)))
    return f" {' '.join(bigrams)} "


# BM25 terms

ENGLISH = "en"
_LANGUAGE_SAMPLE_TEXTS = 200
_LANGUAGE_SAMPLE_CHARACTERS = 1000  # of each text
_MIN_STOP_WORD_FRACTION = 0.1  # prose has a third or more

# In Han and Hangul, one character can be a word. In Korean, a particle can be attached to it.
_SYLLABLE_RANGES = "\u3400-\u9fff\uf900-\ufaff\uac00-\ud7af"
_SYLLABLE = re.compile(f"[{_SYLLABLE_RANGES}]")
_HANGUL_RUN = re.compile("[\uac00-\ud7af]{2,}")


@cache
def get_term_pattern() -> str:
    """Return the regular expression for a term: two or more word characters, or one Han or Hangul syllable.

    Combining marks are included, because `\\w` alone would split a word at each vowel sign.
    """
    characters = map(chr, range(0x300, 0x10000))
    combining_marks = "".join(character for character in characters if unicodedata.category(character)[0] == "M")
    return rf"[\w{combining_marks}]{{2,}}|[{_SYLLABLE_RANGES}]"


def insert_word_spaces(text: str) -> str:
    """Prepare a text for `get_term_pattern`.

    Hangul and scripts without spaces become character bigrams. Each Han or Hangul syllable is also a term by itself.
    """
    if text.isascii():
        return text
    if not (_UNSPACED_RUN.search(text) or _SYLLABLE.search(text)):
        return unicodedata.normalize("NFC", text).replace("İ", "i")
    normalized = normalize_text(text)
    words = split_words(_HANGUL_RUN.sub(_expand_to_bigrams, normalized))
    return " ".join([*(word for word in words if not _SYLLABLE.fullmatch(word)), *_SYLLABLE.findall(normalized)])


def detect_language(texts: Sequence[str]) -> str:
    """Return the code of the language whose stop words are most frequent.

    Texts with few stop words, such as lists of names and codes, count as English.
    """
    import stopwordsiso

    stride = len(texts) // _LANGUAGE_SAMPLE_TEXTS + 1
    sample = " ".join(texts[index][:_LANGUAGE_SAMPLE_CHARACTERS] for index in range(0, len(texts), stride))
    term_counts = Counter(re.findall(get_term_pattern(), insert_word_spaces(sample).lower()))
    stop_word_counts = {
        language: sum(term_counts[word] for word in stopwordsiso.stopwords(language))
        for language in sorted(stopwordsiso.langs())
    }
    best_language = max(stop_word_counts, key=lambda language: (stop_word_counts[language], language == ENGLISH))
    if stop_word_counts[best_language] < _MIN_STOP_WORD_FRACTION * term_counts.total():
        return ENGLISH
    return best_language


# Sentence splitting

_NOT_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|No|vs|Jr)\.)(?<!\bMrs\.)(?<!\b(?:e\.g|i\.e)\.)"
_SENTENCE_END = re.compile(
    rf"""[.!?।؟]+{_NOT_ABBREVIATION}["'”’)\]]*(?=\s(?![a-z]))"""  # with closing quotes, unless lowercase follows
    rf"|[.!?]+{_NOT_ABBREVIATION}(?=\s)"
    r"|[。！？]+[」』）]*"
    r"|(?=[\r\n])"
)


def find_sentence_ends(text: str) -> list[int]:
    """Return the end offset of each sentence and line. The period of an initial or a common abbreviation is skipped."""
    return [match.end() for match in _SENTENCE_END.finditer(text)]


def split_sentences(text: str) -> Iterator[str]:
    sentences = (text[start:end].strip() for start, end in pairwise([0, *find_sentence_ends(text), len(text)]))
    return filter(None, sentences)


# Overlap detection

_SHINGLE_WORDS = 5
_MIN_OVERLAP_SHINGLES = 20
_WORDS_PER_BLOCK = 1 << 20
_ENTRIES_PER_BLOCK = 8 << 20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_EPSILON = 1e-9


@dataclass(frozen=True)
class OverlapRule:
    """When two texts match, as sets of shingles (word n-grams)."""

    shingle_words: int
    threshold: float
    """The minimum size of the intersection, as a fraction of the smaller set or, with `jaccard`, of the union."""
    min_shingles: int
    """Without `jaccard`, a text with fewer shingles matches only if it is equal after `normalize_punctuation`."""
    jaccard: bool = False
    """A Jaccard rule applies only to texts that are too short for `OVERLAP`."""


OVERLAP = OverlapRule(shingle_words=_SHINGLE_WORDS, threshold=0.85, min_shingles=_MIN_OVERLAP_SHINGLES)
EXCERPT = OverlapRule(shingle_words=_SHINGLE_WORDS, threshold=0.85, min_shingles=2)
NEAR_DUPLICATE = OverlapRule(shingle_words=1, threshold=0.8, min_shingles=1, jaccard=True)


def find_matches(
    texts: Sequence[str], references: Sequence[str], rule: OverlapRule, equality: TextEquality
) -> IntArray:
    """Return, for each text, the index of one reference that matches it, or -1 if none does."""
    matches = np.full(len(texts), -1)
    if not texts or not references:
        return matches
    index = _ShingleIndex([*references, *texts], rule, equality)
    offset = len(references)  # of `texts` in the index
    if not rule.jaccard:
        reference_by_hash: dict[int, int] = {}
        for reference, text_hash in enumerate(index.text_hashes[:offset]):
            reference_by_hash.setdefault(text_hash, reference)
        matches[:] = [reference_by_hash.get(text_hash, -1) for text_hash in index.text_hashes[offset:]]

    reference_postings = index.build_postings(0, offset)
    for probe in index.select_probes(offset, index.text_count):
        if matches[probe - offset] >= 0:
            continue
        for shingle in index.select_rarest_shingles(probe):
            verified = index.verify_candidates(probe, reference_postings[shingle], stop_early=True)
            if len(verified):
                matches[probe - offset] = verified[0]
                break

    if not rule.jaccard:  # the reference may be the smaller set, so probe in the other direction too
        text_postings = index.build_postings(offset, index.text_count)
        unmatched_postings: dict[int, IntArray] = {}
        for probe in index.select_probes(0, offset):
            for shingle in index.select_rarest_shingles(probe):
                candidates = unmatched_postings.get(shingle, text_postings[shingle])
                candidates = candidates[matches[candidates - offset] < 0]
                unmatched_postings[shingle] = candidates
                matches[index.verify_candidates(probe, candidates) - offset] = probe
    return matches


def link_matches(texts: Sequence[str], rule: OverlapRule, equality: TextEquality, components: UnionFind) -> None:
    """Merge the `components` of every two texts that match."""
    index = _ShingleIndex(texts, rule, equality)
    if not rule.jaccard:
        components.union_by_key(enumerate(index.text_hashes))
    postings = index.build_postings(0, index.text_count)
    # Maps a shingle whose texts are all in one component to one of them. Probes in that component skip the shingle.
    representatives: dict[int, int] = {}
    for probe in index.select_probes(0, index.text_count):
        shingles = [
            shingle
            for shingle in index.select_rarest_shingles(probe)
            if shingle not in representatives or components.find(representatives[shingle]) != components.find(probe)
        ]
        if not shingles:
            continue
        candidates = np.unique(np.concatenate([postings[shingle] for shingle in shingles]))
        matches = index.verify_candidates(probe, candidates)
        for match in matches.tolist():
            components.union(probe, match)
        if len(matches) > 1:
            representatives |= {shingle: probe for shingle in shingles if np.isin(postings[shingle], matches).all()}


class _Postings:
    """Maps a shingle to the indices of the texts that contain it, within a range of texts."""

    def __init__(self, matrix: sparse.csc_array, first_text_index: int) -> None:
        self._offsets = matrix.indptr
        self._text_indices = matrix.indices + first_text_index

    def __getitem__(self, shingle: int) -> IntArray:
        text_indices: IntArray = self._text_indices[self._offsets[shingle] : self._offsets[shingle + 1]]
        return text_indices


class _ShingleIndex:
    """A sparse text-by-shingle matrix of the shingles that occur in several texts. Other shingles are only counted."""

    def __init__(self, texts: Sequence[str], rule: OverlapRule, equality: TextEquality) -> None:
        self._rule = rule
        self.text_count = len(texts)
        self.text_hashes: list[int] = []

        # An entry has a shingle's hash in its upper bits and a text's index in its lower bits, so that one sort
        # groups the entries by shingle.
        index_bits = np.uint64(max(self.text_count, 2).bit_length())
        index_mask = (np.uint64(1) << index_bits) - np.uint64(1)
        entries = self._build_sorted_entries(texts, equality, index_bits)

        self._shingle_counts = np.zeros(self.text_count, np.int64)
        repeats_previous = np.zeros(len(entries) + 1, bool)
        text_indices = np.empty(len(entries), np.int32)
        for start in range(0, len(entries), _ENTRIES_PER_BLOCK):
            end = start + _ENTRIES_PER_BLOCK
            block = entries[start : end + 1]  # overlaps the next block by one entry
            repeats_previous[start + 1 : start + len(block)] = (block[1:] >> index_bits) == (block[:-1] >> index_bits)
            text_indices[start : start + len(block)] = block & index_mask
            self._shingle_counts += np.bincount(text_indices[start:end], minlength=self.text_count)
        del entries

        is_shared: BoolArray = repeats_previous[:-1] | repeats_previous[1:]
        text_indices = text_indices[is_shared]
        offsets = np.append(np.flatnonzero(~repeats_previous[:-1][is_shared]), len(text_indices)).astype(np.int32)
        self._document_frequencies = np.diff(offsets)
        shape = self.text_count, len(self._document_frequencies)
        self._matrix = sparse.csc_array((np.ones(len(text_indices), bool), text_indices, offsets), shape).tocsr()
        self._min_intersections = np.ceil(self._shingle_counts * rule.threshold - _EPSILON).astype(np.int64)
        self._is_probe_shingle = np.zeros(shape[1], bool)  # reused by each call of `verify_candidates`

    def build_postings(self, start: int, end: int) -> _Postings:
        return _Postings(self._matrix[start:end].tocsc(), start)

    def select_probes(self, start: int, end: int) -> list[int]:
        """Return the texts in `start:end` that have enough shared shingles to reach the threshold."""
        shared_counts = np.diff(self._matrix.indptr)
        can_match = (self._shingle_counts >= self._rule.min_shingles) & (shared_counts >= self._min_intersections)
        return [start + index for index in np.flatnonzero(can_match[start:end]).tolist()]

    def select_rarest_shingles(self, probe: int) -> list[int]:
        """Return enough of the probe's rarest shingles that every match contains at least one."""
        shingles = self._get_shingles(probe)
        prefix_length = len(shingles) - self._min_intersections[probe] + 1
        rarest = shingles[np.argsort(self._document_frequencies[shingles], kind="stable")[:prefix_length]]
        return [int(shingle) for shingle in rarest]

    def verify_candidates(self, probe: int, candidates: IntArray, *, stop_early: bool = False) -> IntArray:
        """Return the candidates that match `probe`, by descending similarity within each batch of candidates.

        With `stop_early`, stop after the first batch that has a match.
        """
        shingles = self._get_shingles(probe)
        probe_size = self._shingle_counts[probe]
        min_size = self._min_intersections[probe] if self._rule.jaccard else self._rule.min_shingles
        candidates = candidates[self._shingle_counts[candidates] >= min_size]
        matches = [candidates[:0]]
        self._is_probe_shingle[shingles] = True
        batch_size = 64 if stop_early else 65_536
        for batch_start in range(0, len(candidates), batch_size):
            batch = candidates[batch_start : batch_start + batch_size]
            starts = self._matrix.indptr[batch]
            ends = self._matrix.indptr[batch + 1]
            is_common = self._is_probe_shingle[self._matrix.indices[concatenate_ranges(starts, ends)]]
            intersections = np.add.reduceat(is_common, compute_offsets(ends - starts)[:-1], dtype=np.int64)
            sizes = self._shingle_counts[batch]
            denominators = sizes + probe_size - intersections if self._rule.jaccard else sizes.clip(max=probe_size)
            similarities = intersections / denominators
            order = np.argsort(-similarities, kind="stable")
            matches.append(batch[order[similarities[order] >= self._rule.threshold - _EPSILON]])
            if stop_early and len(matches[-1]):
                break
        self._is_probe_shingle[shingles] = False
        return np.concatenate(matches)

    def _get_shingles(self, text_index: int) -> IntArray:
        offsets = self._matrix.indptr
        shingles: IntArray = self._matrix.indices[offsets[text_index] : offsets[text_index + 1]]
        return shingles

    def _build_sorted_entries(self, texts: Sequence[str], equality: TextEquality, index_bits: np.uint64) -> np.ndarray:
        """Return one entry for each distinct shingle of each text. Blocks are freed as they are copied."""
        blocks = [
            shingle_hashes >> index_bits << index_bits | text_indices
            for shingle_hashes, text_indices in self._iter_shingle_blocks(texts, equality)
        ]
        entries = np.empty(sum(map(len, blocks)), np.uint64)
        entry_count = 0
        while blocks:
            block = np.unique(blocks.pop())
            entries[entry_count : entry_count + len(block)] = block
            entry_count += len(block)
        entries = entries[:entry_count]
        entries.sort()
        return entries

    def _iter_shingle_blocks(
        self, texts: Sequence[str], equality: TextEquality
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of shingle hashes with the text index of each, and fill `text_hashes`."""
        vocabulary: dict[str, int] = defaultdict(count(1).__next__)
        block: list[list[str]] = []
        word_count = 0
        for end, text in enumerate(texts, 1):
            normalized = normalize_text(text, "words") if self._rule.jaccard else normalize_punctuation(text, equality)
            self.text_hashes.append(hash(normalized))
            words = split_words(normalized)
            if self._rule.jaccard:
                is_eligible = len(words) - OVERLAP.shingle_words + 1 < OVERLAP.min_shingles
            else:
                is_eligible = len(words) - self._rule.shingle_words + 1 >= self._rule.min_shingles
            block.append(words if is_eligible else [])
            word_count += len(words) + 1
            if word_count > _WORDS_PER_BLOCK or end == len(texts):
                yield self._hash_shingles(block, vocabulary, first_text_index=end - len(block))
                block = []
                word_count = 0

    def _hash_shingles(
        self, block: list[list[str]], vocabulary: dict[str, int], first_text_index: int
    ) -> tuple[np.ndarray, np.ndarray]:
        word_counts = np.array([len(words) for words in block])
        all_words: Iterable[str] = (word for words in block for word in words)
        word_ids = np.fromiter(map(vocabulary.__getitem__, all_words), np.uint64, word_counts.sum())
        shingle_counts = np.maximum(word_counts - self._rule.shingle_words + 1, 0)
        text_starts = compute_offsets(word_counts)[:-1]
        shingle_starts = concatenate_ranges(text_starts, text_starts + shingle_counts)
        hashes = np.zeros(len(shingle_starts), np.uint64)
        for position in range(self._rule.shingle_words):
            hashes = (hashes ^ (hashes >> np.uint64(29)) ^ word_ids[shingle_starts + position]) * _HASH_MULTIPLIER
        return hashes, (expand_segment_ids(shingle_counts) + first_text_index).astype(np.uint64)
