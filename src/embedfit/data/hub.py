"""Load `hf:owner/name[:subset[:split]]` from the Hugging Face Hub, through `datasets`."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from embedfit.data.column_mapping import PAIR_ROLES, get_aliases, normalize_column_name
from embedfit.data.types import SPLIT_NAMES
from embedfit.utils.console import logger
from embedfit.utils.errors import EmbedfitError, InputError, require_extra, summarize_error
from embedfit.utils.network import clip_hub_timeout

HUB_PREFIX = "hf:"

_QRELS_COLUMNS = {"queryid", "corpusid"}


class HubDataset(NamedTuple):
    rows: Any
    """A `datasets.Dataset`, or a dictionary of them by split name."""
    queries: Any = None
    """Set, with `corpus`, if `rows` are qrels in MTEB's or BEIR's layout."""
    corpus: Any = None


def load_hub_dataset(name: str) -> HubDataset:
    """Load a labeled dataset, with its queries and its corpus if they are separate subsets."""
    _, repository, *selectors = name.split(":")
    # Without a default subset, the qrels are in a subset or in a repository of their own.
    all_splits = _load_first_available([name] if selectors else [name, f"{name}:qrels", f"{name}-qrels"])
    splits = {split: rows for split, rows in all_splits.items() if split.lower() in SPLIT_NAMES}
    if not splits and not _get_split_name(name):
        raise _build_split_error(name, all_splits)
    if splits and (unread_names := [split for split in all_splits if split not in splits]):
        logger.info(f"{name}: splits without a standard name are not read: {', '.join(unread_names)}.")
    first_split = next(iter((splits or all_splits).values()))
    rows = splits or first_split
    columns = set(map(normalize_column_name, first_split.column_names))
    if not columns >= _QRELS_COLUMNS or columns & get_aliases(PAIR_ROLES, "query"):
        return HubDataset(rows)
    subset_prefix = re.sub("(default|qrels)$", "", selectors[0]) if selectors else ""  # as in de-qrels and de-corpus
    name_prefix = f"{HUB_PREFIX}{repository.removesuffix('-qrels')}:{subset_prefix}"
    queries = next(iter(_load_splits(f"{name_prefix}queries").values()))
    corpus = next(iter(_load_splits(f"{name_prefix}corpus").values()))
    return HubDataset(rows, queries, corpus)


def load_hub_texts(name: str, *, queries: bool, **options: Any) -> Any:
    """Load a dataset of texts, or the `corpus` or `queries` subset of a retrieval dataset."""
    subset_names = [] if name.count(":") > 1 else [f"{name}:{'queries' if queries else 'corpus'}"]
    splits = _load_first_available([name, *subset_names], **options)
    if len(splits) > 1 and not any(split.lower() in SPLIT_NAMES for split in splits):
        raise _build_split_error(name, splits)
    rows = splits.get("train") or next(iter(splits.values()))
    if subset_names and set(map(normalize_column_name, rows.column_names or ())) >= _QRELS_COLUMNS:
        return load_hub_texts(subset_names[0], queries=queries, **options)
    return rows


def _load_first_available(names: list[str], **options: Any) -> dict[str, Any]:
    """Return the splits of the first of `names` that loads. If none does, raise the error of the first."""
    try:
        return _load_splits(names[0], **options)
    except EmbedfitError:
        for name in names[1:]:
            with suppress(EmbedfitError):
                return _load_splits(name, **options)
        raise


def _load_splits(name: str, **options: Any) -> dict[str, Any]:
    """Return the splits by name. An empty subset in `name` selects the default one."""
    require_extra("datasets", "datasets")
    import datasets

    clip_hub_timeout()
    try:
        splits = dict(datasets.load_dataset(*filter(None, name.split(":")[1:3]), **options))
    except Exception as error:  # datasets raises errors of many unrelated types
        raise InputError(f"Cannot load {name}: {summarize_error(error)}") from None
    if not (split := _get_split_name(name)):
        return splits
    if split not in splits:
        raise InputError(f"{name}: the dataset has no split {split!r}. Its splits are: {', '.join(splits)}.")
    return {split: splits[split]}


def _get_split_name(name: str) -> str:
    return "".join(name.split(":")[3:4])


def _build_split_error(name: str, splits: dict[str, Any]) -> InputError:
    prefix = ":".join([*name.split(":"), ""][:3])
    return InputError(
        f"{name} has no split named train, validation or test. Its splits are: {', '.join(splits)}. "
        f"Select one, as in {prefix}:{next(iter(splits))}"
    )
