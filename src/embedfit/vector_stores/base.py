"""The interface that an index requires of a vector database, and its errors."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from embedfit.utils.arrays import FloatArray
from embedfit.utils.console import truncate_text
from embedfit.utils.errors import ResourceError, summarize_error
from embedfit.vector_stores.address import Address

MARKER_PREFIX = "embedfit index "
_MAX_CAUSE_LENGTH = 400


class DatabaseError(ResourceError, ConnectionError):
    """The database failed, or does not hold the index's contents. The user's input is not the cause."""


class Record(NamedTuple):
    """One embedding of a document."""

    key: str
    """A UUID derived from `id` and `chunk`."""
    id: str
    chunk: int
    text: str
    metadata: dict[str, str]
    vector: FloatArray
    digest: str
    """A hash of `text`, `metadata` and `vector`."""


class VectorTable(Protocol):
    """A PostgreSQL table or a Qdrant collection. Its marker is a string that identifies the index that owns it."""

    def read_marker(self) -> str | None:
        """Return the marker, "" if the table has none, or None if the table does not exist."""

    def write_marker(self, marker: str) -> None: ...

    def check_privileges(self) -> None:
        """Raise `DatabaseError` if the table cannot be created or written. Change nothing."""

    def create_or_reuse(self, marker: str, dimension: int) -> None:
        """Set the marker. A table of this dimension keeps its rows, indexes and grants; any other is recreated."""

    def read_row_digests(self) -> dict[str, str]:
        """Return the digest of each row, by key."""

    def read_content_digest(self) -> str:
        """Return `compute_content_digest` of all rows."""

    def upsert(self, records: Sequence[Record]) -> None: ...

    def delete(self, keys: Sequence[str]) -> None: ...

    def find_nearest(self, vector: FloatArray, limit: int) -> list[tuple[str, float]]:
        """Return the id and inner product of the top rows, in order. Fewer than `limit` means that no more exist."""

    def close(self) -> None: ...


def compute_content_digest(row_digests: Iterable[tuple[str, str]]) -> str:
    """Hash (key, digest) pairs independently of their order, in a way that SQL can reproduce on the server."""
    content_digest = 0
    for key, digest in row_digests:
        content_digest += int(hashlib.sha256(f"{key}{digest}".encode()).hexdigest()[:15], 16)
    return str(content_digest)


def build_database_error(address: Address, error: Exception | str, secret_variable: str, advice: str) -> DatabaseError:
    """Describe a client's error, with the secrets of the URL and of `secret_variable` redacted."""
    cause = error if isinstance(error, str) else summarize_error(error)
    for secret in filter(None, [*address.secrets.values(), os.environ.get(secret_variable)]):
        cause = cause.replace(secret, "***")
    return DatabaseError(f"{address}: {truncate_text(cause, _MAX_CAUSE_LENGTH).rstrip('.')}. {advice}".rstrip())
