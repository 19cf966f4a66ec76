"""Extract the text of reStructuredText from docutils' document tree.

Directives and roles are never executed, so no file or URL is read, and those of Sphinx keep their content.
"""

import re
import sys
from typing import Any, ClassVar

from docutils import frontend, nodes, utils
from docutils.parsers.rst import Parser, states
from docutils.statemachine import StringList

from embedfit.data.html_text import add_html_fragment
from embedfit.data.text_builder import TextBuilder
from embedfit.utils.errors import InputError
from embedfit.utils.files import MAX_CHARACTERS

_SUBSTITUTION_DIRECTIVES = ("replace", "unicode")
"""The only directives that docutils runs. Each yields the text of a substitution."""
_SETTING_DIRECTIVES = frozenset(
    """code code-block container contents currentmodule default-role figure highlight image include literalinclude only
    raw role rst-class sourcecode tabularcolumns""".split()  # noqa: SIM905
)
"""Directives whose argument is a path, a language or a setting, and is therefore not text."""
_LITERAL_DIRECTIVES = frozenset(
    "code code-block csv-table doctest index math productionlist sourcecode testcode testoutput".split()  # noqa: SIM905
)
_ADMONITIONS = ("attention", "caution", "danger", "deprecated", "error", "hint", "important", "note", "tip", "warning")
_TEXT_OPTIONS = ("alt", "caption", "description", "header", "keywords", "subtitle", "synopsis")
_OPTION = re.compile(r":(?P<name>[\w-]+):(?:\s+(?P<value>.*)|$)")
_EXPLICIT_TARGET = re.compile(r"(?<=\S)\s+<[^<>]*>$")
_NO_REPORTS = 5


class _DirectiveReader:
    """A mixin for every parser state, which replaces directives without changing docutils' global registry."""

    nested_sm_cache: ClassVar[list[Any]] = []
    state_machine: Any
    nested_parse: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.nested_sm_kwargs = {"state_classes": _STATE_CLASSES, "initial_state": "Body"}

    def run_directive(self, directive: Any, match: Any, type_name: str, option_presets: Any) -> Any:
        if type_name.lower() in _SUBSTITUTION_DIRECTIVES:
            return super().run_directive(directive, match, type_name, option_presets)  # type: ignore[misc]
        return self.unknown_directive(type_name)

    def unknown_directive(self, type_name: str) -> tuple[list[nodes.Node], bool]:
        name = type_name.lower()
        marker_end = self.state_machine.line.index("::") + 2
        block, _, offset, blank_finish = self.state_machine.get_first_known_indented(marker_end, strip_top=False)
        lines = _remove_settings(list(block), name)
        content = "\n".join(lines)
        if name == "raw":
            return [nodes.raw("", content)] if "html" in block[0].lower() else [], blank_finish
        if name in _LITERAL_DIRECTIVES:
            return [nodes.literal_block("", content)], blank_finish
        container = nodes.container()
        if name in _ADMONITIONS:
            container += nodes.paragraph("", f"{name.capitalize()}:")
        self.nested_parse(StringList(lines, ""), offset, container)
        return [container], blank_finish


_STATE_CLASSES = tuple(type(state.__name__, (_DirectiveReader, state), {}) for state in states.state_classes)


def _remove_settings(lines: list[str], directive_name: str) -> list[str]:
    """Remove the argument and the options of a directive, except those that are displayed as text."""
    header_end = next((number for number, line in enumerate(lines) if number and not line.strip()), len(lines))
    header = [] if directive_name in _SETTING_DIRECTIVES else [lines[0].strip()]
    for line in lines[1:header_end]:
        if not (option := _OPTION.match(line)):
            header.append(line)
        elif option["name"] in _TEXT_OPTIONS or " " in (option["value"] or ""):
            header.append(option["value"] or "")
    return header + lines[header_end:]


def _parse_role(rawsource: str, text: str, role: str, lineno: int) -> tuple[list[nodes.Node], list[nodes.Node]]:
    if role in ("sup", "superscript"):
        return [nodes.superscript(rawsource, text)], []
    if role == "math":
        return [nodes.inline(rawsource, utils.unescape(text, restore_backslashes=True))], []
    return [nodes.inline(rawsource, _EXPLICIT_TARGET.sub("", text).lstrip("~!") or text)], []


def extract_rst_text(source: str) -> str:
    settings = frontend.get_default_settings(Parser)
    settings.file_insertion_enabled = False
    settings.raw_enabled = False
    settings.report_level = _NO_REPORTS
    settings.halt_level = _NO_REPORTS
    settings.line_length_limit = sys.maxsize
    inliner: Any = states.Inliner()
    inliner.interpreted = _parse_role
    parser: Any = Parser(inliner=inliner)
    parser.state_classes = _STATE_CLASSES
    document = utils.new_document("", settings)
    parser.parse(source, document)
    _expand_substitutions(document)
    builder = TextBuilder()
    _add_node(document, builder, 0)
    return builder.build_text()


def _expand_substitutions(document: nodes.document) -> None:
    """Expand one level only, so that nested definitions cannot grow exponentially."""
    definitions = {name: definition.astext() for name, definition in document.substitution_defs.items()}
    expanded_length = 0
    for reference in list(document.findall(nodes.substitution_reference)):
        text = definitions.get(reference["refname"], reference.astext())
        expanded_length += len(text)
        if expanded_length > MAX_CHARACTERS:
            raise InputError(f"substitutions expand past {MAX_CHARACTERS:,} characters")
        reference[:] = [nodes.Text(text)]


def _add_node(node: nodes.Node, builder: TextBuilder, section_depth: int) -> None:
    match node:
        case nodes.Text():
            builder.add_text(node.astext().replace("\n", " "))
        case nodes.comment() | nodes.substitution_definition():
            pass
        case nodes.system_message():  # The source of a malformed table or title survives only in the message.
            for block in node.findall(nodes.literal_block):
                builder.add_block(block.astext(), preformatted=True)
        case nodes.raw():
            add_html_fragment(node.astext(), builder)
        case nodes.literal_block() | nodes.doctest_block():
            builder.add_block(node.astext(), preformatted=True)
        case nodes.option_group():
            builder.add_block(node.astext())
        case nodes.Element():
            is_block = not isinstance(node, nodes.Inline | nodes.target)
            if is_block:
                builder.end_block()
            if isinstance(node, nodes.superscript):
                builder.start_superscript()
            for child in node.children:
                _add_node(child, builder, section_depth + isinstance(node, nodes.section))
            if is_block:
                builder.end_block(section_depth if isinstance(node, nodes.title) else 0)
