"""The time from SciFact's files to a test score, for embedfit and for two sentence-transformers recipes."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.baseline_runner import run_baseline, shuffle_queries_with_positives, write_beir
from benchmarks.harness import load_splits, run_timed
from benchmarks.suite import enable_cache, run_fit

_BASELINE_RECIPES = {"usual": "the usual recipe", "best": "mined negatives and no dropout"}
_FIT_ARGUMENTS = {"query": ["--method", "query"], "default": []}


def _write_dataset(options, directory):
    """Write the files that all programs read. --scale is the fraction of the queries and documents to keep."""
    for name, dataset in load_splits(options.data / "scifact.zip", repair=False).items():
        query_ids = shuffle_queries_with_positives(dataset)
        query_count = int(options.scale * len(query_ids))
        write_beir(directory / name, dataset, query_ids[:query_count], int(options.scale * len(dataset.corpus)))


def benchmark_reach(options):
    """Run each program to completion. --only selects among usual, best, query and default.

    The baseline encodes its corpus with the fine-tuned model, so cached base embeddings would only speed up its mining.
    """
    names = options.only or [*_BASELINE_RECIPES, *_FIT_ARGUMENTS]
    baseline_times = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "scifact")
        _write_dataset(options, data)
        for recipe in filter(_BASELINE_RECIPES.get, names):
            output, seconds = run_timed(partial(run_baseline, "train", options.model, data, recipe))
            baseline_times[recipe] = seconds
            summary = f"nDCG@10 {float(output.split()[-1]):.4f} in {seconds:.0f} s"
            print(f"sentence-transformers, {_BASELINE_RECIPES[recipe]}: {summary}", flush=True)
        for name in filter(_FIT_ARGUMENTS.__contains__, names):
            with enable_cache(Path(scratch, f"cache-{name}")):
                for cache_state in ("empty cache", "cached base embeddings"):
                    arguments = [data, "--model", options.model, *_FIT_ARGUMENTS[name]]
                    seconds, systems = run_fit(Path(scratch, f"{name} {cache_state}"), arguments)
                    fitted, hybrid = (systems[system]["measures"]["nDCG@10"] for system in ("fitted", "hybrid"))
                    summary = [f"{fitted:.4f}, hybrid {hybrid:.4f} in {seconds:.0f} s"]
                    for recipe, baseline_seconds in baseline_times.items():
                        summary.append(f"{seconds / baseline_seconds:.2f} of the {recipe} recipe's time")
                    print(f"embedfit, {name}, {cache_state}: {'; '.join(summary)}", flush=True)
