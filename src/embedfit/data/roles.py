"""The column mapping stage: infer the role of each column from `--columns`, its name and its values.

A column that could change the meaning of the data is never guessed: it raises an error from `ambiguities`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import permutations
from statistics import fmean

from embedfit.data.ambiguities import (
    build_column_error,
    build_extra_text_error,
    build_id_column_error,
    build_missing_pair_error,
    build_missing_text_error,
    compute_id_fraction,
    find_text_columns,
    format_ignore_option,
    format_options,
)
from embedfit.data.column_mapping import (
    ALL_COLUMNS,
    IGNORE,
    METADATA,
    PAIR_ROLES,
    QUERY_ROLES,
    ROW_NUMBERS,
    TEXT_ROLES,
    Aliases,
    ColumnMapping,
    Roles,
    format_names,
    get_aliases,
    get_assigned_indices,
    get_first_index,
    normalize_column_name,
)
from embedfit.data.delimited import Table
from embedfit.data.labels import list_nested_labels, parse_grade
from embedfit.data.tables import ColumnProfile, profile_columns
from embedfit.data.types import SPLIT_NAMES, TICK_COLUMN, Corpus, TextSelection, is_synthetic
from embedfit.utils.errors import InputError

References = Mapping[str, Corpus]
"""The separately loaded texts that the roles `query_id` and `document_id` refer to, by role."""

_SYNTHETIC_ROLES = ("labelled_by", "teacher_score", "taken_from")
_NUMBERED_NEGATIVE_NAME = re.compile(r"(hard)?neg(ative)?\d+")
_SCORE_NAME = re.compile("score|sim|rel|rat|grade|label|star|click|vote")
_JUDGMENTS_NAME = re.compile("judge?ments|ratings|annotations|assessments|votes|grades")
_LOG_FIELD_NAME = re.compile("rank|position|^pos$|slot|offset|^page|session|impression")
"""Fields of a search log that describe the display of a result, not its relevance."""
_NON_ID_NAME = re.compile("price|cost|amount|count|views|year|date|time|stock|size|weight|length|score|rank|name|text")
_PROVENANCE_NAMES = {"lang", "language", "locale", "source", "domain", "dataset", "genre", "year"}
"""Columns that describe the origin of a pair, not its relevance."""
_SHORT_ANSWER_NAMES = {"answer", "answers", "reference", "groundtruth", "response"}
_TITLE_NAMES = ("name", "question")


def infer_pair_roles(table: Table, mapping: ColumnMapping, references: References) -> Roles:
    """Return the roles in a table of query-document pairs, or of texts with a class."""
    optional_roles = {"title": "title", "text": "query"}
    if "query_id" in references:  # query= and document= may then name columns of the referenced tables
        optional_roles = {"query": "query", "document": "document"}
    explicit_roles = mapping.resolve_roles(table.name, table.columns, PAIR_ROLES, optional_roles)
    roles = _assign_roles_by_name(table, PAIR_ROLES, explicit_roles, mapping, {})
    if not _has_synthetic_rows(table, roles):
        roles = {role: groups for role, groups in roles.items() if role not in _SYNTHETIC_ROLES}
    if "query_id" in references:
        roles = _assign_id_roles(table, roles, mapping, references)
    elif roles.keys() <= {"split"} and not table.has_header:
        skipped_indices = get_assigned_indices(roles) | mapping.find_columns(IGNORE, table.columns)
        roles |= _infer_headerless_pair_roles(table, skipped_indices)
    if "document_id" not in roles and "title" not in explicit_roles:
        roles.pop("title", None)  # it may be the query's title, which would leak into the document

    if not {"document", "document_id", "class", "label"} & roles.keys():
        list_columns = [column for column in _iter_unassigned(table, roles, mapping) if column.has_passage_lists]
        if len(list_columns) == 1:
            roles["document"] = [(list_columns[0].index,)]
    if "document" in roles or "document_id" in roles:
        roles.pop("class", None)  # a category beside a document is not a label
        if "label" not in roles:
            roles |= _find_nested_label_role(table, roles, mapping)
    elif "label" in roles and "class" not in explicit_roles:
        if "query" in roles:
            _check_labels_are_classes(table, roles, explicit_roles, mapping, references)
        label_groups = roles.pop("label")
        if get_normalized_name(table, roles, "class") != "labeltext":  # `label_text` has the names of numeric labels
            roles["class"] = label_groups

    has_query = "query" in roles or ("query_id" in roles and "query_id" in references)
    _reject_ids_as_pairs(table, roles, explicit_roles, mapping, has_query=has_query)
    if not has_query or not {"document", "document_id", "class"} & roles.keys():
        raise build_missing_pair_error(table, roles, mapping, references)
    return _resolve_unassigned_pair_columns(table, roles, explicit_roles, mapping)


def infer_text_roles(
    table: Table, mapping: ColumnMapping, selection: TextSelection, *, has_query_table: bool = False
) -> Roles:
    """Return the roles in a table of unlabeled texts.

    With `has_query_table`, errors suggest roles that apply to this table only, such as `document=`.
    """
    side = selection.side
    aliases = QUERY_ROLES if selection.queries else TEXT_ROLES
    optional_roles = {"group": "group", "title": "title", side: "text", f"{side}_id": "id"}
    explicit_roles = mapping.resolve_roles(table.name, table.columns, aliases, optional_roles)
    use_side_roles = has_query_table and table.has_header  # only text= and id= accept column numbers
    text_option = side if use_side_roles else "text"
    id_option = f"{side}_id" if use_side_roles else "id"

    roles = _assign_roles_by_name(table, aliases, explicit_roles, mapping, {"text": text_option, "id": id_option})
    if mapping.has_row_number_ids(side):
        roles.pop("id", None)
    elif "id" not in roles and len(table.columns) > 1:
        roles |= _infer_id_role(table, roles, mapping, id_option, needs_ids=selection.ids)
    if "text" not in roles:
        roles = _assign_text_role(table, roles, mapping, text_option)
    is_text_explicit = "text" in explicit_roles
    if "title" not in roles and not is_text_explicit:
        titles = [
            column for column in _iter_unassigned(table, roles, mapping) if column.normalized_name in _TITLE_NAMES
        ]
        if titles:
            roles["title"] = [(titles[0].index,)]

    _reject_ids_as_texts(table, roles, mapping, text_option, is_explicit=is_text_explicit)
    if not is_text_explicit:
        _reject_extra_text_columns(table, roles, mapping, text_option, selection)
    return roles


def get_normalized_name(table: Table, roles: Roles, role: str) -> str:
    """Return the normalized name of the first column that has `role`, or "" if none has it."""
    return normalize_column_name(table.columns[get_first_index(roles, role)]) if role in roles else ""


def is_review_sheet(table: Table, roles: Roles) -> bool:
    """Return whether `table` is a sheet that `label` wrote for a person to tick."""
    return get_normalized_name(table, roles, "label") == TICK_COLUMN


def _profile_role(table: Table, roles: Roles, role: str) -> ColumnProfile:
    return ColumnProfile(table, get_first_index(roles, role))


def _iter_unassigned(table: Table, roles: Roles, mapping: ColumnMapping) -> Iterator[ColumnProfile]:
    """Yield the columns that have no role and that neither `ignore=` nor `metadata=` names."""
    if (IGNORE, ALL_COLUMNS) not in mapping.items:
        named_indices = mapping.find_columns(IGNORE, table.columns) | mapping.find_columns(METADATA, table.columns)
        yield from profile_columns(table, get_assigned_indices(roles) | named_indices)


def _assign_roles_by_name(
    table: Table, aliases: Aliases, explicit_roles: Roles, mapping: ColumnMapping, option_roles: Mapping[str, str]
) -> Roles:
    """Return `explicit_roles`, extended with the roles whose columns have a name in `aliases`.

    `option_roles` maps a role to its name in `--columns` for this table, where the two differ.
    """
    roles = dict(explicit_roles)
    names = [normalize_column_name(column) for column in table.columns]
    # ColumnProfile numbers in ignore= may refer to another table of the command, so they do not override a name.
    assigned_indices = get_assigned_indices(roles) | mapping.find_columns(IGNORE, table.columns, by_number=False)
    for role in [role for role in aliases if role not in roles]:
        for tier in aliases[role].split("|"):
            tier_names = tier.split()
            indices = [
                index
                for index, name in enumerate(names)
                if index not in assigned_indices
                and (name in tier_names or (role == "negative" and _NUMBERED_NEGATIVE_NAME.fullmatch(name)))
            ]
            if len(indices) > 1 and role != "negative":
                candidates = " and ".join(repr(table.columns[index]) for index in indices)
                specs = [
                    table.columns[index] if names.count(names[index]) == 1 else str(index + 1) for index in indices
                ]
                options = format_options(mapping, option_roles.get(role, role), specs)
                raise build_column_error(table, f"{candidates} could each be the {role}.", options)
            if indices:
                roles[role] = [(index,) for index in indices]
                assigned_indices.update(indices)
                break
    return roles


def _has_synthetic_rows(table: Table, roles: Roles) -> bool:
    if "labelled_by" not in roles:
        return False
    index = get_first_index(roles, "labelled_by")
    return any(is_synthetic(str(cells[index])) for _, cells in table.records)


def _assign_id_roles(table: Table, roles: Roles, mapping: ColumnMapping, references: References) -> Roles:
    """Assign `query_id` and `document_id` to the columns whose values are ids of the referenced tables."""
    roles = dict(roles)
    for role, indices in _find_id_candidates(table, roles, references).items():
        side = role.removesuffix("_id")
        if len(indices) > 1:
            names = [table.columns[index] for index in indices[:2]]
            options = [
                f"If {query!r} holds the query ids, pass "
                + mapping.format_option(f"query_id={query}", f"document_id={document}")
                for query, document in permutations(names)
            ]
            raise build_column_error(table, f"{names[0]!r} and {names[1]!r} both hold ids of both tables.", options)
        if indices:
            id_groups: list[tuple[int, ...]] = [(indices[0],)]
            roles = {name: groups for name, groups in roles.items() if groups != id_groups}
            roles[role] = id_groups
        elif side not in roles:
            problem = f"no column holds ids of the {side} table, which look like {next(iter(references[role]))}."
            raise build_column_error(table, problem, [])
    if not table.has_header:
        numeric_columns = [column for column in _iter_unassigned(table, roles, mapping) if column.numbers]
        if numeric_columns:
            roles["label"] = [(numeric_columns[-1].index,)]
    return roles


def _find_id_candidates(table: Table, roles: Roles, references: References) -> dict[str, list[int]]:
    """Return, for each id role, the columns with the highest fraction of its ids, if that is at least half."""
    candidates: dict[str, list[int]] = {}
    columns = list(profile_columns(table))
    for role, corpus in references.items():
        excluded_indices = get_assigned_indices(
            {name: groups for name, groups in roles.items() if name not in ("query", "document", role)}
        )
        fractions = {
            column.index: compute_id_fraction(column, corpus)
            for column in columns
            if column.values and column.index not in excluded_indices
        }
        max_fraction = max(fractions.values(), default=0)
        candidates[role] = [index for index, fraction in fractions.items() if fraction == max_fraction >= 0.5]
        if role in roles:
            candidates[role] = [get_first_index(roles, role)]
    for role, other_role in permutations(candidates, 2):
        if len(candidates[role]) > 1:  # break the tie by the column's name, or by elimination
            named_indices = [index for index in candidates[role] if (index,) in roles.get(role.removesuffix("_id"), ())]
            remaining_indices = [index for index in candidates[role] if [index] != candidates[other_role]]
            candidates[role] = named_indices or remaining_indices
    if not table.has_header and list(candidates.values()) == [[0, 1], [0, 1]]:
        return {"query_id": [0], "document_id": [1]}
    return candidates


def _infer_headerless_pair_roles(table: Table, skipped_indices: set[int]) -> Roles:
    """Read two text columns as query and document, and a numeric column beside them as the label."""
    columns = [column for column in profile_columns(table, skipped_indices) if column.values]
    labels = [column for column in columns if all(parse_grade(value) is not None for value in column.values)]
    texts = [column for column in columns if column not in labels]
    has_row_numbers = any(column.index == 0 and column.is_unique and len(column.values) > 5 for column in labels)
    columns_by_role: dict[str, ColumnProfile] = {}
    if len(texts) == 3 and table.location_unit == "row" and not labels:  # tuples of anchor, positive and negative
        columns_by_role = dict(zip(("query", "document", "negative"), texts, strict=True))
    elif len(texts) == 1 and len(labels) == 1 and 2 * len(labels[0].distinct_values) < len(labels[0].cells):
        columns_by_role = {"query": texts[0], "class": labels[0]}
    elif len(texts) == 2 and len(labels) <= 1 and not has_row_numbers:
        values = texts[1].values
        are_tags = 2 * len(set(values)) <= len(values) and all(tag.isascii() and " " not in tag for tag in values)
        second_role = "class" if are_tags and not labels else "document"
        columns_by_role = {"query": texts[0], second_role: texts[1]}
        if labels:
            columns_by_role["label"] = labels[0]
    return {role: [(column.index,)] for role, column in columns_by_role.items()}


def _find_nested_label_role(table: Table, roles: Roles, mapping: ColumnMapping) -> Roles:
    """Find a column that lists the ratings of several assessors, such as Quepid's `judgements`."""
    for column in _iter_unassigned(table, roles, mapping):
        if _JUDGMENTS_NAME.search(column.normalized_name) and any(map(list_nested_labels, column.cells)):
            return {"label": [(column.index,)]}
    return {}


def _check_labels_are_classes(
    table: Table, roles: Roles, explicit_roles: Roles, mapping: ColumnMapping, references: References
) -> None:
    """Raise if the labels of a table without a document role may grade the documents in an unassigned column."""
    query = _profile_role(table, roles, "query")
    label = _profile_role(table, roles, "label")
    labels_by_query = defaultdict[str, set[str]](set)
    for _, cells in table.records:
        labels_by_query[str([cells[index] for index in roles["query"][0]])].add(str(cells[label.index]))
    # A text has one class, but a query has a label for each of its documents.
    has_conflicts = 3 * sum(len(labels) > 1 for labels in labels_by_query.values()) >= len(labels_by_query)
    may_be_grades = "query" not in explicit_roles and all(parse_grade(value) is not None for value in label.values)
    options: list[str] = []
    for column in _iter_unassigned(table, roles, mapping):
        if "document_id" in references and compute_id_fraction(column, references["document_id"]) >= 0.5:
            options[:0] = format_options(mapping, "document_id", [column.name])
        elif (has_conflicts and column.has_multiword_values) or (may_be_grades and column.has_prose):
            options += format_options(mapping, "document", [column.name])
            if not has_conflicts:
                joined_names = "+".join(table.columns[index] for index in sorted([query.index, column.index]))
                join_option = mapping.format_option(f"query={joined_names}")
                options.append(f"If it is part of the text to classify, pass {join_option}")
                options.append(format_ignore_option(mapping, column))
    may_lack_corpus = has_conflicts and "document_id" not in references
    if not options and may_lack_corpus:
        options = [
            f"If {column.name!r} holds document ids, add --corpus DOCUMENTS "
            + mapping.format_option(f"document_id={column.name}")
            for column in _iter_unassigned(table, roles, mapping)
            if column.has_id_name and column.normalized_name != "id"
        ]
    if options:
        if may_lack_corpus:
            options += format_options(mapping, "class", [label.name])
        raise build_column_error(table, f"cannot tell which column the labels in {label.name!r} refer to.", options)


def _reject_ids_as_pairs(
    table: Table, roles: Roles, explicit_roles: Roles, mapping: ColumnMapping, *, has_query: bool
) -> None:
    """Raise if the query or document column holds ids, which would otherwise be embedded as texts."""
    text_columns = {
        role: _profile_role(table, roles, role)
        for role in ("query", "document")
        if role in roles and len(roles[role][0]) == 1
    }
    if has_query or len(text_columns) == 2:
        is_id_table = len(text_columns) == 2 and all(column.has_codes for column in text_columns.values())
    else:
        columns = list(profile_columns(table))
        has_spaces = any(" " in value for column in columns for value in column.values)
        is_id_table = sum(column.has_codes for column in columns) >= 2 and not has_spaces
    if is_id_table:
        raise InputError(
            f"{table.name} holds ids, not texts ({format_names(table.columns)}). "
            "Pass the tables that they refer to: --queries QUERIES --corpus DOCUMENTS"
        )
    for role, column in text_columns.items():
        if column.has_no_words or (column.has_codes and role not in explicit_roles):
            if role == "document":
                id_option = mapping.format_option(f"document_id={column.name}")
                options = [f"Pass the documents with --corpus DOCUMENTS {id_option}"]
            else:
                options = ["Pass the query texts with --queries QUERIES."]
            if not column.has_no_words:
                options += format_options(mapping, role, [column.name])
            raise build_id_column_error(table, column, role, options)


def _resolve_unassigned_pair_columns(
    table: Table, roles: Roles, explicit_roles: Roles, mapping: ColumnMapping
) -> Roles:
    """Return `roles` with any column of split names. Raise for a column that may hold labels or texts."""
    roles = dict(roles)
    document = _profile_role(table, roles, "document") if "document" in roles else None
    document_name = get_normalized_name(table, roles, "document")
    has_only_positives = "positive" in document_name or document_name in ("pos", "referencecontexts")
    may_need_label = not (has_only_positives or {"label", "class", "negative", "negative_id"} & roles.keys())
    may_need_text = "query" in roles and not (has_only_positives or {"query", "document"} & explicit_roles.keys())
    ignorable_names = _PROVENANCE_NAMES | get_aliases(PAIR_ROLES, "class", "title")
    if is_review_sheet(table, roles):
        ignorable_names.add("excerpt")
    if has_only_positives or (document and document.has_passage_lists):
        ignorable_names |= _SHORT_ANSWER_NAMES

    label_candidates = []
    for column in _iter_unassigned(table, roles, mapping):
        may_be_document = may_need_text and column.normalized_name != "answers"
        if "split" not in roles and column.distinct_values and column.distinct_values <= SPLIT_NAMES.keys():
            roles["split"] = [(column.index,)]
        elif may_need_label and column.is_boolean and not _is_row_index(column):
            label_candidates.append(column)
        elif column.normalized_name in ignorable_names:
            continue
        elif may_be_document and column.has_nested_passage_lists:
            raise InputError(
                f"{table.name}: the column {column.name!r} holds passages in an unsupported layout. "
                f"Write one list of passages per row. {format_ignore_option(mapping, column)}"
            )
        elif may_be_document and column.has_passage_lists:
            raise build_extra_text_error(table, column, "document", None, mapping)
        elif may_need_text and column.has_prose:
            role = "query" if document is None or column.index < document.index else "document"
            raise build_extra_text_error(table, column, role, _profile_role(table, roles, role), mapping)
        elif may_need_label and _is_label_candidate(column):
            label_candidates.append(column)
    if label_candidates:
        raise _build_unassigned_label_error(table, label_candidates, mapping)
    return roles


def _is_row_index(column: ColumnProfile) -> bool:
    """Return whether the column is a data frame's index, which pandas saves without a name."""
    has_index_name = column.name == str(column.index + 1) or column.normalized_name in ("index", "unnamed0")
    return has_index_name and column.is_unique


def _is_label_candidate(column: ColumnProfile) -> bool:
    """Return whether the column holds nested judgments, a numeric scale or a few categories."""
    if column.has_nested_records:
        nested_labels = {str(label) for cell in column.cells for label in list_nested_labels(cell) or ()}
        return len(nested_labels) > 1 or bool(_JUDGMENTS_NAME.search(column.normalized_name))
    if _is_row_index(column) or (column.is_unique and column.has_id_name):
        return False
    max_value = 100.0 if _SCORE_NAME.search(column.normalized_name) else 10.0
    if "click" in column.normalized_name:
        max_value = float("inf")
    is_scale = len(column.distinct_values) > 1 and bool(column.numbers) and max(map(abs, column.numbers)) <= max_value
    return is_scale or (column.is_categorical and not column.has_id_name)


def _build_unassigned_label_error(table: Table, columns: list[ColumnProfile], mapping: ColumnMapping) -> InputError:
    candidates = [
        column
        for column in columns
        if not _LOG_FIELD_NAME.search(column.normalized_name)
        and (column.values or any(map(list_nested_labels, column.cells)))
    ]
    candidates.sort(
        key=lambda column: (not column.is_boolean, not _SCORE_NAME.search(column.normalized_name), not column.numbers)
    )
    options = format_options(mapping, "label", [column.name for column in candidates])
    ignored_names = "+".join(column.name for column in columns)
    options.append(f"If every row is a relevant pair, pass {mapping.format_option(f'{IGNORE}={ignored_names}')}")
    problem = f"the column {(candidates or columns)[0].name!r} suggests that not every row is a relevant pair."
    return build_column_error(table, problem, options)


def _find_class_columns(table: Table, mapping: ColumnMapping) -> set[int]:
    class_names = get_aliases(PAIR_ROLES, "class", "label")
    indices = {index for index, name in enumerate(table.columns) if normalize_column_name(name) in class_names}
    return indices | mapping.find_columns("class", table.columns)


def _infer_id_role(table: Table, roles: Roles, mapping: ColumnMapping, id_option: str, *, needs_ids: bool) -> Roles:
    """Select a column of unique values as the id if it is named like one, or if it is first and holds codes."""
    class_indices = _find_class_columns(table, mapping)
    unique_columns = [
        column
        for column in _iter_unassigned(table, roles, mapping)
        if column.index not in class_indices and column.is_unique and not any(" " in value for value in column.values)
    ]
    if named_columns := [column for column in unique_columns if column.has_id_name]:
        return {"id": [(named_columns[0].index,)]}
    code_columns = [
        column for column in unique_columns if column.has_codes and all(value.is_integer() for value in column.numbers)
    ]
    if code_columns and code_columns[0].index == 0:
        return {"id": [(0,)]}
    candidate_names = [
        column.name
        for column in unique_columns
        if (column in code_columns or (column.index == 0 and not column.numbers))
        and len(column.cells) > 1
        and not _NON_ID_NAME.search(column.normalized_name)
    ]
    if needs_ids and candidate_names:
        options = format_options(mapping, id_option, candidate_names)
        options.append(f"To number the rows, pass {mapping.format_option(f'{id_option}={ROW_NUMBERS}')}")
        raise build_column_error(table, f"the column {candidate_names[0]!r} may hold ids.", options)
    return {}


def _assign_text_role(table: Table, roles: Roles, mapping: ColumnMapping, text_option: str) -> Roles:
    """Assign `text` to the only remaining column, or else to the title, or else by position."""
    readable_indices = sorted(set(range(len(table.columns))) - mapping.find_columns(IGNORE, table.columns))
    free_indices = sorted(set(readable_indices) - get_assigned_indices(roles) - _find_class_columns(table, mapping))
    if len(free_indices) == 1 and (
        "title" not in roles or ColumnProfile(table, free_indices[0]).has_prose or not table.has_header
    ):
        return {**roles, "text": [(free_indices[0],)]}
    if "title" in roles:
        return {**{role: groups for role, groups in roles.items() if role != "title"}, "text": roles["title"]}
    if not table.has_header and len(readable_indices) in (2, 3):
        multiword_id_fraction = fmean(" " in str(cells[readable_indices[0]]) for _, cells in table.records)
        if multiword_id_fraction < 0.1:
            positional_roles = ("id", "title", "text") if len(readable_indices) == 3 else ("id", "text")
            return {role: [(index,)] for index, role in zip(readable_indices, positional_roles, strict=True)}
    raise build_missing_text_error(table, roles, mapping, text_option)


def _reject_ids_as_texts(
    table: Table, roles: Roles, mapping: ColumnMapping, text_option: str, *, is_explicit: bool
) -> None:
    """Raise if the text is one column of several and holds ids."""
    if len(table.columns) <= 1 or len(get_assigned_indices({"text": roles["text"]})) != 1:
        return
    text = _profile_role(table, roles, "text")
    if text.has_no_words or (text.has_codes and not is_explicit):
        candidates = find_text_columns(profile_columns(table))
        if not text.has_no_words:
            candidates.append(text)
        options = format_options(mapping, text_option, [column.name for column in candidates])
        raise build_id_column_error(table, text, "text", options)


def _reject_extra_text_columns(
    table: Table, roles: Roles, mapping: ColumnMapping, text_option: str, selection: TextSelection
) -> None:
    """Raise if an unassigned column holds text that would otherwise be lost."""
    text = _profile_role(table, roles, "text")
    for column in _iter_unassigned(table, roles, mapping):
        # If the text column has empty cells, a name may be the only text of some rows.
        may_be_title = len(text.values) < len(text.cells) or column.normalized_name.endswith(("name", "title"))
        is_missing_title = may_be_title and "title" not in roles and column.has_phrases
        is_answer_to_query = selection.queries and column.normalized_name in _SHORT_ANSWER_NAMES
        if (column.has_prose or column.has_passage_lists or is_missing_title) and not is_answer_to_query:
            raise build_extra_text_error(table, column, text_option, text, mapping)
