"""Extract the visible text of an OpenDocument (ODT) file from its XML parts."""

import re
from xml.etree.ElementTree import Element

from embedfit.data.documents.extraction import Extraction
from embedfit.data.documents.office_xml import open_package, parse_part
from embedfit.data.text_builder import TextBuilder

_SKIPPED_TAGS = frozenset(
    {"annotation", "binary-data", "forms", "note-citation", "page-number", "ruby-text", "script", "tracked-changes"}
)
_CHARACTERS = {"s": " ", "tab": " ", "line-break": "\n"}
_PARAGRAPH_TAGS = ("p", "h")
_ANCHORED_TAGS = ("note", "frame")
_SUPERSCRIPT_POSITION = re.compile(r"super|[1-9]")


def extract_odt_text(data: bytes) -> Extraction:
    package = open_package(data)
    parts = [parse_part(package, "content.xml")]
    if (package / "styles.xml").exists():
        parts.append(parse_part(package, "styles.xml"))
    builder = TextBuilder()
    for part in parts:
        # Each part has its own automatic styles, whose names may collide with those of the other.
        styles = {style.get("name", ""): style for root in (*parts, part) for style in root.iter("style")}
        reader = _ContentReader(styles, builder)
        for content in (*part.iterfind("body"), *part.iterfind("master-styles")):
            reader.add_block(content)
    return Extraction(builder.build_text())


class _ContentReader:
    def __init__(self, styles: dict[str, Element], builder: TextBuilder) -> None:
        self._styles = styles
        self._builder = builder

    def add_block(self, element: Element) -> None:
        if self._is_hidden(element):
            return
        if element.tag not in _PARAGRAPH_TAGS:
            for child in element:
                self.add_block(child)
            return
        anchored: list[Element] = []
        self._add_spans(element, anchored)
        level = element.get("outline-level", "")
        self._builder.end_block(int(level) if level.isdecimal() else int(element.tag == "h"))
        for child in anchored:
            self.add_block(child)

    def _add_spans(self, parent: Element, anchored: list[Element]) -> None:
        """Add a paragraph's inline content. Notes and shapes are collected, so that they interrupt no sentence."""
        self._builder.add_text((parent.text or "").replace("\n", " "))
        for element in parent:
            if element.tag in _CHARACTERS:
                self._builder.add_text(_CHARACTERS[element.tag])
            elif element.tag in (*_ANCHORED_TAGS, *_PARAGRAPH_TAGS):
                anchored.append(element)
            elif not self._is_hidden(element):
                if _SUPERSCRIPT_POSITION.match(self._get_text_property(element, "text-position")):
                    self._builder.start_superscript()
                self._add_spans(element, anchored)
            self._builder.add_text((element.tail or "").replace("\n", " "))

    def _is_hidden(self, element: Element) -> bool:
        return (
            element.tag in _SKIPPED_TAGS
            or element.get("is-hidden") == "true"
            or (element.tag == "section" and element.get("display") == "none")
            or self._get_text_property(element, "display") == "none"
        )

    def _get_text_property(self, element: Element, name: str) -> str:
        """Look a property up in the element's style, and then in that style's ancestors."""
        style_name = element.get("style-name")
        visited = set()
        while style_name in self._styles and style_name not in visited:
            visited.add(style_name)
            style = self._styles[style_name]
            if (properties := style.find(f"text-properties[@{name}]")) is not None:
                return properties.attrib[name]
            style_name = style.get("parent-style-name")
        return ""
