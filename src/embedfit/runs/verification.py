"""Verification of a run's file hashes, and recomputation of its figures from the stored rankings.

This needs neither a model nor torch.
"""

import csv
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from embedfit.metrics.assessment import GroundTruth, build_per_query_rows, compute_fit_results, compute_results
from embedfit.metrics.results import Results
from embedfit.report.verdict import add_verdict
from embedfit.runs.artifacts import load_rankings
from embedfit.runs.receipt import RECEIPT_FILE, Receipt, has_valid_checksum, hash_source_code, iter_run_files
from embedfit.utils.files import escape_csv_formula, hash_file
from embedfit.utils.serialization import Json, read_json

_ABSOLUTE_TOLERANCE = 1e-9
_CHECKED_KEYS = ("systems", "comparisons", "queries", "clusters", "documents", "truncated", "unprompted")
_COPIED_KEYS = ("lengths", "documents", "threshold")
"""Keys of `results.json` whose values are copied from `rankings/`. They are compared, but not counted as recomputed."""


def find_changed_files(run_path: Path, receipt: Receipt) -> Iterator[str]:
    """Yield a message for each file that was changed or deleted after the run, or added to a model."""
    if not has_valid_checksum(run_path, receipt):
        yield f"{RECEIPT_FILE} was changed after the run."
    paths = dict(iter_run_files(run_path))
    for name, digest in receipt.outputs.items():
        if name not in paths:
            yield f"{name} is missing."
        elif hash_file(paths[name]) != digest:
            yield f"{name} was changed: its SHA-256 differs from the one in the receipt."
    for name, path in paths.items():  # An additional file can change the behavior of a model.
        if name not in receipt.outputs and name.startswith(("model/", "adapter")) and not path.name.startswith("."):
            yield f"{name} was added after the run."


class FigureComparator:
    """Compares stored values with recomputed ones, and collects the mismatches."""

    def __init__(self) -> None:
        self.figure_count = 0
        self.mismatches: list[str] = []

    def compare(self, file_name: str, location: str, stored: Any, recomputed: Any, *, is_counted: bool = True) -> None:
        """Compare recursively. If `is_counted` is true, each number adds 1 to `figure_count`."""
        if isinstance(stored, dict) and isinstance(recomputed, msgspec.Struct):
            for attribute, key in zip(recomputed.__struct_fields__, recomputed.__struct_encode_fields__, strict=True):
                if key in stored:  # An older run lacks the fields that later releases added.
                    value = getattr(recomputed, attribute)
                    is_recomputed = is_counted and key not in _COPIED_KEYS
                    self.compare(file_name, f"{location}.{key}", stored[key], value, is_counted=is_recomputed)
        elif isinstance(stored, dict) and isinstance(recomputed, dict):
            for key in stored | recomputed:
                value = recomputed.get(key)
                self.compare(file_name, f"{location}.{key}", stored.get(key), value, is_counted=is_counted)
        elif isinstance(stored, list) and isinstance(recomputed, list | tuple) and len(stored) == len(recomputed):
            for index, value in enumerate(recomputed):
                item_location = f"{location}[{getattr(value, 'name', index)}]"
                self.compare(file_name, item_location, stored[index], value, is_counted=is_counted)
        elif isinstance(stored, int | float) and isinstance(recomputed, int | float):
            if is_counted:
                self.figure_count += 1
            if not math.isclose(stored, recomputed, abs_tol=_ABSOLUTE_TOLERANCE):
                self._record_mismatch(file_name, location, stored, recomputed)
        elif stored != recomputed:
            self._record_mismatch(file_name, location, stored, recomputed)

    def _record_mismatch(self, file_name: str, location: str, stored: Any, recomputed: Any) -> None:
        self.mismatches.append(
            f"{file_name}: {location} is {stored!r:.200}, but the rankings give {recomputed!r:.200}."
        )


def check_figures(run_path: Path, stored: Results, receipt: Receipt, comparator: FigureComparator) -> None:
    """Recompute the results from the rankings, and compare them with `results.json` and `per-query.csv`.

    The scoring protocol and a fit's model selection are inputs to this computation, so only file hashes cover them.
    """
    if not stored.systems and "qrels.tsv" not in receipt.outputs:
        return
    truth, outputs_by_name = load_rankings(run_path, stored.protocol.ties)
    outputs = list(outputs_by_name.values())
    contrasts = list(dict.fromkeys((comparison.system, comparison.baseline) for comparison in stored.comparisons))
    if stored.choice:
        recomputed = compute_fit_results(outputs, truth, stored.protocol, contrasts, stored.choice)
    else:
        recomputed = compute_results(outputs, truth, stored.protocol, contrasts)
    recomputed = msgspec.structs.replace(
        recomputed, left_out=stored.left_out, sizes=stored.sizes, model_labelled=stored.model_labelled
    )

    stored_json = read_json(run_path / "results.json", Json)
    for key in _CHECKED_KEYS:
        value = getattr(recomputed, key)
        comparator.compare("results.json", key, stored_json.get(key), value, is_counted=key not in _COPIED_KEYS)
    if receipt.environment["code_sha256"] == hash_source_code():  # Another release may word the verdict differently.
        with_verdict = add_verdict(recomputed, trial=bool(receipt.settings.get("trial")))
        comparator.compare("results.json", "headline", stored.headline, with_verdict.headline)
        comparator.compare("results.json", "verdict", stored.verdict, with_verdict.verdict)
    comparator.compare(RECEIPT_FILE, "counts.queries", receipt.counts["queries"], recomputed.queries)
    _check_per_query_table(run_path / "per-query.csv", recomputed, truth, comparator)


def _check_per_query_table(path: Path, results: Results, truth: GroundTruth, comparator: FigureComparator) -> None:
    with path.open(encoding="utf-8", newline="") as file:
        stored_columns, *stored_rows = csv.reader(file)
    expected_columns, *expected_rows = build_per_query_rows(results, truth, {})
    comparator.compare(path.name, "the number of rows", len(stored_rows), len(expected_rows), is_counted=False)
    for row_number, (stored_row, expected_row) in enumerate(zip(stored_rows, expected_rows, strict=False), 2):
        cells = dict(zip(stored_columns, stored_row, strict=True))
        for column, expected in zip(map(str, expected_columns), expected_row, strict=True):
            if column == "query" or column not in cells:  # The rankings do not contain query texts.
                continue
            location = f"row {row_number}, {column}"
            if isinstance(expected, float):
                comparator.compare(path.name, location, float(cells[column]), expected)
            else:
                comparator.compare(path.name, location, cells[column], str(escape_csv_formula(expected)))
