"""`verify` detects changed files, edited figures and, with `rerun`, changed models and data."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import tiny

import embedfit
from embedfit.runs.receipt import read_receipt, write_receipt
from embedfit.utils.errors import InputError


@pytest.fixture
def run_copy(fitted, tmp_path):
    return Path(shutil.copytree(fitted, tmp_path / "elsewhere" / "copy"))


def rewrite_receipt(run_path, **changes):
    """Update the receipt's file hashes and checksum, so that they no longer reveal an edit."""
    write_receipt(run_path, msgspec.structs.replace(read_receipt(run_path), **changes))


def count_numbers(value):
    """Count the numbers in a JSON value, except those under `lengths`, which `verify` does not recompute."""
    if isinstance(value, dict):
        return sum(count_numbers(item) for key, item in value.items() if key != "lengths")
    if isinstance(value, list):
        return sum(map(count_numbers, value))
    return int(isinstance(value, int | float))


def test_copied_run_verifies_without_torch(run_copy):
    code = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; import embedfit.__main__"
    process = subprocess.run([sys.executable, "-c", code, "verify", run_copy], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "is verified" in process.stdout


def test_one_changed_byte_fails_and_names_the_file(cli, run_copy):
    paths = [path for path in run_copy.rglob("*") if path.is_file()]
    assert len(paths) > 20
    for path in paths:
        original = path.read_bytes()
        modified = bytearray(original or b"\n")
        modified[len(modified) // 2] ^= 1
        path.write_bytes(modified)
        status, stdout, _ = cli("verify", run_copy)
        assert status == 1
        assert path.relative_to(run_copy).as_posix() in stdout
        path.write_bytes(original)


def test_deleted_file_is_reported(run_copy):
    (run_copy / "qrels.tsv").unlink()
    assert "qrels.tsv is missing." in embedfit.verify(run_copy).differences


@pytest.mark.parametrize(
    "keys",
    [
        ("systems", 2, "measures", "nDCG@10"),
        ("systems", 1, "measures", "NLL"),
        ("systems", 2, "slices", "seen", "RR@10"),
        ("systems", 0, "intervals", "R@10", 1),
        ("comparisons", 0, "interval", 0),
        ("comparisons", 0, "p"),
    ],
)
def test_edited_figure_fails_despite_updated_hash(run_copy, keys):
    results = json.loads((run_copy / "results.json").read_text())
    container = results
    for key in keys[:-1]:
        container = container[key]
    container[keys[-1]] += 0.001
    (run_copy / "results.json").write_text(json.dumps(results))
    rewrite_receipt(run_copy)
    [difference] = embedfit.verify(run_copy).differences
    assert difference.startswith("results.json: ")


def test_edited_per_query_row_fails_despite_updated_hash(run_copy):
    text = (run_copy / "per-query.csv").read_text()
    (run_copy / "per-query.csv").write_text(text.replace('"fitted",1.0,', '"fitted",0.9,', 1))
    rewrite_receipt(run_copy)
    assert embedfit.verify(run_copy).differences[0].startswith("per-query.csv: ")


def test_figure_count_includes_only_recomputed_numbers(fitted):
    results = json.loads((fitted / "results.json").read_text())
    results_count = count_numbers([results[key] for key in ("systems", "comparisons", "queries", "clusters")])
    table_count = sum(count_numbers(system["per_query"]) for system in results["systems"])
    receipt_count = 1
    assert embedfit.verify(fitted).figures == results_count + table_count + receipt_count


def test_rerun_matches_unchanged_run(fitted):
    verification = embedfit.verify(fitted, rerun=True)
    assert (verification.ok, verification.tolerance, verification.not_rerun) == (True, 1e-5, [])


def test_rerun_detects_changed_data(run_copy):
    differences = embedfit.verify(run_copy, rerun=True, data=tiny.task_rows()[1:]).differences
    assert differences == ["The train data differs from what the run read."]


def test_rerun_detects_replaced_weights(run_copy, bert, task):
    shutil.copy(Path(bert) / "model.safetensors", run_copy / "model")
    rewrite_receipt(run_copy)
    assert embedfit.verify(run_copy).ok
    differences = embedfit.verify(run_copy, rerun=True, data=task, model=bert).differences
    assert [line.partition(": scores differ")[0] for line in differences] == ["fitted", "hybrid"]


def test_rerun_handles_spaces_in_ids_ties_and_several_strategies(cli, bert, tmp_path):
    corpus = {"doc one": tiny.text(50), "doc two": tiny.text(50), "doc 3": tiny.text(9, 1)}
    data = tiny.write_beir(tmp_path / "data", corpus, {"my query": tiny.text(4)}, test=[("my query", "doc one", 1)])
    embedfit.evaluate(data, ["bm25", bert], long=["late", "truncate"], out=tmp_path / "run")
    status, stdout, _ = cli("verify", tmp_path / "run", "--rerun")
    assert status == 0, stdout
    assert "late: these queries depend on tie-breaking: my query" in stdout


def test_newer_receipt_format_fails(run_copy):
    rewrite_receipt(run_copy, format=99)
    [difference] = embedfit.verify(run_copy).differences
    assert "format 99" in difference
    assert "Upgrade embedfit" in difference


def test_directory_without_receipt_raises(tmp_path):
    with pytest.raises(InputError, match=r"receipt\.json"):
        embedfit.verify(tmp_path)
