"""The entry point of data loading, for files, directories, zips, Hub datasets and Python objects.

Each stage is a function of its inputs:

1. `sources` and `hub` find the files or datasets of a source.
2. `tables` reads each of them as a `Table`.
3. `roles` maps its columns to roles.
4. `rows` builds raw splits or a corpus, `linking` resolves their ids, and `infer_task` determines the task.

The readers call the stages, and record a summary and a hash of each input. `data_audit` then builds the dataset.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources.abc import Traversable
from pathlib import Path

from embedfit.config.arguments import DataArguments
from embedfit.config.options import DataSource
from embedfit.data.column_mapping import ALL_COLUMNS, IGNORE, METADATA, ColumnMapping, Roles, get_assigned_indices
from embedfit.data.conversations import expand_conversations
from embedfit.data.delimited import Table
from embedfit.data.directories import read_documents
from embedfit.data.html_cells import HTML_ROLES, convert_html_cells
from embedfit.data.hub import HUB_PREFIX, load_hub_dataset, load_hub_texts
from embedfit.data.json_layouts import parse_layout_split, parse_layout_texts
from embedfit.data.linking import check_has_id_column, detect_id_table_header, link_documents, link_queries
from embedfit.data.metadata import select_metadata_columns
from embedfit.data.objects import convert_to_table, detect_layout
from embedfit.data.qrels import has_named_columns, read_qrels_rows
from embedfit.data.roles import References, infer_pair_roles, infer_text_roles
from embedfit.data.rows import build_corpus, build_raw_splits, find_out_of_scope_classes, infer_task, summarize_row
from embedfit.data.sources import (
    CORPUS_STEMS,
    QUERY_STEMS,
    find_dataset_file,
    find_qrels_files,
    find_table,
    is_document,
    is_hub_dataset,
    list_children,
)
from embedfit.data.streaming import LINE_FILE_NOTE, TextStreamer, iter_line_documents
from embedfit.data.tables import TABLE_SUFFIXES, iter_object_tables, parse_file_name, read_table
from embedfit.data.tasks import TASK_DESCRIPTIONS, Task
from embedfit.data.types import (
    DOCUMENTS,
    QUERIES,
    SPLIT_NAMES,
    SPLITS,
    UNSPLIT,
    Corpus,
    Document,
    FileCorpus,
    InputSummary,
    NumberedCorpus,
    RawSplit,
    Row,
    TextSelection,
)
from embedfit.utils.console import logger, truncate_text
from embedfit.utils.errors import InputError, NoPairsError
from embedfit.utils.files import PathLike, decode_lines, detect_encoding, hash_file, open_zip, read_bytes
from embedfit.utils.serialization import Json

_TABLE_SAMPLE_SIZE = 2000


def is_path(source: DataSource) -> bool:
    return not source.startswith(HUB_PREFIX) if isinstance(source, str) else isinstance(source, os.PathLike)


def describe_source(source: DataSource) -> str:
    """Return a short name for `source` that reveals none of the user's directories."""
    if is_hub_dataset(source):
        return str(source)
    return Path(source).resolve().name if is_path(source) else "data given in Python"


def parse_pair_table(
    table: Table, mapping: ColumnMapping, references: References, arguments: DataArguments
) -> tuple[Roles, dict[str, RawSplit], InputSummary]:
    """Run the stages from a table of labeled rows to its column roles and its raw splits."""
    if "query_id" in references:
        table = detect_id_table_header(table, references)
    table = _expand_conversations(table, mapping)
    roles = infer_pair_roles(table, mapping, references)
    return roles, *build_raw_splits(_convert_html(table, roles, mapping), roles, arguments)


def parse_text_table(
    table: Table, mapping: ColumnMapping, selection: TextSelection, *, has_query_table: bool
) -> tuple[Corpus, InputSummary]:
    """Run the stages from a table of unlabeled texts to a corpus."""
    if selection.metadata and not has_query_table:  # a misspelled name would store a column that should be ignored
        for role in (IGNORE, METADATA):
            mapping.check_columns_exist(role, table.name, table.columns)
    table = _expand_conversations(table, mapping)
    roles = infer_text_roles(table, mapping, selection, has_query_table=has_query_table)
    table = _convert_html(table, roles, mapping)
    metadata_columns = []
    if selection.metadata:
        metadata_columns = select_metadata_columns(table, roles, mapping, is_stored=selection.ids)
    corpus, summary = build_corpus(table, roles, selection, metadata_columns)
    if isinstance(corpus, NumberedCorpus) and selection.ids:
        corpus.table_sample = replace(table, records=table.records[:_TABLE_SAMPLE_SIZE])
    return corpus, summary


class TextReader:
    """Reads unlabeled texts, and records the summary and the hash of each input."""

    def __init__(self, arguments: DataArguments) -> None:
        self.inputs: dict[Path, str] = {}
        """The SHA-256 hash of each file that was read."""
        self.summaries: list[InputSummary] = []
        self._arguments = arguments
        self._mapping = ColumnMapping(arguments.columns)
        self._has_query_table = False

    def read_texts(self, source: DataSource, selection: TextSelection = DOCUMENTS) -> Corpus:
        """Read a table, a file of lines, a document or a directory of them, a dataset's texts, or a Python object."""
        self._has_query_table |= selection.side == "query"
        if is_path(source):
            root = self._open_source(source)
            stems = QUERY_STEMS if selection.queries else CORPUS_STEMS
            file = find_dataset_file(root, stems) if root.is_dir() else root
            if file is None:
                return self._log_result(*self.read_document_files(root))
            return self._read_text_file(file, selection)
        name = "the list"
        if is_hub_dataset(source):
            name = source
            source = load_hub_texts(name, queries=selection.queries)
        elif isinstance(source, Mapping) and all(isinstance(text, str) for text in source.values()):
            table = convert_to_table(list(source.items()), name)
            return self._log_result(*build_corpus(table, {"id": [(0,)], "text": [(1,)]}, selection))
        return self._parse_texts(source if detect_layout(source) else convert_to_table(source, name), name, selection)

    def stream(self, source: DataSource) -> Iterator[Document]:
        """Yield the texts of `source` in bounded memory. Their files are not hashed."""
        streamer = TextStreamer(self._mapping, self._arguments.encoding, self.log_summary)
        if is_path(source):
            path = _resolve_existing_path(source)
            yield from streamer.stream_directory(path) if path.is_dir() else streamer.stream_file(path)
        else:
            name = source if is_hub_dataset(source) else "the text"
            rows = load_hub_texts(source, queries=False, streaming=True) if is_hub_dataset(source) else source
            yield from streamer.stream_tables(iter_object_tables(rows, name), name)

    def read_document_files(self, root: Traversable) -> tuple[FileCorpus, InputSummary]:
        """Read a directory or one file as one document per file. The summary is returned and not logged."""
        return read_documents(root, self._arguments.encoding, self.record_input)

    def record_input(self, file: Traversable) -> Traversable:
        """Record the hash of `file` and return `file`. The members of a zip are covered by the zip's hash."""
        if isinstance(file, Path):
            self.inputs[file] = hash_file(file)
        return file

    def log_summary(self, summary: InputSummary) -> None:
        if summary not in self.summaries:
            self.summaries.append(summary)
            logger.info("\n".join(summary.format_lines()))

    def _log_result[T](self, result: T, summary: InputSummary) -> T:
        self.log_summary(summary)
        return result

    def _open_source(self, source: PathLike) -> Traversable:
        """Return the path or, for a zip, its first level that has more than one entry."""
        path = _resolve_existing_path(source)
        if path.suffix.lower() != ".zip" or path.is_dir():
            return path
        self.record_input(path)
        root: Traversable = open_zip(path, str(path))
        while root.is_dir() and len(children := list_children(root)) == 1:
            root = children[0]
        return root

    def _read_table(self, file: Traversable) -> Table | Json:
        """Read a file, or concatenate a directory of shards."""
        if not file.is_dir():
            return read_table(self.record_input(file), self._mapping.get_header_names(), self._arguments.encoding)
        shards = [shard for shard in map(self._read_table, list_children(file)) if isinstance(shard, Table)]
        if any(shard.columns != shards[0].columns for shard in shards):
            raise InputError(f"The files of {file} do not have the same columns.")
        return replace(shards[0], name=str(file), records=[record for shard in shards for record in shard.records])

    def _read_text_file(self, file: Traversable, selection: TextSelection = DOCUMENTS) -> Corpus:
        if parse_file_name(file).suffix == "txt":
            return self._log_result(*_read_line_file(self.record_input(file), self._arguments.encoding, selection))
        if not file.is_dir() and is_document(file):
            return self._log_result(*self.read_document_files(file))
        return self._parse_texts(self._read_table(file), str(file), selection)

    def _parse_texts(self, table: Table | Json, name: str, selection: TextSelection) -> Corpus:
        if not isinstance(table, Table):
            return self._log_result(*parse_layout_texts(table, name, queries=selection.queries))
        corpus, summary = parse_text_table(table, self._mapping, selection, has_query_table=self._has_query_table)
        return self._log_result(corpus, summary)


class DataReader(TextReader):
    """Reads labeled datasets, in addition to unlabeled texts."""

    def read(
        self,
        data: DataSource,
        *,
        validation: DataSource = None,
        test: DataSource = None,
        corpus: DataSource = None,
        queries: DataSource = None,
        unsplit: str = "train",
    ) -> dict[str, RawSplit]:
        """Return the raw splits by name. Rows that are not assigned to a split become the split `unsplit`."""
        references = {}
        if queries is not None:
            references["query_id"] = self.read_texts(queries, QUERIES)
        if corpus is not None:
            references["document_id"] = self.read_texts(corpus)
        splits = self._read_splits(data, references)
        if UNSPLIT in splits:
            splits[unsplit] = splits.pop(UNSPLIT)
        for name, source in (("validation", validation), ("test", test)):
            if source is not None:
                source_splits = self._read_splits(source, references, prefer_source_corpus=True)
                if name not in source_splits and len(source_splits) > 1:
                    raise InputError(f"--{name} has several splits, but no {name} split: {', '.join(source_splits)}.")
                splits[name] = source_splits.get(name) or next(iter(source_splits.values()))

        fallback_corpus = next((split.corpus for split in splits.values() if split.corpus), None)
        splits = {name: self._link_documents(splits[name], fallback_corpus) for name in SPLITS if name in splits}
        task = infer_task(splits, self._arguments)
        logger.info(f"Task: {task}; {TASK_DESCRIPTIONS[task]}.")
        out_of_scope = find_out_of_scope_classes(splits, self._arguments.none) if task is Task.ROUTE else frozenset()
        return {
            name: replace(split, task=task, out_of_scope=out_of_scope, read=tuple(self.summaries))
            for name, split in splits.items()
        }

    def read_pairs_between(self, data: DataSource, left: Corpus, right: Corpus) -> list[Row]:
        """Return the labeled pairs in `data`, which refers to the items of `left` and `right` by id or by text."""
        rows = []
        for split in self._read_splits(data, {"query_id": left, "document_id": right}).values():
            has_document_ids = any(row.document_id for row in split.rows)
            rows += self._link_documents(split, None).rows if has_document_ids else split.rows
        return [row for row in rows if row.is_labeled]

    def _read_splits(
        self, source: DataSource, references: References, *, prefer_source_corpus: bool = False
    ) -> dict[str, RawSplit]:
        """Return the splits of one source. A corpus in `references` replaces its own, unless `prefer_source_corpus`."""
        if not is_path(source) and is_hub_dataset(source):
            dataset = load_hub_dataset(source)
            source = dataset.rows
            if dataset.queries is not None:
                hub_queries = self.read_texts(dataset.queries, QUERIES)
                references = {"query_id": hub_queries, "document_id": self.read_texts(dataset.corpus), **references}
        if is_path(source):
            root = self._open_source(source)
            splits = self._read_directory(root, references) if root.is_dir() else self._read_file(root, references)
        elif isinstance(source, Mapping) and source and all(str(name).lower() in SPLIT_NAMES for name in source):
            splits = {
                SPLIT_NAMES[name.lower()]: _get_only_split(self._read_splits(split_source, references), name)
                for name, split_source in source.items()
            }
        else:
            table = source if detect_layout(source) else convert_to_table(source, "the data")
            splits = self._parse_splits(table, "the data", references)
        corpus = references.get("document_id")
        return {
            name: split if corpus is None or (prefer_source_corpus and split.corpus) else replace(split, corpus=corpus)
            for name, split in splits.items()
        }

    def _read_file(self, file: Traversable, references: References) -> dict[str, RawSplit]:
        if "qrels" in file.name.lower() and "query_id" in references:
            return {UNSPLIT: self._read_qrels(file, references)}
        if parse_file_name(file).suffix not in TABLE_SUFFIXES and is_document(file):
            raise NoPairsError(f"{file} is a document, not a table of queries and their relevant documents.")
        return self._parse_splits(self._read_table(file), str(file), references)

    def _read_directory(self, directory: Traversable, references: References) -> dict[str, RawSplit]:
        corpus_file = find_table(directory, *CORPUS_STEMS)
        corpus = self._read_text_file(corpus_file) if corpus_file else None
        if corpus:
            references = {"document_id": corpus, **references}
        if qrels_files := find_qrels_files(directory):
            if "query_id" not in references and (queries_file := find_table(directory, *QUERY_STEMS)):
                references = {**references, "query_id": self._read_dataset_queries(queries_file)}
            if len(references) < 2:
                raise InputError(f"{directory} has judgments, but lacks {'queries' if corpus else 'corpus'}.jsonl.")
            return {
                name: replace(self._read_qrels(file, references), corpus=corpus) for name, file in qrels_files.items()
            }

        splits = {name: split for name in SPLITS if (split := self._read_named_split(directory, name, references))}
        if not splits and (pairs_file := find_table(directory, "pairs", "data")):
            splits = self._read_file(pairs_file, references)
        if not splits:
            raise NoPairsError(
                f"{directory} holds no dataset. Expected train.*, validation.* and test.* tables, "
                "or BEIR's corpus.jsonl, queries.jsonl and qrels/."
            )
        if isinstance(directory, Path):
            self._log_unread_files(directory, len(splits))
        return {name: replace(split, corpus=split.corpus or corpus) for name, split in splits.items()}

    def _read_named_split(self, directory: Traversable, name: str, references: References) -> RawSplit | None:
        """Read the table or the subdirectory that is named after the split `name`, if there is one."""
        stems = [stem for stem, split_name in SPLIT_NAMES.items() if split_name == name]
        if file := find_table(directory, *stems):
            split = _get_only_split(self._read_file(file, references), name)
            if corpus_file := find_table(directory, *(f"{stem}.corpus" for stem in stems)):
                return replace(split, corpus=self._read_text_file(corpus_file))
            return split
        for child in list_children(directory):
            if child.is_dir() and child.name.lower() in stems:
                return _get_only_split(self._read_directory(child, references), name)
        return None

    def _log_unread_files(self, directory: Path, split_count: int) -> None:
        names = [child.name for child in list_children(directory) if child.is_file() and child not in self.inputs]
        if names:
            name = describe_source(directory)
            self.log_summary(InputSummary(name=name, rows=split_count, unread=names, notes=["a directory of splits"]))

    def _read_dataset_queries(self, file: Traversable) -> Corpus:
        """Read a dataset's queries as a table, even from a .txt file. `text=` and `id=` do not apply to it."""
        table = self._read_table(file)
        if not isinstance(table, Table):
            raise InputError(f"{file} holds a whole dataset, not a table of queries.")
        assignments = [f"{role}={spec}" for role, spec in self._mapping.items if role.startswith(("query", "document"))]
        mapping = ColumnMapping(",".join([*assignments, f"{IGNORE}={ALL_COLUMNS}"]))
        roles = infer_text_roles(table, mapping, QUERIES, has_query_table=True)
        return self._log_result(*build_corpus(table, roles, QUERIES))

    def _read_qrels(self, file: Traversable, references: References) -> RawSplit:
        if has_named_columns(file, self._arguments.encoding):
            return _get_only_split(self._parse_splits(self._read_table(file), str(file), references), file.name)
        rows = self._link_queries(read_qrels_rows(self.record_input(file), self._arguments), references["query_id"])
        example = summarize_row(rows[0], has_grade=True)
        self.log_summary(InputSummary(name=file.name, rows=len(rows), example=example, notes=["judgments by id"]))
        return RawSplit(rows, Task.SEARCH, is_qrels=True)

    def _parse_splits(self, table: Table | Json, name: str, references: References) -> dict[str, RawSplit]:
        if not isinstance(table, Table):
            return {UNSPLIT: self._log_result(*parse_layout_split(table, name))}
        roles, splits, summary = parse_pair_table(table, self._mapping, references, self._arguments)
        self.log_summary(summary)
        if self._arguments.task is None and any(split.task is Task.SIMILARITY for split in splits.values()):
            # A later split may have too few labels to show that they are similarities.
            self._arguments = replace(self._arguments, task="similarity")
        if "query" in roles:
            return splits
        return {
            split_name: split.replace_rows(self._link_queries(split.rows, references["query_id"]))
            for split_name, split in splits.items()
        }

    def _link_queries(self, rows: list[Row], queries: Corpus) -> list[Row]:
        check_has_id_column(queries, rows, "query", self._mapping, has_query_table=self._has_query_table)
        return link_queries(rows, queries)

    def _link_documents(self, split: RawSplit, fallback_corpus: Corpus | None) -> RawSplit:
        if any(row.document_id for row in split.rows):
            check_has_id_column(
                split.corpus, split.rows, "document", self._mapping, has_query_table=self._has_query_table
            )
        elif split.corpus is None:
            return split
        return link_documents(split, fallback_corpus, self._arguments.same)


def _resolve_existing_path(source: PathLike) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"No file or directory {path}. Check the path.")
    return path


def _read_line_file(file: Traversable, encoding: str | None, selection: TextSelection) -> tuple[Corpus, InputSummary]:
    """Read each line as a text whose id is its line number."""
    data = read_bytes(file)
    encoding = encoding or detect_encoding(data)
    documents = iter_line_documents(decode_lines(data, str(file), encoding), str(file))
    corpus = NumberedCorpus(
        {str(number): document for number, document in enumerate(documents, 1) if document.body or not selection.ids}
    )
    if not corpus:
        raise InputError(f"{file} is empty.")
    example = {"text": truncate_text(next(iter(corpus.values())).text, 80)}
    summary = InputSummary(name=file.name, rows=len(corpus), encoding=encoding, example=example, notes=[LINE_FILE_NOTE])
    return corpus, summary


def _expand_conversations(table: Table, mapping: ColumnMapping) -> Table:
    index = mapping.find_conversation_column(table.columns)
    return table if index is None else expand_conversations(table, index)


def _convert_html(table: Table, roles: Roles, mapping: ColumnMapping) -> Table:
    """Convert HTML cells to text. A table of plain strings is recognized in one pass and not parsed."""
    indices = get_assigned_indices({role: roles[role] for role in HTML_ROLES if role in roles})
    cells = (row[index] for _, row in table.records for index in indices)
    # A list that is written as JSON may escape `<` and `&` with a backslash.
    if all(isinstance(cell, str) and "<" not in cell and "&" not in cell and "\\" not in cell for cell in cells):
        return table
    return convert_html_cells(table, roles, mapping)


def _get_only_split(splits: dict[str, RawSplit], name: str) -> RawSplit:
    """Return the rows of a source that must hold a single split."""
    if len(splits) > 1:
        raise InputError(f"The {name} data has rows of several splits: {', '.join(splits)}. Pass it as DATA instead.")
    return next(iter(splits.values()))
