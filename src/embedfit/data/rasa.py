"""Read the intent examples of a Rasa NLU file."""

import re
from collections.abc import Iterator

import yaml

from embedfit.data.delimited import Record, Table
from embedfit.utils.errors import InputError, summarize_error

_ENTITY_ANNOTATION = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\{[^\[\]]+\])")


def read_rasa_table(text: str, name: str) -> Table:
    """Return a table of `text` and `intent`. Synonyms, regular expressions and lookup tables are not examples."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # nodes have line numbers, and keep an intent `no` a string
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{name}, line {mark.line + 1}" if mark else name
        raise InputError(f"{location}: not valid YAML ({getattr(error, 'problem', summarize_error(error))}).") from None
    items = _get_field(root, "nlu")
    if not isinstance(items, yaml.SequenceNode):
        raise InputError(f"{name} has no `nlu` list. Rasa's NLU format is the only YAML that embedfit reads.")
    records: list[Record] = []
    for item in items.value:
        if isinstance(intent := _get_field(item, "intent"), yaml.ScalarNode):
            for line, example in _list_examples(_get_field(item, "examples"), name):
                records.append((line, [_ENTITY_ANNOTATION.sub(r"\1", example), intent.value]))
    return Table(name, ["text", "intent"], records, notes=["in Rasa's NLU format"])


def _get_field(node: yaml.Node | None, field_name: str) -> yaml.Node | None:
    fields = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in fields if key.value == field_name), None)


def _list_examples(node: yaml.Node | None, name: str) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each example, from a block of `- text` lines or from a list."""
    if isinstance(node, yaml.ScalarNode):
        for line, text in enumerate(node.value.split("\n"), node.start_mark.line + 2):
            if text.strip() and not text.lstrip().startswith("#"):
                yield line, text.strip().removeprefix("-")
    elif node is not None:
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            text_node = _get_field(item, "text") or item
            line = item.start_mark.line + 1
            if not isinstance(text_node, yaml.ScalarNode):
                raise InputError(f"{name}, line {line}: expected an example as a string or with a `text` field.")
            yield line, text_node.value
