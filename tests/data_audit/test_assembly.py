"""The corpus of each split."""


def test_corpus_contains_only_documents_of_its_split_and_earlier_splits(audit_data):
    datasets = audit_data({"train": [("q", "a")], "validation": [("r", "b")], "test": [("s", "c")]}).splits
    assert [sorted(dataset.corpus.values()) for dataset in datasets.values()] == [["a"], ["a", "b"], ["a", "b", "c"]]


def test_training_corpus_excludes_document_equal_to_test_query(audit_data):
    datasets = audit_data({"train": [("q", "a")], "test": [("s", "c")]}, corpus=["a", "c", "S"]).splits
    assert sorted(datasets["train"].corpus.values()) == ["a", "c"]


def test_generated_id_differs_from_id_of_merged_duplicate(audit_data):
    rows = [{"query": "q", "positive": "same", "negative": "a new negative"}]
    dataset = audit_data({"train": rows}, corpus={"d1": "same", "d2": "SAME"}).splits["train"]
    assert dataset.corpus == {"d1": "same", "d3": "a new negative"}
