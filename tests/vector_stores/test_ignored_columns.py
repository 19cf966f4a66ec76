"""An ignored column reaches neither an index's files, nor a hit, nor PostgreSQL."""

import pytest
import tiny

import embedfit

TICKETS = [
    {"id": f"t{n}", "text": tiny.text(6, n), "shelf": f"s{n}", "customer_email": f"person{n}@example.com"}
    for n in range(8)
]


def find_leaks(postgres, directory, table_name):
    """Return the names of the locations that contain an e-mail address."""
    contents = {
        "files": b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).decode("latin-1"),
        "hits": repr(embedfit.search(directory, "bala", top=100)),
        "table": repr(postgres.execute(f"SELECT {table_name}::text FROM {table_name}")),
    }
    return {location for location, content in contents.items() if "@example.com" in content}


def test_ignored_column_is_never_stored(postgres, bert, cli, tmp_path):
    tickets = tiny.write_csv(tmp_path / "tickets.csv", TICKETS)
    options = ["--columns", "ignore=customer_email", "--model", bert, "--to", f"{postgres.url}?table=tickets"]
    assert cli("index", tickets, "--out", tmp_path / "index", *options)[0] == 0
    assert find_leaks(postgres, tmp_path / "index", "tickets") == set()
    assert embedfit.search(tmp_path / "index", TICKETS[3]["text"])[0].metadata == {"shelf": "s3"}


@pytest.mark.parametrize(
    ("table_name", "columns", "add"),
    [
        ("purged", "ignore=customer_email", False),
        ("purged_by_add", "ignore=customer_email", True),
        ("purged_by_wildcard", "ignore=*,metadata=shelf", False),
    ],
)
def test_update_purges_newly_ignored_column(postgres, bert, tmp_path, table_name, columns, add):
    embedfit.index(TICKETS, tmp_path, bert, to=f"{postgres.url}?table={table_name}")
    assert find_leaks(postgres, tmp_path, table_name) == {"files", "hits", "table"}
    changes = embedfit.index(TICKETS[:2] if add else TICKETS, tmp_path, columns=columns, add=add)
    assert (changes.documents, changes.changed, changes.encoded) == (8, 8, 0)
    assert find_leaks(postgres, tmp_path, table_name) == set()
    assert embedfit.search(tmp_path, TICKETS[3]["text"])[0].metadata == {"shelf": "s3"}
