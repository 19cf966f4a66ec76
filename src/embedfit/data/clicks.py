"""Convert a click log, with one row for each impression, to relevance grades."""

import re
from collections import Counter
from collections.abc import Sequence

from embedfit.data.column_mapping import normalize_column_name
from embedfit.data.types import Row
from embedfit.text.normalization import normalize_text

_MAX_GRADE = 3
_PRIOR_IMPRESSIONS = 10
_MIN_MEAN_IMPRESSIONS = 3
_CLICK_NAME = re.compile("click|purchas|bought|conver|ordered|cart|tapped|opened")


def is_click_log(rows: Sequence[Row], label_name: str) -> bool:
    """Return whether `rows` have binary labels for repeated pairs.

    Unless `label_name` refers to clicks, pairs must repeat often and disagree, so that a judgment list with a few
    duplicates is not a log.
    """
    if any(row.grade not in (0, 1) or row.negatives or row.synthetic for row in rows):
        return False
    pairs = {(row.query or row.query_id, row.document_id or row.document) for row in rows}
    if _CLICK_NAME.search(normalize_column_name(label_name)):
        return len(pairs) < len(rows)
    rated_rows = [row for row in rows if row.is_rated]
    if len(rated_rows) < _MIN_MEAN_IMPRESSIONS * len(pairs):
        return False
    return len({(*_get_pair_key(row), row.grade) for row in rated_rows}) > len(set(map(_get_pair_key, rated_rows)))


def aggregate_clicks(rows: Sequence[Row]) -> list[Row]:
    """Merge the impressions of each pair into one row, with an integer grade as trec_eval requires.

    A pair's click rate is smoothed toward the mean rate of `rows` with a beta prior of `_PRIOR_IMPRESSIONS`
    impressions, and scaled so that the best document of its query gets `_MAX_GRADE`. A pair without a click gets 0.
    """
    is_empty_no_click = all(row.grade > 0 for row in rows if row.is_labeled)
    impression_counts = Counter[tuple[str, str]]()
    click_counts = Counter[tuple[str, str]]()
    first_rows: dict[tuple[str, str], Row] = {}
    unlabeled_rows = []
    for row in rows:
        if not (row.is_labeled or (is_empty_no_click and (row.document or row.document_id))):
            unlabeled_rows.append(row)
            continue
        pair = _get_pair_key(row)
        first_rows.setdefault(pair, row)
        impression_counts[pair] += 1
        click_counts[pair] += row.grade > 0

    prior_clicks = _PRIOR_IMPRESSIONS * click_counts.total() / max(impression_counts.total(), 1)
    click_rates = {
        pair: (click_count + prior_clicks) / (impression_counts[pair] + _PRIOR_IMPRESSIONS)
        for pair, click_count in click_counts.items()
        if click_count
    }
    max_rates: dict[str, float] = {}
    for (query, _), click_rate in click_rates.items():
        max_rates[query] = max(click_rate, max_rates.get(query, 0))

    first_query_rows: dict[str, Row] = {}  # a log may give each search of one query its own query id
    graded_rows = []
    for pair, row in first_rows.items():
        query_row = first_query_rows.setdefault(pair[0], row)
        grade = round(_MAX_GRADE * click_rates[pair] / max_rates[pair[0]]) if pair in click_rates else 0
        graded_rows.append(
            row._replace(query=query_row.query, query_id=query_row.query_id, grade=float(grade), is_rated=True)
        )
    return graded_rows + unlabeled_rows


def _get_pair_key(row: Row) -> tuple[str, str]:
    query_key = normalize_text(row.query) or row.query_id or ""
    document_key = row.document_id or (row.document.text if row.document else "")
    return query_key, document_key
