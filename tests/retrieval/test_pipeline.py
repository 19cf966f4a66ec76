"""A new signal is one class, and one entry in `SIGNALS`."""

import numpy as np
import pytest
import tiny

import embedfit
from embedfit.retrieval.base import Documents, Rescorer, SparseRetriever
from embedfit.retrieval.dense import encode_corpus
from embedfit.retrieval.pipeline import SIGNALS, PipelineConfig, SearchPipeline

TEXTS = [tiny.text(word_count, word_count) for word_count in (3, 9, 6)]


class LengthRetriever(SparseRetriever):
    """Scores a document by its length, for any query."""

    name = "length"

    def __init__(self, documents):
        self.documents = documents

    @classmethod
    def from_context(cls, context):
        return cls(context.documents)

    def compute_scores(self, queries):
        return np.tile([float(len(text)) for text in self.documents.texts], (len(queries), 1))


class LastDocumentRescorer(Rescorer):
    """Gives the score 1 to the last document of the corpus."""

    name = "last"
    top_k = 3

    @classmethod
    def from_context(cls, context):
        return cls()

    def rescore(self, queries, hits, constraints):
        return (hits.documents == len(TEXTS) - 1).astype(float)


@pytest.mark.parametrize(
    ("signal_class", "expected_id"), [(LengthRetriever, "longest"), (LastDocumentRescorer, "last")]
)
def test_pipeline_uses_registered_signal(bert, monkeypatch, signal_class, expected_id):
    monkeypatch.setitem(SIGNALS, signal_class.name, signal_class)
    documents = Documents(["equal to query", "longest", "last"], TEXTS)
    dense = encode_corpus(embedfit.Encoder(bert), documents)

    def find_top_id(weights):
        hits = SearchPipeline(dense, PipelineConfig(weights=weights)).search(TEXTS[:1], 1).hits
        return documents.ids[hits.documents[0]]

    assert find_top_id({"model": 1}) == "equal to query"
    assert find_top_id({"model": 0.1, signal_class.name: 0.9}) == expected_id
