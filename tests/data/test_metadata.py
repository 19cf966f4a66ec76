"""Which columns of a corpus are stored as metadata. The data is model-written."""

import pytest

import embedfit
from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data.types import TextSelection
from embedfit.labeling.search_log import read_queries
from embedfit.utils.errors import InputError

ARTICLES = [{"id": f"a{n}", "text": f"article {n}", "url": f"/help/{n}", "email": f"p{n}@x.example"} for n in range(3)]
TICKETS = [
    {"question": f"my secret problem {n}", "answer": f"restart device {n}", "email": f"p{n}@x.example", "team": "ops"}
    for n in range(3)
]


def read_corpus(rows, columns):
    return DataReader(DataArguments(columns=columns)).read_texts(rows, TextSelection(metadata=True))


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        (ARTICLES, None, {"url", "email"}),
        (ARTICLES, "ignore=email", {"url"}),
        (ARTICLES, "ignore=E-Mail", {"url"}),
        (ARTICLES, "ignore=4", {"url"}),
        (ARTICLES, "ignore=email+url", set()),
        (ARTICLES, "ignore=*", set()),
        (ARTICLES, "metadata=url", {"url"}),
        (ARTICLES, "metadata=url,ignore=*", {"url"}),
        (ARTICLES, "metadata=url+email,ignore=email", {"url"}),
        (TICKETS, None, set()),
        (TICKETS, "text=answer", set()),
        (TICKETS, "text=answer,ignore=email", set()),
        (TICKETS, "text=answer,metadata=team", {"team"}),
        (TICKETS, "text=answer,metadata=*,ignore=email", {"question", "team"}),
        (TICKETS, "text=question,class=team,ignore=*", {"team"}),
        ([{"Anfrage": row["question"], "agent_reply": row["answer"]} for row in TICKETS], "text=agent_reply", set()),
    ],
)
def test_metadata_columns(rows, columns, expected):
    assert {name for document in read_corpus(rows, columns).values() for name in document.metadata or ()} == expected


@pytest.mark.parametrize("columns", ["ignore=mail", "ignore=email,url", "ignore=9", "metadata=link"])
def test_unknown_column_name_is_rejected(columns):
    with pytest.raises(InputError, match="has no column"):
        read_corpus(ARTICLES, columns)


def test_index_files_contain_no_ignored_column_or_question(bert, tmp_path):
    embedfit.index(TICKETS, tmp_path, model=bert, columns="text=answer,metadata=team,ignore=email")
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"restart device 1" in stored_bytes
    assert b"x.example" not in stored_bytes
    assert b"secret problem" not in stored_bytes
    assert embedfit.search(tmp_path, "restart")[0].metadata == {"team": "ops"}


@pytest.mark.parametrize(("name", "columns"), [("intent", None), ("label", None), ("queue_code", "class=queue_code")])
@pytest.mark.parametrize("rows_per_class", [1, 2])
def test_class_column_with_few_rows_per_class_is_not_an_id(name, columns, rows_per_class):
    rows = [{name: f"c{n // rows_per_class}", "text": f"message number {n}"} for n in range(2400)]
    assert [document.metadata for document in read_corpus(rows, columns).values()] == [{name: r[name]} for r in rows]
    split = DataReader(DataArguments(columns=columns)).read(rows)["train"]
    assert [row.class_name for row in split.rows] == [row[name] for row in rows]


def test_label_studio_choices_in_class_metadata():
    cells = ["refund", '{"choices": ["parcel"]}', '{"choices": ["parcel", "refund"]}']
    corpus = read_corpus([{"text": f"message {n}", "intent": cell} for n, cell in enumerate(cells)], None)
    assert [document.metadata for document in corpus.values()] == [{"intent": "refund"}, {"intent": "parcel"}, {}]


@pytest.mark.parametrize(
    ("header", "row_format", "columns"),
    [
        ("count,query", "{count},{query}", None),
        ("query,document,count", "{query},Help page,{count}", None),
        ("query,count", "{query},{count}", "ignore=*"),
        ("query,prompt,count", "{query},why,{count}", None),
    ],
)
def test_search_log_keeps_its_count_column(tmp_path, header, row_format, columns):
    counts = {"rare query": 2, "top query": 950, "second query": 400}
    lines = [header, *(row_format.format(query=query, count=count) for query, count in counts.items())]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    reader = DataReader(DataArguments(columns=columns))
    assert read_queries(reader, tmp_path / "log.csv") == ["top query", "second query", "rare query"]
    assert reader.summaries[0].notes == []
