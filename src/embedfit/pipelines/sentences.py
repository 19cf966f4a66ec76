"""`sentences`: extract a sentence corpus from articles."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from embedfit.config.arguments import SentenceSamplingArguments
from embedfit.config.options import SentencesOptions
from embedfit.config.parsing import bind_options
from embedfit.data.loading import TextReader
from embedfit.data.sampling import Reservoir
from embedfit.data.types import Document
from embedfit.runs.outputs import check_output_path
from embedfit.text.normalization import split_sentences
from embedfit.utils.errors import InputError
from embedfit.utils.files import is_stream, open_output


@bind_options(SentencesOptions)
def sentences(options: SentencesOptions) -> int:
    """Write one title or sentence per line to `out`, and return the line count. `articles` reads `text` twice."""
    text = options.text
    output_path = Path(options.out)
    check_output_path(output_path)
    if output_path.is_file() and not is_stream(output_path):
        raise InputError(f"{output_path} exists, and is never overwritten. Choose another --out.")
    if options.articles and isinstance(text, Iterator):
        raise InputError("--articles reads the text twice, so it needs a file or a list, not an iterator.")
    reader = TextReader(options.to_data_arguments())
    articles = reader.stream(text)
    if options.articles:
        reservoir = Reservoir[int](options.articles, options.seed)
        for index, _ in enumerate(articles):
            reservoir.offer(index)
        sampled_indices = set(reservoir)
        articles = (article for index, article in enumerate(reader.stream(text)) if index in sampled_indices)
    lines = _iter_lines(articles, options)
    if not options.duplicates:
        lines = _deduplicate_lines(lines)
    with open_output(output_path) as file:
        line_count = 0
        for line in lines:
            file.write(f"{line}\n".encode())
            line_count += 1
        if not line_count:
            raise InputError(f"The text has no sentence of {options.least_characters} characters or more.")
    return line_count


def _iter_lines(articles: Iterable[Document], sampling: SentenceSamplingArguments) -> Iterator[str]:
    for article in articles:
        if sampling.titles and article.title:
            yield " ".join(article.title.split())
        for sentence in split_sentences(article.body):
            if len(sentence) >= sampling.least_characters:
                yield sentence


def _deduplicate_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield each line's first occurrence. The digests are in a temporary SQLite database, so memory use is bounded."""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        for line in lines:
            digest = hashlib.blake2b(line.encode(), digest_size=16).digest()
            if database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest]).rowcount:
                yield line
