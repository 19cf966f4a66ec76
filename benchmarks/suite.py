"""The test scores and wall-clock times of `embedfit fit` on public datasets, with the default settings."""

import json
import os
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.baseline_runner import run_baseline
from benchmarks.harness import load_scifact, measure_seconds, run_embedfit, run_python
from embedfit.metrics.results import format_markdown_table
from embedfit.utils.files import write_lines

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def _prepare_arguana(data, scratch):
    with tarfile.open(data / "arguana-counterargs.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    pairs = scratch / "pairs.jsonl"
    run_python(Path(__file__).parents[1] / "examples/arguana/prepare.py", scratch / "02-extracted-arguments", pairs)
    return [pairs, "--test", data / "arguana.zip", "--protect", "answers", "--same", "words"]


def _prepare_hint3(shop, data, scratch):
    return [data / f"hint3/{shop}_train.csv", "--test", data / f"hint3/{shop}_test.csv"]


FIT_ARGUMENTS = {
    "scifact-query": lambda data, scratch: [data / "scifact.zip", "--method", "query"],
    "scifact": lambda data, scratch: [data / "scifact.zip"],
    "tatqa": lambda data, scratch: [data / "tatqa.zip"],
    "abt-buy": lambda data, scratch: [data / "abt-buy.zip"],
    "arguana": _prepare_arguana,
    "jsquad": lambda data, scratch: [data / "jsquad/valid-v1.3.json", "--model", MULTILINGUAL_MODEL],
    "sofmattress": partial(_prepare_hint3, "sofmattress"),
    "curekart": partial(_prepare_hint3, "curekart"),
}


def enable_cache(directory):
    """Return a context manager within which all commands share the embedding cache in `directory`."""
    return mock.patch.dict(os.environ, EMBEDFIT_CACHE=str(directory), EMBEDFIT_CACHE_GB="2")


def run_fit(run_directory, arguments):
    """Return the command's duration in seconds, and its systems by name."""
    seconds = measure_seconds(partial(run_embedfit, "fit", *arguments, "--out", run_directory))
    systems = json.loads((run_directory / "results.json").read_text())["systems"]
    return seconds, {system["name"]: system for system in systems}


def _measure_baseline_encoding(options, scratch):
    abstracts, _ = load_scifact(options)
    corpus_path = scratch / "corpus.txt"
    write_lines(corpus_path, (" ".join(text.split()) for text in abstracts))
    return measure_seconds(partial(run_baseline, "encode", options.model, corpus_path, scratch / "vectors.npy"))


def _format_row(name, seconds, systems, encoding_seconds):
    measure = next(iter(systems["base"]["measures"]))
    scores = [systems[system]["measures"][measure] for system in ("bm25", "base", "fitted", "hybrid")]
    unseen_score = systems["hybrid"]["slices"].get("unseen", {}).get(measure)
    return [
        name,
        measure,
        *(f"{score:.4f}" for score in scores),
        f"{unseen_score:.4f}" if unseen_score else "",
        f"{seconds:.0f}",
        f"{seconds / encoding_seconds:.2f}" if encoding_seconds and name.startswith("scifact") else "",
    ]


def benchmark_suite(options):
    """--only selects rows. The row `passes` times one encoding pass of sentence-transformers over SciFact."""
    names = options.only or ["passes", *FIT_ARGUMENTS]
    header = ["Fit", "Measure", "BM25", "Base", "Fitted", "Hybrid", "Hybrid, unseen", "Seconds", "Encoding passes"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch = Path(temporary_directory)
        output_directory = options.keep or scratch
        encoding_seconds = _measure_baseline_encoding(options, scratch) if "passes" in names else None
        if encoding_seconds:
            print(f"One pass of sentence-transformers over SciFact: {encoding_seconds:.0f} s")
        print(*format_markdown_table([header]), sep="\n", flush=True)
        for name in filter(FIT_ARGUMENTS.get, names):
            arguments = FIT_ARGUMENTS[name](options.data, scratch)
            if "--model" not in arguments:
                arguments += ["--model", options.model]
            with enable_cache(output_directory / f"cache-{name}"):
                for title in [name, f"{name}-cached"] if name == "scifact-query" else [name]:
                    row = _format_row(title, *run_fit(output_directory / title, arguments), encoding_seconds)
                    print(format_markdown_table([row])[0], flush=True)
