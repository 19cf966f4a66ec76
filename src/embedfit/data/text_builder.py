"""Assemble the nodes of a parse tree into plain text whose only markup is Markdown's ATX headings."""

import re

_STRUCTURAL_LINE = re.compile(r"^ {0,3}(?=#{1,6}(?:\s|$)|```|~~~|(?:=+|-+)[ \t]*$)", re.MULTILINE)
_WORD_SUFFIX = re.compile(r"[^\W\d_]{3}\Z")
_INVISIBLE_CHARACTERS = str.maketrans("", "", "\u00ad\u2060\ufeff\0")


class TextBuilder:
    """Collect inline text into blocks, which the result separates with blank lines."""

    def __init__(self) -> None:
        self._blocks: list[str] = []
        self._fragments: list[str] = []
        self._superscript_pending = False

    def add_text(self, text: str) -> None:
        if not text:
            return
        if self._superscript_pending and text[0].isdigit():
            # An exponent must not merge with its base, nor a footnote number with its word. Units such as m2 do merge.
            preceding = "".join(self._fragments[-3:])[-3:]
            if preceding[-1:].isdigit():
                self._fragments.append("^")
            elif _WORD_SUFFIX.match(preceding):
                self._fragments.append(" ")
        self._superscript_pending = False
        self._fragments.append(text)

    def start_superscript(self) -> None:
        self._superscript_pending = True

    def end_block(self, heading_level: int = 0, *, preformatted: bool = False) -> None:
        """Close the current block. Whitespace is collapsed within each line, unless `preformatted` is set."""
        text = "".join(self._fragments).translate(_INVISIBLE_CHARACTERS)
        self._fragments.clear()
        if not text.strip():
            return
        if heading_level:
            self._blocks.append(f"{'#' * min(heading_level, 6)} {' '.join(text.split())}")
            return
        lines = [line.rstrip() if preformatted else " ".join(line.split()) for line in text.splitlines()]
        # Indentation keeps a line such as a shell comment from being parsed as a heading, an underline or a fence.
        self._blocks.append(_STRUCTURAL_LINE.sub("    ", "\n".join(lines).strip("\n")))

    def add_block(self, text: str, heading_level: int = 0, *, preformatted: bool = False) -> None:
        self.end_block()
        self.add_text(text)
        self.end_block(heading_level, preformatted=preformatted)

    def build_text(self) -> str:
        self.end_block()
        return "\n\n".join(self._blocks)
