"""The contents of `audit.json`: each split's statistics and findings. Field names and kinds are a stored format."""

import re
from typing import Literal

import msgspec

from embedfit.data.tasks import Task
from embedfit.data.types import InputSummary
from embedfit.utils.console import truncate_text

FORMAT = 1
MAX_EXAMPLE_CHARACTERS = 300

FindingKind = Literal[
    "leak",
    "duplicate",
    "empty",
    "unrated",
    "multiple classes",
    "model-labelled",
    "missing answer",
    "twin documents",
    "contradiction",
    "near twin",
    "huge class",
]


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """One problem in the data."""

    kind: FindingKind
    where: str
    """The location, such as a file name and a line number."""
    text: str
    other: str
    """The text that `text` overlaps, duplicates or contradicts."""
    reason: str
    """The problem, and how the audit handled it."""
    chain: list[str] = []
    """For a contradiction among paraphrases, the path of positive pairs from `text` to `other`."""

    @classmethod
    def create(cls, kind: FindingKind, location: str, text: str, other_text: str, reason: str) -> "Finding":
        """Create a finding with truncated texts, and without the directories in `location`, which are private."""
        return cls(
            kind=kind,
            where=re.split(r"[/\\]", location)[-1],
            text=truncate_text(text, MAX_EXAMPLE_CHARACTERS),
            other=truncate_text(other_text, MAX_EXAMPLE_CHARACTERS),
            reason=reason,
        )


class SplitAudit(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The statistics of one split after cleaning. `pairs + removed_pairs` is the number of rows that it received."""

    pairs: int
    queries: int
    texts: int
    """The number of distinct texts among the queries and documents."""
    documents: int
    removed_pairs: int
    missing_answers: int
    """The number of pairs whose relevant document is not in the corpus."""
    contradictions: int
    twin_documents: int
    """The number of pairs whose document has a duplicate with a lower grade."""
    near_twins: int
    """The number of queries that are near-duplicates of a training query."""
    carved: bool
    """Whether this is an automatic split of the training data."""
    over_window: float | None = None
    """The fraction of texts that are longer than the model's `max_seq_length`."""
    classes: int | None = None
    linked_classes: int | None = None
    """The number of negative pairs that connect two classes."""
    implied_positives: int | None = None
    implied_negatives: int | None = None
    removals: list[Finding]
    """One finding for each row that is not used."""
    findings: list[Finding]
    """The problems that removed no row."""


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    """The result of an audit."""

    format: int = FORMAT
    task: Task | None = None
    read: tuple[InputSummary, ...] = ()
    splits: dict[str, SplitAudit]

    def __repr__(self) -> str:
        counts = {name: f"{split.pairs} pairs, {split.removed_pairs} removed" for name, split in self.splits.items()}
        return f"Audit({counts})"
