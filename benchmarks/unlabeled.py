"""`label` and `fit` with the real labels hidden, scored on the real test split."""

import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import measure_seconds, run_embedfit
from benchmarks.suite import enable_cache, run_fit
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.metrics.results import format_markdown_table
from embedfit.utils.files import write_lines

_ROWS = [f"{dataset}-{source}" for dataset in ("scifact", "tatqa") for source in ("log", "alone")]


def benchmark_unlabelled(options):
    """--only selects rows. The search log holds the training queries. The rows of a dataset use one cache."""
    header = ["Labels", "Base", "Fitted", "Hybrid", "95% interval, fitted", "`label`, s", "`fit`, s"]
    print(*format_markdown_table([header]), sep="\n")
    with tempfile.TemporaryDirectory() as scratch:
        directory = options.keep or Path(scratch)
        for name in options.only or _ROWS:
            dataset_name, source = name.split("-")
            archive = options.data / f"{dataset_name}.zip"
            pairs = directory / f"{name}.csv"
            label_command = ["label", archive, "--model", options.model, "--out", pairs]
            if source == "log":
                rows = DataReader(DataArguments()).read(archive)["train"].rows
                write_lines(directory / "log.txt", dict.fromkeys(row.query for row in rows))
                label_command += ["--queries", directory / "log.txt"]
            with enable_cache(directory / f"cache-{dataset_name}"):
                label_seconds = measure_seconds(partial(run_embedfit, *label_command))
                fit_arguments = [pairs, "--corpus", archive, "--test", archive, "--model", options.model]
                fit_seconds, systems = run_fit(directory / name, fit_arguments)
            scores = [f"{systems[system]['measures']['nDCG@10']:.4f}" for system in ("base", "fitted", "hybrid")]
            low, high = json.loads((directory / name / "results.json").read_text())["comparisons"][0]["interval"]
            cells = [name, *scores, f"{low:+.3f} to {high:+.3f}", f"{label_seconds:.0f}", f"{fit_seconds:.0f}"]
            print(format_markdown_table([cells])[0], flush=True)
