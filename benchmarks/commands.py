"""Whole commands, including imports and model loading, against the programs in baseline.py."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.baseline_runner import BASELINE_NAME, run_baseline, shuffle_queries_with_positives, write_beir
from benchmarks.harness import (
    compare_times,
    has_gpu,
    load_scifact,
    load_splits,
    measure_seconds,
    run_embedfit,
    scale_workload,
)
from benchmarks.suite import enable_cache
from embedfit.indexes.reader import read_index
from embedfit.utils.files import remove_path, write_lines


def _parse_scores(output):
    return [hit["score"] for hit in json.loads(output)]


def benchmark_commands(options):
    abstracts, claims = load_scifact(options)
    assert_close = partial(np.testing.assert_allclose, atol=5e-3 if has_gpu() else 1e-5)
    model_arguments = ["--model", options.model, "--long", "truncate"]

    def compare(title, command, baseline_job, *baseline_arguments):
        def run_command():
            if command[0] == "index":
                remove_path(index)
            return run_embedfit(*command)

        baselines = {BASELINE_NAME: partial(run_baseline, baseline_job, options.model, *baseline_arguments)}
        return compare_times(title, run_command, baselines, options.rounds)

    with tempfile.TemporaryDirectory() as scratch:
        texts = Path(scratch, "texts.txt")
        array = Path(scratch, "embedfit.npy")
        baseline_array = Path(scratch, "baseline.npy")
        index = Path(scratch, "index")

        write_lines(texts, claims[:10])
        command = ["encode", texts, "--out", array, *model_arguments]
        compare("encode, 10 claims", command, "encode", texts, baseline_array)
        assert_close(np.load(array), np.load(baseline_array))

        size = scale_workload(options, 200)
        write_lines(texts, (" ".join(text.split()) for text in abstracts[:size]))
        command = ["index", texts, "--out", index, *model_arguments]
        compare(f"index, {size} abstracts", command, "encode", texts, baseline_array)
        assert_close(read_index(index).haystack.vectors, np.load(baseline_array))

        command = ["search", index, claims[10], "--json"]
        assert_close(*map(_parse_scores, compare("search, one query", command, "search", baseline_array, claims[10])))

        size = min(scale_workload(options, 500), len(claims) // 2)
        right_texts = Path(scratch, "right.txt")
        write_lines(texts, claims[:size])
        write_lines(right_texts, claims[-size:])
        command = ["match", texts, right_texts, "--json", *model_arguments]
        output, baseline_output = compare(f"match, {size} claims a side", command, "match", texts, right_texts)
        assert_close([match["score"] for match in json.loads(output)["matches"]], json.loads(baseline_output))

        data = Path(scratch, "data")
        dataset = load_splits(options.data / "scifact.zip", repair=False)["test"]
        query_ids = shuffle_queries_with_positives(dataset)[: scale_workload(options, 100)]
        size = write_beir(data, dataset, query_ids, scale_workload(options, 400))
        command = ["evaluate", data, "--json", *model_arguments]
        output, baseline_output = compare(f"evaluate, {size} abstracts", command, "evaluate", data)
        assert_close(json.loads(output)["systems"][0]["measures"]["nDCG@10"], float(baseline_output))


def benchmark_start(options):
    """Time one search from a cold start, with the ONNX export that `index` caches."""
    abstracts, claims = load_scifact(options)
    with tempfile.TemporaryDirectory() as scratch, enable_cache(Path(scratch, "cache")):
        texts = Path(scratch, "texts.txt")
        array = Path(scratch, "vectors.npy")
        index = Path(scratch, "index")
        write_lines(texts, (" ".join(text.split()) for text in abstracts[:200]))
        command = ["index", texts, "--out", index, "--model", options.model, "--long", "truncate"]
        seconds = measure_seconds(partial(run_embedfit, *command))
        print(f"The first index of 200 abstracts, with the export: {seconds:.1f} s")
        np.save(array, read_index(index).haystack.vectors)
        baselines = {BASELINE_NAME: partial(run_baseline, "search", options.model, array, claims[10])}
        search = partial(run_embedfit, "search", index, claims[10], "--json")
        outputs = compare_times("search, one query", search, baselines, options.rounds)
        np.testing.assert_allclose(*map(_parse_scores, outputs), atol=1e-5)
