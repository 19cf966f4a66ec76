import numpy as np
import pytest
import tiny

import embedfit
from embedfit.retrieval.base import Documents
from embedfit.retrieval.dense import encode_corpus
from embedfit.retrieval.pipeline import SearchPipeline
from embedfit.retrieval.query_knn import QueryKnnRetriever, TrainingQueryIndex, hash_document_text


def test_votes_identify_relevant_documents_by_normalized_text(bert):
    encoder = embedfit.Encoder(bert)
    queries = [tiny.text(4, seed) for seed in range(4)]
    embeddings = encoder.encode(queries, role="query")
    pairs = [(row, hash_document_text(text)) for row, text in enumerate(["Relevant", "relevant", "deleted"])]
    documents = Documents(["other", "renamed"], ["never judged", "relevant"])
    training_queries = TrainingQueryIndex(embeddings[:3], np.array(pairs))
    pipeline = SearchPipeline(encode_corpus(encoder, documents), training_queries=training_queries)
    scores = pipeline.context.get_signal(QueryKnnRetriever).compute_scores(pipeline.prepare_queries(queries[3:]))
    votes = np.exp((embeddings[:2] @ embeddings[3] - 1) / 0.08).sum()
    assert scores.tolist() == [[0, pytest.approx(np.log(1 + 100 * votes), abs=1e-4)]]
