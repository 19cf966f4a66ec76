"""Apply the options that the reader's errors suggest, and check the result. The data is model-written."""

import re
import shlex

import pytest
import tiny

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.utils.errors import InputError

QUERIES = ["water bottle", "desk lamp"]
TITLES = ["Steel water bottle with a cap", "Brass desk lamp with a shade"]
CORPUS = [{"id": f"B{n}", "text": title} for n, title in enumerate(TITLES)]
RELEVANT = set(zip(QUERIES, TITLES, strict=True))
JUDGMENTS = [(query, document, int(query == document)) for query in range(2) for document in range(2)]


def read_relevant_pairs(data, options, **tables):
    rows = DataReader(DataArguments(**options)).read(data, **tables)["train"].rows
    return {(row.query, row.document.text) for row in rows if row.grade > 0}


def list_suggestions(data, options, **tables):
    """Return the options in the error that reading raises."""
    with pytest.raises(InputError) as error:
        read_relevant_pairs(data, options, **tables)
    lines = map(shlex.split, re.findall(r"(?:pass|in) --((?:columns|labels) .*)", str(error.value)))
    return [{name: value} for name, value in lines]


def test_click_log_suggestions_name_the_click_column_only():
    log = [
        {"session": session, "query": QUERIES[query], "position": document + 1, "doc_id": f"B{document}", "hit": label}
        for session in range(4)
        for query, document, label in JUDGMENTS
    ]
    suggestions = list_suggestions(log, {}, corpus=CORPUS)
    assert suggestions == [{"columns": "label=hit"}, {"columns": "ignore=session+position+hit"}]
    assert read_relevant_pairs(log, suggestions[0], corpus=CORPUS) == RELEVANT
    assert len(read_relevant_pairs(log, suggestions[1], corpus=CORPUS)) == 4


def test_label_suggestions_have_placeholders_instead_of_grades():
    rows = [{"query": QUERIES[q], "answer": TITLES[d], "label": "IE"[label]} for q, d, label in JUDGMENTS]
    assert list_suggestions(rows, {}) == [{"labels": "E=?,I=?"}]
    with pytest.raises(InputError, match=r"cannot have 'E=\?'"):
        read_relevant_pairs(rows, {"labels": "E=?,I=?"})
    assert list_suggestions(rows, {"labels": "E=1"}) == [{"labels": "E=1,I=?"}]
    assert read_relevant_pairs(rows, {"labels": "E=1,I=0"}) == RELEVANT


def test_numeric_labels_as_grades():
    rows = [{"query": QUERIES[q], "answer": TITLES[d], "rating": 1 + 4 * label} for q, d, label in JUDGMENTS]
    assert list_suggestions(rows, {}) == [{"labels": "1=?,5=?"}, {"labels": "*=value"}]
    for labels, expected in (("*=value", [5, 1, 1, 5]), ("1=0,*=value", [5, 0, 0, 5])):
        assert [row.grade for row in DataReader(DataArguments(labels=labels)).read(rows)["train"].rows] == expected


def test_suggestions_for_two_text_tables_accumulate():
    queries = [{"query_id": n, "typed": query, "lang": "en"} for n, query in enumerate(QUERIES)]
    corpus = [
        {"product_id": 10 + n, "product_name": title, "features": f"{n} wide | oiled oak | wall fixings are included"}
        for n, title in enumerate(TITLES)
    ]
    rows = [{"query_id": query, "product_id": 10 + document, "label": label} for query, document, label in JUDGMENTS]
    options = list_suggestions(rows, {}, queries=queries, corpus=corpus)[0]
    options = list_suggestions(rows, options, queries=queries, corpus=corpus)[0]
    assert options == {"columns": "query=typed,document=product_name"}
    assert read_relevant_pairs(rows, options, queries=queries, corpus=corpus) == RELEVANT


@pytest.mark.parametrize("titles", [TITLES, ["Steel bottle", "Brass lamp"]])
def test_labels_beside_unnamed_documents_are_not_classes(titles):
    rows = [{"query": QUERIES[q], "product_title": titles[d], "label": label} for q, d, label in JUDGMENTS]
    options = list_suggestions(rows, {})[0]
    assert read_relevant_pairs(rows, options) == set(zip(QUERIES, titles, strict=True))


@pytest.mark.parametrize("has_labels", [False, True])
def test_column_of_corpus_ids_is_suggested_as_document_id(has_labels):
    rows = [{"query": QUERIES[q], "asin": f"B{d}", "label": label} for q, d, label in JUDGMENTS]
    if not has_labels:
        rows = [{"query": row["query"], "asin": row["asin"]} for row in rows if row["label"]]
    [options] = list_suggestions(rows, {}, corpus=CORPUS)
    assert read_relevant_pairs(rows, options, corpus=CORPUS) == RELEVANT


def test_corpus_column_with_the_referenced_ids_is_suggested():
    corpus = [{"handle": f"B{n}", "text": TITLES[n]} for n in (0, 0, 1)]
    rows = [{"query": query, "doc_id": f"B{n}"} for n, query in enumerate(QUERIES)]
    [options] = list_suggestions(rows, {}, corpus=corpus)
    assert read_relevant_pairs(rows, options, corpus=corpus) == RELEVANT


def test_shorter_column_is_suggested_as_query():
    rows = [{"Antwort": title, "Frage": query} for query, title in zip(QUERIES, TITLES, strict=True)]
    [options] = list_suggestions(rows, {})
    assert read_relevant_pairs(rows, options) == RELEVANT


def test_ambiguous_columns_are_listed_with_samples_and_no_guess():
    rows = [{"one": QUERIES[n], "two": TITLES[n], "three": f"checked by desk {n}"} for n in range(2)]
    assert list_suggestions(rows, {}) == [{"columns": "query=?,document=?"}]
    with pytest.raises(InputError, match="one: 'water bottle', 'desk lamp'"):
        read_relevant_pairs(rows, {})


def test_alternating_labels_are_seen_in_a_large_table():
    rows = [{"query": f"query {n // 2}", "answer": f"answer number {n}", "ok": n % 2} for n in range(2400)]
    assert list_suggestions(rows, {})[0] == {"columns": "label=ok"}


def test_suggestions_for_the_queries_file_of_a_directory(tmp_path):
    tiny.write_csv(tmp_path / "corpus.csv", CORPUS)
    tiny.write_csv(
        tmp_path / "queries.csv", [{"id": n, "typed": query, "lang": "en"} for n, query in enumerate(QUERIES)]
    )
    (tmp_path / "qrels.txt").write_text("0 0 B0 1\n1 0 B1 1\n")
    assert read_relevant_pairs(tmp_path, list_suggestions(tmp_path, {})[0]) == RELEVANT
