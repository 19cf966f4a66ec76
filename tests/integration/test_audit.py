"""The `audit` command, and the effect of the audit on `evaluate`."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import msgspec
import pytest
import tiny

import embedfit
from embedfit import InputError
from embedfit.report.audit import format_audit


def test_near_duplicates_are_scored_as_a_slice(bert):
    data = {"train": [("how do i reset my card pin", "a")], "test": [("how do i reset my pin", "a"), ("other", "b")]}
    slices = embedfit.evaluate(data, bert).systems[0].slices
    assert {name: scores["queries"] for name, scores in slices.items()} == {"seen": 1, "unseen": 1, "near_twins": 1}


@pytest.mark.parametrize(
    ("equivalents", "expected_ids", "expected_positive_count"),
    [("exclude", ["t2", "t4"], 4), ("answer", ["t2", "t3", "t4"], 6)],
)
def test_unlabeled_paraphrases_are_excluded_or_relevant(tmp_path, equivalents, expected_ids, expected_positive_count):
    rows = [("red apple", "red apple pie", 1), ("red apple pie", "red apple tart", 1), ("red apple", "red car", 0)]
    embedfit.evaluate(rows, "bm25", symmetric=True, equivalents=equivalents, out=tmp_path)
    run_lines = (tmp_path / "rankings/bm25.trec").read_text().splitlines()
    assert sorted(line.split()[2] for line in run_lines if line.startswith("t1 ")) == expected_ids
    assert (tmp_path / "qrels.tsv").read_text().count("\t1\n") == expected_positive_count
    assert embedfit.verify(tmp_path).ok


def test_implied_pairs_of_huge_class_are_counted_but_not_written(bert, tmp_path):
    rows = [(f"t {index}", f"t {index + 1}", 1) for index in range(20_000)]
    audit = embedfit.audit(rows, symmetric=True, model=bert, out=tmp_path / "out").splits["train"]
    assert audit.implied_positives == 20_001 * 20_000 // 2 - 20_000
    assert [finding.kind for finding in audit.findings] == ["huge class"]
    assert len((tmp_path / "out" / "train.jsonl").read_text().splitlines()) == 20_000


@pytest.mark.parametrize("layout", ["table", "corpus", "symmetric", "classes"])
def test_cleaned_data_is_readable_by_embedfit_and_datasets(tmp_path, layout):
    import datasets

    if layout == "classes":
        rows = [{"text": f"q {index}", "intent": index % 2} for index in range(12)]
    else:
        rows = [
            {"query": f"q {index}", "document": f"q {index + 1}", "label": int(index % 3 > 0), "negative": f"n {index}"}
            for index in range(12)
        ]
    data = {"train": [*rows[:8], rows[1], rows[11]], "test": rows[9:]}  # with one duplicate and one leak
    corpus = {f"0{index}": f"q {index}" for index in range(1, 12)} if layout == "corpus" else None
    symmetric = layout == "symmetric"
    output_directory = tmp_path / "out"

    first_audit = embedfit.audit(data, out=output_directory, corpus=corpus, symmetric=symmetric)
    train_audit = first_audit.splits["train"]
    assert train_audit.removed_pairs >= 2

    second_audit = embedfit.audit(output_directory, symmetric=symmetric)
    assert list(second_audit.splits) == ["train", "test"]
    for split_name, split_audit in second_audit.splits.items():
        assert split_audit == msgspec.structs.replace(
            first_audit.splits[split_name], removed_pairs=0, removals=[], findings=split_audit.findings
        )

    loaded = datasets.load_dataset(str(output_directory), cache_dir=tmp_path / "cache")
    implied_count = train_audit.implied_positives + train_audit.implied_negatives if symmetric else 0
    assert len(loaded["train"]) == train_audit.pairs + implied_count

    with pytest.raises(InputError) as error:
        embedfit.audit(data, out=output_directory)
    assert error.value.options == ("out",)


def test_report_shows_start_of_long_example_without_spaces():
    text = "平和維持活動には作戦上どんな能力が求められているのでしょうか"
    assert text[:15] in format_audit(embedfit.audit([(text, "答え")] * 2), examples=1)


def test_error_names_column_with_nested_records():
    with pytest.raises(InputError, match=r"'paragraphs'.* nested records"):
        embedfit.audit([{"title": "T", "paragraphs": [{"context": "Text."}]}])


def test_command_prints_examples_side_by_side(cli, bert, tmp_path):
    rows = [
        {"query": "Reset my PIN", "answer": "a", "split": "train"},
        {"query": "reset  my pin", "answer": tiny.text(40), "split": "test"},
    ]
    path = tiny.write_csv(tmp_path / "t.csv", rows)
    status, stdout, _ = cli("audit", path, "--model", bert)
    assert status == 0
    assert "t.csv, line 2: overlaps test text Reset my PIN | reset my pin" in " ".join(stdout.split())
    _, stdout, _ = cli("audit", path, "--model", bert, "--json")
    assert json.loads(stdout)["splits"]["test"]["over_window"] == 0.5


@pytest.mark.slow
def test_arguana_example_statistics(public, tmp_path):
    with tarfile.open(public / "arguana-counterargs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    script_path = Path(__file__).parents[2] / "examples" / "arguana" / "prepare.py"
    pairs_path = tmp_path / "pairs.jsonl"
    subprocess.run([sys.executable, script_path, tmp_path / "02-extracted-arguments", pairs_path], check=True)
    splits = embedfit.audit(pairs_path, test=public / "arguana.zip", protect="answers", same="words").splits
    assert [(split.pairs, split.queries, split.documents) for split in splits.values()] == [
        (1974, 1973, 3948),
        (958, 958, 1917),
        (1406, 1406, 8674),
    ]
    assert splits["test"].missing_answers == 5
