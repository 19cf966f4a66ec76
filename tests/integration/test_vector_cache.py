"""The on-disk vector cache under concurrent writers and after corruption."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import embedfit
from embedfit.encoding.encoder import EmbeddingCache

WRITER_PROGRAM = f"""
import pathlib, sys
from {EmbeddingCache.__module__} import {EmbeddingCache.__name__} as Cache

path, writer_name = sys.argv[1:]
cache = Cache(pathlib.Path(path), 200_000)
for batch in range(60):
    vectors = {{f"{{writer_name}} {{batch}} {{index}}".encode(): bytes([batch]) * 1000 for index in range(20)}}
    cache.put(vectors)
    assert all(vectors[key] == vector for key, vector in cache.get(list(vectors)).items())
"""


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def read_vectors(path):
    return dict(execute_sql(path, "SELECT key, vector FROM vectors"))


def test_cache_evicts_oldest_vectors_with_two_concurrent_writers(tmp_path):
    path = tmp_path / "cache.sqlite"
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_PROGRAM, path, name], stderr=subprocess.PIPE) for name in "ab"
    ]
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 2
    assert 150 < len(read_vectors(path)) <= 200
    assert EmbeddingCache(path).get([b"a 59 19", b"b 59 19"])
    assert not EmbeddingCache(path).get([b"a 0 0", b"b 0 0"])


@pytest.mark.parametrize(
    "corrupt_value",
    ["zeroblob(length(vector))", f"x'{'ff' * 132}'", "NULL", None],
    ids=["zeros", "NaN", "null", "whole-file"],
)
def test_corrupt_cache_changes_no_score_and_is_repaired(bert, task, tmp_path, monkeypatch, corrupt_value):
    monkeypatch.setenv("EMBEDFIT_CACHE_GB", "1")
    monkeypatch.setenv("EMBEDFIT_CACHE", str(tmp_path))
    expected_results = embedfit.evaluate(task, bert)
    [path] = tmp_path.iterdir()
    expected_vectors = read_vectors(path)
    if corrupt_value is None:
        path.write_bytes(b"not a database" * 100)
    else:
        execute_sql(path, f"UPDATE vectors SET vector = {corrupt_value}")
    assert embedfit.evaluate(task, bert) == expected_results
    assert read_vectors(path) == expected_vectors
