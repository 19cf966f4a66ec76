import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import logsumexp

from embedfit.data_audit.dataset import Relation
from embedfit.retrieval import dense
from embedfit.retrieval.base import SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.utils.arrays import normalize_rows


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([20, 200, 10**6]), st.booleans())
def test_blocked_search_equals_brute_force(seed, top_k, block_cells, is_multi_vector):
    rng = np.random.default_rng(seed)
    document_indices = np.repeat(np.arange(60), rng.integers(1, 4, 60) if is_multi_vector else 1)
    distinct_vectors = normalize_rows(rng.normal(size=(rng.choice([2, 25, 200]), 8)).astype(np.float32))
    vectors = distinct_vectors[rng.integers(len(distinct_vectors), size=len(document_indices))]
    queries = normalize_rows(rng.normal(size=(7, 8)).astype(np.float32))
    ids = [str(number) for number in rng.permutation(60)]
    is_excluded = rng.random((7, 60)) < 0.2
    is_relevant = (rng.random((7, 60)) < 0.3) & ~is_excluded
    constraints = SearchConstraints(
        "descending", Relation(sparse.csr_array(is_excluded)), Relation(sparse.csr_array(is_relevant))
    )
    with mock.patch.object(dense, "_MAX_BLOCK_CELLS", block_cells), mock.patch.object(dense, "_QUERY_BATCH_SIZE", 3):
        hits, masses = CorpusEmbeddings.from_chunks(ids, vectors, document_indices).search(queries, top_k, constraints)

    for row, query in enumerate(queries.astype(float)):
        scores = np.array(
            [max(query @ vector for vector in vectors[document_indices == index]) for index in range(60)], np.float32
        )
        order = sorted(np.flatnonzero(~is_excluded[row]), key=lambda index: (scores[index], ids[index]), reverse=True)
        assert hits.documents[hits.queries == row].tolist() == order[:top_k]
        expected_masses = [logsumexp(scores[mask] / 0.05) for mask in (is_relevant[row], ~is_excluded[row])]
        assert masses[row] == pytest.approx(expected_masses, abs=1e-4)


def test_search_does_not_allocate_full_score_matrix():
    rng = np.random.default_rng(0)
    vectors = normalize_rows(rng.standard_normal((100_000, 8), np.float32))
    queries = normalize_rows(rng.standard_normal((1000, 8), np.float32))
    embeddings = CorpusEmbeddings.from_chunks(list(map(str, range(100_000))), vectors, np.arange(100_000))
    tracemalloc.start()
    embeddings.search(queries, 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    score_matrix_bytes = 100_000 * 1000 * 4
    assert peak_bytes < score_matrix_bytes / 5
