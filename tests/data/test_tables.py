"""File formats, encodings, cell parsing and size limits."""

import csv
import gzip
import json
import zipfile

import pytest
from data_samples import FAQ_PAIRS, HEADER, OBJECTS, ROWS, format_csv, read_pairs, read_splits, read_triples, write_file
from hypothesis import given
from hypothesis import strategies as st

from embedfit.data.tables import parse_list
from embedfit.utils import files
from embedfit.utils.errors import InputError


def relabel_rows(yes, no):
    return [HEADER, *((query, answer, yes if label else no) for query, answer, label in ROWS)]


VARIANTS = {
    "plain.csv": format_csv([HEADER, *ROWS]).encode(),
    "semicolons.csv": format_csv(relabel_rows("1,0", "0,0"), ";").encode("cp1252"),
    "bom.CSV": format_csv([HEADER, *ROWS]).encode("utf-8-sig"),
    "excel.txt": format_csv([HEADER, *ROWS], "\t").encode("utf-16"),
    "pipes.csv": format_csv([HEADER, *ROWS], "|", quoting=csv.QUOTE_ALL).encode(),
    "title.csv": format_csv([["Export, May", "", ""], [], HEADER, ROWS[0], ["", "", ""], *ROWS[1:], []]).encode(),
    "sep.csv": ("sep=;\n" + format_csv([HEADER, *ROWS], ";")).encode(),
    "case.csv": format_csv([(" QUESTION", "Answer ", "Label"), *ROWS]).encode(),
    "headless.csv": format_csv(ROWS).encode(),
    "yes.csv": format_csv(relabel_rows("Yes", "no")).encode(),
    "true.csv": format_csv(relabel_rows("TRUE", "FALSE")).encode(),
    "indexed.csv": format_csv([("", *HEADER, ""), *((n, *row, "") for n, row in enumerate(ROWS))]).encode(),
    "rows.jsonl": "\n\n".join(map(json.dumps, OBJECTS)).encode(),
    "rows.json": json.dumps(OBJECTS, indent=1).encode(),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}).encode(),
    "packed.csv.gz": gzip.compress(format_csv([HEADER, *ROWS]).encode(), mtime=0),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variants_give_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert read_triples(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "query,document\n", "no rows"),
        ("t.csv", "query,document\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("t.csv", 'query,document\na,b\n"c,d\ne,f\n', "line 3: a quoted cell"),
        ("t.csv", "query,document,label\na,b,maybe\n", r"\(maybe\) are not all numbers"),
        ("t.csv", "query,document,split\na,b,holdout\n", "line 2: the split is 'holdout'"),
        ("t.csv", "foo,bar\nWhat is this?,A thing.\n", "(?s)foo: 'What is this.*--columns query=foo,document=bar"),
        ("t.csv", "question,context,answer\na,b,c\n", "could each be the document"),
        ("t.csv", "query,document_id\na,7\n", "--corpus"),
        ("t.jsonl", '{"query": "a", "document": "b"}\n{"query": \n', "line 2: not valid JSON"),
        ("t.jsonl", '{"query": "a", "document": "b"}\n7\n', "line 2: expected a row"),
        ("t.jsonl", '{"query": "\\ud800", "document": "b"}\n', "line 1: a text contains a lone surrogate"),
        ("t.parquet", "nonsense", "Parquet"),
        ("t.xlsx", "nonsense", "damaged"),
        ("t.zip", "nonsense", "damaged"),
        ("t.csv.gz", "nonsense", "Cannot read"),
        ("t.pdf", "nonsense", "is a document"),
    ],
)
def test_invalid_table_error_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_splits(tmp_path / name)


def test_shift_jis_is_detected(tmp_path):
    (tmp_path / "t.csv").write_bytes("query,document\n東京はどこですか,日本の関東にあります\n".encode("cp932"))
    assert read_triples(tmp_path / "t.csv") == [("東京はどこですか", "日本の関東にあります", 1)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("code_page", "query", "answer"),
    [
        ("cp1252", "Wo ist das Café?", "Neben der grünen Tür"),
        ("cp1251", "Где моя карта?", "Карта придёт по почте"),
        ("cp932", "カードはどこですか", "郵便で届きます"),
        ("cp949", "카드는 어디에 있나요", "우편으로 도착합니다"),
        ("gb18030", "我的卡在哪里", "卡会通过邮寄送达"),
    ],
)
def test_encodings_are_detected(tmp_path, suffix, code_page, query, answer):
    record = json.dumps({"query": query, "answer": answer}, ensure_ascii=False)
    content = record if suffix == "jsonl" else f"query;answer\r\n{query};{answer}\r\n"
    for encoding in (code_page, "utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / f"pairs.{suffix}").write_bytes(content.encode(encoding))
        assert read_pairs(tmp_path / f"pairs.{suffix}") == [(query, answer)]


def test_csv_in_code_fence_and_json_array_named_jsonl(tmp_path):
    lines = ["```csv", "query,answer", *map(",".join, FAQ_PAIRS), "```", ""]
    assert read_pairs(write_file(tmp_path / "pairs.csv", "\n".join(lines))) == FAQ_PAIRS
    array = json.dumps([{"query": query, "answer": answer} for query, answer in FAQ_PAIRS], indent=1)
    assert read_pairs(write_file(tmp_path / "pairs.jsonl", array)) == FAQ_PAIRS


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])), max_size=4))
def test_parse_list_reads_python_json_and_numpy_literals(items):
    for literal in (repr(items), json.dumps(items), f"[{' '.join(map(repr, items))}]"):
        assert parse_list(literal) == items


def test_archive_and_text_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MIN_DECOMPRESSED_LIMIT", 10_000)
    monkeypatch.setattr(files, "MAX_CHARACTERS", 100)
    content = b"query,document\n" + b"a,b\n" * 500_000
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", content)
    for name in ("t.csv.gz", "t.zip"):
        with pytest.raises(InputError, match="expands past the limit"):
            read_splits(tmp_path / name)
    with pytest.raises(InputError, match="row 1: 101 characters"):
        read_splits([("a", "b" * 101)])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_sparse_table_memory_is_not_quadratic(tmp_path, suffix):
    import tracemalloc

    row_count = 4000
    path = tmp_path / f"pairs.{suffix}"
    lines = [json.dumps({f"key{n}": n, "query": f"q {n}", "document": "d"}) for n in range(row_count)]
    if suffix == "csv":
        lines = [
            ",".join(["query", "document", *(f"key{n}" for n in range(row_count))]),
            *(f"q {n},d" for n in range(row_count)),
        ]
    path.write_text("\n".join(lines))
    read_splits(path)  # warm-up, so that imports and caches are not counted
    tracemalloc.start()
    rows = read_splits(path)["train"].rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [row.query for row in rows] == [f"q {n}" for n in range(row_count)]
    assert peak < row_count * row_count
