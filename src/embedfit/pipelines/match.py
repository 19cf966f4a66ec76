"""`match`: find the equivalent items of two lists."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from embedfit.config.options import MatchOptions
from embedfit.config.parsing import bind_options, get_explicit_options
from embedfit.data.loading import DataReader, is_path
from embedfit.data.types import Corpus, Row, TextSelection
from embedfit.encoding.encoder import Encoder
from embedfit.evaluation.contamination import TrainedQueries
from embedfit.models.files import open_model
from embedfit.retrieval import matching
from embedfit.retrieval.base import Documents
from embedfit.retrieval.pipeline import SearchPipeline
from embedfit.runs.outputs import check_output_path
from embedfit.utils.arrays import IntArray, compute_offsets
from embedfit.utils.console import format_count, logger
from embedfit.utils.errors import InputError
from embedfit.utils.files import write_csv
from embedfit.utils.serialization import to_data_frame

if TYPE_CHECKING:
    import pandas


class Match(msgspec.Struct, frozen=True):
    """A left item and its match. Without a match, `right_id` and `right` are None, and the top candidate is scored."""

    left_id: str
    left: str
    right_id: str | None
    right: str | None
    score: float | None
    margin: float | None
    """`score` minus that of the best other candidate. One-to-one matching can make it negative."""
    left_metadata: dict[str, str] = {}
    right_metadata: dict[str, str] = {}
    cosine: float | None = None
    """The model's score, to which the threshold applies. It differs from `score` only under a hybrid."""


class Matches(msgspec.Struct, frozen=True):
    """The result of `match`: one `Match` for each left item."""

    matches: list[Match]
    threshold: float | None
    precision: float | None = None
    """If `pairs` has ids: the fraction of correct matches, over the left items that `pairs` names."""
    recall: float | None = None

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame with the columns of the CSV file."""
        header, *rows = self.iter_rows()
        columns = list(map(str, header))
        records = (
            {column: None if cell == "" else cell for column, cell in zip(columns, row, strict=True)} for row in rows
        )
        return to_data_frame(records, columns)

    def iter_rows(self) -> Iterator[list[object]]:
        """Yield the header and the rows of the CSV file. Only a hybrid has the column `cosine`."""
        left_columns = dict.fromkeys(column for item in self.matches for column in item.left_metadata)
        right_columns = dict.fromkeys(column for item in self.matches for column in item.right_metadata)
        is_hybrid = any(item.cosine != item.score for item in self.matches)
        yield [
            *("left_id", "left", "right_id", "right", "score", "margin", "result"),
            *(f"left_{column}" for column in left_columns),
            *(f"right_{column}" for column in right_columns),
            *(["cosine"] if is_hybrid else []),
        ]
        for item in self.matches:
            yield [
                item.left_id,
                item.left,
                item.right_id or "",
                item.right or "",
                _format_score(item.score),
                _format_score(item.margin),
                "no match" if item.right is None else "match",
                *(item.left_metadata.get(column, "") for column in left_columns),
                *(item.right_metadata.get(column, "") for column in right_columns),
                *([_format_score(item.cosine)] if is_hybrid else []),
            ]


@bind_options(MatchOptions)
def match(options: MatchOptions) -> Matches:
    """Find the best right item for each left item. If `left` and `right` are the same source, no item matches itself.

    `pairs` of ids give the precision and recall. `pairs` labeled 1 or 0 calibrate the threshold for `target_precision`.
    """
    has_target_precision = "target_precision" in get_explicit_options(options)
    if has_target_precision and (options.pairs is None or options.threshold is not None):
        raise InputError("--target-precision requires labeled --pairs, and cannot be combined with --threshold.")
    reader = DataReader(options.to_data_arguments(labels=options.labels))
    left = reader.read_texts(options.left, TextSelection(metadata=True, side="query"))
    right = reader.read_texts(options.right, TextSelection(metadata=True))
    pairs = [] if options.pairs is None else reader.read_pairs_between(options.pairs, left, right)
    is_self_match = _is_self_match(options, left, right)
    right = {right_id: item for right_id, item in right.items() if item.text}
    if is_self_match and len(right) == 1:
        raise InputError("Matching a list with itself requires at least two texts.")
    if not right:
        raise InputError("The right list has no texts.")
    model_files = open_model(options.model, options.revision)
    check_output_path(options.out, [*reader.inputs, *model_files.files.values()])
    pairs = _exclude_trained_pairs(pairs, TrainedQueries.from_models([model_files]))
    encoder = Encoder.from_model_files(model_files, options)
    encoder = encoder.copy_with(strategy=encoder.strategy.to_single_vector())

    queries = {left_id: item.text for left_id, item in left.items() if item.text}
    documents = Documents(list(right), [item.text for item in right.values()])
    pipeline = SearchPipeline.from_model(encoder, documents, list(queries.values()))
    self_indices = np.arange(len(queries)) if is_self_match else np.full(len(queries), matching.NO_MATCH)
    find_matches = partial(_find_matches, pipeline, left, queries, right, self_indices, one_to_one=options.one_to_one)
    true_matches = _group_true_matches(pairs)
    threshold = options.threshold
    if threshold is None and any(pair.grade <= 0 for pair in pairs):
        threshold = _calibrate_on_labeled_pairs(encoder, pairs, options.target_precision)
    elif pairs and not true_matches:
        raise InputError(
            "--pairs of texts calibrate the threshold, so they require both labels, 1 and 0, "
            "and cannot be combined with --threshold."
        )
    elif has_target_precision:  # `pairs` has only matches, so every other prediction is a false positive
        predictions = _select_evaluated_matches(find_matches(None), true_matches)
        cosines = np.array([item.cosine for item in predictions])
        is_correct = np.array([item.right_id in true_matches[item.left_id] for item in predictions], bool)
        threshold = matching.calibrate_threshold(cosines, is_correct, options.target_precision)
    result = _add_precision_and_recall(Matches(find_matches(threshold), threshold), true_matches)
    if options.out is not None:
        # Excel needs the byte order mark to detect UTF-8.
        write_csv(Path(options.out), result.iter_rows(), encoding="utf-8-sig")
    return result


def _is_self_match(options: MatchOptions, left: Corpus, right: Corpus) -> bool:
    """Return whether both sides are the same texts from the same source. `columns` may select different texts."""
    if is_path(options.left) and is_path(options.right):
        is_same_source = os.path.realpath(options.left) == os.path.realpath(options.right)
    else:
        is_same_source = options.left is options.right
    return is_same_source and [item.text for item in left.values()] == [item.text for item in right.values()]


def _find_matches(
    pipeline: SearchPipeline,
    left: Corpus,
    queries: dict[str, str],
    right: Corpus,
    self_indices: IntArray,
    threshold: float | None,
    *,
    one_to_one: bool,
) -> list[Match]:
    """Return a `Match` for each left item. `queries` has the left items whose text is not empty.

    `threshold` applies to the cosine similarity, because hybrid scores are normalized per query.
    """
    assign_matches = matching.assign_one_to_one if one_to_one else matching.find_best_matches
    texts = list(queries.values())
    min_cosine = matching.NO_THRESHOLD if threshold is None else threshold
    min_score = matching.NO_THRESHOLD if pipeline.is_hybrid else min_cosine
    hits, assignments = assign_matches(pipeline, texts, min_score, self_indices)
    top_candidates = hits.documents[hits.compute_ranks() == 0]
    scored_documents = np.where(assignments == matching.NO_MATCH, top_candidates, assignments)
    cosines = pipeline.dense.score_pairs(texts, scored_documents)
    assignments[np.array(cosines) < min_cosine] = matching.NO_MATCH

    matches = {
        left_id: Match(
            left_id, item.text, right_id=None, right=None, score=None, margin=None, left_metadata=item.metadata or {}
        )
        for left_id, item in left.items()
    }
    offsets = compute_offsets(np.bincount(hits.queries, minlength=len(queries)))
    for row, left_id in enumerate(queries):
        candidates = hits[offsets[row] : offsets[row + 1]]
        scores = dict(zip(candidates.documents.tolist(), candidates.scores.tolist(), strict=True))
        score = scores.pop(int(scored_documents[row]))
        margin = score - max(scores.values()) if scores else None
        item = msgspec.structs.replace(matches[left_id], score=score, margin=margin, cosine=cosines[row])
        if assignments[row] != matching.NO_MATCH:
            right_id = pipeline.documents.ids[int(assignments[row])]
            right_item = right[right_id]
            item = msgspec.structs.replace(
                item, right_id=right_id, right=right_item.text, right_metadata=right_item.metadata or {}
            )
        matches[left_id] = item
    return list(matches.values())


def _exclude_trained_pairs(pairs: list[Row], trained_queries: TrainedQueries) -> list[Row]:
    unseen_pairs = trained_queries.exclude_from_rows(pairs)
    if excluded_count := len(pairs) - len(unseen_pairs):
        logger.info(
            f"Excluded from --pairs: {format_count(excluded_count, 'pair')} that the model was trained or validated on."
        )
    if pairs and not unseen_pairs:
        raise InputError("The model was trained or validated on all --pairs, so they cannot evaluate it. Use new ones.")
    return unseen_pairs


def _group_true_matches(pairs: list[Row]) -> dict[str, set[str]]:
    """Map each left id to the right ids that match it. Pairs without ids are ignored."""
    true_matches = defaultdict(set)
    for pair in pairs:
        if pair.query_id and pair.document_id and pair.grade > 0:
            true_matches[pair.query_id].add(pair.document_id)
    return dict(true_matches)


def _select_evaluated_matches(matches: list[Match], true_matches: dict[str, set[str]]) -> list[Match]:
    """Return the predicted matches of the left items that `true_matches` names. The others have no ground truth."""
    return [item for item in matches if item.right_id is not None and item.left_id in true_matches]


def _add_precision_and_recall(result: Matches, true_matches: dict[str, set[str]]) -> Matches:
    if not true_matches:
        return result
    predictions = _select_evaluated_matches(result.matches, true_matches)
    correct_count = sum(item.right_id in true_matches[item.left_id] for item in predictions)
    pair_count = sum(map(len, true_matches.values()))
    precision = correct_count / max(len(predictions), 1)
    recall = correct_count / pair_count
    logger.info(
        f"Precision {precision:.3f} of {len(predictions):,} matches, "
        f"and recall {recall:.3f} of {pair_count:,} known pairs."
    )
    return msgspec.structs.replace(result, precision=precision, recall=recall)


def _calibrate_on_labeled_pairs(encoder: Encoder, pairs: list[Row], target_precision: float) -> float:
    queries = [pair.query for pair in pairs if pair.document]
    texts = [pair.document.text for pair in pairs if pair.document]
    grades = [pair.grade for pair in pairs if pair.document]
    if any(grade not in (-1, 0, 1) for grade in grades):
        raise InputError("--pairs must have binary labels, 1 for a match and 0 for a non-match, not graded ones.")
    retriever = SearchPipeline.from_model(encoder, Documents(texts, texts), queries).dense
    scores = np.array(retriever.score_pairs(queries, np.arange(len(queries))))
    is_match = np.array(grades) > 0
    threshold = matching.calibrate_threshold(scores, is_match, target_precision)
    is_accepted = scores >= threshold
    logger.info(
        f"Threshold {threshold:.4f}: on {format_count(len(queries), 'labeled pair')}, "
        f"precision {is_match[is_accepted].mean():.3f} and recall {is_accepted[is_match].mean():.3f}."
    )
    return threshold


def _format_score(score: float | None) -> float | str:
    return "" if score is None else round(score, 4)
