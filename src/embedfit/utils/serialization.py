"""JSON files, versioned formats with migrations, and conversion to pandas data frames."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from embedfit.utils.errors import CorruptFileError, EmbedfitError, InputError, require_extra
from embedfit.utils.files import write_lines

if TYPE_CHECKING:
    import pandas

Json = dict[str, Any]
Migration = Callable[[Json], None]
"""Updates a file's contents, in memory, from one format number to the next."""


def to_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=1).decode()


def write_json(path: Path, value: object) -> None:
    write_lines(path, [to_json(value)])


def read_json[T](path: Path, value_type: type[T], error_type: type[EmbedfitError] = InputError) -> T:
    """Decode a JSON file as `value_type`, or raise `error_type`."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=value_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise error_type(f"{path} is damaged: {error}.") from None


def read_config(path: Path) -> Json:
    """Read another library's JSON configuration. Return an empty dict if the file does not exist."""
    return read_json(path, Json) if path.exists() else {}


def read_versioned_json[S: msgspec.Struct](path: Path, struct_type: type[S], migrations: Sequence[Migration] = ()) -> S:
    """Read a file that any release of embedfit stored, migrating it to the latest format.

    `migrations[0]` converts format 1 to format 2, and so on. A new field needs no new format if its default is correct
    for older files.
    """
    contents = read_json(path, Json, CorruptFileError)
    latest_format = len(migrations) + 1
    stored_format = contents.get("format")
    if not isinstance(stored_format, int) or stored_format < 1:
        raise CorruptFileError(f"{path} has no format number: it is damaged, or embedfit did not write it.")
    if stored_format > latest_format:
        raise InputError(
            f"{path} has format {stored_format}, but this release reads formats up to {latest_format}. "
            "Upgrade embedfit."
        )
    try:
        for migrate in migrations[stored_format - 1 :]:
            migrate(contents)
        return msgspec.convert({**contents, "format": latest_format}, struct_type)
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise CorruptFileError(f"{path} is damaged: {error}.") from None


def read_history(run_path: Path) -> list[dict[str, float]]:
    """Return the complete records of `history.jsonl`. A crash or a full disk can truncate a line."""
    path = run_path / "history.jsonl"
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "step" in record and "loss" in record]


def to_data_frame(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> "pandas.DataFrame":
    """Convert `rows` to a data frame. `columns` is used only if there are no rows."""
    require_extra("pandas", "pandas")
    import pandas

    records = list(rows)
    return pandas.DataFrame(records, columns=None if records else list(columns))
