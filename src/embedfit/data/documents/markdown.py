"""Extract the text of Markdown and MDX from markdown-it's tokens."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, reference
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from embedfit.data.html_text import BLOCK_TAGS, HEADING_LEVELS, SEPARATED_TAGS, add_html_fragment
from embedfit.data.text_builder import TextBuilder

_MAX_NESTING = 200
_FORMATTING_TAGS = frozenset(
    "a abbr b big cite code del em font i ins kbd mark q s samp small span strong sub sup tt u var wbr".split()  # noqa: SIM905
)
_SEPARATING_TAGS = frozenset({"br", "pre", "tbody", "thead", *BLOCK_TAGS, *SEPARATED_TAGS, *HEADING_LEVELS})
_TAG_NAME = re.compile(r"</?([A-Za-z][\w.:-]*|(?=>))")
_PRESENTATION_ATTRIBUTE = re.compile(
    r"align|class(?:Name)?|color|cols|data-.*|height|href|icon|id|on[A-Z].*|rel|src(?:[sS]et)?|style|target|to|width"
)
_INTRAWORD_MARK = re.compile(r"(?<=[A-Za-z0-9])(?:\[|\*(?=[A-Za-z0-9]))")
_ESM_STATEMENT = re.compile(
    r"""import\s+(?:["'{*]|\w+(?:\s*,|\s+from\s))|export\s+(?:default|const|let|var|function|[{*])"""
)
_JSX_COMMENT = re.compile(r"\{\s*/\*(?:(?!\*/|/\*).)*\*/\s*\}", re.DOTALL)
_JSX_ATTRIBUTE = re.compile(r"""\s*+(?:(?P<name>[\w:-]++)(?:=(?P<value>"[^"]*"|'[^']*'|(?=\{)))?|(?=\{))""")
_JSX_TAG_END = re.compile(r"\s*/?>")
_BRACE = re.compile(r"[{}]")
_MAX_EXPRESSION_LENGTH = 5000


class _Tag(NamedTuple):
    end: int
    text_values: list[str]
    """The values of its attributes, except those of `_PRESENTATION_ATTRIBUTE`. Components display many of them."""


def extract_markdown_text(source: str) -> str:
    return _extract_tokens(_create_parser(mdx=False).parse(source))


def extract_mdx_text(source: str) -> str:
    """Drop imports, exports, comments and JSX tags, and keep the children of components. No code is evaluated."""
    return _extract_tokens(_create_parser(mdx=True).parse(source))


@cache
def _create_parser(*, mdx: bool) -> MarkdownIt:
    # Tables stay paragraphs, because the table rule discards the cells past the header's column count.
    parser = MarkdownIt("commonmark", {"maxNesting": _MAX_NESTING})
    parser.block.ruler.at("reference", _parse_link_definition)
    parser.inline.ruler.before("emphasis", "intraword_mark", _parse_intraword_mark)
    if mdx:
        parser.disable(["code", "html_block"])
        parser.block.ruler.before("lheading", "esm", _skip_esm_statement)
        parser.inline.ruler.before("html_inline", "jsx", _parse_jsx)
    return parser


def _extract_tokens(tokens: Iterable[Token]) -> str:
    builder = TextBuilder()
    for token in tokens:
        match token.type:
            case "inline":
                _add_inline_tokens(token.children or (), builder)
            case "heading_close":
                builder.end_block(HEADING_LEVELS[token.tag])
            case "paragraph_close" | "heading_open":
                builder.end_block()
            case "list_item_open":
                builder.end_block()
                builder.add_text(f"{token.info}{token.markup} " if token.info else "")
            case "fence" | "code_block":
                builder.add_block(token.content, preformatted=True)
            case "html_block":
                add_html_fragment(token.content, builder)
    return builder.build_text()


def _add_inline_tokens(tokens: Iterable[Token], builder: TextBuilder) -> None:
    for token in tokens:
        match token.type:
            case "text" | "text_special" | "code_inline":
                builder.add_text(token.content)
            case "softbreak" | "hardbreak":
                builder.add_text("\n")
            case "image":
                _add_inline_tokens(token.children or (), builder)
            case "html_inline" | "jsx_tag" if not token.content.startswith("<!--"):
                _add_tag(token, builder)


def _add_tag(token: Token, builder: TextBuilder) -> None:
    """Keep the attribute values that may be displayed. In Markdown an unknown tag is text, such as `List<String>`."""
    name = match[1].lower() if (match := _TAG_NAME.match(token.content)) else ""
    if token.content == "<sup>":
        builder.start_superscript()
    elif token.type == "jsx_tag" or name in _SEPARATING_TAGS or name in _FORMATTING_TAGS:
        tag = _scan_tag(token.content, 0)
        values = tag.text_values if tag else []
        if values or name not in _FORMATTING_TAGS:
            builder.add_text(f" {' '.join(values)} ")
    else:
        builder.add_text(token.content)


def _parse_link_definition(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Leave a footnote as text: one of a single word has the syntax of a link definition."""
    is_footnote = state.src.startswith("[^", state.bMarks[start_line] + state.tShift[start_line])
    return not is_footnote and reference(state, start_line, end_line, silent)


def _parse_intraword_mark(state: StateInline, silent: bool) -> bool:
    """Read `handlers[i](event)` and `2*3*4` as text. As a link and as emphasis they would merge into other words."""
    if not _INTRAWORD_MARK.match(state.src, state.pos):
        return False
    if not silent:
        state.pending += state.src[state.pos]
    state.pos += 1
    return True


def _skip_esm_statement(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    if state.level or not _ESM_STATEMENT.match(state.src, state.bMarks[start_line]):
        return False
    state.line = next((line for line in range(start_line, end_line) if state.isEmpty(line)), end_line)
    return True


def _parse_jsx(state: StateInline, silent: bool) -> bool:
    comment = _JSX_COMMENT.match(state.src, state.pos, state.posMax)
    tag = _Tag(comment.end(), []) if comment else _scan_tag(state.src, state.pos)
    if tag is None or tag.end > state.posMax:
        return False
    if not silent and not comment:
        state.push("jsx_tag", "", 0).content = state.src[state.pos : tag.end]
    state.pos = tag.end
    return True


def _scan_tag(source: str, start: int) -> _Tag | None:
    """Return the JSX tag at offset `start`, or None if no complete tag starts there."""
    if not (name := _TAG_NAME.match(source, start)):
        return None
    text_values = []
    offset = name.end()
    while not (tag_end := _JSX_TAG_END.match(source, offset)):
        if not (attribute := _JSX_ATTRIBUTE.match(source, offset)):
            return None
        value = attribute["value"] or ""
        offset = attribute.end()
        if source.startswith("{", offset):
            if (expression_end := _find_expression_end(source, offset)) is None:
                return None
            value = source[offset:expression_end]
            offset = expression_end
        if value and not _PRESENTATION_ATTRIBUTE.fullmatch(attribute["name"] or ""):
            text_values.append(value[1:-1])
    return _Tag(tag_end.end(), text_values)


def _find_expression_end(source: str, start: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(source, start, start + _MAX_EXPRESSION_LENGTH):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return None
