"""Compute `Results` from the output of each system: means, confidence intervals and significance tests.

Scoring a run and verifying it later both use this module. Queries that are not independent form a cluster, and the
bootstrap and the sign-flip test resample whole clusters.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from embedfit.metrics.measures import EPSILON, Measure, Qrels, RelevantHits, parse_measures
from embedfit.metrics.ranking import Ranking
from embedfit.metrics.results import (
    Comparison,
    Difference,
    LengthStatistics,
    ModelSelection,
    Results,
    ScoringProtocol,
    System,
)
from embedfit.metrics.routing import count_confusions, count_rejections
from embedfit.utils.arrays import FloatArray, IntArray, UnionFind, compute_offsets

RESAMPLE_COUNT = 20_000
_MAX_RESAMPLE_CELLS = 1_000_000
"""The size limit of one batch of resamples, which bounds the memory use."""
_MAX_QUERY_CHARACTERS = 500
_SPEARMAN = Measure("Spearman")

# Systems that show how the fine-tuned model scores in other runtimes. They take part in no comparison.
TRUNCATED = "fitted-truncated"
UNPROMPTED = "fitted-without-prompts"


@dataclass(frozen=True)
class GroundTruth:
    """The labels that every system is scored against."""

    qrels: Qrels
    groups: dict[str, list[str]] = field(default_factory=dict)
    """The groups and classes of each query. Queries that have one in common are not independent."""
    slices: dict[str, list[str]] = field(default_factory=dict)
    """The query ids in each slice."""
    pairs: list[tuple[str, str, float]] = field(default_factory=list)
    """The query id, document id and label of each pair that Spearman is computed on."""
    documents: int | None = None
    """The corpus size."""
    is_routing: bool = False
    """Whether the ranked items are classes. The classes are fixed, so sharing one does not cluster two queries."""

    @cached_property
    def clusters(self) -> IntArray:
        """The cluster of each query: queries share one if they share a group, a class or their only positive."""
        grades = self.qrels.grades
        components = UnionFind(len(grades))
        components.union_by_key(
            (index, group) for index, query_id in enumerate(grades) for group in self.groups.get(query_id, ())
        )
        if not (self.qrels.classes or self.is_routing):
            positives = [[document_id for document_id, grade in row.items() if grade > 0] for row in grades.values()]
            components.union_by_key((index, ids[0]) for index, ids in enumerate(positives) if len(ids) == 1)
        return components.get_labels()

    @cached_property
    def pair_clusters(self) -> IntArray:
        """The cluster of each pair's query. A query without judgments gets a new cluster."""
        cluster_by_query = dict(zip(self.qrels.grades, self.clusters.tolist(), strict=True))
        return np.array([cluster_by_query.setdefault(query_id, len(cluster_by_query)) for query_id, _, _ in self.pairs])

    @cached_property
    def pair_labels(self) -> FloatArray:
        return np.array([label for _, _, label in self.pairs])


@dataclass(frozen=True)
class SystemOutput:
    """The ranking and scores that one system returned."""

    name: str
    ranking: Ranking
    masses: dict[str, tuple[float, float]] | None = None
    """For NLL: each query's log-sum-exp of the logits over its relevant documents, and over the whole corpus."""
    similarities: list[float] | None = None
    """For Spearman: the score of each labeled pair."""
    lengths: LengthStatistics | None = None
    out_of_scope: list[float] | None = None
    """For routing: the top score of each out-of-scope query."""
    threshold: float | None = None
    """For routing: the score below which a query is rejected."""


class SystemScores:
    """One system's measures: `values` for each query (Spearman has none), and overall `means`."""

    def __init__(self, output: SystemOutput, truth: GroundTruth, protocol: ScoringProtocol) -> None:
        self.output = output
        self.measures = parse_measures(protocol.measure)
        self.relevant_hits = RelevantHits(output.ranking, truth.qrels, protocol.gain)
        self.values: dict[Measure, FloatArray] = {}
        self.means: dict[Measure, float] = {}
        for measure in self.measures:
            if measure.is_rank_based:
                self.values[measure] = self.relevant_hits.compute_values(measure)
            elif measure.name == "NLL" and output.masses:
                masses = [output.masses.get(query_id, (np.nan, np.nan)) for query_id in truth.qrels.grades]
                relevant_mass, total_mass = np.array(masses).T
                self.values[measure] = total_mass - relevant_mass
            elif measure == _SPEARMAN and output.similarities:
                self.means[measure] = float(compute_spearman(np.array(output.similarities), truth.pair_labels)[0])
            if measure in self.values:
                self.means[measure] = float(np.nanmean(self.values[measure]))


class _ComparisonKey(NamedTuple):
    system: str
    baseline: str
    measure: Measure


_Resamples = dict[tuple[str, Measure], FloatArray]
"""A measure's value in each bootstrap resample, by system name and measure."""


def compute_results(
    outputs: Sequence[SystemOutput],
    truth: GroundTruth,
    protocol: ScoringProtocol,
    contrasts: Sequence[tuple[str, str]] | None = None,
    *,
    intervals: bool = True,
) -> Results:
    """Score the systems, and compare each (system, baseline) pair in `contrasts`.

    By default, each system is compared with the first. With `intervals=False`, the bootstrap is skipped unless a
    comparison needs it.
    """
    scores = {output.name: SystemScores(output, truth, protocol) for output in outputs}
    if contrasts is None:
        contrasts = [(output.name, outputs[0].name) for output in outputs[1:]]
    keys = [
        _ComparisonKey(system, baseline, measure)
        for system, baseline in contrasts
        for measure in scores[system].means
        if measure in scores[baseline].means
    ]
    query_ids = list(truth.qrels.grades)
    slice_rows = {name: np.flatnonzero(np.isin(query_ids, members)) for name, members in truth.slices.items()}
    resamples = _bootstrap_systems(scores, truth, np.arange(len(query_ids)), protocol.seed) if intervals or keys else {}
    return Results(
        systems=[_summarize_system(system, truth, slice_rows, resamples) for system in scores.values()],
        comparisons=_compare_systems(keys, scores, resamples, truth, slice_rows, protocol.seed) if keys else [],
        protocol=protocol,
        queries=len(query_ids),
        clusters=len(np.unique(truth.clusters)),
        documents=truth.documents,
    )


def compute_fit_results(
    outputs: Sequence[SystemOutput],
    truth: GroundTruth,
    protocol: ScoringProtocol,
    contrasts: Sequence[tuple[str, str]],
    selection: ModelSelection,
) -> Results:
    """Compute the results of `fit`, which stores the `TRUNCATED` and `UNPROMPTED` systems in separate fields."""
    variants = {
        output.name: compute_results([output], truth, protocol).systems[0]
        for output in outputs
        if output.name in (TRUNCATED, UNPROMPTED)
    }
    main_outputs = [output for output in outputs if output.name not in variants]
    results = compute_results(main_outputs, truth, protocol, contrasts)
    return msgspec.structs.replace(
        results, choice=selection, truncated=variants.get(TRUNCATED), unprompted=variants.get(UNPROMPTED)
    )


def build_per_query_rows(
    results: Results, truth: GroundTruth, query_texts: Mapping[str, str]
) -> Iterator[list[object]]:
    """Yield the header of `per-query.csv`, and then a row for each query and system."""
    measures = [measure for measure in results.protocol.measure if measure != "Spearman"]
    slices = {name: set(members) for name, members in truth.slices.items()}
    tied_queries = {system.name: set(system.tied_queries) for system in results.systems}
    yield ["query_id", "system", *measures, "slices", "hangs_on_tie", "query"]
    for query_id in truth.qrels.grades:
        slice_names = " ".join(name for name, members in slices.items() if query_id in members)
        text = query_texts.get(query_id, "")[:_MAX_QUERY_CHARACTERS]
        for system in results.systems:
            values = [system.per_query[query_id].get(measure, "") for measure in measures]
            yield [query_id, system.name, *values, slice_names, int(query_id in tied_queries[system.name]), text]


def _summarize_system(
    scores: SystemScores, truth: GroundTruth, slice_rows: Mapping[str, IntArray], resamples: _Resamples
) -> System:
    output = scores.output
    query_ids = list(truth.qrels.grades)
    columns = {str(measure): values.tolist() for measure, values in scores.values.items()}
    tied_rows = scores.relevant_hits.find_tie_sensitive(
        [measure for measure in scores.measures if measure.is_rank_based]
    )
    rejections = None
    if truth.is_routing and output.threshold is not None:
        rejections = count_rejections(output.ranking, truth.qrels, output.out_of_scope or [], output.threshold)
    return System(
        name=output.name,
        measures={str(measure): mean for measure, mean in scores.means.items()},
        per_query={
            query_id: {measure: column[row] for measure, column in columns.items() if not math.isnan(column[row])}
            for row, query_id in enumerate(query_ids)
        },
        slices={name: _summarize_slice(scores, rows) for name, rows in slice_rows.items()},
        intervals={
            str(measure): compute_interval(resamples[output.name, measure])
            for measure in scores.means
            if (output.name, measure) in resamples
        },
        tied_queries=[query_ids[row] for row in tied_rows],
        lengths=output.lengths,
        confusions=count_confusions(output.ranking, truth.qrels) if truth.is_routing else None,
        refusals=rejections,
        right_first=int(scores.relevant_hits.compute_values(Measure("Accuracy")).sum()),
    )


def _summarize_slice(scores: SystemScores, rows: IntArray) -> dict[str, int | float]:
    """Return the query count, and the mean of each measure that is defined for one of `rows`."""
    summary: dict[str, int | float] = {"queries": len(rows)}
    for measure, values in scores.values.items():
        if np.isfinite(values[rows]).any():
            summary[str(measure)] = float(np.nanmean(values[rows]))
    return summary


def _bootstrap_systems(scores: Mapping[str, SystemScores], truth: GroundTruth, rows: IntArray, seed: int) -> _Resamples:
    """Compute every system's measures on the same resamples of `rows`. Spearman is skipped on a slice."""
    columns = {
        (name, measure): values[rows] for name, system in scores.items() for measure, values in system.values.items()
    }
    resamples = {}
    if columns:
        means = bootstrap_means(np.stack(list(columns.values()), axis=1), truth.clusters[rows], seed)
        resamples = dict(zip(columns, means.T, strict=True))
    for name, system in scores.items():
        if _SPEARMAN in system.means and len(rows) == len(truth.clusters):
            similarities = np.array(system.output.similarities)
            resamples[name, _SPEARMAN] = bootstrap_spearman(similarities, truth.pair_labels, truth.pair_clusters, seed)
    return resamples


def _compare_systems(
    keys: Sequence[_ComparisonKey],
    scores: Mapping[str, SystemScores],
    resamples: _Resamples,
    truth: GroundTruth,
    slice_rows: Mapping[str, IntArray],
    seed: int,
) -> list[Comparison]:
    """Test each difference on all queries and on each slice. Only the overall p-values are Holm-adjusted."""
    mean_differences = _compare_means(keys, scores, resamples, truth, np.arange(len(truth.clusters)), seed)
    differences = {key: mean_differences.get(key) or _compare_spearman(key, scores, resamples, truth) for key in keys}
    slice_differences = {
        name: _compare_means(keys, scores, _bootstrap_systems(scores, truth, rows, seed), truth, rows, seed)
        for name, rows in slice_rows.items()
        if len(rows)
    }
    return [
        Comparison(
            **msgspec.structs.asdict(difference),
            system=key.system,
            baseline=key.baseline,
            measure=str(key.measure),
            slices={name: by_key[key] for name, by_key in slice_differences.items() if key in by_key},
        )
        for key, difference in _adjust_p_values(differences).items()
    ]


def _compare_means(
    keys: Sequence[_ComparisonKey],
    scores: Mapping[str, SystemScores],
    resamples: _Resamples,
    truth: GroundTruth,
    rows: IntArray,
    seed: int,
) -> dict[_ComparisonKey, Difference]:
    """Test the differences on `rows`, for the keys whose measure has per-query values there."""
    deltas = {}
    for key in keys:
        if key.measure in scores[key.system].values:
            delta = (scores[key.system].values[key.measure] - scores[key.baseline].values[key.measure])[rows]
            if np.isfinite(delta).any():
                deltas[key] = delta
    if not deltas:
        return {}
    p_values = compute_sign_flip_p(np.stack(list(deltas.values()), axis=1), truth.clusters[rows], seed)
    return {
        key: _build_difference(
            float(np.nanmean(delta)), _compute_paired_deltas(key, resamples), float(p_value), delta * key.measure.sign
        )
        for (key, delta), p_value in zip(deltas.items(), p_values, strict=True)
    }


def _compare_spearman(
    key: _ComparisonKey, scores: Mapping[str, SystemScores], resamples: _Resamples, truth: GroundTruth
) -> Difference:
    """Test a difference in Spearman. A pair improved if its rank by score moved closer to its rank by label."""
    weights = np.ones((1, len(truth.pairs)))
    label_ranks = compute_mean_ranks(truth.pair_labels, weights)
    system_errors, baseline_errors = (
        abs(compute_mean_ranks(np.array(scores[name].output.similarities), weights) - label_ranks)
        for name in (key.system, key.baseline)
    )
    resampled_deltas = _compute_paired_deltas(key, resamples)
    delta = scores[key.system].means[key.measure] - scores[key.baseline].means[key.measure]
    p_value = compute_bootstrap_p(resampled_deltas)
    return _build_difference(delta, resampled_deltas, p_value, baseline_errors - system_errors)


def _compute_paired_deltas(key: _ComparisonKey, resamples: _Resamples) -> FloatArray:
    return resamples[key.system, key.measure] - resamples[key.baseline, key.measure]


def _build_difference(
    delta: float, resampled_deltas: FloatArray, p_value: float, improvements: FloatArray
) -> Difference:
    return Difference(
        difference=delta,
        interval=compute_interval(resampled_deltas),
        p=p_value,
        better=int((improvements > EPSILON).sum()),
        worse=int((improvements < -EPSILON).sum()),
        tied=int((abs(improvements) <= EPSILON).sum()),
    )


def _adjust_p_values(differences: Mapping[_ComparisonKey, Difference]) -> dict[_ComparisonKey, Difference]:
    """Apply Holm's correction to each family of comparisons with the same baseline and measure."""
    families = defaultdict(list)
    for key in differences:
        families[key.baseline, key.measure].append(key)
    p_values: dict[_ComparisonKey, float] = {}
    for keys in families.values():
        p_values.update(zip(keys, apply_holm_correction([differences[key].p for key in keys]), strict=True))
    return {key: msgspec.structs.replace(difference, p=p_values[key]) for key, difference in differences.items()}


# Statistics on plain arrays


def bootstrap_means(values: FloatArray, clusters: IntArray, seed: int) -> FloatArray:
    """Return the mean of each column in each bootstrap resample. NaN marks a query that has no value."""
    sums = _sum_by_cluster(np.nan_to_num(values), clusters)
    counts = _sum_by_cluster(np.isfinite(values).astype(float), clusters)
    sums_and_counts = np.hstack([sums, counts])
    batches = _sample_cluster_weights(len(sums), len(sums), seed)
    resampled_sums, resampled_counts = np.hsplit(np.concatenate([weights @ sums_and_counts for weights in batches]), 2)
    with np.errstate(invalid="ignore"):
        means: FloatArray = resampled_sums / resampled_counts
    return means


def bootstrap_spearman(scores: FloatArray, labels: FloatArray, clusters: IntArray, seed: int) -> FloatArray:
    """Return the rank correlation in each bootstrap resample. One seed gives every system the same resamples."""
    cluster_ids, cluster_indices = np.unique(clusters, return_inverse=True)
    batches = _sample_cluster_weights(len(cluster_ids), len(cluster_indices), seed)
    return np.concatenate([compute_spearman(scores, labels, weights[:, cluster_indices]) for weights in batches])


def compute_interval(resamples: FloatArray) -> tuple[float, float]:
    """Return the 95% percentile interval of the finite values."""
    finite = resamples[np.isfinite(resamples)]
    low, high = np.percentile(finite, [2.5, 97.5]) if len(finite) else (0, 0)
    return float(low), float(high)


def compute_sign_flip_p(differences: FloatArray, clusters: IntArray, seed: int) -> FloatArray:
    """Return the two-sided p-value of each column's mean, from randomly flipping the signs of whole clusters.

    Unlike the bootstrap, this test is valid for a small number of queries.
    """
    sums = _sum_by_cluster(np.nan_to_num(differences), clusters)
    cluster_count, column_count = sums.shape
    observed = sums.sum(axis=0)
    rng = np.random.default_rng(seed)
    extreme_counts = np.ones(column_count)  # the observed sample counts too, so p is never 0
    for batch_size in _iter_batch_sizes(cluster_count):
        random_bytes = rng.integers(0, 256, (batch_size, cluster_count // 8 + 1), np.uint8)
        flips = np.unpackbits(random_bytes, axis=1, count=cluster_count)
        flipped_sums = observed - 2 * (flips.astype(float) @ sums)
        extreme_counts += (abs(flipped_sums) >= abs(observed) - 1e-9).sum(axis=0)
    return extreme_counts / (RESAMPLE_COUNT + 1)


def compute_bootstrap_p(differences: FloatArray) -> float:
    """Return the two-sided p-value from resampled differences, for a statistic that is not a mean."""
    tail_count = min(np.count_nonzero(~(differences > 0)), np.count_nonzero(~(differences < 0)))
    return float(min(1.0, 2 * (tail_count + 1) / (len(differences) + 1)))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust one family of p-values for multiple comparisons."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(p_values), 0, -1))
    return [min(value, 1.0) for value in adjusted.tolist()]


def compute_spearman(x: FloatArray, y: FloatArray, weights: FloatArray | None = None) -> FloatArray:
    """Return the rank correlation for each row of `weights`, or 0 where `x` or `y` is constant."""
    weights = np.ones((1, len(x))) if weights is None else weights
    x_ranks = compute_mean_ranks(x, weights)
    y_ranks = compute_mean_ranks(y, weights)
    covariance = np.einsum("ij,ij,ij->i", weights, x_ranks, y_ranks)
    x_variance = np.einsum("ij,ij,ij->i", weights, x_ranks, x_ranks)
    y_variance = np.einsum("ij,ij,ij->i", weights, y_ranks, y_ranks)
    denominator = np.sqrt(x_variance * y_variance)
    correlation: FloatArray = covariance / np.where(denominator > 0, denominator, 1)
    return correlation


def compute_mean_ranks(values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return zero-centered ranks, averaged over ties. Each row of `weights` says how often each value is repeated."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    repeats = np.add.reduceat(weights[:, np.argsort(unique_indices)], compute_offsets(counts)[:-1], axis=1)
    centered_ranks: FloatArray = repeats.cumsum(axis=1) - repeats / 2 - weights.sum(axis=1, keepdims=True) / 2
    return centered_ranks[:, unique_indices]


def _sum_by_cluster(values: FloatArray, clusters: IntArray) -> FloatArray:
    cluster_ids, cluster_indices = np.unique(clusters, return_inverse=True)
    sums = np.zeros((len(cluster_ids), values.shape[1]))
    np.add.at(sums, cluster_indices, values)
    return sums


def _iter_batch_sizes(column_count: int) -> Iterator[int]:
    """Split `RESAMPLE_COUNT` into batches of at most `_MAX_RESAMPLE_CELLS` cells."""
    batch_size = max(_MAX_RESAMPLE_CELLS // column_count, 1)
    return (min(batch_size, RESAMPLE_COUNT - start) for start in range(0, RESAMPLE_COUNT, batch_size))


def _sample_cluster_weights(cluster_count: int, column_count: int, seed: int) -> Iterator[FloatArray]:
    """Yield batches of bootstrap resamples. Each row counts how often each cluster was drawn."""
    rng = np.random.default_rng(seed)
    for batch_size in _iter_batch_sizes(column_count):
        shape = (batch_size, cluster_count)
        flat_indices = rng.integers(0, cluster_count, shape) + np.arange(batch_size)[:, None] * cluster_count
        yield np.bincount(flat_indices.ravel(), minlength=batch_size * cluster_count).reshape(shape).astype(float)
