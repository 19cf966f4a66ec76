"""Read one file as one document. Each module of this package extracts the text of one format."""

import re
from collections.abc import Callable
from importlib.resources.abc import Traversable

from embedfit.data.documents.docx import extract_docx_text
from embedfit.data.documents.extraction import EmptyDocument, Extraction, UnreadableDocument
from embedfit.data.documents.front_matter import promote_title
from embedfit.data.documents.markdown import extract_markdown_text, extract_mdx_text
from embedfit.data.documents.odt import extract_odt_text
from embedfit.data.documents.pdf import extract_pdf_text
from embedfit.data.html_text import extract_html_text
from embedfit.data.tables import parse_file_name
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import EmbedfitError, require_extra, summarize_error
from embedfit.utils.files import check_text_length, decode_lines, read_bytes

__all__ = [
    "DOCUMENT_SUFFIXES",
    "EmptyDocument",
    "UnreadableDocument",
    "check_encoding",
    "extract_document",
    "is_binary",
]

DOCUMENT_SUFFIXES = ("txt", "md", "markdown", "mdx", "html", "htm", "rst", "pdf", "docx", "doc", "odt")

_CONTROL_CHARACTER = re.compile("[\0-\x07\x0e-\x1a\x1c-\x1f]")
_SAMPLE_LENGTH = 65536
_MAX_CONTROL_FRACTION = 0.03
_REQUIRED_MODULES = {"rst": "docutils", "pdf": "pypdfium2", "docx": "defusedxml", "odt": "defusedxml"}
_BINARY_EXTRACTORS: dict[str, Callable[[bytes], Extraction]] = {
    "pdf": extract_pdf_text,
    "docx": extract_docx_text,
    "odt": extract_odt_text,
}


def extract_document(file: Traversable, encoding: str | None = None) -> Extraction:
    """Extract a file's text. Raise `UnreadableDocument` for a fault of this file, and `EmbedfitError` for any other."""
    suffix = parse_file_name(file).suffix
    if suffix == "doc":
        raise UnreadableDocument("Word 97-2003 format; save it as .docx, or run: soffice --convert-to docx FILE")
    if module := _REQUIRED_MODULES.get(suffix):
        require_extra(module, "documents")
    check_encoding(encoding)
    try:
        data = read_bytes(file)
        if suffix in _BINARY_EXTRACTORS:
            extraction = _BINARY_EXTRACTORS[suffix](data)
        else:
            extraction = Extraction(_extract_markup_text(_decode_text(data, str(file), encoding), suffix))
        check_text_length(extraction.text, str(file))
    except EmbedfitError as error:
        raise UnreadableDocument(summarize_error(error).replace(str(file), "the file").removesuffix(".")) from error
    except Exception as error:  # Parsers raise many unrelated types for a damaged file.
        raise UnreadableDocument(f"cannot be parsed: {truncate_text(summarize_error(error), 80)}") from error
    if not extraction.text.strip():
        raise UnreadableDocument(extraction.unread_part) if extraction.unread_part else EmptyDocument("no text")
    return extraction


def check_encoding(encoding: str | None) -> None:
    """Raise `InputError` for an unknown `encoding`, which must not be reported as the fault of one file."""
    list(decode_lines(b"", "", encoding or "utf-8"))


def is_binary(text: str) -> bool:
    """Return whether the start of `text` has too many control characters to be a text."""
    sample = text[:_SAMPLE_LENGTH]
    return len(_CONTROL_CHARACTER.findall(sample)) > _MAX_CONTROL_FRACTION * len(sample)


def _decode_text(data: bytes, name: str, encoding: str | None) -> str:
    text = "".join(decode_lines(data, name, encoding))
    if is_binary(text):
        raise UnreadableDocument("binary content")
    return text


def _extract_markup_text(source: str, suffix: str) -> str:
    if suffix in ("html", "htm"):
        return extract_html_text(source)
    if suffix == "rst":
        from embedfit.data.documents.rst import extract_rst_text

        return extract_rst_text(source)
    if suffix == "txt":
        return promote_title(source)
    return promote_title(source, extract_mdx_text if suffix == "mdx" else extract_markdown_text)
