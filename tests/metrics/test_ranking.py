"""Reading run files and qrels files."""

import pytest

import embedfit
from embedfit.metrics.ranking import read_qrels
from embedfit.utils.errors import InputError


def parse_qrels(directory, text):
    path = directory / "qrels"
    path.write_text(text)
    return [(query_id, document_id, grade) for query_id, document_id, grade, _ in read_qrels(path)]


@pytest.mark.parametrize("line", ["q Q0 b 2 nan x", "q Q0 a 2 0.1 x", "q Q0 b", "q Q0 b 2 1e99 x", "q Q0 b 2 0,5 x"])
def test_invalid_run_error_names_the_line(cli, tmp_path, line):
    (tmp_path / "qrels").write_text("q 0 a 1\n")
    (tmp_path / "run").write_text(f"q Q0 a 1 0.9 x\n\n{line}\n")
    status, stdout, stderr = cli("score", tmp_path / "qrels", tmp_path / "run")
    assert (status, stdout) == (2, "")
    assert "line 3" in stderr


def test_run_may_interleave_queries_but_not_repeat_a_document(tmp_path):
    run = tmp_path / "run"
    lines = ["q Q0 a 1 1 x", "r Q0 a 1 1 x", "# a comment", "q Q0 b#1 2 2 x"]
    run.write_text("\n".join(lines))
    results = embedfit.score({"q": {"a": 1}, "r": {"a": 1}}, run, measure="RR")
    assert results["run"].per_query == {"q": {"RR": 0.5}, "r": {"RR": 1}}
    run.write_text("\n".join([*lines, "r Q0 c 2 0 x", "q Q0 a 3 0 x"]))
    with pytest.raises(InputError, match="line 6: document a is listed twice"):
        embedfit.score({"q": {"a": 1}}, run)


@pytest.mark.parametrize(
    "qrels",
    [
        "q 0 a 1\nq 0 b 0\n",
        "query-id\tcorpus-id\tscore\r\nq\ta\t1\r\n",
        "My judgments\nQuery;Doc;Grade\n\nq;a;1,0\n;;\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_delimiters_and_encodings(tmp_path, qrels, encoding):
    (tmp_path / "qrels").write_bytes(qrels.encode(encoding))
    (tmp_path / "run").write_bytes("q Q0 b 1 2 x\r\nq\tQ0\ta 2  1 x\r\n".encode(encoding))
    assert embedfit.score(tmp_path / "qrels", tmp_path / "run", measure="RR").systems[0].measures == {"RR": 0.5}


@pytest.mark.parametrize(
    "text",
    [
        "query_id doc_id score rank\nq1 d1 2 7\n",
        "query_id\tdoc_id\trank\tscore\nq1\td1\t7\t2\n",
        "Query ID,Doc ID,Score,Rank\nq1,d1,2,7\n",
        "docno qid relevance\nd1 q1 2\n",
        "My judgments\nlabel;query;document;date;comment\n2;q1;d1;May;ok\n",
    ],
)
def test_qrels_columns_are_read_by_header_name(tmp_path, text):
    assert parse_qrels(tmp_path, text) == [("q1", "d1", 2)]


@pytest.mark.parametrize(
    "text",
    [
        "topic iteration item relevance\nq1 0 d1 2\n",
        "Thema;Dokument;Relevanz\nq1;d1;2\n",
        "query-id\tcorpus-id\tscore\nq1 0 d1 2\n",
        "Query ID Doc ID Score\nq1 d1 2\n",
        "Relevance of the results for each query\nq1 d1 2\n",
    ],
)
def test_qrels_columns_are_read_by_position_if_the_header_names_no_other_order(tmp_path, text):
    assert parse_qrels(tmp_path, text) == [("q1", "d1", 2)]


@pytest.mark.parametrize(
    ("header", "unresolved_role"),
    [("query_id item score rank", "document"), ("qid item rank score", "document"), ("qid docid label score", "grade")],
)
def test_qrels_header_with_unresolvable_order_is_rejected(tmp_path, header, unresolved_role):
    with pytest.raises(InputError, match=f"line 1: the header '{header}' .* exactly one {unresolved_role} column"):
        parse_qrels(tmp_path, f"{header}\nq1 d1 2 7\n")


def test_qrels_row_with_a_missing_cell_is_rejected_under_a_custom_header(tmp_path):
    with pytest.raises(InputError, match="line 2"):
        parse_qrels(tmp_path, "query_id,doc_id,score,rank\nq1,d1,,7\n")
