"""`index --to`, against PostgreSQL with pgvector and against Qdrant's local mode."""

import json
import shutil
import uuid
from contextlib import closing

import pytest
import tiny
from qdrant_client import QdrantClient, models

import embedfit
from embedfit import EmbedfitError
from embedfit.indexes.reader import read_manifest
from embedfit.indexes.vector_store_sync import open_table
from embedfit.vector_stores.address import Address
from embedfit.vector_stores.base import DatabaseError


@pytest.fixture(params=["pgvector", "qdrant"])
def url(request, tmp_path):
    """The URL of a table that does not exist yet."""
    if request.param == "qdrant":
        return f"qdrant://{tmp_path}/qdrant?collection=documents"
    return f"{request.getfixturevalue('postgres').url}?table=t{uuid.uuid4().hex}"


@pytest.fixture
def table(url):
    with closing(open_table(Address.parse(url))) as client:
        yield client


@pytest.mark.parametrize("long", ["mean", "chunks"])
def test_database_ranking_equals_local_ranking(url, table, documents, queries, bert, tmp_path, long):
    embedfit.index(documents, tmp_path / "local", model=bert, long=long)
    embedfit.index(documents, tmp_path / "remote", model=bert, long=long, to=url)
    local = embedfit.Index(tmp_path / "local")
    remote = embedfit.Index(tmp_path / "remote")
    for top_k in (3, 100):
        assert list(remote.rank(queries, top_k)) == list(local.rank(queries, top_k))
    best = local.search(queries["q0"])[0]
    nearest = table.find_nearest(local.encoder.encode(queries["q0"], "query"), 1)
    assert nearest == [(best.id, pytest.approx(best.score, abs=1e-5))]


def test_interrupted_write_resumes_and_updates_write_only_changed_rows(
    url, table, documents, bert, cli, tmp_path, monkeypatch
):
    directory = tmp_path / "index"
    with monkeypatch.context() as patch:
        upsert = type(table).upsert
        succeeds = iter([True, False])
        patch.setattr("embedfit.indexes.vector_store_sync._BATCH_SIZE", 25)
        patch.setattr(type(table), "upsert", lambda *arguments: upsert(*arguments) if next(succeeds) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            embedfit.index(documents, directory, model=bert, to=url)
    assert len(embedfit.search(directory, "bala", top=60)) == 60  # from the local embeddings

    def update_index(rows):
        return cli("index", tiny.write_csv(tmp_path / "documents.csv", rows), "--out", directory)[2]

    assert "35 rows written, 0 deleted" in update_index(documents)
    assert "0 rows written, 0 deleted" in update_index(documents)
    assert "1 row written, 2 deleted" in update_index([{**documents[0], "shelf": "moved"}, *documents[3:]])
    assert len(table.read_row_digests()) == 58


def test_foreign_table_is_never_written_and_takeover_requires_replace(url, table, documents, bert, tmp_path, request):
    address = Address.parse(url)
    if address.scheme == "qdrant":
        with closing(QdrantClient(path=address.path)) as client:
            client.create_collection("theirs", models.VectorParams(size=32, distance=models.Distance.DOT))
    else:
        request.getfixturevalue("postgres").execute("CREATE TABLE theirs (id text)")
    with pytest.raises(EmbedfitError, match="embedfit did not create it"):
        embedfit.index(documents, tmp_path / "one", bert, to=url.replace(f"={address.name}", "=theirs"), replace=True)
    embedfit.index(documents, tmp_path / "one", bert, to=url)
    first_index = embedfit.Index(tmp_path / "one")
    edited = [{**row, "text": tiny.text(3, n)} for n, row in enumerate(documents)]
    row_digests = table.read_row_digests()
    with pytest.raises(EmbedfitError, match="belongs to another index"):
        embedfit.index(edited, tmp_path / "two", bert, to=url)
    assert table.read_row_digests() == row_digests
    embedfit.index(edited, tmp_path / "two", bert, to=url, replace=True)
    with pytest.raises(DatabaseError):
        first_index.search("bala")  # the ids and the row count are unchanged
    with pytest.raises(DatabaseError):
        embedfit.Index(tmp_path / "one")


def test_copy_of_index_cannot_modify_table_of_original(url, table, documents, bert, tmp_path):
    embedfit.index(documents, tmp_path / "production", bert, to=url)
    expected_hits = embedfit.search(tmp_path / "production", "bala")
    row_digests = table.read_row_digests()
    staging = shutil.copytree(tmp_path / "production", tmp_path / "staging")
    assert embedfit.search(staging, "bala") == expected_hits
    for options in ({}, {"replace": True}, {"to": url}):
        with pytest.raises(EmbedfitError, match="take the table over"):
            embedfit.index(documents[:40], staging, **options)
    embedfit.index(documents[:40], staging, to=f"{url}_staging")
    assert table.read_row_digests() == row_digests
    assert embedfit.search(tmp_path / "production", "bala") == expected_hits
    assert len(embedfit.search(staging, "bala", top=100)) == 40


def test_outdated_backup_of_index_neither_searches_nor_writes_table(url, table, documents, bert, tmp_path):
    directory = tmp_path / "index"
    embedfit.index(documents[:50], directory, bert, to=url)
    backup = shutil.copytree(directory, tmp_path / "backup")
    embedfit.index(documents, directory)
    shutil.rmtree(directory)
    backup.rename(directory)
    with pytest.raises(DatabaseError):
        embedfit.Index(directory)
    with pytest.raises(EmbedfitError, match="take the table over"):
        embedfit.index(documents[:50], directory)
    assert len(table.read_row_digests()) == 60


def test_missing_rows_raise_connection_error_and_update_restores_them(url, table, documents, bert, tmp_path):
    embedfit.index(documents, tmp_path / "index", bert, to=url)
    index = embedfit.Index(tmp_path / "index")
    expected_hits = index.search("bala")
    keys = list(table.read_row_digests())
    table.delete(keys[:1])
    with pytest.raises(DatabaseError):
        embedfit.Index(tmp_path / "index")
    table.delete(keys)
    with pytest.raises(ConnectionError):
        index.search("bala")
    embedfit.index(documents, tmp_path / "index")
    assert embedfit.search(tmp_path / "index", "bala") == expected_hits


def test_open_index_returns_its_own_generation_after_update(url, documents, bert, tmp_path):
    embedfit.index(documents, tmp_path / "index", bert, to=url)
    index = embedfit.Index(tmp_path / "index")
    expected_hits = index.search("bala", top=30)
    embedfit.index(documents[20:], tmp_path / "index")
    assert index.search("bala", top=30) == expected_hits


def test_index_of_release_0_2_searches_and_updates_its_table(url, table, documents, bert, tmp_path):
    """That release stored neither a content digest nor an owner."""
    directory = tmp_path / "index"
    embedfit.index(documents, directory, bert, to=url)
    expected_hits = embedfit.search(directory, "bala")
    destination = json.loads((directory / "index.json").read_text())["database"]
    tiny.edit_json(directory / "index.json", database={key: destination[key] for key in ("url", "mark", "generation")})
    table.write_marker(destination["mark"])
    assert embedfit.search(directory, "bala") == expected_hits
    table.delete(list(table.read_row_digests())[:1])
    with pytest.raises(DatabaseError):
        embedfit.Index(directory)
    with pytest.raises(EmbedfitError, match="not approved") as error:
        embedfit.index(documents[:50], directory)
    assert set(error.value.options) == {"to", "detach"}
    embedfit.index(documents[:50], directory, to=url)
    embedfit.index(documents[:45], directory)
    assert len(table.read_row_digests()) == 45


def test_detach_needs_no_database_and_encodes_nothing(documents, bert, tmp_path):
    url = f"qdrant://{tmp_path}/qdrant"
    embedfit.index(documents, tmp_path / "index", bert, to=url)
    expected_hits = embedfit.search(tmp_path / "index", "bala")
    shutil.rmtree(tmp_path / "qdrant")
    with pytest.raises(EmbedfitError, match="mutually exclusive"):
        embedfit.index(documents, tmp_path / "index", detach=True, to=url)
    assert embedfit.index(documents, tmp_path / "index", detach=True).encoded == 0
    assert read_manifest(tmp_path / "index").database is None
    assert embedfit.search(tmp_path / "index", "bala") == expected_hits
    assert not (tmp_path / "qdrant").exists()


def test_unapproved_local_directory_is_not_opened(documents, bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    embedfit.index(documents, "index", bert, to="qdrant:points")
    assert read_manifest(tmp_path / "index").database.url == f"qdrant://{tmp_path}/points?collection=embedfit_index"
    opened_paths = []
    monkeypatch.setattr(
        "embedfit.vector_stores.qdrant.QdrantClient", lambda path: opened_paths.append(path) or QdrantClient(path=path)
    )
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    local_hits = embedfit.search("index", "bala")
    with pytest.raises(EmbedfitError, match="not approved"):
        embedfit.index(documents, "index")
    assert opened_paths == []
    monkeypatch.setenv("EMBEDFIT_DATABASES", f"qdrant://{tmp_path}/other qdrant://{tmp_path}/points")
    assert embedfit.search("index", "bala") == local_hits
    assert set(opened_paths) == {str(tmp_path / "points")}
