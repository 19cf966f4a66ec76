"""Exact, binary and hybrid search, against FAISS and against dense search."""

import tempfile
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

import embedfit
from benchmarks.harness import compare_times, load_scifact, run_isolated, run_python
from embedfit.config.arguments import EncoderArguments
from embedfit.indexes.reader import Manifest, read_index
from embedfit.indexes.writer import Entry, write_index
from embedfit.retrieval.pipeline import DEFAULT_FUSION_WEIGHTS
from embedfit.retrieval.query_knn import NO_TRAINING_QUERIES, TrainingQueryIndex, hash_document_text
from embedfit.text.normalization import split_sentences
from embedfit.utils.arrays import normalize_rows

_DIMENSION = 384
_BLOCK_SIZE = 10_000
_PEAK_MEMORY_SCRIPT = """
import pathlib, sys, numpy as np
queries = np.random.default_rng(0).standard_normal((20, 1, 384), np.float32)
{open_index}
for query in queries:
    index.search(query, 10)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
_OPEN_INDEX_CODE = {
    "embedfit": "from embedfit.indexes import reader; index = reader.read_index(pathlib.Path(sys.argv[1])).haystack",
    "FAISS": "import faiss; index = faiss.read_index(sys.argv[1] + '/faiss')",
}


def _generate_unit_vectors(row_count, seed):
    return normalize_rows(np.random.default_rng(seed).standard_normal((row_count, _DIMENSION), np.float32))


def _generate_blocks(size):
    return (_generate_unit_vectors(_BLOCK_SIZE, seed + 1) for seed in range(size // _BLOCK_SIZE))


def _get_index_size(options):
    return max(round(100 * options.scale), 1) * _BLOCK_SIZE


def _search_batch(directory):
    read_index(directory).haystack.search(_generate_unit_vectors(1000, 0), 10)


def _write_index(directory, entries, blocks, training_queries=NO_TRAINING_QUERIES, **manifest_fields):
    size = len(entries)
    manifest = Manifest(generation=1, documents=size, vectors=size, dimension=_DIMENSION, **manifest_fields)
    write_index(directory, manifest, entries, np.ones(size, int), np.zeros((size, 2), int), blocks, training_queries)


def _write_random_index(directory, size, storage="float32"):
    entries = {str(row): Entry(str(row)) for row in range(size)}
    model_fields = {"model": "", "model_revision": None, "model_sha256": "", "settings": EncoderArguments()}
    _write_index(directory, entries, _generate_blocks(size), storage=storage, **model_fields)


def benchmark_binary(options):
    """Measure latency and memory on random vectors. `evaluate --sizes` measures the quality."""
    import faiss

    size = _get_index_size(options)
    flat_index = faiss.IndexFlatIP(_DIMENSION)
    with tempfile.TemporaryDirectory() as scratch:
        _write_random_index(Path(scratch), size, "binary")
        for block in _generate_blocks(size):
            flat_index.add(block)
        faiss.write_index(flat_index, f"{scratch}/faiss")
        query = normalize_rows(_generate_unit_vectors(1, 0) + _generate_unit_vectors(1, 1))
        search = partial(read_index(Path(scratch)).haystack.search, query, 10)
        baselines = {"FAISS IndexFlatIP": partial(flat_index.search, query, 10)}
        (hits, _), (_, rows) = compare_times(f"One query, {size:,} vectors", search, baselines, 5 * options.rounds)
        assert hits.documents[0] == rows[0, 0]
        for name, code in _OPEN_INDEX_CODE.items():
            peak_mib = int(run_python("-c", _PEAK_MEMORY_SCRIPT.format(open_index=code), scratch)) / 1024
            print(f"Peak resident memory of a process that answers 20 queries, {name}: {peak_mib:.0f} MiB")


def benchmark_hybrid(options):
    """Compare hybrid with dense queries, encoding included. Documents are SciFact's sentences with random vectors."""
    abstracts, claims = load_scifact(options)
    size = int(100_000 * options.scale)
    sentences = [sentence for text in abstracts for sentence in split_sentences(text)]
    rng = Random(0)
    entries = {str(row): Entry(" ".join(rng.sample(sentences, 3))) for row in range(size)}
    encoder = embedfit.Encoder(options.model)
    positives = [(row, hash_document_text(entries[str(row)].text)) for row in range(800)]
    training_queries = TrainingQueryIndex(encoder.encode(claims[:800], "query"), np.array(positives))
    fusion_weights = {
        "dense": {"model": 1.0},
        "with BM25": DEFAULT_FUSION_WEIGHTS,
        "with BM25, characters and memory": {"model": 0.4, "bm25": 0.2, "characters": 0.2, "memory": 0.2},
    }
    with tempfile.TemporaryDirectory() as scratch:
        searches = {}
        for name, weights in fusion_weights.items():
            _write_index(
                Path(scratch, name),
                entries,
                [_generate_unit_vectors(size, 0)],
                training_queries,
                model=options.model,
                model_revision=encoder.backend.model_files.revision,
                model_sha256=encoder.backend.model_files.digest,
                settings=encoder.get_arguments(),
                weights=weights,
            )
            index = embedfit.Index(Path(scratch, name))
            searches[name] = lambda index=index: [index.search(query) for query in claims[-50:]]
            searches[name]()
        title = f"50 dense queries, one at a time, over {size:,} documents"
        compare_times(title, searches.pop("dense"), searches, options.rounds)


def benchmark_search(options):
    import faiss

    size = _get_index_size(options)
    flat_index = faiss.IndexFlatIP(_DIMENSION)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        _write_random_index(directory, size)
        disk_gib = sum(path.stat().st_size for path in directory.rglob("*.npy")) / 2**30
        _, peak_gib = run_isolated(_search_batch, directory)
        print(f"Index of {size:,} vectors: {disk_gib:.2f} GiB on disk; peak while searching {peak_gib:.2f} GiB")
        embeddings = read_index(directory).haystack
        flat_index.add(embeddings.vectors)
        for query_count in (1, 1000):
            queries = _generate_unit_vectors(query_count, 0)
            (hits, _), (scores, rows) = compare_times(
                f"Top 10 for {query_count:,} queries",
                partial(embeddings.search, queries, 10),
                {"FAISS IndexFlatIP": partial(flat_index.search, queries, 10)},
                options.rounds * (3 if query_count == 1 else 1),
            )
            np.testing.assert_allclose(hits.scores, scores.ravel(), atol=1e-6)
            assert np.mean(hits.documents == rows.ravel()) > 0.999  # rounding orders near ties differently in FAISS
