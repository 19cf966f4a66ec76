"""`score`: score and compare TREC run files from any system, without loading a model or torch."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from embedfit.config.arguments import EvaluationArguments, Gain, TieBreaking
from embedfit.config.options import ScoreOptions
from embedfit.config.parsing import parse_options, require_utf8, to_list, translate_flags
from embedfit.metrics.assessment import GroundTruth, SystemOutput, compute_results
from embedfit.metrics.measures import RANKING_MEASURES, Qrels, parse_measures
from embedfit.metrics.ranking import Hits, Ranking, read_qrels, read_run
from embedfit.metrics.results import Results, ScoringProtocol
from embedfit.report.verdict import add_verdict
from embedfit.utils.arrays import expand_segment_ids
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import PathLike

NestedScores = Mapping[str, Mapping[str, float]]
"""Grades or scores by query id and document id, as in pytrec_eval."""


def score(
    qrels: PathLike | NestedScores,
    *runs: PathLike | NestedScores | Sequence[PathLike | NestedScores],
    measure: Sequence[str] = EvaluationArguments.measure,
    ties: TieBreaking = EvaluationArguments.ties,
    gain: Gain = EvaluationArguments.gain,
    seed: int = EvaluationArguments.seed,
    shared_queries: bool = ScoreOptions.shared_queries,
) -> Results:
    """Score `runs` against `qrels`, and compare each run with the first. Both may be files or nested dictionaries.

    A judged query that a run lacks scores 0. With `shared_queries`, the comparisons cover only the queries that all
    runs have, and the verdict recommends no run.
    """
    run_sources = [run for item in runs for run in to_list(item)]
    with translate_flags(ScoreOptions, [qrels, *run_sources]):
        options = parse_options(
            ScoreOptions, measure=measure, ties=ties, gain=gain, seed=seed, shared_queries=shared_queries
        )
        return _score_runs(qrels, run_sources, options)


def _score_runs(
    qrels: PathLike | NestedScores, run_sources: Sequence[PathLike | NestedScores], options: ScoreOptions
) -> Results:
    protocol = ScoringProtocol.from_arguments(options, RANKING_MEASURES)
    for parsed_measure in parse_measures(protocol.measure):
        if not parsed_measure.is_rank_based:
            raise InputError(f"{parsed_measure} cannot be computed from a ranking. Use embedfit evaluate instead.")
    if not run_sources:
        raise InputError("Pass at least one run to score.")
    require_utf8("A run's path", run_sources)

    grades = _load_grades(qrels)
    outputs = []
    for name, run in zip(_assign_run_names(run_sources), run_sources, strict=True):
        ranking = build_ranking(run, protocol.ties) if isinstance(run, Mapping) else read_run(Path(run), protocol.ties)
        _check_run_coverage(name, ranking, grades)
        outputs.append(SystemOutput(name, ranking))
    results = compute_results(outputs, GroundTruth(Qrels(grades)), protocol, intervals=False)
    if options.shared_queries:
        return _compare_on_shared_queries(results, outputs, grades)
    return add_verdict(results)


def build_ranking(run: NestedScores, ties: TieBreaking) -> Ranking:
    """Convert a run from nested dictionaries to a sorted ranking."""
    document_ids = [str(document_id) for row in run.values() for document_id in row]
    scores = np.array([value for row in run.values() for value in row.values()], np.float64)
    if not np.isfinite(scores).all():
        raise InputError("A run contains a score that is not a finite number.")
    queries = expand_segment_ids(np.array([len(row) for row in run.values()], np.int64))
    hits = Hits(queries, np.arange(len(scores)), scores)
    return Ranking(list(map(str, run)), document_ids, hits.sort(document_ids, ties))


def _load_grades(qrels: PathLike | NestedScores) -> dict[str, dict[str, float]]:
    grades: dict[str, dict[str, float]] = {}
    if isinstance(qrels, Mapping):
        for query_id, row in qrels.items():
            grades[str(query_id)] = {str(document_id): grade for document_id, grade in row.items()}
        if not all(math.isfinite(grade) for row in grades.values() for grade in row.values()):
            raise InputError("qrels contains a grade that is not a finite number.")
    else:
        for query_id, document_id, grade, _ in read_qrels(Path(qrels)):
            grades.setdefault(query_id, {})[document_id] = grade
    return grades


def _assign_run_names(runs: Sequence[PathLike | NestedScores]) -> list[str]:
    """Return unique names: the file names if they differ, else the paths if they differ, else numbered paths."""
    paths = [f"run {number}" if isinstance(run, Mapping) else os.fspath(run) for number, run in enumerate(runs, 1)]
    for names in ([Path(path).name for path in paths], paths):
        if len(set(names)) == len(names):
            return names
    return [f"{path} ({number})" for number, path in enumerate(paths, 1)]


def _check_run_coverage(name: str, ranking: Ranking, grades: NestedScores) -> None:
    """Reject a run that shares no query id or no document id with `grades`, and warn about missing queries."""
    if grades.keys().isdisjoint(ranking.queries):
        detail = f"its ids look like {ranking.queries[0]!r}" if ranking.queries else "it is empty"
        raise InputError(
            f"No query of {name} is judged: {detail}, and the judged ids look like {next(iter(grades), '')!r}."
        )
    judged_document_ids = {document_id for row in grades.values() for document_id in row}
    if ranking.documents and judged_document_ids.isdisjoint(ranking.documents):
        raise InputError(
            f"No document of {name} is judged for any query: its ids look like {ranking.documents[0]!r}, "
            f"and the judged ids look like {min(judged_document_ids, default='')!r}."
        )
    if missing_count := len(grades.keys() - _get_queries_with_results(ranking)):
        missing = format_count(missing_count, "judged query", "judged queries")
        logger.warning("%s has no results for %s, scored as 0.", name, missing)


def _compare_on_shared_queries(
    results: Results, outputs: Sequence[SystemOutput], grades: Mapping[str, dict[str, float]]
) -> Results:
    """Replace the comparisons of `results` with those on the judged queries that every run has results for."""
    shared_ids = set(grades)
    for output in outputs:
        shared_ids &= _get_queries_with_results(output.ranking)
    if not shared_ids:
        raise InputError("--shared-queries requires a judged query that all runs have, but these runs share none.")
    truth = GroundTruth(Qrels({query_id: row for query_id, row in grades.items() if query_id in shared_ids}))
    shared_outputs = [replace(output, ranking=output.ranking.select_queries(shared_ids)) for output in outputs]
    shared_results = add_verdict(compute_results(shared_outputs, truth, results.protocol))
    headline = [
        f"The runs are compared on the {len(shared_ids):,} of {len(grades):,} judged queries that all of them have; "
        "their means cover all judged queries.",
        "No run is recommended, because --shared-queries ignores the queries for which a run has no results.",
    ]
    verdict = [*headline, *shared_results.verdict[len(shared_results.headline) :]]
    return msgspec.structs.replace(results, comparisons=shared_results.comparisons, headline=headline, verdict=verdict)


def _get_queries_with_results(ranking: Ranking) -> set[str]:
    return {ranking.queries[index] for index in np.unique(ranking.hits.queries).tolist()}
