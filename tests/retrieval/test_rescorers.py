import tracemalloc
from random import Random

import numpy as np
import pytest
import tiny
from scipy import sparse

import embedfit
from embedfit.data_audit.dataset import Relation
from embedfit.retrieval.base import Documents, SearchConstraints
from embedfit.retrieval.dense import CorpusEmbeddings, encode_corpus
from embedfit.retrieval.lexical import CharNgramRetriever
from embedfit.retrieval.pipeline import PipelineConfig, SearchPipeline
from embedfit.retrieval.rescorers import Classifier
from embedfit.utils.arrays import normalize_rows


def make_classifier(example_count, class_count):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 7)) for _ in range(class_count + example_count)]
    texts = [f"{words[index % class_count]} {words[class_count + index]}" for index in range(example_count)]
    documents = Documents(texts, texts, [str(index % class_count) for index in range(example_count)])
    embeddings = normalize_rows(rng.standard_normal((example_count, 4), np.float32))
    return Classifier(
        CharNgramRetriever(documents), CorpusEmbeddings.from_chunks(texts, embeddings, np.arange(example_count))
    )


def predict_examples(classifier):
    return classifier.weights.predict_probabilities(
        classifier.embeddings.vectors, classifier.ngram_retriever.vectorize_documents()
    )


def test_sparse_weights_are_stationary_point_of_regularized_loss(monkeypatch):
    monkeypatch.setattr("embedfit.retrieval.rescorers._MAX_DENSE_WEIGHTS", 0)
    monkeypatch.setattr("embedfit.retrieval.logistic_regression._MAX_BLOCK_CELLS", 250)
    classifier = make_classifier(60, 10)
    ngrams = classifier.ngram_retriever.vectorize_documents().toarray()
    targets = np.eye(10)[classifier.labels]
    residuals = predict_examples(classifier) - targets
    support = ngrams.T @ targets > 0
    embedding, ngram = classifier.weights
    assert np.array_equal(ngram.toarray() != 0, support)
    assert embedding / 30 == pytest.approx(-classifier.embeddings.vectors.T @ residuals, abs=1e-3)
    assert ngram.toarray() / 30 == pytest.approx(-(ngrams.T @ residuals) * support, abs=1e-3)


def test_many_classes_are_fitted_in_bounded_memory():
    classifier = make_classifier(600, 300)
    tracemalloc.start()
    probabilities = predict_examples(classifier)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(probabilities.argmax(axis=1), classifier.labels)
    assert peak_bytes < 80_000_000  # dense weights take over 500 MB


@pytest.mark.parametrize("use_sparse", [False, True])
def test_stored_weights_are_restored_without_fitting(monkeypatch, use_sparse):
    if use_sparse:
        monkeypatch.setattr("embedfit.retrieval.rescorers._MAX_DENSE_WEIGHTS", 0)
    classifier = make_classifier(20, 4)
    arrays = classifier.to_arrays()
    monkeypatch.delattr(Classifier, "fit")
    restored = Classifier(classifier.ngram_retriever, classifier.embeddings, arrays)
    assert sparse.issparse(restored.weights.ngram) == use_sparse
    assert np.array_equal(predict_examples(restored), predict_examples(classifier))
    if not use_sparse:  # the layout of release 0.2.0
        assert arrays["classifier"].shape == (4 + restored.weights.ngram.shape[0], 4)


def test_dense_weights_equal_scikit_learn_logistic_regression(bert):
    from sklearn.linear_model import LogisticRegression

    rng = Random(0)
    labels = np.repeat(np.arange(6), 20)
    texts = [" ".join([tiny.WORDS[label]] * 2 + rng.sample(tiny.WORDS[100:], 4)) for label in labels]
    documents = Documents(texts, texts, list(map(str, labels)))
    embeddings = encode_corpus(embedfit.Encoder(bert), documents).embeddings
    classifier = Classifier(CharNgramRetriever(documents), embeddings)
    features = sparse.hstack([embeddings.vectors, classifier.ngram_retriever.vectorize_documents()], "csr")
    reference = LogisticRegression(alpha=1 / 30, fit_intercept=False, tol=1e-8).fit(features, labels)
    assert predict_examples(classifier) == pytest.approx(reference.predict_proba(features), abs=2e-3)


def test_excluded_example_is_classified_without_its_label(bert):
    rng = Random(0)
    texts = [tiny.text(6, seed) for seed in range(100)]
    documents = Documents(texts, texts, [rng.choice("ab") for _ in texts])
    config = PipelineConfig(weights={"model": 0.01, "classifier": 0.99})
    pipeline = SearchPipeline(encode_corpus(embedfit.Encoder(bert), documents, texts), config)

    def compute_accuracy(constraints):
        top_documents = pipeline.search(texts, 1, constraints).hits.documents
        return np.mean(np.array(documents.classes)[top_documents] == documents.classes)

    self_exclusions = Relation(sparse.eye_array(100, dtype=bool, format="csr"))
    assert compute_accuracy(SearchConstraints()) == 1
    assert compute_accuracy(SearchConstraints(exclusions=self_exclusions)) < 0.7
