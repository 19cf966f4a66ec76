"""Column roles, their conventional column names, and the `--columns` option that overrides those names."""

import re
import shlex
from collections.abc import Mapping, Sequence

from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError

Aliases = Mapping[str, str]
"""The conventional column names of each role, normalized. `|` separates tiers in order of decreasing priority."""

Roles = dict[str, list[tuple[int, ...]]]
"""The column indices of each role. The columns in one tuple are joined into one text."""

PAIR_ROLES: Aliases = {
    "query": "query question anchor sentence1 sentencea text1 texta question1 1string querytext userinput "
    "| queries questions q claim premise utterance prompt left | text sentence",
    "document": "positivectxs positivepassages referencecontexts "
    "| document answer positive sentence2 sentenceb text2 textb question2 2string passage context "
    "| doc pos a answers positives documents response reply article paragraph hypothesis right "
    "| text body content",
    "document_id": "documentid docid corpusid answerid articleid passageid positiveid documentids positivedocumentids "
    "| rightid rtableid",
    "query_id": "queryid qid questionid | leftid ltableid",
    "negative": "negative negatives neg hardnegative hardnegatives negativectxs hardnegativectxs negativepassages",
    "negative_id": "negativeid negativeids negativedocumentids",
    "label": "tick | label score quality isduplicate relevance relevant grade similarity labels "
    "| match duplicate rel rating",
    "class": "class category intent labeltext | topic",
    "group": "group groupid",
    "split": "split",
    "title": "title",
    "implied": "implied",
    "labelled_by": "labelledby",
    "teacher_score": "teacherscore",
    "taken_from": "takenfrom",
}
TEXT_ROLES: Aliases = {
    "id": "id documentid docid corpusid queryid qid | articleid passageid answerid pid docno key sku",
    "text": "text | document body content contents passage article paragraph context | answer "
    "| query question sentence description | name",
    "title": "title | heading subject",
    "group": "group groupid",
}
QUERY_ROLES: Aliases = {**TEXT_ROLES, "text": f"text | query question | {TEXT_ROLES['text']}"}

# Roles of `--columns` that take any number of columns.
IGNORE = "ignore"
METADATA = "metadata"
RAW = "raw"

# Special values, as in `ignore=*` and `id=#`.
ALL_COLUMNS = "*"
ROW_NUMBERS = "#"

NUMBERED_COLUMN_MARKER = "column 1"
"""Included in the header names if `--columns` refers to a column by number. No normalized name can equal it."""

_VALID_ROLES = {*PAIR_ROLES, *TEXT_ROLES, IGNORE, METADATA, RAW}
_SHARED_ROLE_HINTS = {
    "text": " text= applies to every table of texts; query= and document= apply to one.",
    "id": " id= applies to every table of texts; query_id= and document_id= apply to one.",
}
_CONVERSATION_NAMES = ("messages", "conversations", "conversation")


class ColumnMapping:
    """The parsed `--columns` option. It applies to every table of a command, so an item may be meant for another."""

    def __init__(self, option: str | None) -> None:
        self.items: list[tuple[str, str]] = []
        """Pairs of a role and a column specification, such as ("query", "subject+body")."""
        self._matched_items: set[tuple[str, str]] = set()
        for assignment in re.split(r",(?=\s*\w+\s*=)", option) if option else []:
            role, _, spec = (piece.strip() for piece in assignment.partition("="))
            if role.lower() not in _VALID_ROLES or not spec:
                raise InputError(
                    f"--columns cannot have {assignment!r}. Write ROLE=COLUMN, with the roles query, document, "
                    "document_id, negative, label, class, group and split; id, title, text and metadata for a corpus; "
                    "raw; or ignore."
                )
            self.items.append((role.lower(), spec))

    def get_header_names(self) -> set[str]:
        """Return the normalized names that identify a row as the header."""
        names = [name.strip() for _, spec in self.items for name in [spec, *spec.split("+")]]
        explicit_names = {NUMBERED_COLUMN_MARKER if name.isdecimal() else normalize_column_name(name) for name in names}
        return get_aliases(PAIR_ROLES) | get_aliases(TEXT_ROLES) | (explicit_names - {""})

    def find_columns(self, role: str, columns: Sequence[str], *, by_number: bool = True) -> set[int]:
        """Return the indices of the columns that `role` names. Names that match no column are skipped."""
        names = self._list_names(role, columns)
        return {index for name in names for index in _match_columns(name, columns, by_number=by_number)}

    def find_conversation_column(self, columns: Sequence[str]) -> int | None:
        """Return the index of the column that is named as chat transcripts, unless another column holds the texts."""
        names = [normalize_column_name(name) for name in columns]
        text_names = get_aliases(PAIR_ROLES, "document", "document_id") | (get_aliases(TEXT_ROLES, "text") - {"name"})
        if text_names.intersection(names):
            return None
        if any(self.find_columns(role, columns) for role in ("query", "document", "text")):
            return None
        return next((index for index, name in enumerate(names) if name in _CONVERSATION_NAMES), None)

    def check_columns_exist(self, role: str, table_name: str, columns: Sequence[str]) -> None:
        """Raise `InputError` if `role` names a column that is not in `columns`."""
        for name in self._list_names(role, columns):
            if name != ALL_COLUMNS and not _match_columns(name, columns, by_number=True):
                raise InputError(
                    f"{table_name} has no column {name!r} for {role}=. Join several names with +. "
                    f"Its columns are: {format_names(columns)}."
                )

    def has_role(self, *roles: str) -> bool:
        return any(role in roles for role, _ in self.items)

    def has_row_number_ids(self, side: str) -> bool:
        """Return whether row numbers are the ids of the table of `side`, which is "query" or "document"."""
        return not {("id", ROW_NUMBERS), (f"{side}_id", ROW_NUMBERS)}.isdisjoint(self.items)

    def resolve_roles(
        self, table_name: str, columns: Sequence[str], aliases: Aliases, optional_roles: Mapping[str, str]
    ) -> Roles:
        """Return the roles that the option assigns in one table, by column name or by number from 1.

        `optional_roles` maps the roles that may be meant for another table to their roles in this one. They apply
        only if this table has columns of those names. An item that matched an earlier table may be absent too.
        """
        roles: Roles = {}
        for role, spec in sorted(self.items, key=lambda item: item[0] in optional_roles):
            is_optional = role in optional_roles
            if spec == ROW_NUMBERS or not (role in aliases or is_optional):
                continue
            names = [spec]
            if not _match_columns(spec, columns, by_number=not is_optional):
                names = [name.strip() for name in spec.split("+")]
            matches = [_match_columns(name, columns, by_number=not is_optional) for name in names]
            unresolved_names = [name for name, indices in zip(names, matches, strict=True) if len(indices) != 1]
            if not unresolved_names:
                self._matched_items.add((role, spec))
                column_group = tuple(indices[0] for indices in matches)
                if is_optional:
                    roles.setdefault(optional_roles[role], [column_group])
                else:
                    roles.setdefault(role, []).append(column_group)
            elif not is_optional and (role, spec) not in self._matched_items:
                name = unresolved_names[0]
                problem = "several columns" if _match_columns(name, columns, by_number=True) else "no column"
                raise InputError(
                    f"{table_name} has {problem} {name!r}. Its columns are: {format_names(columns)}."
                    + _SHARED_ROLE_HINTS.get(role, "")
                )
        return roles

    def format_option(self, *assignments: str) -> str:
        """Return a `--columns` option with the current items and `assignments`, which override items of their role."""
        overridden_roles = {assignment.partition("=")[0] for assignment in assignments} - {IGNORE}
        current_assignments = [f"{role}={spec}" for role, spec in self.items if role not in overridden_roles]
        return f"--columns {shlex.quote(','.join([*current_assignments, *assignments]))}"

    def _list_names(self, role: str, columns: Sequence[str]) -> list[str]:
        specs = [spec for item_role, spec in self.items if item_role == role]
        return [name.strip() for spec in specs for name in ([spec] if spec in columns else spec.split("+"))]


def normalize_column_name(name: object) -> str:
    """Return `name` case-folded, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def get_aliases(aliases: Aliases, *roles: str) -> set[str]:
    """Return the conventional column names of `roles`, or of all roles if none is given."""
    return {name for role in roles or aliases for name in aliases[role].replace("|", "").split()}


def get_first_index(roles: Roles, role: str) -> int:
    """Return the index of the first column that has `role`."""
    return roles[role][0][0]


def get_assigned_indices(roles: Roles) -> set[int]:
    """Return the indices of all columns that have a role."""
    return {index for groups in roles.values() for group in groups for index in group}


def format_names(names: Sequence[str]) -> str:
    """Return a comma-separated list, truncated to fit a message."""
    return truncate_text(", ".join(names), 1000)


def _match_columns(name: str, columns: Sequence[str], *, by_number: bool) -> list[int]:
    """Return the indices that match `name` exactly, or else after normalization, or else as a number from 1."""
    is_number = name.isdecimal()
    indices = [index for index, column in enumerate(columns) if column == name and (by_number or not is_number)]
    if not indices and "+" not in name and not is_number and (normalized_name := normalize_column_name(name)):
        indices = [index for index, column in enumerate(columns) if normalize_column_name(column) == normalized_name]
    if not indices and by_number and is_number and 1 <= int(name) <= len(columns):
        indices = [int(name) - 1]
    return indices
