"""`compare`, and the stability of the splits that it relies on."""

import json
import shutil

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import embedfit
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import prepare_for_training
from embedfit.runs.datasets import load_test_split
from embedfit.utils.errors import InputError

ROWS = tiny.task_rows(24, 14)


def assign_splits(rows):
    """Return the name of each query's split."""
    arguments = DataArguments()
    raw_splits = prepare_for_training(DataReader(arguments).read(rows), arguments, trial=False).raw_splits
    return {row.query: name for name, raw_split in raw_splits.items() for row in raw_split.rows}


def read_hybrid_measures(run_path):
    systems = json.loads((run_path / "results.json").read_text())["systems"]
    return next(system["measures"] for system in systems if system["name"] == "hybrid")


@pytest.fixture(scope="module")
def old_run(bert, tmp_path_factory):
    """A run on two thirds of the rows, with a learning rate that barely changes the model."""
    run_path = tmp_path_factory.mktemp("compare") / "old"
    embedfit.fit(ROWS[:224], run_path, model=bert, epochs=1, lr=1e-6, select="NLL", measure=["NLL", "nDCG@10"])
    return run_path


@pytest.fixture(scope="module")
def new_run(bert, tmp_path_factory):
    """A run on all rows, which include documents that the old run lacks."""
    run_path = tmp_path_factory.mktemp("compare") / "new"
    embedfit.fit(ROWS, run_path, model=bert, epochs=6, lr=5e-3)
    return run_path


@given(st.integers(100, 200), st.integers(1, 300))
def test_query_keeps_its_split_when_rows_are_added(row_count, added_count):
    rows = [(tiny.text(7, seed), tiny.text(5, seed % 20)) for seed in range(row_count + added_count)]
    assert assign_splits(rows[:row_count]).items() <= assign_splits(rows[::-1]).items()


def test_runs_are_scored_on_the_new_corpus(old_run, new_run):
    comparison = embedfit.compare(old_run, new_run)
    assert (comparison.outcome, comparison.results.documents, comparison.results.left_out) == (1, 24, 0)
    assert comparison.results["new"].measures == pytest.approx(read_hybrid_measures(new_run))


@pytest.mark.parametrize(
    ("candidate", "condition", "expected_status"),
    [("better", "worse", 0), ("better", "not-better", 0), ("equal", "worse", 0), ("equal", "not-better", 1)],
)
def test_fail_if_sets_the_exit_status(cli, old_run, new_run, candidate, condition, expected_status):
    baseline = old_run if candidate == "better" else new_run
    assert cli("compare", baseline, new_run, "--fail-if", condition, "-m", "RR")[0] == expected_status


def test_worse_run_fails_and_lists_the_largest_regression_first(cli, old_run, new_run):
    regressions = embedfit.compare(new_run, old_run, measure="RR").worse
    changes = [regression.new - regression.old for regression in regressions]
    assert changes == sorted(changes)
    status, stdout, _ = cli("compare", new_run, old_run, "--fail-if", "worse", "-m", "RR")
    assert status == 1
    assert regressions[0].query in stdout


def test_queries_that_either_run_trained_on_are_excluded(old_run, new_run):
    test_queries = {query for query, split_name in assign_splits(ROWS).items() if split_name == "test"}
    results = embedfit.compare(old_run, new_run, test=ROWS[::2]).results
    assert results.queries == sum(row["query"] in test_queries for row in ROWS[::2])
    assert results.documents == 24
    with pytest.raises(InputError, match="every one of these test queries"):
        embedfit.compare(old_run, new_run, test=[row for row in ROWS if row["query"] not in test_queries])


def test_run_without_query_hashes_is_scored_only_on_its_test_queries(old_run, new_run, tmp_path):
    run_copy = shutil.copytree(old_run, tmp_path / "old")
    (run_copy / "used-queries.json").unlink()
    assert embedfit.compare(run_copy, new_run).results.queries == len(load_test_split(run_copy).qrels)


def test_evaluate_reads_the_stored_test_split(new_run):
    results = embedfit.evaluate(
        new_run / "qrels.tsv", new_run, queries=new_run / "test/queries.jsonl", corpus=new_run / "test/corpus.jsonl"
    )
    assert results.systems[0].measures == pytest.approx(read_hybrid_measures(new_run))


def test_test_messages_are_routed_to_the_examples_of_the_new_run(bert, tmp_path):
    rows = [{"text": row["query"], "intent": row["query"].split()[0]} for row in tiny.task_rows(5, 30)]
    expected = embedfit.fit(rows[::2], tmp_path / "run", test=rows[1::2], model=bert, epochs=1)
    for test_rows in (None, rows[1::2]):
        comparison = embedfit.compare(tmp_path / "run", tmp_path / "run", test=test_rows)
        assert comparison.results["new"].measures == pytest.approx(expected["hybrid"].measures)
