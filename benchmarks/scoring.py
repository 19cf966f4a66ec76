"""Scoring of TREC runs, against ir_measures and ranx."""

import tempfile
from functools import partial
from pathlib import Path

import ir_measures
import numpy as np
import ranx

import embedfit
from benchmarks.harness import compare_times, measure_seconds, run_embedfit, run_python

_MEASURES = ["nDCG@10", "RR", "R@100", "AP"]


def _write_trec_files(qrels, run, query_count):
    rng = np.random.default_rng(0)
    with qrels.open("w") as qrels_file, run.open("w") as run_file:
        for query in range(query_count):
            documents = rng.choice(8_000_000, 1000, replace=False).tolist()
            hits = enumerate(zip(documents, np.sort(rng.random(1000))[::-1].tolist(), strict=True))
            qrels_file.writelines(f"{query} 0 {documents[rank]} 1\n" for rank in rng.choice(50, 2, replace=False))
            run_file.writelines(f"{query} Q0 {document} {rank} {score:.6f} x\n" for rank, (document, score) in hits)


def _score_with_embedfit(qrels, run):
    return list(embedfit.score(qrels, run, measure=_MEASURES).systems[0].measures.values())


def _score_with_ir_measures(qrels, run):
    measures = list(map(ir_measures.parse_measure, _MEASURES))
    inputs = ir_measures.read_trec_qrels(str(qrels)), ir_measures.read_trec_run(str(run))
    return list(map(ir_measures.calc_aggregate(measures, *inputs).get, measures))


def _score_with_ranx(qrels, run):
    inputs = ranx.Qrels.from_file(str(qrels), "trec"), ranx.Run.from_file(str(run), "trec")
    return list(ranx.evaluate(*inputs, ["ndcg@10", "mrr", "recall@100", "map"], make_comparable=True).values())


def benchmark_score(options):
    query_count = int(7000 * options.scale)
    with tempfile.TemporaryDirectory() as scratch:
        qrels, run, small_run = (Path(scratch, name) for name in ("qrels", "run", "small"))
        _write_trec_files(qrels, run, query_count)
        small_run.write_text("0 Q0 a 1 1 x\n")
        _score_with_ranx(qrels, small_run)  # excludes its compilation from the timing
        scores, ir_measures_scores, ranx_scores = compare_times(
            f"Read and score {query_count:,} queries x 1,000 results",
            partial(_score_with_embedfit, qrels, run),
            {
                "ir_measures": partial(_score_with_ir_measures, qrels, run),
                "ranx": partial(_score_with_ranx, qrels, run),
            },
            options.rounds,
        )
        np.testing.assert_allclose(scores, ir_measures_scores, atol=1e-9)
        np.testing.assert_allclose(scores, ranx_scores, atol=1e-3)  # ranx breaks ties differently

        flags = [argument for measure in _MEASURES for argument in ("-m", measure)]
        baseline = partial(run_python, "-m", "ir_measures", qrels, run, " ".join(_MEASURES))
        command = partial(run_embedfit, "score", qrels, run, *flags)
        compare_times("The same by command", command, {"the ir_measures command": baseline}, 1)
        qrels.write_text("0 0 a 1\n")
        for arguments in (["--help"], ["score", qrels, small_run]):
            times = [measure_seconds(partial(run_embedfit, *arguments)) for _ in range(5)]
            print(f"embedfit {arguments[0]}: {np.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
