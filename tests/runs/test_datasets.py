"""The snapshot of the audited splits, which an unfinished run resumes from."""

import pytest

import embedfit
from embedfit.data.loading import DataReader
from embedfit.runs.datasets import SNAPSHOT_FILE, load_snapshot


def test_paused_run_resumes_without_parsing_and_deletes_the_snapshot(bert, task, tmp_path, monkeypatch):
    assert embedfit.fit(task, tmp_path, model=bert, epochs=2, stop_after_epoch=1) is None
    splits = load_snapshot(tmp_path).splits
    training_query = splits["train"].query_texts[0].encode()
    assert training_query in (tmp_path / SNAPSHOT_FILE).read_bytes()

    monkeypatch.setattr(DataReader, "read", lambda *_, **__: pytest.fail("The data was parsed again."))
    results = embedfit.fit(task, tmp_path, model=bert, epochs=2)
    assert list(results["fitted"].per_query) == splits["test"].query_ids
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["run.json"]
    assert embedfit.verify(tmp_path).ok
