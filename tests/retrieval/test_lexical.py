import tracemalloc
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedfit.retrieval.base import Documents
from embedfit.retrieval.lexical import Bm25Retriever, CharNgramRetriever


def test_repeated_query_term_scales_scores_without_copying_postings():
    texts = [f"the kettle number{number}" for number in range(2000)]
    retriever = Bm25Retriever(Documents(texts, texts))
    kettle, number = retriever.compute_scores(["kettle", "number7"])
    tracemalloc.start()
    [scores] = retriever.compute_scores(["kettle " * 5000 + "number7"])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scores == pytest.approx(5000 * kettle + number)
    assert peak_bytes < 5_000_000  # a copy for each repeat takes 80 MB


def test_bm25_stems_english_and_tokenizes_japanese():
    retriever = Bm25Retriever(Documents(["a", "b", "c"], ["the running dogs", "東京タワーの高さ", "大阪城の歴史"]))
    hits = retriever.search(["a dog runs", "大阪の城", "the", ""], 10).hits
    assert list(zip(hits.queries, hits.documents, strict=True)) == [(0, 0), (1, 2)]


def test_bm25_returns_no_hits_for_corpus_of_stop_words():
    assert len(Bm25Retriever(Documents(["a"], ["the"])).search(["the"], 10).hits.scores) == 0


@pytest.mark.parametrize("retriever_class", [Bm25Retriever, CharNgramRetriever])
@pytest.mark.parametrize(
    ("texts", "query"),
    [
        (["le café est déjà fermé", "le thé à la crème"], "café fermé"),
        (["ガイドブックの値段", "大阪城の歴史"], "ガイドブック"),
        (["비밀번호를 변경하는 방법", "배송이 늦어지는 이유"], "비밀번호 변경"),
    ],
    ids=["french", "japanese", "korean"],
)
def test_nfd_and_nfc_texts_get_equal_scores(retriever_class, texts, query):
    def compute_scores(document_form, query_form):
        documents = Documents(["a", "b"], [unicodedata.normalize(document_form, text) for text in texts])
        return retriever_class(documents).compute_scores([unicodedata.normalize(query_form, query)])[0]

    expected_scores = compute_scores("NFC", "NFC")
    assert expected_scores[0] > expected_scores[1]
    for forms in [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")]:
        assert np.array_equal(compute_scores(*forms), expected_scores)


@given(st.lists(st.text("abc ", max_size=12), min_size=1, max_size=6), st.text("abcd ", max_size=8))
def test_character_ngram_scores_equal_scikit_learn_tf_idf(texts, query):
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [*texts, "abc"]
    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
    expected_scores = (vectorizer.fit_transform(texts) @ vectorizer.transform([query]).T).toarray().T
    scores = CharNgramRetriever(Documents(list(map(str, range(len(texts)))), texts)).compute_scores([query])
    assert scores == pytest.approx(expected_scores, abs=1e-6)


def test_character_ngrams_ignore_punctuation_inside_words():
    retriever = CharNgramRetriever(Documents(["a", "b"], ["KX-TG9.3", "KX TG 93"]))
    assert retriever.compute_scores(["kxtg93"])[0, 0] == pytest.approx(1)
