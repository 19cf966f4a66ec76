"""`compare`: score two runs on the queries that neither was trained or selected on."""

from dataclasses import replace
from pathlib import Path

import msgspec

from embedfit.config.arguments import EncoderArguments, EvaluationArguments
from embedfit.config.options import CompareOptions, DataSource
from embedfit.config.parsing import bind_options, get_explicit_options
from embedfit.data.loading import DataReader, is_path
from embedfit.data.sources import is_hub_dataset
from embedfit.data_audit.cleaning import prepare_for_scoring
from embedfit.data_audit.dataset import RetrievalDataset
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.contamination import TrainedQueries
from embedfit.evaluation.evaluator import Evaluator
from embedfit.metrics.measures import Measure
from embedfit.metrics.results import Results, format_score, format_table
from embedfit.models.files import ModelFiles, open_model
from embedfit.pipelines.evaluate import score_systems
from embedfit.runs.datasets import load_test_split
from embedfit.runs.receipt import RECEIPT_FILE
from embedfit.text.normalization import normalize_class_name
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError
from embedfit.utils.files import PathLike
from embedfit.utils.serialization import read_versioned_json

OLD = "old"
NEW = "new"
_MAX_PRINTED_REGRESSIONS = 20
_ROUNDING_TOLERANCE = 1e-12


class Regression(msgspec.Struct, frozen=True):
    """A query that scores worse in the new run, with its two scores on the primary measure."""

    query_id: str
    query: str
    old: float
    new: float


class RunComparison(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `compare`."""

    results: Results
    """The results of the systems `old` and `new`."""
    outcome: int
    """1 if the new run is significantly better on the primary measure, -1 if it is significantly worse, else 0."""
    failed: bool
    """Whether the condition `fail_if` holds."""
    worse: list[Regression]
    """Every query that got worse, with the largest loss first."""

    def to_text(self) -> str:
        if not self.worse:
            return str(self.results)
        rows = [[f"Got worse: {len(self.worse):,}", OLD, NEW]]
        for regression in self.worse[:_MAX_PRINTED_REGRESSIONS]:
            query = truncate_text(regression.query, 80)
            rows.append([query, format_score(regression.old), format_score(regression.new)])
        text = f"{self.results}\n\n{format_table(rows)}"
        if (omitted_count := len(self.worse) - _MAX_PRINTED_REGRESSIONS) > 0:
            text += f"\n... and {omitted_count:,} more, which --json lists."
        return text

    def __repr__(self) -> str:
        return self.to_text()


@bind_options(CompareOptions)
def compare(options: CompareOptions) -> RunComparison:
    """Score the search pipelines of the runs `old` and `new`, by default on the test split and corpus of `new`."""
    models = {OLD: _open_run(options.old), NEW: _open_run(options.new)}
    dataset = _load_test_dataset(options)
    trained_queries = TrainedQueries.from_models(models.values())
    for model in models.values():
        if model.run and options.test is None:
            trained_queries = trained_queries.add_untested_queries(model.run, dataset)
    excluded_ids = trained_queries.find_query_ids(dataset, "test")
    stored_protocol = read_versioned_json(Path(options.new, "results.json"), Results).protocol
    overrides = get_explicit_options(EvaluationArguments.from_object(options))
    arguments = replace(EvaluationArguments.from_object(stored_protocol), **overrides)
    evaluator = Evaluator(dataset.exclude_queries(excluded_ids), arguments)

    systems = []
    for name, model in models.items():
        encoder = Encoder.from_model_files(model, EncoderArguments(device=options.device))
        encoder.enable_cache()
        systems.append({name: encoder})
    results = score_systems(evaluator, systems, excluded_count=len(excluded_ids)).results
    comparison = results.compare(NEW, OLD)
    if comparison is None:
        raise InputError(f"{results.protocol.measure[0]} is undefined for a hybrid. Choose a rank-based --measure.")
    outcome = comparison.get_outcome()
    failed = (options.fail_if == "worse" and outcome < 0) or (options.fail_if == "not-better" and outcome <= 0)
    return RunComparison(results=results, outcome=outcome, failed=failed, worse=_find_regressions(results, dataset))


def _open_run(run_path: PathLike) -> ModelFiles:
    if not (Path(run_path, RECEIPT_FILE).exists() and Path(run_path, "model").is_dir()):
        raise InputError(f"{run_path} is not a finished run with a model. To compare models, use embedfit evaluate.")
    return open_model(run_path)


def _load_test_dataset(options: CompareOptions) -> RetrievalDataset:
    """Return the new run's test split, or read `test`. Test data without a corpus gets the new run's corpus."""
    stored = load_test_split(Path(options.new))
    if options.test is None:
        if stored is None:
            raise InputError(f"{options.new} does not store its test split. Pass the test data with --test.")
        if options.corpus is not None:
            raise InputError("--corpus requires --test.")
        return stored

    corpus = options.corpus
    if corpus is None and stored and stored.task.has_document_corpus and not _can_contain_corpus(options.test):
        corpus = stored.corpus
    raw_splits = DataReader(options).read(options.test, corpus=corpus, queries=options.queries, unsplit="test")
    audited, split_name = prepare_for_scoring(raw_splits, options, None, options.test)
    dataset = audited.splits[split_name]
    if stored and stored.example_classes and dataset.example_classes and len(raw_splits) == 1:
        return _replace_routing_examples(dataset, stored)
    return dataset


def _can_contain_corpus(source: DataSource) -> bool:
    """Return whether `source` is a Hub dataset, a directory or a zip archive."""
    if is_hub_dataset(source):
        return True
    return is_path(source) and (Path(source).is_dir() or Path(source).suffix.lower() == ".zip")


def _replace_routing_examples(dataset: RetrievalDataset, stored: RetrievalDataset) -> RetrievalDataset:
    """Route the queries of `dataset` to the examples of `stored`, rather than to each other.

    A query whose class has no example in `stored` becomes out of scope.
    """
    class_names = {normalize_class_name(name): name for name in stored.example_classes.values()}
    qrels = {}
    out_of_scope = list(dataset.out_of_scope)
    for query_id, grades in dataset.qrels.items():
        class_name = class_names.get(normalize_class_name(next(iter(grades))))
        if class_name is None:
            out_of_scope.append(dataset.queries[query_id])
        else:
            qrels[query_id] = {class_name: 1.0}
    return replace(
        dataset,
        corpus=stored.corpus,
        example_classes=stored.example_classes,
        self_matches={},
        qrels=qrels,
        out_of_scope=out_of_scope,
    )


def _find_regressions(results: Results, dataset: RetrievalDataset) -> list[Regression]:
    """Return the queries that got worse on the primary measure, with the largest loss first."""
    measure = results.protocol.measure[0]
    sign = Measure.parse(measure).sign
    old_scores = results[OLD].per_query

    def compute_gain(change: Regression) -> float:
        return (change.new - change.old) * sign

    changes = [
        Regression(query_id, dataset.queries[query_id], old_scores[query_id][measure], scores[measure])
        for query_id, scores in results[NEW].per_query.items()
        if measure in scores
    ]
    return sorted((change for change in changes if compute_gain(change) < -_ROUNDING_TOLERANCE), key=compute_gain)
