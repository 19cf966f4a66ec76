"""The `score` command and function."""

import json
import math
import subprocess
import sys

import pytest

import embedfit
from embedfit.utils.errors import InputError

QRELS = {f"q{index}": {f"d{index}": 1} for index in range(40)}
PARTIAL_RUN = {f"q{index}": {f"d{index}": 1.0} for index in range(10)}
COMPLETE_RUN = {f"q{index}": {f"d{index}": 1.0, "irrelevant": 2.0} for index in range(40)}


def write_qrels(path, qrels):
    lines = [f"{query} 0 {document} {grade}\n" for query, row in qrels.items() for document, grade in row.items()]
    path.write_text("".join(lines))
    return path


def write_run(path, run):
    lines = [f"{query} Q0 {document} 0 {score} x\n" for query, row in run.items() for document, score in row.items()]
    path.write_text("".join(lines))
    return path


def test_score_compares_on_all_judged_queries():
    results = embedfit.score(QRELS, PARTIAL_RUN, COMPLETE_RUN, measure="RR")
    [comparison] = results.comparisons
    assert (comparison.difference, comparison.better, comparison.worse) == (0.25, 30, 10)
    assert results.headline[-1].startswith("Use run 2")


def test_shared_queries_compares_on_intersection_without_recommendation(cli, tmp_path):
    qrels = write_qrels(tmp_path / "qrels", QRELS)
    runs = [write_run(tmp_path / "a", PARTIAL_RUN), write_run(tmp_path / "b", COMPLETE_RUN)]
    results = json.loads(cli("score", qrels, *runs, "-m", "RR", "--shared-queries", "--json")[1])
    [comparison] = results["comparisons"]
    assert (comparison["difference"], comparison["better"], comparison["worse"]) == (-0.5, 0, 10)
    assert results["verdict"][:2] == results["headline"]
    assert results["headline"][1].startswith("No run is recommended")
    assert [line.split()[0] for line in results["verdict"][2:]] == ["b", "Measured", "Too"]


def test_disjoint_runs_are_comparable_only_on_all_queries():
    runs = [{"q0": {"d0": 1.0}}, {"q0": {}, "q1": {"d1": 1.0}}]
    assert embedfit.score(QRELS, *runs).comparisons[0].difference == 0
    with pytest.raises(InputError) as error:
        embedfit.score(QRELS, *runs, shared_queries=True)
    assert error.value.options == ("shared_queries",)


def test_run_without_judged_queries_is_rejected():
    with pytest.raises(InputError, match="No query of run 1 is judged"):
        embedfit.score({"q1": {"a": 1}}, {"1": {"a": 1}})


@pytest.mark.parametrize("grade", [math.nan, math.inf])
def test_non_finite_grade_is_rejected(grade):
    with pytest.raises(InputError, match="finite"):
        embedfit.score({"q": {"a": grade}}, {"q": {"a": 1.0}})


def test_score_command_does_not_import_torch(tmp_path):
    qrels = {f"q{index}": {f"d{index}": 1} for index in range(12)}
    write_qrels(tmp_path / "qrels", qrels)
    for name, relevant_score in (("old", 0), ("new", 2)):
        run = {query: {"irrelevant": 1, **dict.fromkeys(row, relevant_score)} for query, row in qrels.items()}
        write_run(tmp_path / name, run)
    code = "import sys; sys.modules['torch'] = None; import embedfit.__main__"
    command = [sys.executable, "-c", code, "score", "qrels", "old", "new", "-m", "RR", "--json"]
    results = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    [comparison] = results["comparisons"]
    assert (results["format"], comparison["system"], comparison["baseline"]) == (1, "new", "old")
    assert (comparison["difference"], comparison["interval"], comparison["better"]) == (0.5, [0.5, 0.5], 12)
    assert 0 < comparison["p"] < 0.002
