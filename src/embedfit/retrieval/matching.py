"""Match the items of two lists, and calibrate a score threshold for a target precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from embedfit.metrics.ranking import Hits
from embedfit.retrieval.base import NORMALIZATION_DEPTH, Retriever, SearchConstraints
from embedfit.utils.arrays import (
    BoolArray,
    FloatArray,
    Indices,
    IntArray,
    compute_offsets,
    concatenate_ranges,
    deduplicate,
    expand_segment_ids,
)
from embedfit.utils.errors import InputError

NO_MATCH = -1
NO_THRESHOLD = -1.01  # below every cosine similarity

_MIN_CANDIDATES = 50
_HEAD_SIZE = 3  # the best candidate and the runner-up, even if the item itself is among the results
_MAX_PAIRS = 2_000_000


@dataclass(frozen=True)
class _Exclusions:
    """The right items that a search must skip."""

    is_excluded: BoolArray
    self_indices: IntArray
    """For each query, its own index among the right items, or `NO_MATCH`."""

    def get_block(self, rows: Indices, columns: Indices) -> BoolArray:
        mask: BoolArray = self.self_indices[rows, None] == np.arange(len(self.is_excluded))[columns]
        return mask | self.is_excluded[columns]


class _DuplicateItems:
    """The right items that are not assigned, grouped by equal text."""

    def __init__(self, texts: Sequence[str], is_excluded: BoolArray) -> None:
        unique_texts, self._groups = deduplicate(texts)
        unassigned = np.flatnonzero(~is_excluded)
        self._members = unassigned[np.argsort(self._groups[unassigned], kind="stable")]
        self._sizes = np.bincount(self._groups[unassigned], minlength=len(unique_texts))
        self._starts = compute_offsets(self._sizes)
        self.copy_indices = np.zeros(len(texts), np.int64)
        """For each unassigned item, its index within its group."""
        self.copy_indices[self._members] = np.arange(len(unassigned)) - self._starts[self._groups[self._members]]

    def rotate_hits(self, hits: Hits, demands: IntArray) -> Hits:
        """Rotate each query's hits within their groups, so that queries do not all compete for the first copies.

        The rotation is the sum of `demands`, the left items per query, over the queries that score the group higher.
        """
        groups = self._groups[hits.documents]
        pair_keys = hits.queries * len(self._sizes) + groups
        _, first_hits, pairs = np.unique(pair_keys, return_index=True, return_inverse=True)
        order = np.lexsort((-hits.scores[first_hits], groups[first_hits]))
        sorted_groups = groups[first_hits[order]]
        cumulative = compute_offsets(demands[hits.queries[first_hits[order]]])[:-1]
        rotations = np.empty_like(cumulative)
        rotations[order] = cumulative - cumulative[np.searchsorted(sorted_groups, sorted_groups)]
        copy_indices = (self.copy_indices[hits.documents] + rotations[pairs]) % self._sizes[groups]
        return Hits(hits.queries, self._members[self._starts[groups] + copy_indices], hits.scores)


def find_best_matches(
    retriever: Retriever, texts: Sequence[str], threshold: float, self_indices: IntArray
) -> tuple[Hits, IntArray]:
    """Return the top candidates of each left item, and its match. No item matches its index in `self_indices`."""
    is_assigned = np.zeros(len(retriever.documents.ids), bool)
    hits, _ = _find_candidates(retriever, texts, _Exclusions(is_assigned, self_indices), _HEAD_SIZE, stagger=False)
    accepted_hits = hits[(hits.compute_ranks() == 0) & (hits.scores.astype(float) >= threshold)]
    matches = np.full(len(texts), NO_MATCH)
    matches[accepted_hits.queries] = accepted_hits.documents
    return hits, matches


def assign_one_to_one(
    retriever: Retriever, texts: Sequence[str], threshold: float, self_indices: IntArray
) -> tuple[Hits, IntArray]:
    """Solve the assignment problem over each left item's top candidates. Return all candidates, and the matches.

    Similar left items can exhaust their common candidates. The unmatched ones then search the unassigned right items.
    """
    matches = np.full(len(texts), NO_MATCH)
    is_assigned = np.zeros(len(retriever.documents.ids), bool)
    pending_rows = np.arange(len(texts))
    round_hits: list[Hits] = []
    top_k = _MIN_CANDIDATES
    while len(pending_rows) and not is_assigned.all():
        exclusions = _Exclusions(is_assigned, self_indices[pending_rows])
        pending_texts = [texts[row] for row in pending_rows.tolist()]
        hits, cutoff_scores = _find_candidates(retriever, pending_texts, exclusions, top_k, stagger=True)
        hits = Hits(pending_rows[hits.queries], hits.documents, hits.scores)
        round_hits.append(hits)
        matches[pending_rows] = solve_assignment(hits, len(texts), len(is_assigned), threshold)[pending_rows]
        is_assigned[matches[matches != NO_MATCH]] = True
        pending_rows = pending_rows[(cutoff_scores >= threshold) & (matches[pending_rows] == NO_MATCH)]
        top_k = max(min(4 * top_k, _MAX_PAIRS // max(len(pending_rows), 1)), _MIN_CANDIDATES)
    return Hits.concatenate(round_hits).sort(retriever.documents.ids, "corpus"), matches


def _find_candidates(
    retriever: Retriever, texts: Sequence[str], exclusions: _Exclusions, top_k: int, *, stagger: bool
) -> tuple[Hits, FloatArray]:
    """Return each text's ranked candidates, and the cutoff score of its search (-inf if that was exhaustive).

    Each distinct text is searched once. With `stagger`, its k-th copy gets the head of the ranking and the `top_k`
    results from rank k on. The copies can then take any subset of the results, with a linear number of candidates.
    """
    unique_texts, text_indices = deduplicate(texts)
    copy_counts = np.bincount(text_indices)
    by_text = np.argsort(text_indices, kind="stable")
    first_copies = compute_offsets(copy_counts)[:-1]
    start_ranks = np.zeros(len(texts), np.int64)
    search_depths = np.full(len(unique_texts), top_k)
    if stagger:
        start_ranks[by_text] = np.arange(len(texts)) - np.repeat(first_copies, copy_counts)
        search_depths += 2 ** np.ceil(np.log2(copy_counts)).astype(np.int64) - 1  # few distinct depths

    # Copies share one search, so their self indices are removed from the results afterwards.
    self_indices = np.where(copy_counts == 1, exclusions.self_indices[by_text[first_copies]], NO_MATCH)
    duplicates = _DuplicateItems(retriever.documents.texts, exclusions.is_excluded)
    batches = []
    for search_depth in np.unique(search_depths).tolist():
        rows = np.flatnonzero(search_depths == search_depth)
        # Later copies of a right item cannot reach the results, and would only add ties to resolve.
        is_skipped = exclusions.is_excluded | (duplicates.copy_indices >= max(search_depth, NORMALIZATION_DEPTH))
        constraints = SearchConstraints("corpus", exclusions=_Exclusions(is_skipped, self_indices[rows]))
        batch = retriever.search([unique_texts[row] for row in rows], search_depth, constraints).hits
        batches.append(Hits(rows[batch.queries], batch.documents, batch.scores))
    results = Hits.concatenate(batches)
    results = results[np.argsort(results.queries, kind="stable")]
    if stagger:
        results = duplicates.rotate_hits(results, copy_counts)
    cutoff_scores = np.full(len(unique_texts), -np.inf)
    last_ranks = np.maximum.reduceat(start_ranks[by_text], first_copies) + top_k - 1
    cutoffs = results[results.compute_ranks() == last_ranks[results.queries]]
    cutoff_scores[cutoffs.queries] = cutoffs.scores

    # For each text, two ranges of ranks: the head, and the window from its start rank.
    bounds = compute_offsets(np.bincount(results.queries, minlength=len(unique_texts)))
    ranks = np.stack(
        [np.zeros_like(start_ranks), np.minimum(start_ranks, _HEAD_SIZE), start_ranks, start_ranks + top_k]
    )
    starts, ends = np.minimum(bounds[text_indices] + ranks, bounds[text_indices + 1]).T.reshape(-1, 2).T
    selected = results[concatenate_ranges(starts, ends)]
    hits = Hits(expand_segment_ids(ends - starts) // 2, selected.documents, selected.scores)
    return hits[hits.documents != exclusions.self_indices[hits.queries]], cutoff_scores[text_indices]


def solve_assignment(hits: Hits, left_count: int, right_count: int, threshold: float) -> IntArray:
    """Return each left item's right item or `NO_MATCH`, maximizing the sum of the scores' excess over `threshold`."""
    edges = hits[hits.scores >= threshold]
    # Each left item also has an edge to a dummy right item, which scores just below the threshold.
    left_indices = np.arange(left_count)
    rows = np.concatenate([edges.queries, left_indices])
    columns = np.concatenate([edges.documents, right_count + left_indices])
    scores = np.concatenate([edges.scores.astype(float), np.full(left_count, threshold - 1e-6)])
    costs = 1 + float(edges.scores.max(initial=1)) - scores
    graph = sparse.csr_array((costs, (rows, columns)), (left_count, right_count + left_count))
    _, assigned_columns = min_weight_full_bipartite_matching(graph)
    matches: IntArray = np.where(assigned_columns < right_count, assigned_columns, NO_MATCH)
    return matches


def calibrate_threshold(scores: FloatArray, is_match: BoolArray, target_precision: float) -> float:
    """Return the lowest threshold at which the Wilson lower bound (z = 1) of the precision reaches the target.

    With the point estimate instead of the bound, new pairs would miss `target_precision` about half of the time.
    """
    if is_match.all() or not is_match.any():
        raise InputError("Calibrating a threshold requires both matches (label 1) and non-matches (label 0).")
    order = np.argsort(-scores, kind="stable")
    sorted_scores = scores[order]
    counts = np.arange(1, len(order) + 1)
    precisions = np.cumsum(is_match[order]) / counts
    half_widths = np.sqrt(precisions * (1 - precisions) / counts + 0.25 / counts**2)
    lower_bounds = (precisions + 0.5 / counts - half_widths) / (1 + 1 / counts)
    lower_bounds[:-1][sorted_scores[:-1] == sorted_scores[1:]] = 0  # no threshold separates equal scores
    if lower_bounds.max() < target_precision:
        raise InputError(
            f"No threshold reaches a precision of {target_precision:g} on these pairs: the highest lower bound is "
            f"{lower_bounds.max():.3f}. Lower --target-precision, label more pairs, or fine-tune the model first."
        )
    return float(sorted_scores[np.flatnonzero(lower_bounds >= target_precision)[-1]])
