"""Errors for columns whose role is ambiguous. Each shows sample values and the `--columns` options that fit them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean

from embedfit.data.column_mapping import IGNORE, ColumnMapping, Roles, get_assigned_indices
from embedfit.data.delimited import Table
from embedfit.data.tables import ColumnProfile, profile_columns
from embedfit.data.types import Corpus, resolve_id
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError, NoPairsError

_MAX_LISTED_COLUMNS = 30
_MAX_OPTIONS = 5
_SAMPLE_VALUE_COUNT = 3


def build_column_error(
    table: Table, problem: str, options: Iterable[str], error_type: type[InputError] = InputError
) -> InputError:
    """Return an error that states `problem`, lists the columns with sample values, and gives one option per line."""
    lines = [f"{table.name}: {problem} Its columns are:"]
    for column in islice(profile_columns(table), _MAX_LISTED_COLUMNS):
        values = dict.fromkeys(truncate_text(str(cell), 40) for cell in column.cells if cell is not None and str(cell))
        samples = ", ".join(map(repr, islice(values, _SAMPLE_VALUE_COUNT)))
        lines.append(f"  {truncate_text(column.name)}: {samples or '(empty)'}")
    if len(table.columns) > _MAX_LISTED_COLUMNS:
        lines.append(f"  and {len(table.columns) - _MAX_LISTED_COLUMNS:,} more")
    return error_type("\n".join([*lines, *options]))


def format_options(mapping: ColumnMapping, role: str, names: Sequence[str]) -> list[str]:
    """Return one suggestion for each column that could have `role`."""
    return [
        f"If {name!r} is the {role}, pass {mapping.format_option(f'{role}={name}')}" for name in names[:_MAX_OPTIONS]
    ]


def format_ignore_option(mapping: ColumnMapping, column: ColumnProfile) -> str:
    return f"To ignore {column.name!r}, pass {mapping.format_option(f'{IGNORE}={column.name}')}"


def compute_id_fraction(column: ColumnProfile, corpus: Corpus) -> float:
    """Return the fraction of the column's values that are ids in `corpus`."""
    return fmean([resolve_id(value, corpus) in corpus for value in column.values] or [0])


def build_id_column_error(table: Table, column: ColumnProfile, role: str, options: Sequence[str]) -> InputError:
    """Return the error for a column that has the text role `role` but holds ids."""
    example = truncate_text(column.values[0])
    problem = f"the {role} column {column.name!r} holds ids or numbers, such as {example}, not texts."
    return build_column_error(table, problem, options)


def build_extra_text_error(
    table: Table, column: ColumnProfile, role: str, role_column: ColumnProfile | None, mapping: ColumnMapping
) -> InputError:
    """Return the error for a text column without a role. It could be `role`, or be joined with `role_column`."""
    joined_columns = sorted(filter(None, [role_column, column]), key=lambda profile: profile.index)
    join_option = mapping.format_option(f"{role}={'+'.join(profile.name for profile in joined_columns)}")
    options = [
        f"To read it as {'part of ' if role_column else ''}the {role}, pass {join_option}",
        format_ignore_option(mapping, column),
    ]
    return build_column_error(table, f"the column {column.name!r} holds text too.", options)


def find_text_columns(columns: Iterable[ColumnProfile]) -> list[ColumnProfile]:
    """Return the columns that could hold texts: names and titles first, then in order of decreasing length."""
    texts = [
        column
        for column in columns
        if column.values and not (column.has_codes or column.has_no_words or column.is_boolean)
    ]
    texts.sort(key=lambda column: (not column.normalized_name.endswith(("name", "title")), -column.mean_length))
    return texts


def build_missing_text_error(table: Table, roles: Roles, mapping: ColumnMapping, option_role: str) -> InputError:
    """Return the error for a table of texts whose text column is unknown."""
    candidates = find_text_columns(profile_columns(table, get_assigned_indices(roles)))
    candidates = [column for column in candidates if not column.has_tags] or candidates
    options = format_options(mapping, option_role, [column.name for column in candidates])
    if len(options) > 1:
        options.append(f"To join several columns, write {option_role}=A+B.")
    options = options or [_explain_missing_text(table, "text")]
    return build_column_error(table, "cannot tell which column holds the text.", options, NoPairsError)


def build_missing_pair_error(
    table: Table, roles: Roles, mapping: ColumnMapping, references: Mapping[str, Corpus]
) -> InputError:
    """Return the error for a table of pairs whose query or document column is unknown."""
    columns = list(profile_columns(table, get_assigned_indices(roles) | mapping.find_columns(IGNORE, table.columns)))
    corpus = references.get("document_id", {})
    id_columns = [column for column in columns if compute_id_fraction(column, corpus) >= 0.5]
    tags = [column for column in columns if column.has_tags and column not in id_columns]
    texts = [column for column in find_text_columns(columns) if column not in id_columns]
    texts = [column for column in texts if column not in tags] or texts
    targets = [("document_id", column) for column in id_columns] or [
        *(("document", column) for column in texts if column not in tags),
        *(("class", column) for column in tags),
    ]
    if {"document", "document_id"} & roles.keys():
        options = format_options(mapping, "query", [column.name for column in texts])
    elif "query" in roles:
        options = [line for role, column in targets for line in format_options(mapping, role, [column.name])]
    elif len(texts) > 2:
        options = [f"Replace each ? with a column name in {mapping.format_option('query=?', 'document=?')}"]
    elif "class" in roles and len(texts) == 1:
        options = format_options(mapping, "query", [texts[0].name])
    else:
        options = [
            f"If these roles are right, pass {mapping.format_option(f'query={query.name}', f'{role}={column.name}')}"
            for query in sorted(texts, key=lambda column: column.index)
            for role, column in targets
            if query is not column and (role != "document" or _is_likelier_query(query, column))
        ]
    options = options[:_MAX_OPTIONS] or [_explain_missing_text(table, "document" if "query" in roles else "query")]
    problem = "cannot tell which columns hold the query and the document."
    return build_column_error(table, problem, options, NoPairsError)


def _is_likelier_query(first: ColumnProfile, second: ColumnProfile) -> bool:
    """Compare two text columns by their question marks, then by length, then by position."""
    question_fractions = [fmean(value.endswith(("?", "？")) for value in column.values) for column in (first, second)]
    if abs(question_fractions[0] - question_fractions[1]) >= 0.3:
        return question_fractions[0] > question_fractions[1]
    if max(first.mean_length, second.mean_length) > 2 * min(first.mean_length, second.mean_length):
        return first.mean_length < second.mean_length
    return first.index < second.index


def _explain_missing_text(table: Table, role: str) -> str:
    if nested_column := next((column for column in profile_columns(table) if column.has_nested_records), None):
        return f"{nested_column.name!r} holds nested records in an unsupported layout. Write one pair per row."
    return f"It has no column of texts for the {role}."
