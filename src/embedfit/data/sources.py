"""The source stage: list the files of a directory or a zip, and find those that make up a dataset."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import msgspec

from embedfit.config.options import DataSource
from embedfit.data.documents import DOCUMENT_SUFFIXES
from embedfit.data.hub import HUB_PREFIX
from embedfit.data.tables import TABLE_SUFFIXES, parse_file_name
from embedfit.data.types import SPLIT_NAMES, UNSPLIT
from embedfit.utils.errors import InputError
from embedfit.utils.files import read_bytes

CORPUS_STEMS = ("corpus", "collection", "documents")
QUERY_STEMS = ("queries", "topics")

_README_NAME = re.compile(r"(readme|licen[cs]e|notice|citation)\.\w+", re.IGNORECASE)
_DEPENDENCY_DIRECTORIES = ("node_modules", "__pycache__")
_INDEX_GENERATION = re.compile(r"data-\d+")
_OUTPUT_MANIFESTS = (
    ("an index", "index.json", {"format", "generation", "model_sha256"}),
    ("a run directory", "receipt.json", {"command", "settings", "phases", "inputs"}),
    ("a run directory", "checkpoint/run.json", {"identity", "started"}),
)
"""For each directory that embedfit writes: its description, its manifest, and keys that every format version has."""


class Entry(NamedTuple):
    id: str
    """The path from the root, with forward slashes. A directory's ends in a slash."""
    file: Traversable
    skip_reason: str = ""
    """Empty for a regular file."""
    unreadable: bool = False
    """Whether the entry is skipped because of a failure, as opposed to an exclusion."""


def list_children(directory: Traversable) -> list[Traversable]:
    """Return the entries in name order, without hidden files and Office's lock files."""
    entries = (child for child in directory.iterdir() if child.name)
    visible = (child for child in entries if not child.name.startswith((".", "__MACOSX", "~$")))
    return sorted(visible, key=lambda child: child.name)


def escape_name(name: str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with backslash escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def walk_directory(root: Traversable) -> list[Entry]:
    """Return the entries in path order. Each directory is visited once, by its real path if that is under `root`."""
    entries = []
    visited = set(root.resolve().parents) if isinstance(root, Path) else set()
    pending = deque([Entry("", root)])
    while pending:
        directory = pending.popleft()
        if isinstance(directory.file, Path):
            if (real_path := directory.file.resolve()) in visited:
                entries.append(directory._replace(skip_reason="a link to a parent, or to a directory already read"))
                continue
            visited.add(real_path)
        try:
            listing = [_classify_entry(child, directory.id) for child in list_children(directory.file)]
        except OSError as error:
            if not directory.id:
                raise InputError(f"Cannot list {root}: {error.strerror}.") from error
            entries.append(directory._replace(skip_reason=f"cannot be listed: {error.strerror}", unreadable=True))
            continue
        for entry in listing:
            if entry.skip_reason or not entry.id.endswith("/"):
                entries.append(entry)
            elif isinstance(entry.file, Path) and entry.file.is_symlink():
                pending.append(entry)
            else:
                pending.appendleft(entry)
    return sorted(entries, key=lambda entry: entry.id.split("/"))


def _classify_entry(child: Traversable, prefix: str) -> Entry:
    name = escape_name(child.name)
    is_directory = child.is_dir()
    entry = Entry(f"{prefix}{name}{'/' if is_directory else ''}", child)
    if name != child.name:
        return entry._replace(skip_reason="the name is not UTF-8; rename it")
    if is_directory:
        return entry._replace(skip_reason=_get_exclusion_reason(child))
    if child.is_file():
        return entry
    is_dangling = isinstance(child, Path) and child.is_symlink() and not child.exists()
    reason = "a dangling link" if is_dangling else "not an accessible regular file"
    return entry._replace(skip_reason=reason, unreadable=True)


def _get_exclusion_reason(directory: Traversable) -> str:
    if directory.name in _DEPENDENCY_DIRECTORIES or (directory / "pyvenv.cfg").is_file():
        return "installed dependencies"
    for description, manifest_name, keys in _OUTPUT_MANIFESTS:
        if keys <= _read_manifest_keys(directory / manifest_name):
            return description
    return "an index" if _has_index_arrays(directory) else ""


def _read_manifest_keys(file: Traversable) -> set[str]:
    try:
        return set(msgspec.json.decode(read_bytes(file), type=dict[str, msgspec.Raw])) if file.is_file() else set()
    except (ValueError, RecursionError, msgspec.DecodeError):
        return set()


def _has_index_arrays(directory: Traversable) -> bool:
    """Recognize an index whose manifest is damaged."""
    if not (directory / "index.json").is_file():
        return False
    generations = (child for child in directory.iterdir() if _INDEX_GENERATION.fullmatch(child.name))
    return any((generation / "ids-bounds.npy").is_file() for generation in generations)


def iter_files(directory: Traversable) -> Iterator[tuple[str, Traversable]]:
    """Yield the relative path of each regular file that `walk_directory` does not skip, and the file."""
    return ((entry.id, entry.file) for entry in walk_directory(directory) if not entry.skip_reason)


def is_hub_dataset(source: DataSource) -> bool:
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def is_document(file: Traversable) -> bool:
    return parse_file_name(file).suffix in DOCUMENT_SUFFIXES


def find_dataset_file(directory: Traversable, stems: Sequence[str]) -> Traversable | None:
    """Return a dataset's table with one of `stems`, or None for a directory of documents, whatever their names."""
    children = list_children(directory)
    file_names = [parse_file_name(child) for child in children if child.is_file()]
    table_stems = {stem for stem, suffix in file_names if suffix in TABLE_SUFFIXES and suffix != "txt"}
    is_dataset = find_qrels_files(directory) or table_stems & {*SPLIT_NAMES, *QUERY_STEMS, "pairs"}
    if is_dataset or len(file_names) == len(children) == 1:
        return find_table(directory, *stems)
    if table_stems.isdisjoint(stems):
        return None
    table_file = find_table(directory, *stems)
    for name, file in iter_files(directory):
        if is_document(file) and not _README_NAME.fullmatch(name):
            raise InputError(
                f"{directory} holds both a table, {table_file and table_file.name}, and documents such as {name}. "
                "Pass the table itself, or move it out of the directory."
            )
    return table_file


def find_table(directory: Traversable, *stems: str) -> Traversable | None:
    """Return the only table with one of `stems`, or the directory of its shards."""
    file_names = {child.name: parse_file_name(child) for child in list_children(directory) if child.is_file()}
    matches = [name for name, (stem, suffix) in file_names.items() if stem in stems and suffix in TABLE_SUFFIXES]
    if not matches and stems[0] in ("corpus", "queries") and _is_sharded_table(directory / stems[0]):
        return directory / stems[0]
    if len(matches) > 1:
        raise InputError(f"{directory} has both {matches[0]} and {matches[1]}. Keep one.")
    return directory / matches[0] if matches else None


def find_qrels_files(directory: Traversable) -> dict[str, Traversable]:
    """Return the qrels files by split, such as `qrels/test.tsv`, `qrels.test.txt`, `test.qrels` or `qrels.txt`."""
    files_by_split: dict[str, Traversable] = {}
    is_hub_snapshot = _is_sharded_table(directory / "corpus") and _is_sharded_table(directory / "queries")
    for child in list_children(directory):
        if "qrels" in child.name.lower() or (is_hub_snapshot and child.name in ("data", "default")):
            for file in list_children(child) if child.is_dir() else [child]:
                words = re.split(r"[\W_]+", file.name.lower())
                split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), UNSPLIT)
                if files_by_split.setdefault(split, file) is not file:
                    raise InputError(f"{directory} has both {files_by_split[split].name} and {file.name}. Keep one.")
    if UNSPLIT in files_by_split and len(files_by_split) > 1:
        raise InputError(f"{files_by_split[UNSPLIT]} names no split. Put train, dev or test in its name, or remove it.")
    return files_by_split


def _is_sharded_table(directory: Traversable) -> bool:
    """Return whether `directory` holds one table in several files, as a snapshot of a Hub dataset does."""
    if not directory.is_dir():
        return False
    return {parse_file_name(file).suffix for file in list_children(directory)} in ({"parquet"}, {"jsonl"})
