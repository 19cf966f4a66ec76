"""`verify`: check a run's file hashes and figures and, with `rerun`, its scores."""

import csv
from pathlib import Path

import msgspec

from embedfit.config.options import VerifyOptions
from embedfit.config.parsing import bind_options
from embedfit.metrics.results import Results
from embedfit.runs.receipt import RECEIPT_FILE, read_receipt
from embedfit.runs.rerun import Rerun
from embedfit.runs.verification import FigureComparator, check_figures, find_changed_files
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import EmbedfitError, InputError
from embedfit.utils.files import PathLike
from embedfit.utils.serialization import read_versioned_json

_MAX_REPORTED_MISMATCHES = 10


class Verification(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `verify`."""

    format: int = 1
    ok: bool
    differences: list[str]
    files: int = 0
    """The number of files whose hashes were checked."""
    figures: int = 0
    """The number of stored figures that were recomputed from the rankings."""
    tied_queries: dict[str, list[str]] = {}
    """For each system, the queries whose result depends on tie-breaking."""
    tolerance: float | None = None
    largest_gap: float | None = None
    """With `rerun`: the largest difference between a stored score and a new one."""
    not_rerun: list[str] = []
    """With `rerun`: the systems that were skipped, because their model or algorithm is no longer available."""

    def to_text(self, run: PathLike) -> str:
        if not self.ok:
            return "\n  ".join([f"{run} FAILED verification:", *self.differences])
        lines = [f"{run} is verified: {self.files:,} files are unchanged, and {self.figures:,} figures recompute."]
        if self.largest_gap is not None:
            lines.append(
                f"In the rerun, scores differ by at most {self.largest_gap:.2g} (tolerance {self.tolerance:g})."
            )
        if self.not_rerun:
            lines.append(f"Not rerun (the model or algorithm is no longer available): {', '.join(self.not_rerun)}.")
        for name, query_ids in self.tied_queries.items():
            lines.append(f"{name}: these queries depend on tie-breaking: {truncate_text(', '.join(query_ids), 2000)}")
        return "\n".join(lines)


@bind_options(VerifyOptions)
def verify(options: VerifyOptions) -> Verification:
    """Check a run's file hashes, and recompute its figures. With `rerun`, also encode again and compare the scores."""
    run_path = Path(options.run)
    if not (run_path / RECEIPT_FILE).is_file():
        raise InputError(f"{run_path} has no {RECEIPT_FILE}: it is not a run directory, or its run is unfinished.")
    try:
        receipt = read_receipt(run_path)
    except EmbedfitError as error:
        return Verification(ok=False, differences=[str(error)])

    differences = list(find_changed_files(run_path, receipt))
    comparator = FigureComparator()
    tied_queries = {}
    try:
        results = read_versioned_json(run_path / "results.json", Results)
        check_figures(run_path, results, receipt, comparator)
        tied_queries = {system.name: system.tied_queries for system in results.systems if system.tied_queries}
    except (ValueError, LookupError, OSError, csv.Error) as error:  # A modified file can raise any of these.
        differences.append(f"The figures of results.json cannot be recomputed: {error}")
    differences += comparator.mismatches[:_MAX_REPORTED_MISMATCHES]
    if (omitted_count := len(comparator.mismatches) - _MAX_REPORTED_MISMATCHES) > 0:
        differences.append(f"... and {omitted_count:,} more figures.")
    verification = Verification(
        ok=not differences,
        differences=differences,
        files=len(receipt.outputs) + 1,  # The receipt does not list itself.
        figures=comparator.figure_count,
        tied_queries=tied_queries,
    )
    if differences or not options.rerun:
        return verification

    rerun = Rerun(receipt, options)
    differences = rerun.find_differences(results)
    return msgspec.structs.replace(
        verification,
        ok=not differences,
        differences=differences,
        not_rerun=rerun.skipped_systems,
        tolerance=rerun.tolerance,
        largest_gap=rerun.largest_gap,
    )
