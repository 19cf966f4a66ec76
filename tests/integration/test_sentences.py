"""The `sentences` command, and the sentence splitting and streaming that it relies on."""

import gzip
import json

import pytest
import tiny

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.text.normalization import split_sentences
from embedfit.utils.errors import InputError


def test_sentences_are_split_in_english_and_japanese():
    text = 'Dr. J. Smith paid 3.5 dollars. "Why?" he asked.\n東京です。大阪です'
    expected = ["Dr. J. Smith paid 3.5 dollars.", '"Why?" he asked.', "東京です。", "大阪です"]
    assert list(split_sentences(text)) == expected


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("csv", ";"), ("tsv", "\t")])
def test_table_is_streamed_in_blocks_that_keep_multiline_cells_intact(tmp_path, monkeypatch, suffix, delimiter):
    monkeypatch.setattr("embedfit.data.tables._BLOCK_ROWS", 40)
    rows = [{"title": f"T{n}", "text": f'Line one, {n}.\nThe "second"; line.'} for n in range(900)]
    path = tiny.write_csv(tmp_path / f"articles.{suffix}", rows, delimiter=delimiter)
    articles = DataReader(DataArguments()).stream(path)
    assert [{"title": article.title, "text": article.body} for article in articles] == rows

    path.write_bytes(path.read_bytes() + delimiter.join("abc").encode())
    articles = DataReader(DataArguments()).stream(path)
    assert next(articles).title == "T0"  # the malformed last line has not been read yet
    with pytest.raises(InputError, match="line 1802: 3 cells"):
        list(articles)


def test_sentences_command_filters_deduplicates_and_samples(cli, tmp_path):
    articles = [
        {"title": f"題{n}", "text": f"これは{n}番目の記事です。短い。どの記事にもある文です。"} for n in range(50)
    ]
    json_lines = "\n".join(json.dumps(article, ensure_ascii=False) for article in articles)
    source = tmp_path / "articles.jsonl.gz"
    source.write_bytes(gzip.compress(json_lines.encode()))

    def extract_lines(output_name, *options):
        assert cli("sentences", source, "--out", tmp_path / output_name, "--least-characters", 5, *options)[0] == 0
        return (tmp_path / output_name).read_text().splitlines()

    assert extract_lines("all")[:4] == ["題0", "これは0番目の記事です。", "どの記事にもある文です。", "題1"]
    assert len(extract_lines("duplicates", "--duplicates", "--no-titles")) == 100
    sample = extract_lines("sample", "--articles", 5)
    assert len(sample) == 11
    assert extract_lines("same-seed", "--articles", 5) == sample
    assert extract_lines("other-seed", "--articles", 5, "--seed", 1) != sample
    assert cli("sentences", source, "--out", tmp_path / "sample", "--least-characters", 5)[0] == 2  # the file exists
