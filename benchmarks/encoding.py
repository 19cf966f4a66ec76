"""Encoding throughput and latency, against sentence-transformers."""

import tempfile
from functools import partial

import numpy as np
from sentence_transformers import SentenceTransformer

import embedfit
from benchmarks.harness import (
    compare_times,
    has_bfloat16_cpu,
    has_gpu,
    load_scifact,
    report_ratios,
    run_timed,
    scale_workload,
)

_DEFAULT_BASELINE = "sentence-transformers, defaults"


def _load_workloads(options):
    abstracts, claims = load_scifact(options)
    return {"long": abstracts[: scale_workload(options, 160)], "short": claims[: scale_workload(options, 1100)]}


def _load_baseline(model, dtype=None, **options):
    """Return sentence-transformers' encoding function for `model`."""
    dtype = dtype or ("float16" if has_gpu() else "float32")
    baseline = SentenceTransformer(model, model_kwargs={"dtype": dtype}, **options)
    return partial(baseline.encode, normalize_embeddings=True)


def _assert_close(embeddings, *baseline_embeddings):
    for expected in baseline_embeddings:
        np.testing.assert_allclose(embeddings, expected, atol=5e-3 if has_gpu() else 1e-5)


def _prepare_single_queries(encode, texts):
    """Warm up `encode`, and return a function that calls it once for each text."""
    encode(texts[0])
    return lambda: list(map(encode, texts))


def benchmark_encode(options):
    encoder = embedfit.Encoder(options.model, long="truncate")
    baseline = _load_baseline(options.model)
    for name, texts in _load_workloads(options).items():
        _assert_close(encoder.encode(texts[:4]), baseline(texts[:4]))  # also the warm-up
        cpu_batch_sizes = (4,) if name == "long" else (16, 64)
        baselines = {_DEFAULT_BASELINE: partial(baseline, texts)}
        for batch_size in (128, 512) if has_gpu() else cpu_batch_sizes:
            baselines[f"sentence-transformers, batch {batch_size}"] = partial(baseline, texts, batch_size=batch_size)
        title = f"Encode {len(texts)} {name} texts"
        _assert_close(*compare_times(title, partial(encoder.encode, texts), baselines, options.rounds))
        if has_bfloat16_cpu():
            _compare_bfloat16(options, encoder, texts, cpu_batch_sizes[-1])


def _compare_bfloat16(options, default_encoder, texts, batch_size):
    """Compare embedfit's default precision and its bfloat16 with the baseline's, which differs in the third digit."""
    baseline = partial(_load_baseline(options.model, "bfloat16"), texts, batch_size=batch_size)
    baselines = {f"sentence-transformers, bfloat16, batch {batch_size}": baseline}
    for encoder in (default_encoder, embedfit.Encoder(options.model, long="truncate", precision="bfloat16")):
        title = f"The same in {encoder.backend.precision}"
        embeddings = compare_times(title, partial(encoder.encode, texts), baselines, options.rounds)
        np.testing.assert_allclose(*embeddings, atol=2e-2)


def benchmark_query(options):
    queries = load_scifact(options)[1][: scale_workload(options, 100)]
    baselines = {"sentence-transformers": _prepare_single_queries(_load_baseline(options.model), queries)}
    encode_queries = _prepare_single_queries(embedfit.Encoder(options.model).encode, queries)
    _assert_close(*compare_times(f"{len(queries)} queries, one at a time", encode_queries, baselines, options.rounds))


def benchmark_onnx(options):
    """Time the float32 export on single queries, and the int8 export on all workloads."""
    baseline = _load_baseline(options.model, "float32", device="cpu")
    workloads = _load_workloads(options)
    queries = workloads["short"][: scale_workload(options, 100)]
    for precision in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as directory:
            embedfit.export(options.model, directory, int8=precision == "int8")
            encoder = embedfit.Encoder(directory, long="truncate")
            functions = (encoder.encode, baseline)
            title = f"{len(queries)} queries, one at a time"
            jobs = {title: [_prepare_single_queries(encode, queries) for encode in functions]}
            for name, texts in workloads.items() if precision == "int8" else ():
                encoder.encode(texts[:24])
                jobs[f"Encode {len(texts)} {name} texts"] = [partial(encode, texts) for encode in functions]
            for title, (job, baseline_job) in jobs.items():
                baselines = {_DEFAULT_BASELINE: baseline_job}
                embeddings = compare_times(f"{title}, {precision}", job, baselines, options.rounds)
                cosine = np.multiply(*embeddings).sum(1).mean()
                print(f"  mean cosine {cosine:.4f}")
                assert cosine > (0.97 if precision == "int8" else 0.99999)


def benchmark_strategies(options):
    """Evaluate five long-text strategies together and separately. --scale 26 uses all of SciFact's abstracts."""
    abstracts, claims = load_scifact(options)
    corpus = abstracts[: int(200 * options.scale)]
    rows = list(zip(claims, corpus[: len(corpus) // 17], strict=False))
    strategies = ["chunks", "late", "whole", "mean", "truncate"]
    embedfit.evaluate(rows, options.model, corpus=corpus[:20])
    evaluate = partial(embedfit.evaluate, rows, options.model, corpus=corpus)
    joint_systems, joint_seconds = run_timed(lambda: evaluate(long=strategies).systems)
    separate_systems, separate_seconds = run_timed(lambda: [evaluate(long=name).systems[0] for name in strategies])
    losses = ([system.measures["NLL"] for system in systems] for systems in (joint_systems, separate_systems))
    np.testing.assert_allclose(*losses, atol=1e-4)
    title = f"Five strategies over {len(corpus):,} abstracts"
    report_ratios(title, [joint_seconds], {"five separate evaluations": [separate_seconds]})
