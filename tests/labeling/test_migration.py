"""Replies that release 0.2.0 cached in format 1."""

import json
import shutil
from pathlib import Path

import pytest
from labeling.support import read_rows

import embedfit

ARCHIVE = Path(__file__).parents[1] / "releases" / "0.2.0.zip"
LINES = "reset a password\nunlock an account\nchange an email address"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def read_labels(path):
    return [(row["query"], row["document_id"], row["label"]) for row in read_rows(Path(path))]


@pytest.mark.parametrize("call", ["label", "grading"])
def test_format1_replies_reproduce_the_table_without_requests(expected, server, call):
    arguments = expected[call]
    stored_labels = read_labels(arguments["out"])
    assert embedfit.label(llm=server.url, **arguments).calls == 0
    assert not server.requests
    assert read_labels(arguments["out"]) == stored_labels


def test_only_complete_format1_replies_are_reused(expected, server):
    path = Path("label/.pairs.csv.replies")
    records = [json.loads(line) for line in path.read_text().split("\n") if line]
    numbered_lines = "\n".join(f"{number}. {line}" for number, line in enumerate(LINES.splitlines(), 1))
    replies = [
        "",
        "I’m sorry, but I can’t help with that.\nPlease try another text.",
        "Okay, the text is about passwords.\n1. One idea is a reset\n2. Another is a lock",
        f"The user wants queries.\nA draft\n</think>\n\nSure! Here are three search queries.\n{numbered_lines}\nEnjoy!",
    ]
    path.write_text(
        "\n".join(json.dumps(record | {"text": text}) for record, text in zip(records, replies, strict=True))
    )
    assert embedfit.label(llm=server.url, **expected["label"]).calls == 3
    queries = {query for query, _, _ in read_labels("label/pairs.csv")}
    assert {query for query in queries if not query.endswith("?")} == set(LINES.splitlines())
    assert embedfit.label(llm=server.url, **expected["label"]).calls == 0
