"""Convert chat transcripts, in OpenAI's or ShareGPT's format, to pairs of a query and an answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from embedfit.data.column_mapping import normalize_column_name
from embedfit.data.delimited import Record, Table
from embedfit.data.tables import parse_list, parse_text
from embedfit.utils.console import format_count
from embedfit.utils.errors import InputError

_USER_ROLES = ("user", "human")
_ASSISTANT_ROLES = ("assistant", "gpt", "bot", "model")


def expand_conversations(table: Table, index: int) -> Table:
    """Return a table with one row for each answered user turn, if the column `index` holds transcripts.

    The turns of one conversation share a group, so that they stay in one split.
    """
    if not any(isinstance(item, Mapping) for _, cells in table.records for item in parse_list(cells[index]) or ()):
        return table

    names = [normalize_column_name(name) for name in table.columns]
    copied_indices = [column for column, name in enumerate(names) if column != index and name != "prompt"]
    exchanges_by_row = [
        list(_list_exchanges(cells[index], table.format_location(line))) for line, cells in table.records
    ]
    if not any(exchanges_by_row):
        raise InputError(f"{table.name}: no conversation in {table.columns[index]!r} has a user turn.")
    needs_group = "group" not in names and any(len(exchanges) > 1 for exchanges in exchanges_by_row)
    records: list[Record] = []
    for (line, cells), exchanges in zip(table.records, exchanges_by_row, strict=True):
        group = [exchanges[0][0] if exchanges else ""] if needs_group else []  # the first turn is stable as data grows
        for exchange in exchanges or [("", "")]:  # the audit lists an empty row
            records.append((line, [*exchange, *(cells[column] for column in copied_indices), *group]))
    columns = ["question", "answer", *(table.columns[column] for column in copied_indices), *["group"] * needs_group]
    note = f"{format_count(len(table.records), 'conversation')}, read as one pair for each user turn"
    return replace(table, columns=columns, records=records, notes=[*table.notes, note])


def _list_exchanges(cell: Any, location: str) -> Iterator[tuple[str, str]]:
    """Yield each user turn with the assistant's reply. Consecutive messages of one speaker are joined."""
    questions: list[str] = []
    answers: list[str] = []
    for message in parse_list(cell) or ():
        if not isinstance(message, Mapping):
            raise InputError(f"{location}: expected a message with a role and a content, but found {message!r:.60}.")
        role = str(message.get("role", message.get("from"))).lower()
        if role not in (*_USER_ROLES, *_ASSISTANT_ROLES):
            continue
        text = _read_content(message.get("content", message.get("value")), location)
        if text and role in _USER_ROLES:
            if answers:
                yield "\n".join(questions), "\n".join(answers)
                questions = []
                answers = []
            questions.append(text)
        elif text and questions:
            answers.append(text)
    if questions:
        yield "\n".join(questions), "\n".join(answers)


def _read_content(content: Any, location: str) -> str:
    """Return a message's text. `content` is a string, or a list of blocks of which some are text."""
    if isinstance(content, str) or not isinstance(content, Sequence):
        return parse_text(content, location)
    texts = (parse_text(block.get("text") if isinstance(block, Mapping) else block, location) for block in content)
    return "\n".join(filter(None, texts))
