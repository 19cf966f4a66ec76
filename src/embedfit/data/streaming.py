"""Stream unlabeled texts in bounded memory: the lines of text files, the rows of tables, and whole documents."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from embedfit.data.column_mapping import ColumnMapping, Roles
from embedfit.data.delimited import Table
from embedfit.data.documents import DOCUMENT_SUFFIXES, UnreadableDocument, check_encoding, extract_document, is_binary
from embedfit.data.html_cells import convert_html_cells
from embedfit.data.json_layouts import parse_layout_texts
from embedfit.data.roles import infer_text_roles
from embedfit.data.rows import build_corpus
from embedfit.data.sources import is_document, walk_directory
from embedfit.data.tables import TABLE_SUFFIXES, iter_tables, parse_file_name, parse_text
from embedfit.data.types import ALL_ROWS, Document, InputSummary
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, summarize_error
from embedfit.utils.files import detect_encoding, read_sample, stream_lines
from embedfit.utils.serialization import Json

LINE_FILE_NOTE = "one text per line"

_LINE_FILE_SUFFIXES = ("txt", "raw", "")
_SUPPORTED_SUFFIXES = (*_LINE_FILE_SUFFIXES, *TABLE_SUFFIXES, *DOCUMENT_SUFFIXES)


def iter_line_documents(lines: Iterable[str], name: str) -> Iterator[Document]:
    """Yield one document for each line, including empty lines."""
    return (Document(parse_text(text, f"{name}, line {number}")) for number, text in enumerate(lines, 1))


@dataclass(frozen=True)
class TextStreamer:
    mapping: ColumnMapping
    encoding: str | None
    log_summary: Callable[[InputSummary], None]

    def stream_directory(self, directory: Path) -> Iterator[Document]:
        """Yield the texts of all files. An unreadable text file or document is reported and skipped."""
        check_encoding(self.encoding)
        paths = []
        skipped_entries = []
        for entry in walk_directory(directory):
            path = directory / entry.id
            if entry.skip_reason:
                skipped_entries.append(f"{entry.id} ({entry.skip_reason})")
            elif path.suffix and parse_file_name(path).suffix in _SUPPORTED_SUFFIXES:
                paths.append(path)
            else:
                skipped_entries.append(entry.id)
        self.log_summary(
            InputSummary(name=directory.resolve().name, rows=len(paths), unread=skipped_entries, notes=["a directory"])
        )
        for path in paths:
            if parse_file_name(path).suffix in _LINE_FILE_SUFFIXES:
                yield from self._stream_lines_until_error(path)
            else:
                yield from self.stream_file(path)

    def stream_file(self, path: Path) -> Iterator[Document]:
        if parse_file_name(path).suffix in _LINE_FILE_SUFFIXES:
            encoding = self.encoding or detect_encoding(read_sample(path))
            self.log_summary(InputSummary(name=path.name, rows=None, encoding=encoding, notes=[LINE_FILE_NOTE]))
            yield from _stream_filled_lines(path, encoding)
        elif is_document(path):
            yield from self._stream_document(path)
        else:
            tables = iter_tables(path, self.mapping.get_header_names(), self.encoding, streaming=True)
            yield from self.stream_tables(tables, str(path))

    def stream_tables(self, tables: Iterable[Table | Json], name: str) -> Iterator[Document]:
        """Yield the rows of a table's blocks. Roles are inferred from the first block that has each set of columns."""
        roles_by_columns: dict[tuple[str, ...], Roles] = {}
        for block in tables:
            if isinstance(block, Table):
                is_first_block = not roles_by_columns
                columns = tuple(block.columns)
                if columns not in roles_by_columns:
                    roles_by_columns[columns] = infer_text_roles(block, self.mapping, ALL_ROWS)
                roles = roles_by_columns[columns]
                table = convert_html_cells(replace(block, blank_lines=()), roles, self.mapping)
                corpus, summary = build_corpus(table, roles, ALL_ROWS)
                if is_first_block:
                    self.log_summary(msgspec.structs.replace(summary, rows=None))
            else:
                corpus, summary = parse_layout_texts(block, name, queries=False)
                self.log_summary(summary)
            yield from corpus.values()

    def _stream_document(self, path: Path) -> Iterator[Document]:
        try:
            extraction = extract_document(path, self.encoding)
        except UnreadableDocument as error:
            self._log_skipped(path, 0, str(error))
            return
        if extraction.unread_part:
            logger.warning("%s: %s.", path, extraction.unread_part)
        yield Document(extraction.text)

    def _stream_lines_until_error(self, path: Path) -> Iterator[Document]:
        text_count = 0
        try:
            sample = read_sample(path)
            encoding = self.encoding or detect_encoding(sample)
            if is_binary(sample.decode(encoding, errors="replace")):
                self._log_skipped(path, 0, "binary content")
                return
            for document in _stream_filled_lines(path, encoding):
                text_count += 1
                yield document
        except (InputError, OSError) as error:
            self._log_skipped(path, text_count, summarize_error(error).replace(str(path), "the file"))

    def _log_skipped(self, path: Path, text_count: int, reason: str) -> None:
        note = f"the rest is skipped: {reason}" if text_count else f"skipped: {reason}"
        self.log_summary(InputSummary(name=path.name, rows=text_count, notes=[note]))


def _stream_filled_lines(path: Path, encoding: str) -> Iterator[Document]:
    return (document for document in iter_line_documents(stream_lines(path, encoding), str(path)) if document.body)
