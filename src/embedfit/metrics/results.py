"""The schema of `results.json`, which `fit`, `evaluate` and `score` also return, and its formatting as tables.

The fields of these structs are stored keys and public attributes, and `verify` compares them by attribute name.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import msgspec
from msgspec import field
from rich.cells import cell_len

from embedfit.config.arguments import EvaluationArguments, Gain, TieBreaking
from embedfit.metrics.measures import Measure, parse_measures
from embedfit.utils.console import format_count
from embedfit.utils.serialization import to_data_frame

if TYPE_CHECKING:
    import jinja2
    import pandas

FORMAT = 1
SIGNIFICANCE_LEVEL = 0.05

# The names of the systems that `fit` evaluates
BASE = "base"
FITTED = "fitted"
HYBRID = "hybrid"
BM25 = "bm25"
"""The lexical baseline. This is also its name as a model."""
MODEL = "model"
"""The name of the embedding model among a hybrid's signals."""

Rows = list[list[str]]
"""A table as text. The first row is the header."""

_SLICE_LABELS = {"near_twins": "near-duplicates"}
_GLOSSARY = {
    "unseen": "unseen: queries with no relevant document among the training positives, as with new documents.",
    "near-duplicates": "near-duplicates: queries that share most of their words with a training query.",
    "p": f"p: the p-value. A difference is significant if p < {SIGNIFICANCE_LEVEL} and the interval excludes 0.",
}


class ScoringProtocol(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that turn rankings into scores. The first measure is the primary measure."""

    measure: tuple[str, ...]
    ties: TieBreaking = "descending"
    gain: Gain = "linear"
    seed: int = 0

    @classmethod
    def from_arguments(cls, arguments: EvaluationArguments, default_measures: Sequence[str]) -> Self:
        """Create a protocol with canonical measure names. The second argument gives the default measures."""
        measures = tuple(map(str, parse_measures(arguments.measure or default_measures)))
        return cls(measure=measures, ties=arguments.ties, gain=arguments.gain, seed=arguments.seed)


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """A system's score minus its baseline's, with a paired 95% confidence interval, a p-value and query counts."""

    difference: float
    interval: tuple[float, float]
    p: float
    better: int
    worse: int
    tied: int

    @property
    def direction(self) -> int:
        """The sign of the difference if both the interval and the p-value show that it is significant, else 0."""
        low, high = self.interval
        if self.p >= SIGNIFICANCE_LEVEL or low <= 0 <= high:
            return 0
        return 1 if low > 0 else -1


class Comparison(Difference, frozen=True, kw_only=True):
    """The difference between two systems on one measure, overall and on each slice."""

    system: str
    baseline: str
    measure: str
    slices: dict[str, Difference] = field(default_factory=dict)

    def get_outcome(self, slice_name: str | None = None) -> int:
        """Return 1 if the system is significantly better, -1 if significantly worse, else 0; overall or on a slice."""
        difference = self if slice_name is None else self.slices.get(slice_name)
        return difference.direction * Measure.parse(self.measure).sign if difference else 0


class LengthStatistics(msgspec.Struct, frozen=True, kw_only=True):
    """The corpus's token counts under one model, and how its long texts were encoded."""

    least: int
    """The minimum number of tokens in a document, not counting prompts and special tokens."""
    mean: float
    most: int
    """The maximum number of tokens in a document."""
    window: int
    """The model's `max_seq_length`."""
    over_window: int
    """The number of documents that exceed `max_seq_length`."""
    queries_over_window: int
    long: str
    """The long-text strategy."""
    vectors: int
    token_ids_sha256: str
    spans_sha256: str

    @property
    def long_text_count(self) -> int:
        """The number of documents and queries that exceed `max_seq_length`."""
        return self.over_window + self.queries_over_window


class Rejections(msgspec.Struct, frozen=True, kw_only=True):
    """Counts of the queries that get "no answer" because they score below `threshold`."""

    threshold: float
    out_of_scope: int
    """The total number of out-of-scope queries."""
    rightly: int
    """The number of rejected out-of-scope queries."""
    wrongly: int
    """The number of rejected in-scope queries."""


class Confusion(msgspec.Struct, frozen=True):
    """One off-diagonal cell of the confusion matrix."""

    right: str
    """The true class."""
    given: str
    """The predicted class."""
    messages: int


class System(msgspec.Struct, frozen=True, kw_only=True):
    """The scores of one system."""

    name: str
    measures: dict[str, float]
    per_query: dict[str, dict[str, float]]
    slices: dict[str, dict[str, int | float]] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    tied_queries: list[str] = field(default_factory=list)
    """The queries whose score depends on the tie-breaking rule."""
    lengths: LengthStatistics | None = None
    confusions: list[Confusion] | None = None
    """For routing: the most frequent errors."""
    refusals: Rejections | None = None
    right_first: int | None = None
    """The number of queries whose top result is relevant."""


class StageResult(msgspec.Struct, frozen=True, kw_only=True):
    """One training stage. `value` is its best validation score when it encodes both queries and documents."""

    method: str
    steps: int
    value: float
    with_base_vectors: float | None = None
    """For query-encoder fine-tuning: the validation score against the base model's document embeddings."""


class ModelSelection(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint and settings that scored best on validation. Step 0 is the base model."""

    measure: str
    step: int
    steps: int
    blend: float
    value: float
    base_value: float
    hybrid: dict[str, float] | None = None
    """The fusion weight of each signal that improved the validation score."""
    stages: list[StageResult] = []
    race: dict[str, float] = {}
    """If several base models were given: the validation score of each before fine-tuning."""
    keeps_base_vectors: bool = False
    """After `--method query`: `fitted` and `hybrid` search the base model's document embeddings."""


class VectorSize(msgspec.Struct, frozen=True, kw_only=True):
    """The storage size and speed of one system in `evaluate --sizes`."""

    system: str
    model: str
    vectors: str
    bytes_a_vector: int
    documents_a_second: float
    """The encoding throughput on this machine, measured on a sample."""
    query_milliseconds: float


class SyntheticLabels(msgspec.Struct, frozen=True, kw_only=True):
    """The queries whose labels come from a model and not from a person."""

    queries: dict[str, int]
    """The count for each split. The evaluated split is always named `test`."""
    by: list[str]
    """How the labels were produced."""


class Results(msgspec.Struct, frozen=True, kw_only=True):
    """The scores of all systems, their comparisons and the verdict."""

    format: int = FORMAT
    systems: list[System]
    comparisons: list[Comparison]
    protocol: ScoringProtocol
    queries: int
    clusters: int
    """The number of independent groups of queries."""
    documents: int | None = None
    truncated: System | None = None
    """From `fit`: the fine-tuned model in a runtime that truncates long texts."""
    unprompted: System | None = None
    """From `fit`, if it added role prompts: the fine-tuned model in a runtime that omits them."""
    choice: ModelSelection | None = None
    left_out: int = 0
    """The number of queries that were excluded because a model was trained or validated on them."""
    sizes: list[VectorSize] = []
    model_labelled: SyntheticLabels | None = None
    headline: list[str] = []
    """The first sentences of the verdict: the main result and the recommendation."""
    verdict: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> System:
        """Return the system with this name."""
        return {system.name: system for system in self.systems}[name]

    @property
    def primary_measure(self) -> str:
        return self.protocol.measure[0]

    @property
    def is_routing(self) -> bool:
        return any(system.confusions is not None for system in self.systems)

    @property
    def compressed_systems(self) -> set[str]:
        """The names of the systems that use a model's truncated or quantized embeddings."""
        return {size.system for size in self.sizes if size.system != size.model}

    def compare(self, system: str, baseline: str, measure: str | None = None) -> Comparison | None:
        """Return the stored comparison on `measure`, which defaults to the primary measure."""
        key = (system, baseline, measure or self.primary_measure)
        for comparison in self.comparisons:
            if (comparison.system, comparison.baseline, comparison.measure) == key:
                return comparison
        return None

    def get_primary_comparisons(self) -> list[Comparison]:
        """Return the comparisons on the primary measure."""
        return [comparison for comparison in self.comparisons if comparison.measure == self.primary_measure]

    def get_main_comparison(self) -> Comparison | None:
        """Return the comparison that the recommendation is based on.

        For `fit`, that is the hybrid, or else the fine-tuned model, against the base model. Otherwise it is the best
        uncompressed system against the first.
        """
        if self.choice:
            return self.compare(HYBRID, BASE) or self.compare(FITTED, BASE)
        return max(
            (item for item in self.get_primary_comparisons() if item.system not in self.compressed_systems),
            key=lambda comparison: comparison.difference * Measure.parse(comparison.measure).sign,
            default=None,
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame with a row for each system and a column for each measure."""
        return to_data_frame([{"system": system.name, **system.measures} for system in self.systems], ["system"])

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    def __repr__(self) -> str:
        """Format the headline, the tables and the rest of the verdict for a terminal."""
        sections = [
            "\n".join(self.headline),
            *("\n".join([format_table(table.rows), *table.notes]) for table in _annotate_tables(self)),
            "\n".join(self.verdict[len(self.headline) :]),
        ]
        return "\n\n".join(filter(None, sections))

    def _repr_html_(self) -> str:
        """Render the same content as HTML for a notebook."""
        template = load_template("embedfit.metrics", "notebook.html")
        return template.render(results=self, tables=list(_annotate_tables(self)))


# Formatting


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a plain-text table. The first column is left-aligned, and the others are right-aligned."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if index else cell + padding)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_markdown_table(rows: Rows) -> list[str]:
    header, *body = rows
    return [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body]]


def format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def format_interval(difference: Difference) -> str:
    low, high = difference.interval
    return f"{low:+.3f} to {high:+.3f}"


def format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def describe_test_set(results: Results) -> str:
    """Return the size of the test set as a noun phrase, such as "80 test queries over 500 documents"."""
    if results.protocol.measure == ("Spearman",):
        return f"the labeled pairs of {format_count(results.queries, 'query', 'queries')}"
    if results.is_routing:
        messages = format_count(results.queries, "in-scope test message")
        return f"{messages} over {format_count(results.documents or 0, 'example')}"
    queries = format_count(results.queries, "test query", "test queries")
    return f"{queries} over {format_count(results.documents, 'document')}" if results.documents else queries


def load_template(package: str, name: str) -> "jinja2.Template":
    """Load a Jinja template with HTML autoescaping."""
    import jinja2

    loader = jinja2.PackageLoader(package, ".")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True).get_template(name)


# Tables


def build_slice_rows(results: Results) -> Rows:
    """Build the table of the primary measure, overall and on each slice."""
    measure = results.primary_measure
    header = [measure, f"all ({results.queries:,})"]
    for name, summary in results.systems[0].slices.items():
        header.append(f"{_SLICE_LABELS.get(name, name)} ({summary['queries']:,})")
    rows = [header]
    for system in results.systems:
        slice_scores = [format_score(summary.get(measure)) for summary in system.slices.values()]
        rows.append([system.name, format_score(system.measures.get(measure)), *slice_scores])
    return rows


def build_measure_rows(results: Results) -> Rows:
    """Build the table of all measures. It also has the vectors per document, if some system chunks documents."""
    measures = [name for name in results.protocol.measure if any(name in system.measures for system in results.systems)]
    rows = [["system", *measures]]
    vectors_per_document = []
    for system in results.systems:
        rows.append([system.name, *(format_score(system.measures.get(measure)) for measure in measures)])
        ratio = system.lengths.vectors / results.documents if system.lengths and results.documents else 1
        vectors_per_document.append(ratio)
    if max(vectors_per_document) > 1:
        column = ["vectors/doc", *(f"{ratio:.2f}" for ratio in vectors_per_document)]
        rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
    return rows


def build_comparison_rows(results: Results) -> Rows:
    """Build the table of the comparisons on the primary measure."""
    comparisons = results.get_primary_comparisons()
    if not comparisons:
        return []
    title = f"{results.primary_measure} against {comparisons[0].baseline}"
    rows = [[title, "difference", "95% interval", "p", "better", "worse", "tied"]]
    for comparison in comparisons:
        statistics = [f"{comparison.difference:+.3f}", format_interval(comparison), format_p_value(comparison.p)]
        counts = [f"{count:,}" for count in (comparison.better, comparison.worse, comparison.tied)]
        rows.append([comparison.system, *statistics, *counts])
    return rows


def build_size_rows(results: Results) -> Rows:
    """Build the table of `evaluate --sizes`. The first row of each model has its full-size embeddings."""
    measure = results.primary_measure
    rows = [["model", "vectors", "bytes", measure, "95% interval", "kept", "documents/s", "ms/query"]]
    full_size_scores: dict[str, float] = {}
    for size in results.sizes:
        system = results[size.system]
        score = system.measures.get(measure)
        if score is None:
            continue
        is_full_size = size.model not in full_size_scores
        full_size_score = full_size_scores.setdefault(size.model, score)
        rows.append(
            [
                size.model if is_full_size else "",
                size.vectors,
                f"{size.bytes_a_vector:,}",
                format_score(score),
                " to ".join(map(format_score, system.intervals[measure])),
                f"{score / full_size_score:.1%}" if full_size_score else "-",
                f"{size.documents_a_second:,.0f}" if is_full_size else "",
                f"{size.query_milliseconds:.1f}" if is_full_size else "",
            ]
        )
    return rows


def build_confusion_rows(system: System) -> Rows:
    rows = [[confusion.right, confusion.given, f"{confusion.messages:,}"] for confusion in system.confusions or ()]
    return [["true class", f"predicted by {system.name}", "messages"], *rows] if rows else []


def explain_terms(rows: Rows, results: Results) -> list[str]:
    """Return a definition for each measure and term in the table's header."""
    words = {word for cell in rows[0] for word in cell.split()}
    measures = [f"{name}: {Measure.parse(name).description}." for name in results.protocol.measure if name in words]
    return measures + [definition for term, definition in _GLOSSARY.items() if term in words]


class _AnnotatedTable(NamedTuple):
    rows: Rows
    notes: list[str]


def _annotate_tables(results: Results) -> Iterator[_AnnotatedTable]:
    """Yield the tables to print. Each term is defined below the first table that uses it."""
    previous_notes: set[str] = set()
    for rows in filter(None, _build_tables(results)):
        notes = [note for note in explain_terms(rows, results) if note not in previous_notes]
        previous_notes.update(notes)
        yield _AnnotatedTable(rows, notes)


def _build_tables(results: Results) -> list[Rows]:
    if results.sizes:
        return [build_size_rows(results)]
    if results.choice:
        return [build_slice_rows(results)]
    if not results.systems:
        return []
    slice_rows = build_slice_rows(results) if results.systems[0].slices else []
    return [build_measure_rows(results), slice_rows, build_comparison_rows(results)]
