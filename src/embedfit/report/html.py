"""Write `report.html`: one self-contained file that works offline and stays under 5 MB.

This module computes the tables, the plot coordinates and the list of test queries. `page.html` and `query.html`
render them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.data_audit.findings import Audit
from embedfit.metrics.assessment import SystemOutput
from embedfit.metrics.measures import Measure
from embedfit.metrics.ranking import Ranking
from embedfit.metrics.results import (
    Comparison,
    ModelSelection,
    Results,
    Rows,
    build_comparison_rows,
    build_confusion_rows,
    build_measure_rows,
    build_size_rows,
    build_slice_rows,
    explain_terms,
    format_interval,
    format_score,
    load_template,
)
from embedfit.report.audit import build_audit_rows, group_findings
from embedfit.report.verdict import Caveat, find_caveats, has_synthetic_test_queries
from embedfit.text.normalization import normalize_text, split_words
from embedfit.utils.console import truncate_text
from embedfit.utils.files import write_lines
from embedfit.utils.serialization import read_history

_MAX_QUERY_LIST_BYTES = 4_500_000
"""The size limit of the query list, which keeps the whole report under 5 MB."""
_MAX_CURVE_POINTS = 300
_MAX_GROUPS = 30
_MAX_TOP_RESULTS = 3
_MAX_RELEVANT_DOCUMENTS = 5
_MAX_FULL_CHARACTERS = 4000
_MAX_BRIEF_CHARACTERS = 300
_MAX_ID_CHARACTERS = 200
_MAX_HEADING_CHARACTERS = 110

_History = Sequence[Mapping[str, float]]
"""The records of `history.jsonl`, one for each training step."""
_Point = tuple[float, float]


class Provenance(NamedTuple):
    """How a run was produced."""

    command: str
    models: dict[str, str | None]
    """The revision of each model, or None for a local directory."""
    data: dict[str, str]
    """The data source for each role."""
    credit: str | None
    started: str
    version: str


def write_report(
    run_directory: Path,
    results: Results,
    audit: Audit | None,
    dataset: RetrievalDataset | None,
    outputs: Sequence[SystemOutput],
    provenance: Provenance,
) -> None:
    """Write `report.html` into `run_directory`. `dataset` is the evaluated split."""
    measure = results.primary_measure if results.systems else ""
    comparison = results.get_main_comparison()
    history = read_history(run_directory)
    caveats = [*find_caveats(results), *detect_overfitting(results.choice, history)] if results.systems else []
    highlighted_lines = {*results.headline, *(caveat.finding for caveat in caveats)}
    plotted_systems = [system for system in results.systems if measure in system.intervals]
    interval_bounds = [bound for system in plotted_systems for bound in system.intervals[measure]]
    confusion_rows = []
    if results.is_routing:
        confusion_rows = build_confusion_rows(results[comparison.system] if comparison else results.systems[0])
    if measure == "Spearman":  # it has no per-query values to list
        dataset = None
    page = load_template("embedfit.report", "page.html").render(
        run_name=run_directory.resolve().name,
        results=results,
        provenance=provenance,
        primary_measure=measure,
        explain_terms=partial(explain_terms, results=results),
        comparison=comparison,
        outcome=comparison.get_outcome() if comparison and not has_synthetic_test_queries(results) else 0,
        details=[line for line in results.verdict if line not in highlighted_lines],
        caveats=caveats,
        plotted_systems=plotted_systems,
        scale=Scale.from_values(interval_bounds or [0]),
        measure_rows=build_measure_rows(results) if results.systems else [],
        size_rows=build_size_rows(results) if results.sizes else [],
        comparison_rows=build_comparison_rows(results) if not results.choice else [],
        slice_rows=_build_slice_comparison_rows(results, comparison),
        confusion_rows=confusion_rows,
        length_rows=_build_breakdown_rows(results, _group_by_length(dataset), "query length") if dataset else [],
        group_rows=_build_breakdown_rows(results, _get_largest_groups(dataset), "group") if dataset else [],
        curves=list(_build_curves(results.choice, history)),
        input_summaries=audit.read if audit else (),
        task=audit.task if audit else None,
        audit_rows=build_audit_rows(audit) if audit else [],
        finding_groups=list(group_findings(audit)) if audit else [],
        query_list=_build_query_list(results, dataset, outputs) if dataset else None,
    )
    write_lines(run_directory / "report.html", [page])


def detect_overfitting(selection: ModelSelection | None, history: _History) -> Iterator[Caveat]:
    """Yield a caveat if the final validation score is below the peak by more than a third of the peak's gain."""
    scores = [record["validation"] for record in history if "validation" in record]
    if not (scores and selection and 0 < selection.step < selection.steps):
        return
    sign = Measure.parse(selection.measure).sign
    best_score = max(score * sign for score in scores)
    peak_gain = best_score - selection.base_value * sign
    if best_score - scores[-1] * sign > max(peak_gain / 3, 0.005):
        yield Caveat(
            f"Overfitting: the validation score peaked at step {selection.step} of {selection.steps}, and then fell.",
            "The best checkpoint was kept. Fewer --epochs or a lower --lr may score higher, in less time.",
        )


# Tables


def _build_slice_comparison_rows(results: Results, comparison: Comparison | None) -> Rows:
    """Build the table of slices, with two more rows for the difference in `comparison` and its interval."""
    if not results.systems or not results.systems[0].slices:
        return []
    rows = build_slice_rows(results)
    if comparison:
        difference_row = [f"{comparison.system} - {comparison.baseline}"]
        interval_row = ["95% interval"]
        for difference in [comparison, *map(comparison.slices.get, results.systems[0].slices)]:
            difference_row.append(f"{difference.difference:+.3f}" if difference else "-")
            interval_row.append(format_interval(difference) if difference else "-")
        rows += [difference_row, interval_row]
    return rows


def _build_breakdown_rows(results: Results, groups: Mapping[str, list[str]], heading: str) -> Rows:
    """Build a table of the primary measure for each group of query ids, if there are at least two groups."""
    if len(groups) < 2:
        return []
    measure = results.primary_measure
    rows = [[f"{measure} by {heading}", "queries", *(system.name for system in results.systems)]]
    for name, query_ids in groups.items():
        row = [truncate_text(name), f"{len(query_ids):,}"]
        for system in results.systems:
            query_scores = (system.per_query[query_id] for query_id in query_ids)
            values = [scores[measure] for scores in query_scores if measure in scores]
            row.append(format_score(fmean(values) if values else None))
        rows.append(row)
    return rows


def _group_by_length(dataset: RetrievalDataset) -> dict[str, list[str]]:
    """Group the query ids by the quartile of their word count."""
    word_counts = np.array([len(split_words(normalize_text(text))) for text in dataset.query_texts])
    quartiles = np.searchsorted(np.quantile(word_counts, [0.25, 0.5, 0.75]), word_counts)
    groups = {}
    for quartile in np.unique(quartiles):
        rows = np.flatnonzero(quartiles == quartile)
        min_count = word_counts[rows].min()
        max_count = word_counts[rows].max()
        label = f"{min_count} words" if min_count == max_count else f"{min_count} to {max_count} words"
        groups[label] = [dataset.query_ids[row] for row in rows]
    return groups


def _get_largest_groups(dataset: RetrievalDataset) -> dict[str, list[str]]:
    """Return the query ids of the dataset's `_MAX_GROUPS` largest groups."""
    groups = defaultdict(list)
    for query_id in dataset.qrels:
        if query_id in dataset.groups:
            groups[dataset.groups[query_id]].append(query_id)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1]))[:_MAX_GROUPS])


# Plots


@dataclass(frozen=True)
class Scale:
    """A linear axis that maps the range from `low` to `high` to a percentage of the plot's size."""

    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Scale":
        """Create a scale that covers `values`, with a margin on both sides."""
        margin = (max(values) - min(values)) * 0.08 or 0.01
        return cls(min(values) - margin, max(values) + margin)

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[float]:
        """Up to five tick values, spaced by 1, 2 or 5 times a power of ten."""
        min_step = (self.high - self.low) / 5
        power = 10.0 ** np.floor(np.log10(min_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
        multiples = np.arange(np.ceil(self.low / step), self.high / step)
        return [round(float(step * multiple), 10) + 0.0 for multiple in multiples]  # adding 0.0 turns -0.0 into 0.0


@dataclass(frozen=True)
class Curve:
    """A line plot of (step, value) points."""

    title: str
    points: list[_Point]
    selected_point: _Point | None = None

    @property
    def x_scale(self) -> Scale:
        return Scale(0, max(step for step, _ in self.points) * 1.03)

    @property
    def y_scale(self) -> Scale:
        points = [*self.points, self.selected_point] if self.selected_point else self.points
        return Scale.from_values([value for _, value in points])

    @property
    def svg_points(self) -> str:
        """The `points` attribute of an SVG polyline."""
        x_scale = self.x_scale
        y_scale = self.y_scale
        return " ".join(f"{x_scale(step)},{100 - y_scale(value):.2f}" for step, value in self.points)


def _build_curves(selection: ModelSelection | None, history: _History) -> Iterator[Curve]:
    if history:
        yield Curve("Training loss", _downsample_points([(record["step"], record["loss"]) for record in history]))
    if selection:
        points = [(record["step"], record["validation"]) for record in history if "validation" in record]
        yield Curve(
            f"Validation {selection.measure}", [(0, selection.base_value), *points], (selection.step, selection.value)
        )


def _downsample_points(points: list[_Point]) -> list[_Point]:
    """Reduce a curve to at most `_MAX_CURVE_POINTS` points, by averaging equally sized bins."""
    bins = np.array_split(np.array(points), min(len(points), _MAX_CURVE_POINTS))
    return [(float(bin_points[:, 0].mean()), float(bin_points[:, 1].mean())) for bin_points in bins]


# The list of test queries


class QueryStatus(StrEnum):
    """How the systems did on a query. The report lists queries in this order, and `page.html` styles these values."""

    MISSED_BY_ALL = "no system has a relevant top result"
    WORSE = "got worse"
    MISSED = "top result not relevant"
    IMPROVED = "improved"
    CORRECT = "top result relevant"


class DocumentView(NamedTuple):
    """A document, or a class in routing, as the report displays it."""

    id: str
    heading: str
    """The title, or else the start of the text."""
    text: str
    """Empty if it equals the heading."""
    is_relevant: bool


class QueryList(NamedTuple):
    items: list[str]
    """The HTML of each listed query."""
    status_counts: dict[QueryStatus, int]
    brief_count: int
    """The number of queries at the end of `items` that are in brief form."""
    omitted_count: int


def _build_query_list(results: Results, dataset: RetrievalDataset, outputs: Sequence[SystemOutput]) -> QueryList:
    """Render as many queries in brief form as the size limit allows, and use the remaining bytes for full forms."""
    renderer = _QueryRenderer(results, dataset, outputs)
    statuses = {query_id: renderer.get_status(query_id) for query_id in dataset.qrels}
    priorities = {status: priority for priority, status in enumerate(QueryStatus)}
    query_ids = sorted(
        statuses,
        key=lambda query_id: (
            priorities[statuses[query_id]],
            -renderer.get_best_rank(query_id),
            renderer.compute_improvement(query_id),
        ),
    )

    items = []
    remaining_bytes = _MAX_QUERY_LIST_BYTES
    for query_id in query_ids:
        item = renderer.render(query_id, statuses[query_id], is_full=False)
        if len(item.encode()) > remaining_bytes:
            break
        remaining_bytes -= len(item.encode())
        items.append(item)

    brief_count = len(items)
    for index, query_id in enumerate(query_ids[: len(items)]):
        item = renderer.render(query_id, statuses[query_id], is_full=True)
        remaining_bytes -= len(item.encode()) - len(items[index].encode())
        if remaining_bytes < 0:
            break
        items[index] = item
        brief_count -= 1

    counts = Counter(statuses.values())
    status_counts = {status: counts[status] for status in QueryStatus if counts[status]}
    return QueryList(items, status_counts, brief_count, omitted_count=len(query_ids) - len(items))


class _QueryRenderer:
    """Renders a test query with its relevant documents and their ranks in each system."""

    def __init__(self, results: Results, dataset: RetrievalDataset, outputs: Sequence[SystemOutput]) -> None:
        self.results = results
        self.dataset = dataset
        self.comparison = results.get_main_comparison()
        self.compared_systems = [results.systems[0].name]
        if self.comparison:
            self.compared_systems = [self.comparison.baseline, self.comparison.system]
        self.main_system = self.compared_systems[-1]
        rankings = {output.name: output.ranking for output in outputs}
        system_names = [system.name for system in results.systems if system.name not in results.compressed_systems]
        self.relevant_ranks = {
            name: _get_relevant_ranks(rankings[name], dataset)
            for name in dict.fromkeys([*system_names, *self.compared_systems])
        }
        self.top_results = {name: _get_top_results(rankings[name]) for name in self.compared_systems}
        self.template = load_template("embedfit.report", "query.html")

    def compute_improvement(self, query_id: str) -> float:
        """Return the main system's gain over the baseline on this query. Positive means better."""
        if self.comparison is None:
            return 0
        measure = self.comparison.measure
        baseline_score, system_score = (
            self.results[name].per_query[query_id].get(measure, 0) for name in self.compared_systems
        )
        return round(system_score - baseline_score, 9) * Measure.parse(measure).sign

    def get_best_rank(self, query_id: str) -> float:
        """Return the rank of the main system's first relevant result, or infinity if it has none."""
        return min(self.relevant_ranks[self.main_system][query_id].values(), default=math.inf)

    def get_status(self, query_id: str) -> QueryStatus:
        if not any(1 in ranks[query_id].values() for ranks in self.relevant_ranks.values()):
            return QueryStatus.MISSED_BY_ALL
        if improvement := self.compute_improvement(query_id):
            return QueryStatus.IMPROVED if improvement > 0 else QueryStatus.WORSE
        return QueryStatus.CORRECT if self.get_best_rank(query_id) == 1 else QueryStatus.MISSED

    def render(self, query_id: str, status: QueryStatus, *, is_full: bool) -> str:
        """Render one query. The brief form has shorter texts, one relevant document and no top results."""
        max_characters = _MAX_FULL_CHARACTERS if is_full else _MAX_BRIEF_CHARACTERS
        ranks_by_system = {name: ranks[query_id] for name, ranks in self.relevant_ranks.items()}
        relevant_documents = [
            (
                self._build_view(document_id, max_characters, is_relevant=True),
                {name: ranks.get(document_id) for name, ranks in ranks_by_system.items()},
            )
            for document_id in self._list_relevant_ids(query_id)[: _MAX_RELEVANT_DOCUMENTS if is_full else 1]
        ]
        top_results = {}
        if is_full:
            for name, document_ids in self.top_results.items():
                top_results[name] = [
                    self._build_view(document_id, max_characters, is_relevant=document_id in ranks_by_system[name])
                    for document_id in document_ids[query_id]
                ]
        relevant_count = len(self.dataset.qrels_with_classes.get_ideal_grades(query_id))
        text = truncate_text(self.dataset.queries[query_id], max_characters)
        return self.template.render(
            id=truncate_text(query_id, _MAX_ID_CHARACTERS),
            heading=truncate_text(text, _MAX_BRIEF_CHARACTERS),
            text=text,
            status=status.value,
            best_ranks=[min(ranks_by_system[name].values(), default=None) for name in self.compared_systems],
            relevant_documents=relevant_documents,
            omitted_count=max(relevant_count - len(relevant_documents), 0),
            top_results=top_results,
        )

    def _list_relevant_ids(self, query_id: str) -> list[str]:
        """List the query's relevant documents, starting with those that the main system ranks highest."""
        dataset = self.dataset
        document_ids = []
        for name in [*reversed(self.compared_systems), *self.relevant_ranks]:
            document_ids += list(self.relevant_ranks[name][query_id])
        document_ids += [document_id for document_id, grade in dataset.qrels[query_id].items() if grade > 0]
        if query_id in dataset.qrels_with_classes.classes:
            class_members = dataset.class_members[dataset.classes[query_id]][:_MAX_RELEVANT_DOCUMENTS]
            document_ids += [member for member in class_members if member != query_id]
        return list(dict.fromkeys(document_ids))

    def _build_view(self, document_id: str, max_characters: int, *, is_relevant: bool) -> DocumentView:
        display_id = truncate_text(document_id, _MAX_ID_CHARACTERS)
        if self.dataset.example_classes:
            return DocumentView(display_id, "", "", is_relevant)
        title = self.dataset.titles.get(document_id, "")
        text = self.dataset.corpus.get(document_id, "(not in the corpus)")
        if len(title) <= _MAX_HEADING_CHARACTERS:  # the heading shows the whole title
            text = text.removeprefix(title)
        text = truncate_text(text, max_characters)
        heading = truncate_text(title or text, _MAX_HEADING_CHARACTERS)
        return DocumentView(display_id, heading, "" if text == heading else text, is_relevant)


def _get_relevant_ranks(ranking: Ranking, dataset: RetrievalDataset) -> dict[str, dict[str, int]]:
    """Return the one-based rank of each retrieved relevant document, by query id and document id."""
    hits = ranking.hits
    is_relevant = dataset.qrels_with_classes.get_hit_grades(ranking) > 0
    relevant_hits = np.column_stack([hits.queries, hits.documents, hits.compute_ranks()])[is_relevant]
    ranks = defaultdict[str, dict[str, int]](dict)
    for query_index, document_index, rank in relevant_hits.tolist():
        ranks[ranking.queries[query_index]][ranking.documents[document_index]] = rank + 1
    return ranks


def _get_top_results(ranking: Ranking) -> dict[str, list[str]]:
    document_ids = defaultdict(list)
    for query_id, document_id, _, _ in ranking.truncate(_MAX_TOP_RESULTS):
        document_ids[query_id].append(document_id)
    return document_ids
