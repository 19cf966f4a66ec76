import numpy as np
import pytest

from embedfit.retrieval.base import Documents, SparseRetriever
from embedfit.retrieval.fusion import FusedRetriever
from embedfit.retrieval.lexical import Bm25Retriever


class ReversedRetriever(SparseRetriever):
    """A stub for a model that ranks the documents in reverse order."""

    def __init__(self, documents):
        self.documents = documents

    @classmethod
    def from_context(cls, context):
        return cls(context.documents)

    def compute_scores(self, queries):
        return np.tile(np.arange(1.0, len(self.documents.ids) + 1), (len(queries), 1))


@pytest.mark.parametrize("match_count", [0, 5, 100, 180])
@pytest.mark.parametrize("top_k", [10, 300])
def test_zero_model_weight_gives_bm25_ranking_before_other_documents(match_count, top_k):
    texts = ["kettle " + "filler " * (number // 3) for number in range(match_count)]
    texts += ["toaster"] * (300 - match_count)
    documents = Documents([f"d{number}" for number in range(300)], texts)
    bm25 = Bm25Retriever(documents)
    expected = bm25.search(["kettle"], top_k).hits.documents.tolist() + list(range(299, match_count - 1, -1))
    hits = FusedRetriever(ReversedRetriever(documents), [bm25], [0, 1]).search(["kettle"], top_k).hits
    assert hits.documents.tolist() == expected[:top_k]
