"""Extract the text of an HTML page or fragment from its parse tree."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode

from embedfit.data.text_builder import TextBuilder

HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_SKIPPED_TAGS = frozenset({"annotation", "iframe", "noembed", "noframes", "rp", "rt", "script", "style", "template"})
BLOCK_TAGS = frozenset(
    """address article aside blockquote caption center dd details dialog div dl dt fieldset figcaption figure footer
    form header hr legend li main menu nav ol p section summary table title tr ul""".split()  # noqa: SIM905
)
SEPARATED_TAGS = frozenset({"button", "img", "input", "label", "option", "td", "text", "textarea", "th"})
"""Inline elements whose text never continues a neighboring word."""
_WHITESPACE = re.compile(r"\s+")


class _Context(NamedTuple):
    """The ancestors of a node that change how it is extracted."""

    in_single_block: bool = False
    in_preformatted: bool = False
    in_main: bool = False
    in_navigation: bool = False


def extract_html_text(html: str) -> str:
    """Return the title and the body text, with Markdown headings and without tags, URLs, scripts or styles."""
    builder = TextBuilder()
    tree = LexborHTMLParser(html)
    _add_body(tree, builder)
    text = builder.build_text()
    title_node = tree.css_first("head > title")
    title = " ".join(title_node.text().split()) if title_node else ""
    return text if title in text.partition("\n")[0] else f"# {title}\n\n{text}".strip()


def add_html_fragment(html: str, builder: TextBuilder) -> None:
    """Append the text of HTML that is embedded in another format."""
    _add_body(LexborHTMLParser(html), builder)
    builder.end_block()


def _add_body(tree: LexborHTMLParser, builder: TextBuilder) -> None:
    """Traverse with an explicit stack, because unclosed tags can nest deeper than the recursion limit."""
    stack: list[tuple[LexborNode, _Context] | Callable[[], None]] = [(tree.body, _Context())] if tree.body else []
    while stack:
        entry = stack.pop()
        if callable(entry):
            entry()
            continue
        node, context = entry
        if node.is_text_node:
            text = node.text_content or ""
            builder.add_text(text if context.in_preformatted else _WHITESPACE.sub(" ", text))
        elif node.is_element_node and not _is_skipped(node, context):
            if close_element := _open_element(node, context, builder):
                stack.append(close_element)
            child_context = _get_child_context(node, context)
            stack.extend((child, child_context) for child in reversed(list(node.iter(include_text=True))))


def _is_skipped(node: LexborNode, context: _Context) -> bool:
    """Skip the links of a site's menus too: they repeat other pages' titles on every page."""
    return node.tag in _SKIPPED_TAGS or (node.tag == "a" and context.in_navigation and not context.in_main)


def _get_child_context(node: LexborNode, context: _Context) -> _Context:
    tag = node.tag
    role = node.attributes.get("role")
    return _Context(
        in_single_block=context.in_single_block or tag == "pre" or tag in HEADING_LEVELS,
        in_preformatted=context.in_preformatted or tag == "pre",
        in_main=context.in_main or tag in ("main", "article") or role == "main",
        in_navigation=context.in_navigation or tag == "nav" or role == "navigation",
    )


def _open_element(node: LexborNode, context: _Context, builder: TextBuilder) -> Callable[[], None] | None:
    """Handle a start tag, and return the handler of its end tag."""
    tag = node.tag or ""
    if tag in BLOCK_TAGS or tag in HEADING_LEVELS or tag == "pre":
        if context.in_single_block:
            return partial(builder.add_text, "\n")
        builder.end_block()
        return partial(builder.end_block, HEADING_LEVELS.get(tag, 0), preformatted=tag == "pre")
    if tag in SEPARATED_TAGS:
        builder.add_text(f" {node.attributes.get('alt') or ''}")
        return partial(builder.add_text, " ")
    if tag == "br":
        builder.add_text("\n")
    elif tag == "sup":
        builder.start_superscript()
    return None
