import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny

import embedfit
from embedfit import InputError, ResourceError
from embedfit.indexes import reader, writer

CORPUS = {f"d{number}": tiny.text(6, number) for number in range(5)}


def list_data_directories(directory):
    return sorted(path.name for path in directory.glob("data-*"))


def test_directory_with_other_files_is_rejected(bert, tmp_path):
    embedfit.index(CORPUS, tmp_path / "index", bert)
    with pytest.raises(InputError):
        embedfit.index(CORPUS, tmp_path, bert)
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_locked_index_is_not_updated(bert, tmp_path):
    embedfit.index(CORPUS, tmp_path, bert)
    with writer.lock_index(tmp_path), pytest.raises(ResourceError):
        embedfit.index({"new": "bala"}, tmp_path, add=True)
    assert list_data_directories(tmp_path) == ["data-1"]


def test_update_deletes_no_user_files(bert, tmp_path):
    embedfit.index(CORPUS, tmp_path, bert)
    user_paths = [tmp_path / name for name in ("data-2/vectors.npy", "data-1/notes.txt", "data-7/a", "data-1.bak")]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    rows = [{"id": document_id, "text": text} for document_id, text in CORPUS.items()]
    table_path = tiny.write_csv(tmp_path / "data-2026.csv", rows)
    for _ in range(2):
        embedfit.index(table_path, tmp_path)
    assert table_path.exists()
    assert [path.read_text() for path in user_paths] == ["user data"] * 4
    assert [path.parent.name for path in tmp_path.glob("*/bounds.npy")] == ["data-4"]


def test_next_update_deletes_arrays_that_were_open(bert, tmp_path, monkeypatch):
    """Windows cannot delete a file that any process has memory-mapped."""
    unlink = Path.unlink

    def delete_unless_mapped(path, **options):
        if str(path) in Path("/proc/self/maps").read_text():
            raise PermissionError(13, "The file is in use")
        unlink(path, **options)

    if sys.platform == "linux":
        monkeypatch.setattr(Path, "unlink", delete_unless_mapped)
    embedfit.index(CORPUS, tmp_path, bert)
    open_index = reader.read_index(tmp_path)
    embedfit.index({"new": "bala"}, tmp_path, add=True)
    assert list_data_directories(tmp_path) == ["data-1", "data-2"]
    del open_index
    embedfit.index(CORPUS, tmp_path)
    assert list_data_directories(tmp_path) == ["data-3"]


@pytest.mark.parametrize("failing_function", ["write_json", "compute_offsets"])
def test_interrupted_write_leaves_old_index_intact(bert, tmp_path, failing_function):
    embedfit.index(CORPUS, tmp_path, bert)
    expected_hits = embedfit.search(tmp_path, "bala")
    with mock.patch.object(writer, failing_function, side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        embedfit.index({"new": "bala"}, tmp_path, replace=True)
    assert embedfit.search(tmp_path, "bala") == expected_hits
    assert embedfit.index({"new": "bala"}, tmp_path, replace=True).removed == len(CORPUS)
