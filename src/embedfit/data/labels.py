"""Convert labels to relevance grades or similarity scores. Ambiguous labels raise an error that asks for `--labels`."""

import re
import shlex
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from embedfit.config.arguments import DataArguments
from embedfit.data.column_mapping import PAIR_ROLES, get_aliases, normalize_column_name
from embedfit.data.tables import BOOLEAN_GRADES, parse_list, parse_text
from embedfit.data.tasks import Task
from embedfit.metrics.ranking import parse_number
from embedfit.text.normalization import normalize_text
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import InputError

_WILDCARD_LABEL = "*"
_NUMERIC_VALUE = "value"
"""`--labels '*=value'` makes each numeric label its own grade."""
_LABEL_FIELDS = get_aliases(PAIR_ROLES, "label") | {"judgment", "judgement", "vote", "clicked"}
_MAX_LISTED_LABELS = 12
_TICK_GRADES = {
    **dict.fromkeys(("x", "×", "v", "ok", "+", "*", "✓", "✔", "☑", "☒", "✅"), 1.0),
    **dict.fromkeys(("", "-", "–", "☐"), 0.0),
}
"""The marks that a review sheet accepts, besides numbers and `BOOLEAN_GRADES`."""
_FIRST_OF_PAIR_NAME = re.compile(r"\w+1|1\w+|(sentence|text)a")


class LabelContext(NamedTuple):
    """The properties of a table that determine what its labels mean."""

    table_name: str
    label_column: str
    query_column: str
    """The normalized name, as is `document_column`. Empty if the table has no such column."""
    document_column: str
    has_document_ids: bool
    integers_are_grades: bool
    """True for qrels, which refer to queries by id, and for synthetic rows."""
    has_negatives: bool
    has_multiple_rows_per_query: bool


class LabelScale(NamedTuple):
    grades: dict[str, float]
    """The grade of each label."""
    is_similarity: bool = False


def parse_grade(label: str) -> float | None:
    """Return the grade of a number or of a word for yes or no, and None for any other label."""
    normalized_label = normalize_text(label)
    return BOOLEAN_GRADES.get(normalized_label, parse_number(normalized_label))


def list_nested_labels(cell: Any) -> list[Any] | None:
    """Return the labels in a record or a list of judgments, or None if the cell is a scalar."""
    items = [cell] if isinstance(cell, Mapping) else parse_list(cell)
    if items is None:
        return None
    labels = [_get_label_field(item) if isinstance(item, Mapping) else item for item in items]
    return [label for label in labels if label is not None]


def parse_label(cell: Any, location: str) -> str:
    """Return a cell's label. Several judgments are averaged; the mean of integers is rounded half up."""
    nested_labels = list_nested_labels(cell)
    if nested_labels is None:
        return parse_text(cell, location)
    labels = [parse_text(label, location) for label in nested_labels]
    if len(set(labels)) <= 1:
        return labels[0] if labels else ""
    grades = [grade for label in labels if (grade := parse_grade(label)) is not None]
    if len(grades) < len(labels):
        return " / ".join(sorted(set(labels)))  # a combined label, which --labels can grade
    mean_grade = fmean(grades)
    if all(grade.is_integer() for grade in grades):
        mean_grade = (mean_grade + 0.5) // 1
    return parse_text(mean_grade, location)


def infer_label_scale(labels: Collection[str], context: LabelContext, arguments: DataArguments) -> LabelScale:
    """Return the grade of each label, and whether the grades are similarity scores."""
    is_similarity_requested = arguments.task == Task.SIMILARITY.value
    if arguments.labels:
        return LabelScale(apply_labels_option(labels, arguments.labels, context.table_name), is_similarity_requested)
    grades = {label: grade for label in labels if (grade := parse_grade(label)) is not None}
    if len(grades) < len(labels):
        raise _build_ambiguous_labels_error(labels, context, "are not all numbers, or yes and no")
    if is_similarity_requested:
        return LabelScale(grades, is_similarity=True)
    if (context.query_column, context.document_column) == ("premise", "hypothesis"):
        raise _build_ambiguous_labels_error(labels, context, "look like the classes of an inference task")

    values = set(grades.values())
    are_integers = all(value.is_integer() for value in values)
    if values <= {-1, 0, 1} or (are_integers and context.integers_are_grades):
        return LabelScale(grades)
    if context.has_negatives:
        raise _build_ambiguous_labels_error(labels, context, "accompany a negative, and may be margins")

    name = normalize_column_name(context.label_column)
    is_rating = "rating" in name or "star" in name
    is_sentence_pair = bool(_FIRST_OF_PAIR_NAME.fullmatch(context.query_column))
    if are_integers and 0 in values:  # a scale that includes 0 can express "not relevant"
        is_judgment_list = context.has_document_ids and not (is_rating and max(values) > 4)
        suggests_search = context.has_multiple_rows_per_query or name in ("relevance", "grade", "rel")
        if is_judgment_list or (suggests_search and not is_rating and not is_sentence_pair):
            return LabelScale(grades)
    is_similarity_scale = (
        not are_integers or (is_sentence_pair and name != "label" and len(values) > 3) or name == "similarity"
    )
    if is_similarity_scale and not is_rating and arguments.task is None:
        return LabelScale(grades, is_similarity=True)
    raise _build_ambiguous_labels_error(labels, context, "do not show which of them mean relevant")


def parse_ticks(labels: Collection[str], labels_option: str | None, table_name: str) -> dict[str, float]:
    """Return the grade of each mark on a review sheet, where an empty cell means not relevant."""
    if labels_option:
        return {"": 0.0, **apply_labels_option(labels, labels_option, table_name)}
    grades = {}
    for label in ["", *labels]:
        grade = _TICK_GRADES.get(normalize_text(label).strip("\ufe0f"), parse_grade(label))
        if grade is None:
            raise InputError(
                f"{table_name}: found no clear tick in the cell {label!r}. "
                "Put x beside each relevant document, and leave the other cells empty."
            )
        grades[label] = grade
    return grades


def apply_labels_option(labels: Collection[str], labels_option: str, table_name: str) -> dict[str, float]:
    """Return the grade that `--labels` assigns to each of `labels`. Raise if it omits one."""
    grades: dict[str | float, float] = {}
    for match in re.findall(r"[^=]*=[^,]*(?:,|$)|.+", labels_option):
        assignment = match.removesuffix(",")
        assigned_label, _, grade_text = (piece.strip() for piece in assignment.rpartition("="))
        if (assigned_label, grade_text) == (_WILDCARD_LABEL, _NUMERIC_VALUE):
            for label in labels:
                if (number := parse_number(label)) is not None:
                    grades.setdefault(number, number)
        elif assigned_label and (grade := parse_number(grade_text)) is not None:
            grades[_normalize_label(assigned_label)] = grade
        else:
            raise InputError(
                f"--labels cannot have {assignment!r}. Write LABEL=GRADE, where GRADE is a number "
                "and 0 means not relevant."
            )
    ungraded_labels = sorted(label for label in labels if _normalize_label(label) not in grades)
    if ungraded_labels and _WILDCARD_LABEL not in grades:
        raise InputError(
            f"{table_name}: --labels gives no grade for {truncate_text(', '.join(ungraded_labels), 200)}. "
            + _format_template(ungraded_labels, labels_option)
        )
    return {label: grades.get(_normalize_label(label), grades.get(_WILDCARD_LABEL, 0.0)) for label in labels}


def _get_label_field(record: Mapping[Any, Any]) -> Any:
    return next((value for name, value in record.items() if normalize_column_name(name) in _LABEL_FIELDS), None)


def _normalize_label(label: str) -> str | float:
    number = parse_number(label)
    return normalize_text(label) if number is None else number


def _format_template(labels: list[str], *current_assignments: str) -> str:
    """Return a suggested `--labels` option whose grades the user must fill in."""
    assignments = [*current_assignments, *(f"{label}=?" for label in labels[:_MAX_LISTED_LABELS])]
    if len(labels) > _MAX_LISTED_LABELS:
        assignments.append(f"{_WILDCARD_LABEL}=?")
    return f"Replace each ? with a grade, 0 for not relevant, in --labels {shlex.quote(','.join(assignments))}"


def _build_ambiguous_labels_error(labels: Collection[str], context: LabelContext, problem: str) -> InputError:
    are_numbers = all(parse_number(label) is not None for label in labels)
    sorted_labels = sorted(labels, key=lambda label: parse_number(label) or 0) if are_numbers else sorted(labels)
    listing = truncate_text(", ".join(sorted_labels), 120)
    lines = [f"{context.table_name}: the labels in {context.label_column!r} ({listing}) {problem}."]
    if are_numbers and context.has_negatives:
        lines.append(f"If every row's document is relevant, pass --labels '{_WILDCARD_LABEL}=1'")
    else:
        lines.append(_format_template(sorted_labels))
    if are_numbers and not context.has_negatives and context.query_column != "premise":
        lines.append(
            "If each number is its own grade, so that all above 0 are relevant, "
            f"pass --labels '{_WILDCARD_LABEL}={_NUMERIC_VALUE}'"
        )
        lines.append("If they are similarities, pass --task similarity")
    return InputError("\n".join(lines))
