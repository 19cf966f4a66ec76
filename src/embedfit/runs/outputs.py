"""Protection of inputs, runs and indexes from being overwritten by an output file."""

import re
from collections.abc import Iterable
from pathlib import Path

from embedfit.indexes.reader import INDEX_FILE_PATTERN, MANIFEST_FILE
from embedfit.runs.receipt import RECEIPT_FILE, RUN_STATE_FILE
from embedfit.utils.errors import InputError
from embedfit.utils.files import PathLike, is_stream

_RUN_ENTRY_PATTERN = re.compile(
    r"model|hybrid|test|adapters?|rankings|checkpoint|(results|audit|receipt|used-queries)\.json"
    r"|report\.html|recipe\.toml|history\.jsonl"
    r"|per-query\.csv|qrels\.tsv",
    re.IGNORECASE,
)


def check_output_path(out: PathLike | None, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if `out` is a directory, one of `inputs`, or part of a run or an index. Links are followed."""
    if out is None or (is_stream(Path(out)) and not Path(out).is_file()):
        return
    target = Path(out).resolve()
    if target.is_dir():
        raise InputError(f"{out} is a directory, but --out must name a file.")
    if target.exists() and any(map(target.samefile, inputs)):
        raise InputError(f"{out} is an input of this command. Choose another --out.")
    for directory in target.parents:
        entry_name = target.relative_to(directory).parts[0]
        if _RUN_ENTRY_PATTERN.fullmatch(entry_name) and _is_run_directory(directory):
            raise InputError(f"{out} is part of the run {directory}. Choose another --out.")
        if INDEX_FILE_PATTERN.fullmatch(entry_name) and (directory / MANIFEST_FILE).exists():
            raise InputError(f"{out} is part of the index {directory}. Choose another --out.")


def _is_run_directory(directory: Path) -> bool:
    return (directory / RUN_STATE_FILE).exists() or (directory / RECEIPT_FILE).exists()
