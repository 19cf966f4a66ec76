"""Streaming of unlabeled texts."""

import pytest
from data_samples import read_texts, write_file

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.utils.errors import InputError
from embedfit.utils.files import SAMPLE_BYTES


def test_streamed_file_is_utf8_after_ascii_start(tmp_path):
    path = write_file(tmp_path / "texts.txt", f"{'word ' * 200}\n" * (SAMPLE_BYTES // 1000 + 1) + "crêperie\n")
    assert list(DataReader(DataArguments()).stream(path))[-1].text == "crêperie"


def test_directory_lists_skipped_entries_and_continues_after_binary_file(tmp_path):
    (tmp_path / "node_modules").mkdir()
    write_file(tmp_path / "node_modules/readme.txt", "Dependency\n")
    write_file(tmp_path / "a.txt", "Alpha\n")
    (tmp_path / "b.txt").write_bytes(b"\x7fELF\2\1\1" + bytes(200))
    (tmp_path / "c.txt").write_bytes(b"Not UTF-8: \xff\xfe\n")
    write_file(tmp_path / "d.md", "Delta\n")
    (tmp_path / "logo.png").write_bytes(b"\x89PNG")
    reader = DataReader(DataArguments(encoding="utf-8"))
    assert [document.text for document in reader.stream(tmp_path)] == ["Alpha", "Delta"]
    directory_summary, *file_summaries = reader.summaries
    assert directory_summary.unread == ["logo.png", "node_modules/ (installed dependencies)"]
    assert [(summary.name, summary.rows) for summary in file_summaries] == [("b.txt", 0), ("c.txt", 0)]


def test_binary_file_is_skipped_with_detected_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(256)) * 8)
    write_file(tmp_path / "b.txt", "Beta\n")
    assert [document.text for document in DataReader(DataArguments()).stream(tmp_path)] == ["Beta"]


def test_unknown_encoding_stops_a_directory_stream(tmp_path):
    write_file(tmp_path / "a.txt", "Alpha\n")
    with pytest.raises(InputError, match="no-such-codec"):
        list(DataReader(DataArguments(encoding="no-such-codec")).stream(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("blocks.csv", 'text\n"one\nline"\ntwo lines\nthree lines\n'),
        ("fenced.csv", "```csv\ntext\none line\ntwo lines\nthree lines\n```\n"),
        ("lines.jsonl", '{"text": "one line"}\n\n{"text": "two lines"}\n{"text": "three lines"}\n'),
        ("array.jsonl", '[{"text": "one line"},\n{"text": "two lines"},\n{"text": "three lines"}]\n'),
    ],
)
def test_streamed_table_equals_whole_table(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr("embedfit.data.tables._BLOCK_ROWS", 3)
    path = write_file(tmp_path / name, content)
    texts = [document.text for document in DataReader(DataArguments()).stream(path)]
    assert len(texts) == 3
    assert texts == list(read_texts(path).values())
