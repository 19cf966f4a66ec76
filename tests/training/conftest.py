from pathlib import Path
from random import Random
from typing import NamedTuple

import pytest
import tiny


class BeirData(NamedTuple):
    directory: Path
    corpus: dict[str, str]
    queries: dict[str, str]


@pytest.fixture(scope="session")
def beir_data(tmp_path_factory):
    """Short queries and long documents, for which query-encoder fine-tuning is much cheaper than full fine-tuning."""
    rng = Random(0)
    corpus = {f"d{n}": tiny.text(60, n) for n in range(200)}
    queries = {f"q{n}": " ".join([tiny.WORDS[n % 12]] * 2 + rng.sample(tiny.WORDS[100:], 2)) for n in range(240)}
    qrels = [(f"q{n}", f"d{n % 12}", 1) for n in range(240)]
    directory = tmp_path_factory.mktemp("beir") / "data"
    tiny.write_beir(directory, corpus, queries, train=qrels[:144], dev=qrels[144:192], test=qrels[192:])
    return BeirData(directory, corpus, queries)
