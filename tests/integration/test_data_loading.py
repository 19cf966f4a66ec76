"""Commands log what they read, reject ambiguous tables, and suggest options that work. The data is model-written."""

import json
import re
import shlex

import numpy as np
import pytest
import tiny
from data_samples import ANSWERS, QUESTIONS

import embedfit
from embedfit.utils.errors import InputError


def build_labeled_rows(column, positive, negative, text_columns=("question", "answer")):
    """Pair each question with its answer, labeled `positive`, and with the next answer, labeled `negative`."""
    return [
        {text_columns[0]: question, text_columns[1]: ANSWERS[(n + shift) % 4], column: label}
        for n, question in enumerate(QUESTIONS)
        for shift, label in ((0, positive), (1, negative))
    ]


def parse_suggested_options(error):
    """Return the options that an error message suggests, in order."""
    return [shlex.split(line) for line in re.findall(r"(?:pass|in) (--(?:columns|labels) .*)", error)]


@pytest.fixture
def evaluate_bm25(cli, tmp_path):
    """A function that runs `evaluate`, and returns the number of relevant pairs and BM25's nDCG@10."""

    def run(*arguments):
        status, _, error = cli("evaluate", *arguments, "--model", "bm25", "--out", tmp_path / "run")
        assert status == 0, error
        lines = (tmp_path / "run/qrels.tsv").read_text().splitlines()
        relevant_lines = [line for line in lines if line[-1].isdigit() and float(line.split()[-1]) > 0]
        results = json.loads((tmp_path / "run/results.json").read_text())
        return len(relevant_lines), results["systems"][0]["measures"]["nDCG@10"]

    return run


def test_input_summary_is_logged_and_stored(cli, bert, tmp_path):
    rows = [row | {"agent": f"desk {n}"} for n, row in enumerate(tiny.task_rows(8, 6))]
    rows[0]["query"] = "Wo ist das Café mit der grünen Tür?"
    data = tiny.write_csv(tmp_path / "tickets.csv", rows)
    data.write_bytes(data.read_text("utf-8").encode("cp1252"))
    status, _, log = cli("fit", data, "--model", bert, "--epochs", 1, "--out", tmp_path / "run")
    assert status == 0
    assert log.splitlines()[0].startswith("Read tickets.csv (48 entries, ")
    for phrase in ("1252", "query = query; document = document", "not read: agent", "grünen Tür", "Task: search"):
        assert phrase in log[:600]
    audit = json.loads((tmp_path / "run/audit.json").read_text("utf-8"))
    assert (audit["task"], audit["read"][0]["unread"]) == ("search", ["agent"])
    assert "not read: agent" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("column", "positive", "negative"),
    [("similar", 1, 0), ("geprüft", "yes", "no"), ("verdict", "Exact", "Wrong"), ("stars", 5, 1), ("label", 5, 1)],
)
def test_ambiguous_labels_need_the_suggested_options(cli, evaluate_bm25, tmp_path, column, positive, negative):
    arguments = [tiny.write_csv(tmp_path / "pairs.csv", build_labeled_rows(column, positive, negative))]
    for _ in range(2):
        status, _, error = cli("evaluate", *arguments, "--model", "bm25")
        if status:
            assert repr(column) in error
            option, value = parse_suggested_options(error)[0]
            arguments += [option, value.replace(f"{positive}=?", f"{positive}=1").replace("?", "0")]
    assert len(arguments) > 1
    assert evaluate_bm25(*arguments) == (4, 1)


def test_label_candidate_can_be_ignored(cli, evaluate_bm25, tmp_path):
    data = tiny.write_csv(tmp_path / "pairs.csv", build_labeled_rows("channel", "mail", "phone"))
    _, _, error = cli("evaluate", data, "--model", "bm25")
    assert evaluate_bm25(data, *parse_suggested_options(error)[1])[0] == 8


def test_inference_classes_require_labels_option(cli, evaluate_bm25, tmp_path):
    data = tiny.write_csv(tmp_path / "nli.csv", build_labeled_rows("label", 0, 2, ("premise", "hypothesis")))
    status, _, error = cli("evaluate", data, "--model", "bm25")
    assert status
    assert parse_suggested_options(error) == [["--labels", "0=?,2=?"]]
    assert evaluate_bm25(data, "--labels", "0=1,2=0") == (4, 1)


def test_margin_beside_a_negative_is_not_a_grade(cli, evaluate_bm25, tmp_path):
    rows = [
        {"query": QUESTIONS[n], "positive": ANSWERS[n], "negative": ANSWERS[n - 1], "label": n - 1.5} for n in range(4)
    ]
    data = tiny.write_csv(tmp_path / "margins.csv", rows)
    _, _, error = cli("evaluate", data, "--model", "bm25")
    assert "margins" in error
    assert evaluate_bm25(data, *parse_suggested_options(error)[0]) == (4, 1)


def test_unrated_rows_are_listed_and_not_scored(cli, evaluate_bm25, tmp_path):
    data = tiny.write_csv(tmp_path / "pairs.csv", build_labeled_rows("label", 1, ""))
    assert evaluate_bm25(data) == (4, 1)
    unrated = [finding for finding in embedfit.audit(data).splits["train"].removals if finding.kind == "unrated"]
    assert len(unrated) == 4


def test_extra_text_column_is_rejected_until_joined(cli, evaluate_bm25, tmp_path):
    questions = tiny.write_csv(
        tmp_path / "questions.csv",
        [{"query": question, "document_id": f"a{n}"} for n, question in enumerate(QUESTIONS)],
    )
    rows = [{"id": f"a{n}", "text": f"Please read part {n} first", "fix": fix} for n, fix in enumerate(ANSWERS)]
    corpus = tiny.write_csv(tmp_path / "faq.csv", rows)
    _, _, error = cli("evaluate", questions, "--corpus", corpus, "--model", "bm25")
    assert parse_suggested_options(error)[0] == ["--columns", "text=text+fix"]
    assert evaluate_bm25(questions, "--corpus", corpus, *parse_suggested_options(error)[0]) == (4, 1)


def test_id_table_requires_queries_and_corpus(cli, evaluate_bm25, tmp_path):
    mapping = tiny.write_csv(tmp_path / "map.csv", [{"theirs": 900 + n, "ours": 100 + n} for n in range(4)])
    left = tiny.write_csv(tmp_path / "left.csv", [{"id": 100 + n, "name": text} for n, text in enumerate(QUESTIONS)])
    right = tiny.write_csv(tmp_path / "right.csv", [{"id": 900 + n, "name": text} for n, text in enumerate(ANSWERS)])
    for options in ([], ["--columns", "query=ours,document=theirs"]):
        status, _, error = cli("evaluate", mapping, "--model", "bm25", *options)
        assert status
        assert "--queries QUERIES --corpus DOCUMENTS" in error
    assert evaluate_bm25(mapping, "--queries", left, "--corpus", right) == (4, 1)


def test_row_numbers_are_ids_only_on_request(cli, evaluate_bm25, tmp_path):
    questions = tiny.write_csv(
        tmp_path / "questions.csv", [{"query": question, "doc_id": n + 1} for n, question in enumerate(QUESTIONS)]
    )
    corpus = tiny.write_csv(tmp_path / "corpus.csv", [{"text": text} for text in ANSWERS])
    status, _, error = cli("evaluate", questions, "--corpus", corpus, "--model", "bm25")
    assert status
    assert evaluate_bm25(questions, "--corpus", corpus, *parse_suggested_options(error)[0]) == (4, 1)


def test_match_keeps_ids_and_metadata_and_scores_labeled_pairs(bert, tmp_path):
    texts = [tiny.text(6, n) for n in range(4)]
    left = [{"article_no": 40 - n, "name": text, "price": n} for n, text in enumerate(texts)]
    right = [{"ref": f"X-{n}", "name": text} for n, text in enumerate(texts)]
    labeled_pairs = [{"a": 40 - n, "b": f"X-{partner}"} for n, partner in enumerate([0, 1, 2, 0])]
    result = embedfit.match(left, right, model=bert, pairs=labeled_pairs, out=tmp_path / "out.csv")
    assert [(item.left_id, item.right_id) for item in result.matches] == [(str(40 - n), f"X-{n}") for n in range(4)]
    assert result.matches[2].left_metadata == {"price": "2"}
    assert (result.precision, result.recall) == (0.75, 0.75)
    assert "left_price" in (tmp_path / "out.csv").read_text()


def test_pasted_document_is_linked_with_its_numbers(tmp_path):
    corpus = {"adults": "Take 15 mg a day", "children": "Take 1.5 mg a day", "pets": "Never give it to cats"}
    pairs = [{"query": "dose for a child", "answer": "take 1.5 mg a day."}]
    embedfit.audit(pairs, corpus=corpus, out=tmp_path / "clean")
    assert json.loads((tmp_path / "clean/train.jsonl").read_text())["document_id"] == "children"


@pytest.mark.parametrize(("content", "row_count"), [("bala\nlomi\nkasu\n", 3), ("text\nbala\n\nkasu\n", 3)])
def test_encode_writes_one_vector_per_row(cli, bert, tmp_path, content, row_count):
    (tmp_path / "items.csv").write_text(content)
    assert cli("encode", tmp_path / "items.csv", "--model", bert, "--out", tmp_path / "v.npy")[0] == 0
    vectors = np.load(tmp_path / "v.npy")
    assert len(vectors) == row_count
    assert vectors[-1] == pytest.approx(embedfit.Encoder(bert).encode(["kasu"], role="document")[0], abs=1e-5)


def test_encoding_option_overrides_detection(tmp_path):
    (tmp_path / "pairs.csv").write_bytes("question,answer\nGdzie jest Łódź,W środku Polski\n".encode("cp1250"))
    assert embedfit.audit(tmp_path / "pairs.csv", encoding="cp1250").read[0].example["query"] == "Gdzie jest Łódź"


def test_id_table_with_float_ids(evaluate_bm25, tmp_path):
    """pandas saves the ids of a column with missing values as floats."""
    (tmp_path / "map.csv").write_text("ours,theirs\n100.0,900.0\n101.0,\n,902.0\n103.0,903.0\n")
    left = tiny.write_csv(tmp_path / "left.csv", [{"id": 100 + n, "name": text} for n, text in enumerate(QUESTIONS)])
    right = tiny.write_csv(tmp_path / "right.csv", [{"id": 900 + n, "name": text} for n, text in enumerate(ANSWERS)])
    assert evaluate_bm25(tmp_path / "map.csv", "--queries", left, "--corpus", right) == (2, 1)
    with pytest.raises(InputError, match="no column holds ids of the query table, which look like 100"):
        embedfit.audit([{"ours": "A-1", "theirs": 900}], queries=left, corpus=right)


@pytest.mark.parametrize("last_line", ["Total\t\t4", "q2\td2\tabout 1"])
def test_malformed_qrels_line_is_rejected(tmp_path, last_line):
    (tmp_path / "qrels.tsv").write_text(f"q1\td1\t1\n{last_line}\n")
    with pytest.raises(InputError, match="line 2: expected a query id"):
        embedfit.score(tmp_path / "qrels.tsv", {"q1": {"d1": 1.0}})


@pytest.mark.parametrize(
    ("rows", "suggestion"),
    [
        (build_labeled_rows("category", "relevant", "irrelevant"), "label=category"),
        (build_labeled_rows("correct", "x", ""), "label=correct"),
        (
            [{"query": question, "document": f"{question.split()[0]}-help"} for question in QUESTIONS],
            "document_id=document",
        ),
        (
            [{"text": f"{question} {n}", "queue": question.split()[0]} for question in QUESTIONS for n in range(3)],
            "class=queue",
        ),
        ([{"query": QUESTIONS[0], "answers": ["yes"], "passages": {"text": ANSWERS}}], "'passages' holds passages"),
    ],
)
def test_ambiguous_pair_table_is_rejected(rows, suggestion):
    with pytest.raises(InputError, match=suggestion):
        embedfit.audit(rows)


@pytest.mark.parametrize(
    ("rows", "suggestion"),
    [
        ([{"name": text, "ean": 4006381333930 + 7 * n} for n, text in enumerate(QUESTIONS)], "id=ean"),
        ([{"handle": text.split()[0], "name": text} for text in QUESTIONS], "id=handle"),
        (
            [{"Ware": text, "description": ANSWERS[n] * (n % 2)} for n, text in enumerate(QUESTIONS)],
            "query=Ware.description",
        ),
    ],
)
def test_ambiguous_text_table_is_rejected(rows, suggestion):
    with pytest.raises(InputError, match=suggestion):
        embedfit.match(rows, rows)


def test_hit_has_the_matching_passage_embedded_with_its_title(bert, tmp_path):
    sections = [f"## {tiny.text(1, n)}\n\n{tiny.text(18, 10 + n)}." for n in range(5)]
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/manual.md").write_text("\n\n".join(["# bala", *sections]))
    embedfit.index(tmp_path / "docs", tmp_path / "index", model=bert)
    [hit] = embedfit.search(tmp_path / "index", f"bala {sections[3]}")
    assert (hit.id, hit.passage.strip()) == ("manual.md", sections[3])
    [untitled_hit] = embedfit.search(tmp_path / "index", sections[3])
    assert hit.score > untitled_hit.score


def test_hits_have_metadata(bert, tmp_path):
    rows = [{"id": f"p{n}", "text": tiny.text(6, n), "url": f"/help/{n}", "tags": ["a", "b"]} for n in range(3)]
    embedfit.index(rows, tmp_path / "index", model=bert)
    rows[1]["url"] = "/moved"
    embedfit.index(rows[1:2], tmp_path / "index", add=True)
    hits = embedfit.search(tmp_path / "index", rows[1]["text"])
    assert {hit.id: hit.metadata for hit in hits} == {
        row["id"]: {"url": row["url"], "tags": '["a", "b"]'} for row in rows
    }
