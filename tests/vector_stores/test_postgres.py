"""Behavior that is specific to PostgreSQL."""

import json
import time
from contextlib import closing

import numpy as np
import psycopg
import pytest
import tiny

import embedfit
from embedfit.vector_stores.address import Address
from embedfit.vector_stores.base import DatabaseError
from embedfit.vector_stores.postgres import PostgresTable


def test_rows_are_stored_and_password_reaches_no_file_or_message(postgres, documents, bert, cli, tmp_path, monkeypatch):
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    password = postgres.password
    table = tiny.write_csv(tmp_path / "documents.csv", documents)
    outcomes = [
        cli("index", table, "--model", bert, "--out", tmp_path / "Help Desk", "--to", postgres.url),
        cli("search", tmp_path / "Help Desk", "bala"),
        cli("index", table, "--out", tmp_path / "other", "--to", postgres.url.replace(password, f"{password}!")),
        cli("index", table, "--out", tmp_path / "other", "--to", postgres.url.replace(password, f"a/{password}")),
        cli("index", table, "--out", tmp_path / "other", "--to", f"{postgres.url}?pwd={password}"),
    ]
    assert [status for status, _, _ in outcomes] == [0, 2, 2, 2, 2]
    assert "PGPASSWORD" in outcomes[1][2]
    assert "PGPASSWORD" in outcomes[2][2]
    assert password not in json.dumps(outcomes)
    assert not any(password.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    rows = postgres.execute("SELECT id, text, metadata ->> 'shelf' FROM embedfit_help_desk")
    assert sorted(rows) == sorted(tuple(document.values()) for document in documents)


@pytest.mark.parametrize("method", ["hnsw", "ivfflat"])
def test_vector_index_returns_all_requested_rows(postgres, method):
    """pgvector's defaults return 40 rows from HNSW, and the rows of one list from IVFFlat."""
    vectors = np.random.default_rng(0).standard_normal((3000, 8)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    # At this size the planner would prefer a sequential scan.
    url = f"{postgres.url}?table={method}&options=-c%20seq_page_cost%3D1000"
    with closing(PostgresTable(Address.parse(url))) as table, psycopg.connect(postgres.url) as connection:
        table.create_or_reuse("embedfit index test", 8)
        with connection.cursor().copy(f"COPY {method} FROM STDIN") as copy:
            for row, vector in enumerate(vectors):
                copy.write_row((f"{row:032x}", row, 0, "", "{}", str(vector.tolist()), ""))
        connection.execute(f"CREATE INDEX ON {method} USING {method} (embedding vector_ip_ops)")
        connection.commit()
        with psycopg.connect(table.address.server_url, password=postgres.password) as plain_connection:
            query = f"SELECT id FROM {method} ORDER BY embedding <#> %s::vector LIMIT 110"
            assert len(plain_connection.execute(query, [str(vectors[0].tolist())]).fetchall()) < 110
        for limit in (110, 1500):
            rows = table.find_nearest(vectors[0], limit)
            expected_ids = set(map(str, np.argsort(-vectors @ vectors[0])[:limit]))
            assert len(rows) == limit
            assert len(expected_ids & dict(rows).keys()) >= 0.98 * limit
            assert rows == sorted(rows, key=lambda row: -row[1])


def test_replace_preserves_indexes_and_grants_at_equal_dimension(postgres, documents, bert, models, tmp_path):
    url = f"{postgres.url}?table=shop.help"
    postgres.execute("CREATE SCHEMA shop; CREATE ROLE analyst")
    embedfit.index(documents, tmp_path / "first", bert, to=url)
    postgres.execute("CREATE INDEX help_hnsw ON shop.help USING hnsw (embedding vector_ip_ops)")
    postgres.execute("GRANT SELECT ON shop.help TO analyst")
    embedfit.index(documents[:9], tmp_path / "second", models("roberta"), to=url, replace=True)
    assert postgres.execute(
        "SELECT count(*), to_regclass('shop.help_hnsw') IS NOT NULL, "
        "has_table_privilege('analyst', 'shop.help', 'SELECT') FROM shop.help"
    ) == [(9, True, True)]
    assert len(embedfit.search(tmp_path / "second", "bala")) == 9
    with closing(PostgresTable(Address.parse(url))) as table:
        table.create_or_reuse("embedfit index test", 4)
    assert postgres.execute("SELECT count(*), to_regclass('shop.help_hnsw') FROM shop.help") == [(0, None)]


def test_missing_privileges_are_reported_before_encoding(postgres, documents, bert, tmp_path, monkeypatch):
    postgres.execute(f"CREATE ROLE application LOGIN PASSWORD '{postgres.password}'")
    postgres.execute("CREATE DATABASE restricted")
    url = f"postgresql://application@127.0.0.1:{postgres.port}/restricted"
    monkeypatch.setattr(embedfit.Encoder, "from_model_files", lambda *_: pytest.fail("The model was loaded."))
    with pytest.raises(DatabaseError, match="run CREATE EXTENSION vector") as extension_error:
        embedfit.index(documents, tmp_path / "index", bert, to=url)
    with psycopg.connect(url.replace("application@", "tester@")) as connection:
        connection.execute("CREATE EXTENSION vector")
    with pytest.raises(DatabaseError, match="needs CREATE on the schema") as schema_error:
        embedfit.index(documents, tmp_path / "index", bert, to=url)
    assert "PGPASSWORD" not in f"{extension_error.value} {schema_error.value}"
    assert not (tmp_path / "index").exists()


def test_search_times_out_on_locked_table_and_then_recovers(postgres, documents, bert, tmp_path):
    embedfit.index(documents, tmp_path, bert, to=f"{postgres.url}?table=locked")
    destination = json.loads((tmp_path / "index.json").read_text())["database"]
    tiny.edit_json(tmp_path / "index.json", database={**destination, "url": f"{destination['url']}&timeout=1"})
    index = embedfit.Index(tmp_path)
    expected_hits = index.search("bala")
    with psycopg.connect(postgres.url) as connection:
        connection.execute("LOCK TABLE locked")
        start_time = time.monotonic()
        with pytest.raises(ConnectionError, match="timeout"):
            index.search("bala")
        assert time.monotonic() - start_time < 4
    assert index.search("bala") == expected_hits


def test_first_search_after_server_restart_succeeds(postgres, documents, bert, tmp_path):
    embedfit.index(documents, tmp_path, bert, to=f"{postgres.url}?table=restarted")
    index = embedfit.Index(tmp_path)
    expected_hits = index.search("bala")
    postgres.start("restart")
    assert index.search("bala") == expected_hits


def test_clients_share_pgbouncer_connection_in_transaction_mode(pgbouncer_url, documents, queries, bert, tmp_path):
    embedfit.index(documents, tmp_path / "local", bert)
    embedfit.index(documents[:40], tmp_path / "pooled", bert, to=f"{pgbouncer_url}?table=pooled")
    embedfit.index(documents, tmp_path / "pooled")
    expected_ranking = list(embedfit.Index(tmp_path / "local").rank(queries, 5))
    for index in 2 * [embedfit.Index(tmp_path / "pooled"), embedfit.Index(tmp_path / "pooled")]:
        assert list(index.rank(queries, 5)) == expected_ranking
    with psycopg.connect(pgbouncer_url) as connection:
        assert connection.execute("SHOW statement_timeout").fetchall() == [("0",)]
