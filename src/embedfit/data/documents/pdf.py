"""Extract the text layer of a PDF with PDFium, and report the pages that have none."""

import math
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from embedfit.data.documents.extraction import Extraction, UnreadableDocument
from embedfit.data.documents.hyphenation import resolve_hyphens
from embedfit.data.text_builder import TextBuilder
from embedfit.utils.console import truncate_text

_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe.
_LINE = re.compile(r"\S[^\r\n]*")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNMAPPED_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
_MAX_UNMAPPED_FRACTION = 0.3
_SAMPLED_CHARACTERS = 50
_MAX_STAMP_LENGTH = 80
"""The most characters that a page number or a scanner's stamp adds to a scanned page."""
_MIN_SCAN_COVERAGE = 0.8
_MIN_OUTLINED_GLYPHS = 100
_MIN_HEADING_SCALE = 1.15
_MAX_HEADING_LENGTH = 120


class _Line(NamedTuple):
    text: str
    font_size: float
    outline_level: int
    """The level of the bookmark that names this line, or 0."""


def extract_pdf_text(data: bytes) -> Extraction:
    import pypdfium2

    pages = []
    unreadable_pages = []
    with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(data)) as document:
        outline = _read_outline(document)
        for page_index in range(len(document)):
            try:
                lines = _read_page(document, page_index, outline[page_index])
            except pypdfium2.PdfiumError:
                lines = None
            if lines is None:
                unreadable_pages.append(page_index + 1)
            else:
                pages.append(lines)
    text = resolve_hyphens(_join_pages(pages))
    if not text:
        raise UnreadableDocument("no readable text; a scan needs OCR first")
    if not unreadable_pages:
        return Extraction(text)
    numbers = truncate_text(", ".join(map(str, unreadable_pages)), 40)
    noun = "page" if len(unreadable_pages) == 1 else "pages"
    return Extraction(text, f"no readable text on {noun} {numbers}; a scan needs OCR first")


def _normalize_title(title: str) -> str:
    """Keep only letters, because a bookmark may omit its heading's number."""
    return "".join(filter(str.isalpha, title)).casefold()


def _read_outline(document: Any) -> defaultdict[int, dict[str, int]]:
    """Return the heading levels by page index and normalized title."""
    outline: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for bookmark in document.get_toc():
        if (destination := bookmark.get_dest()) and (title := _normalize_title(bookmark.get_title())):
            outline[destination.get_index()][title] = bookmark.level + 1
    return outline


def _read_page(document: Any, page_index: int, heading_levels: dict[str, int]) -> list[_Line] | None:
    """Return the lines of a page, or None if it shows content that has no readable text."""
    _flatten_annotations(document, page_index)
    with closing(document[page_index]) as page, closing(page.get_textpage()) as text_page:
        text = text_page.get_text_range(errors="replace")
        if _has_glyph_numbers(text_page, text) or _is_scanned(page, text):
            return None
        return list(_split_lines(text_page, text, heading_levels))


def _flatten_annotations(document: Any, page_index: int) -> None:
    """Merge form values and typed annotations into the in-memory page, whose text otherwise omits them."""
    from pypdfium2 import raw

    with closing(document[page_index]) as page:
        for annotation_index in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, annotation_index)
            subtype = raw.FPDFAnnot_GetSubtype(annotation)
            raw.FPDFPage_CloseAnnot(annotation)
            if subtype in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
                raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
                return


def _has_glyph_numbers(text_page: Any, text: str) -> bool:
    """Detect fonts without a Unicode mapping, for which PDFium returns character codes in place of text."""
    from pypdfium2 import raw

    characters = "".join(text.split())
    if len(_UNMAPPED_CHARACTER.findall(characters)) > _MAX_UNMAPPED_FRACTION * len(characters):
        return True
    character_count = text_page.count_chars()
    sample = range(0, character_count, max(1, character_count // _SAMPLED_CHARACTERS))
    error_count = sum(raw.FPDFText_HasUnicodeMapError(text_page, index) == 1 for index in sample)
    # TeX's bitmap fonts have no mapping either, but their codes are ASCII and so read as lowercase prose.
    return 2 * error_count > len(sample) and 3 * len(re.findall("[a-z]", characters)) < len(characters)


def _is_scanned(page: Any, text: str) -> bool:
    """Detect a page whose content is an image, or text converted to outlines. A blank page is neither."""
    from pypdfium2 import raw

    if len(text.strip()) > _MAX_STAMP_LENGTH:
        return False
    images = list(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    if not text.strip():
        return bool(images) or sum(1 for _ in page.get_objects([raw.FPDF_PAGEOBJ_PATH])) >= _MIN_OUTLINED_GLYPHS
    image_area = sum((right - left) * (top - bottom) for left, bottom, right, top in (i.get_bounds() for i in images))
    return bool(image_area >= _MIN_SCAN_COVERAGE * page.get_width() * page.get_height())


def _split_lines(text_page: Any, text: str, heading_levels: dict[str, int]) -> Iterator[_Line]:
    for line in _LINE.finditer(text):
        content = _UNMAPPED_CHARACTER.sub(" ", line[0].translate(_LIGATURES))
        font_size = min(
            _get_font_size(text_page, offset) for offset in (line.start(), line.start() + len(line[0].rstrip()) - 1)
        )
        yield _Line(content, font_size, heading_levels.get(_normalize_title(content), 0) if heading_levels else 0)


def _get_font_size(text_page: Any, text_offset: int) -> float:
    """Return the displayed size: some producers set every font to size 1, and scale it with the text matrix."""
    from pypdfium2 import raw

    character_index = raw.FPDFText_GetCharIndexFromTextIndex(text_page, text_offset)
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, character_index, matrix)
    return float(round(raw.FPDFText_GetFontSize(text_page, character_index) * math.hypot(matrix.c, matrix.d), 1))


def _join_pages(pages: list[list[_Line]]) -> str:
    """Take headings from the outline. If it names no line, take them from font sizes."""
    lines = [line for page in pages for line in page]
    character_counts: Counter[float] = Counter()
    for line in lines:
        character_counts[line.font_size] += len(line.text)
    body_size = max(character_counts, key=character_counts.__getitem__, default=0)
    has_outline = any(line.outline_level for line in lines)
    builder = TextBuilder()
    for page in pages:
        for line in page:
            is_large = line.font_size > _MIN_HEADING_SCALE * body_size and len(line.text) <= _MAX_HEADING_LENGTH
            if level := line.outline_level if has_outline else 2 * (is_large and bool(_normalize_title(line.text))):
                builder.add_block(line.text, level)
            else:
                builder.add_text(f"{line.text}\n")
        builder.end_block()
    return builder.build_text()
