"""Format the data audit as text: a table of counts, and then examples of each kind of finding."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from textwrap import wrap

from rich.cells import cell_len, set_cell_size

from embedfit.data_audit.findings import Audit, Finding
from embedfit.metrics.results import Rows, format_table
from embedfit.utils.console import truncate_text

_COLUMN_WIDTH = 46
_COUNT_HEADERS = {
    "pairs": "pairs",
    "queries": "queries",
    "documents": "documents",
    "removed_pairs": "removed",
    "classes": "classes",
    "implied_positives": "implied positives",
    "implied_negatives": "implied negatives",
}
"""The column header for each field of `SplitAudit`."""


def build_audit_rows(audit: Audit) -> Rows:
    """Build the table of counts for each split. It omits the columns that apply to no split."""
    splits = audit.splits
    fields = [field for field in _COUNT_HEADERS if any(getattr(split, field) is not None for split in splits.values())]
    rows = [["split", *(_COUNT_HEADERS[field] for field in fields), "over max length"]]
    for name, split in splits.items():
        counts = [f"{getattr(split, field) or 0:,}" for field in fields]
        rows.append([f"{name} (automatic)" if split.carved else name, *counts, f"{split.over_window or 0:.0%}"])
    has_long_texts = any(split.over_window for split in splits.values())
    return rows if has_long_texts else [row[:-1] for row in rows]


def group_findings(audit: Audit) -> Iterator[tuple[str, list[Finding]]]:
    """Yield a heading and the findings for each split and kind of finding."""
    for split_name, split in audit.splits.items():
        for findings, suffix in ((split.removals, " removed"), (split.findings, "")):
            findings_by_kind = defaultdict(list)
            for finding in findings:
                findings_by_kind[finding.kind].append(finding)
            for kind, group in findings_by_kind.items():
                yield f"{split_name}, {kind}: {len(group):,}{suffix}", group


def format_audit(audit: Audit, examples: int = 3) -> str:
    """Format the audit for a terminal. `examples` limits both the findings in a group and the lines in a finding."""
    lines = [format_table(build_audit_rows(audit)), ""]
    for heading, findings in group_findings(audit):
        lines.append(heading)
        for finding in findings[:examples]:
            lines.append(f"  {finding.where}: {truncate_text(finding.reason, 200)}")
            lines += _format_side_by_side(finding.text, finding.other, max_lines=examples)
            for index, text in enumerate(finding.chain):
                prefix = "=" if index else "chain:"
                lines.append(f"    {prefix:>6} {truncate_text(text, 88)}")
        lines.append("")
    return "\n".join(lines)


def _format_side_by_side(left: str, right: str, max_lines: int) -> list[str]:
    if not left and not right:
        return []
    if not left or not right:
        return [f"    {truncate_text(left or right, 2 * _COLUMN_WIDTH)}"]
    line_pairs = zip_longest(_wrap_text(left, max_lines), _wrap_text(right, max_lines), fillvalue="")
    return [f"    {set_cell_size(left_line, _COLUMN_WIDTH)} | {right_line}" for left_line, right_line in line_pairs]


def _wrap_text(text: str, max_lines: int) -> list[str]:
    width = max(_COLUMN_WIDTH * len(text) // max(cell_len(text), 1), 4)  # CJK characters take two terminal cells
    lines = wrap(text, width)
    if len(lines) <= max_lines:
        return lines
    return [*lines[: max_lines - 1], lines[max_lines - 1][: width - 3] + "..."]
