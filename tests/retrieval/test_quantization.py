import numpy as np
import pytest
from scipy import sparse

from embedfit.data_audit.dataset import Relation
from embedfit.retrieval.base import SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings
from embedfit.retrieval.quantization import quantize_embeddings
from embedfit.utils.arrays import normalize_rows


@pytest.mark.parametrize("excluded_fraction", [0, 0.5, 1])
def test_binary_ranking_is_prefix_of_every_longer_ranking(excluded_fraction):
    rng = np.random.default_rng(0)
    vectors = normalize_rows(rng.standard_normal((3004, 32), np.float32))
    embeddings = quantize_embeddings(
        CorpusEmbeddings.from_chunks(list(map(str, range(3000))), vectors[4:], np.arange(3000)), "binary"
    )
    is_excluded = rng.random((4, 3000)) < excluded_fraction
    constraints = SearchConstraints(exclusions=Relation(sparse.csr_array(is_excluded)))
    all_hits = embeddings.search(vectors[:4], 5000, constraints).hits
    assert len(all_hits.documents) == (~is_excluded).sum()
    assert not is_excluded[all_hits.queries, all_hits.documents].any()
    for top_k in (30, 200, 500, 1200):
        hits = embeddings.search(vectors[:4], top_k, constraints).hits
        expected = all_hits[all_hits.compute_ranks() < top_k]
        assert hits.documents.tolist() == expected.documents.tolist()
        assert hits.scores.tolist() == expected.scores.tolist()
