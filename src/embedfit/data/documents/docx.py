"""Extract the visible text of a Word (DOCX) file from its XML parts."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from embedfit.data.documents.extraction import Extraction
from embedfit.data.documents.office_xml import open_package, parse_part
from embedfit.data.text_builder import TextBuilder

_SUPPLEMENTARY_PARTS = ("diagramData", "footnotes", "endnotes", "header", "footer")
"""The relationship types of the parts whose text follows the body, in order."""
_SKIPPED_TAGS = frozenset({"del", "moveFrom", "pPr", "rPr", "rt", "sdtPr"})
_CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_MATH_OPERANDS = frozenset({"oMath", "num", "den", "deg", "lim", "fName", "mr"})
_HEADING_STYLE = re.compile(r"heading ?([1-9])|title", re.IGNORECASE)
_BODY_OUTLINE_LEVEL = 9


def extract_docx_text(data: bytes) -> Extraction:
    package = open_package(data)
    main_part = next(_find_related_parts(package, "", "officeDocument"), "word/document.xml")
    document = parse_part(package, main_part)
    styles = [parse_part(package, name) for name in _find_related_parts(package, main_part, "styles")]
    reader = _PartReader({style.get("styleId", ""): style for root in styles for style in root.iter("style")})
    texts = [reader.extract_text(document)]
    for relationship in _SUPPLEMENTARY_PARTS:
        part_names = dict.fromkeys(_find_related_parts(package, main_part, relationship))
        texts += [reader.extract_text(parse_part(package, name)) for name in part_names]
    has_chunk = document.find(".//altChunk") is not None
    unread_part = "embedded content is not read; save the file again in Word" if has_chunk else ""
    return Extraction("\n\n".join(filter(None, dict.fromkeys(texts))), unread_part)


def _find_related_parts(package: zipfile.Path, source_part: str, relationship: str) -> Iterator[str]:
    directory, name = posixpath.split(source_part)
    relationships_part = posixpath.join(directory, "_rels", f"{name}.rels")
    if not (package / relationships_part).exists():
        return
    for element in parse_part(package, relationships_part):
        target = posixpath.normpath(posixpath.join(directory, element.get("Target", ""))).lstrip("/")
        if element.get("Type", "").endswith(f"/{relationship}") and (package / target).exists():
            yield target


class _PartReader:
    def __init__(self, styles: dict[str, Element]) -> None:
        self._styles = styles

    def extract_text(self, root: Element) -> str:
        builder = TextBuilder()
        self._add_blocks(root, builder)
        return builder.build_text()

    def _add_blocks(self, parent: Element, builder: TextBuilder) -> None:
        for element in _select_children(parent):
            if element.tag != "p":
                self._add_blocks(element, builder)
                continue
            styles = list(self._resolve_styles(element.find("pPr/pStyle")))
            text_boxes: list[Element] = []
            self._add_runs(element, styles, text_boxes, builder)
            builder.end_block(_get_heading_level([element, *styles]))
            for text_box in text_boxes:
                self._add_blocks(text_box, builder)

    def _add_runs(
        self, parent: Element, paragraph_styles: list[Element], text_boxes: list[Element], builder: TextBuilder
    ) -> None:
        """Add a paragraph's inline content. Text boxes are collected, so that they do not interrupt a sentence."""
        for element in _select_children(parent):
            if element.tag == "t":
                builder.add_text(element.text or "")
            elif element.tag in _CHARACTERS:
                builder.add_text(_CHARACTERS[element.tag])
            elif element.tag in ("txbxContent", "txBody"):
                text_boxes.append(element)
            elif element.tag != "r" or not self._is_hidden(element, paragraph_styles):
                if element.tag == "sup" or element.find("rPr/vertAlign[@val='superscript']") is not None:
                    builder.start_superscript()
                separator = " " if element.tag in _MATH_OPERANDS else ""
                builder.add_text(separator)
                self._add_runs(element, paragraph_styles, text_boxes, builder)
                builder.add_text(separator)

    def _is_hidden(self, run: Element, paragraph_styles: list[Element]) -> bool:
        sources = [run, *self._resolve_styles(run.find("rPr/rStyle")), *paragraph_styles]
        vanish = _find_property(sources, "rPr/vanish")
        return vanish is not None and vanish.get("val") not in ("0", "false", "off")

    def _resolve_styles(self, reference: Element | None) -> Iterator[Element]:
        """Yield the referenced style, and then the styles that it is based on."""
        visited = set()
        while reference is not None and (style_id := reference.get("val", "")) in self._styles:
            if style_id in visited:
                return
            visited.add(style_id)
            yield self._styles[style_id]
            reference = self._styles[style_id].find("basedOn")


def _select_children(parent: Element) -> list[Element]:
    """Return the children that hold current text. The alternatives of `AlternateContent` repeat each other."""
    return (
        parent[:1]
        if parent.tag == "AlternateContent"
        else [child for child in parent if child.tag not in _SKIPPED_TAGS]
    )


def _find_property(sources: list[Element], path: str) -> Element | None:
    return next((element for source in sources for element in source.iterfind(path)), None)


def _get_heading_level(sources: list[Element]) -> int:
    """Return the heading level of a paragraph followed by its styles, or 0 for body text."""
    if (outline := _find_property(sources, "pPr/outlineLvl")) is not None and outline.get("val", "").isdecimal():
        level = int(outline.attrib["val"])
        return level + 1 if level < _BODY_OUTLINE_LEVEL else 0
    name = _find_property(sources, "name")
    heading = None if name is None else _HEADING_STYLE.fullmatch(name.get("val", ""))
    return int(heading[1] or 1) if heading else 0
