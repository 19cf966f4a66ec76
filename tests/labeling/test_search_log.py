import pytest

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.labeling.search_log import read_queries


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", "query,count\nrare query,2\ntop query,950\nsecond query,400"),
        ("log.csv", 'query,Total Searches\nrare query,999\ntop query,"12,000"\nsecond query,1.200'),
        ("log.csv", "query,clicks,frequency\nrare query,9,1\ntop query,0,30.0\nsecond query,1,20"),
        ("log.csv", "query,count\nrare query,<10\nsecond query,50\ntop query,30\nTop Query,30"),
        ("log.csv", "query,result_count\nrare query,900\nsecond query,1\nsecond query,1" + "\ntop query,1" * 3),
        ("log.txt", "rare query\nsecond query\ntop query\nTOP QUERY\nsecond query\ntop query"),
        (
            "log.json",
            '[{"query": "rare query", "n": 0}, {"query": "top query", "n": 9}, {"query": "second query", "n": 4}]',
        ),
    ],
)
def test_queries_are_ordered_by_frequency(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_queries(DataReader(DataArguments()), tmp_path / name) == ["top query", "second query", "rare query"]
