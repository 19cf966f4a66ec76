"""Projected, int8 and binary embeddings score the same in `evaluate --sizes` as in an index or an export."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import embedfit
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.retrieval.quantization import fit_projection, quantize_embeddings, to_int8
from embedfit.utils.arrays import normalize_rows
from embedfit.utils.errors import InputError


def generate_unit_vectors(row_count, dimensions, seed):
    vectors = np.random.default_rng(seed).standard_normal((row_count, dimensions), np.float32)
    return normalize_rows(vectors + np.float32(0.3))


def quantize_vectors(vectors, storage):
    document_indices = np.arange(len(vectors))
    embeddings = CorpusEmbeddings.from_chunks(list(map(str, range(len(vectors)))), vectors, document_indices)
    return quantize_embeddings(embeddings, storage)


@pytest.fixture(scope="module")
def sizes_run(bert, tmp_path_factory):
    """A run of `evaluate --sizes`, with its data and results."""
    directory = tmp_path_factory.mktemp("sizes")
    corpus = {f"d{index}": tiny.text(12, index) for index in range(400)}
    queries = {f"q{index}": " ".join(corpus[f"d{index}"].split()[:8]) for index in range(40)}
    qrels = [(f"q{index}", f"d{index}", 1) for index in range(40)]
    data = tiny.write_beir(directory / "data", corpus, queries, test=qrels)
    results = embedfit.evaluate(data, bert, sizes=True, out=directory / "run")
    return SimpleNamespace(path=directory / "run", data=data, queries=queries, results=results)


@given(st.integers(1, 40), st.integers(2, 100), st.integers(0, 9))
def test_int8_quantization_is_accurate_and_idempotent(row_count, dimensions, seed):
    vectors = generate_unit_vectors(row_count, dimensions, seed)
    dequantized = quantize_vectors(vectors, "int8").vectors[:]
    assert (dequantized * vectors).sum(1) == pytest.approx(1, abs=2e-4)
    assert np.array_equal(to_int8(dequantized), to_int8(vectors))


def test_binary_search_rescores_the_hamming_neighbors_of_faiss():
    import faiss

    embeddings = quantize_vectors(generate_unit_vectors(40_000, 128, 0), "binary")
    queries = generate_unit_vectors(5, 128, 1)
    dequantized = embeddings.vectors[:]
    center = embeddings.center
    assert center == pytest.approx(dequantized.mean(0), abs=1e-4)
    faiss_index = faiss.IndexBinaryFlat(128)
    faiss_index.add(np.packbits(dequantized > center, axis=1))
    distances, neighbors = faiss_index.search(np.packbits(queries > center, axis=1), 2000)
    hits = embeddings.search(queries, 10).hits
    for index, query in enumerate(queries):
        candidates = neighbors[index][distances[index] <= distances[index, 199]]
        expected = candidates[np.argsort(-(dequantized[candidates] @ query))[:10]]
        assert hits.documents[hits.queries == index].tolist() == expected.tolist()


def test_projection_matches_scikit_learn_truncated_svd():
    from sklearn.decomposition import TruncatedSVD

    vectors = generate_unit_vectors(300, 20, 0)
    expected = TruncatedSVD(5, algorithm="arpack").fit(vectors).components_
    assert abs((fit_projection(vectors, 5) * expected).sum(1)) == pytest.approx(1, abs=1e-3)


def test_results_list_each_size_with_an_interval_and_verify(sizes_run, bert):
    results = sizes_run.results
    expected = {"float32": 128, "16 dimensions": 64, "10 dimensions": 40, "5 dimensions": 20, "int8": 36, "binary": 8}
    assert {size.vectors: size.bytes_a_vector for size in results.sizes} == expected
    assert results[results.sizes[3].system].measures["nDCG@10"] < results.systems[0].measures["nDCG@10"]
    printed_interval_count = str(results).count(" to 0.") + str(results).count(" to 1.")
    assert printed_interval_count == len(expected)
    assert embedfit.verify(sizes_run.path, rerun=True, model=bert).ok


@pytest.mark.parametrize("storage", ["int8", "binary"])
def test_quantized_index_returns_the_evaluated_ranking(sizes_run, bert, tmp_path, storage):
    embedfit.index(sizes_run.data, tmp_path, model=bert, vectors=storage)
    assert embedfit.index(sizes_run.data, tmp_path).encoded == 0
    [vectors_path] = tmp_path.glob("data-*/vectors.npy")
    assert np.load(vectors_path).dtype == np.int8
    [ranking_path] = (sizes_run.path / "rankings").glob(f"*{storage}.trec")
    expected = [
        (query_id, document_id)
        for query_id, _, document_id, *_ in map(str.split, ranking_path.read_text().splitlines())
    ]
    ranking = embedfit.Index(tmp_path).rank(sizes_run.queries)
    assert [(query_id, document_id) for query_id, document_id, _, _ in ranking] == expected
    assert embedfit.index(sizes_run.data, tmp_path, vectors="float32").encoded == 400


@pytest.mark.parametrize("export_format", ["sentence-transformers", "onnx"])
def test_projected_export_gets_the_evaluated_score(sizes_run, bert, tmp_path, export_format):
    summary = embedfit.export(bert, tmp_path, format=export_format, dimensions=16, validation=sizes_run.data)
    expected = sizes_run.results[sizes_run.results.sizes[1].system].measures
    assert summary.validation.systems[1].measures == pytest.approx(expected, abs=1e-3)
    if export_format != "onnx":
        texts = list(sizes_run.queries.values())
        assert tiny.stock_vectors(tmp_path, texts) == pytest.approx(embedfit.encode(texts, tmp_path), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dimensions": 8}, "`corpus`"),
        ({"dimensions": 32, "corpus": ["bala"]}, "from 1 to 31"),
        ({"dimensions": 8, "corpus": ["bala", "demo"]}, "too few"),
    ],
    ids=["no corpus", "too many dimensions", "too few documents"],
)
def test_export_rejects_a_projection_that_cannot_be_fitted(bert, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        embedfit.export(bert, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
