"""Read a directory of files, or a single file, as a corpus with one document per file."""

from collections.abc import Callable
from importlib.resources.abc import Traversable
from pathlib import Path

from embedfit.data.documents import EmptyDocument, UnreadableDocument, extract_document
from embedfit.data.sources import Entry, escape_name, is_document, walk_directory
from embedfit.data.types import Document, FileCorpus, InputSummary
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError


def read_documents(
    root: Traversable, encoding: str | None, record_input: Callable[[Traversable], Traversable]
) -> tuple[FileCorpus, InputSummary]:
    """Return the documents by relative path, and a summary that lists the skipped files, failures first."""
    corpus = FileCorpus()
    failures: dict[str, str] = {}
    exclusions = []
    unreadable_ids = set()
    for entry in walk_directory(root) if root.is_dir() else [Entry(escape_name(root.name), root)]:
        if entry.unreadable:
            failures[entry.id] = entry.skip_reason
            unreadable_ids.add(f"{entry.id.removesuffix('/')}/")  # A dangling link may have pointed to a directory.
        elif entry.skip_reason:
            exclusions.append(f"{entry.id} ({entry.skip_reason})")
        elif not is_document(entry.file):
            exclusions.append(entry.id)
        else:
            try:
                extraction = extract_document(record_input(entry.file), encoding)
            except EmptyDocument as error:
                exclusions.append(f"{entry.id} ({error})")
            except UnreadableDocument as error:
                failures[entry.id] = str(error)
            except OSError as error:
                failures[entry.id] = f"cannot be opened: {error.strerror}"
            else:
                corpus[entry.id] = Document(extraction.text)
                if extraction.unread_part:
                    failures[entry.id] = extraction.unread_part
    corpus.unreadable = frozenset({*failures, *unreadable_ids})
    skipped = [*(f"{document_id} ({reason})" for document_id, reason in failures.items()), *exclusions]
    if not corpus:
        details = f" Not read: {truncate_text(', '.join(skipped), 300)}." if skipped else ""
        raise InputError(f"{root} holds no corpus table, and no documents that embedfit can read.{details}")
    first_id, first_document = next(iter(corpus.items()))
    example = {"id": first_id, "text": truncate_text(first_document.text, 80)}
    name = escape_name(root.resolve().name if isinstance(root, Path) else root.name)
    return corpus, InputSummary(
        name=name, rows=len(corpus), unread=skipped, example=example, notes=["one document per file"]
    )
