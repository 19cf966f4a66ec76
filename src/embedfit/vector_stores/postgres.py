"""A table in PostgreSQL with pgvector."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from pgvector import Vector
from psycopg import errors
from psycopg.sql import SQL, Identifier, Literal
from psycopg.types.json import Jsonb

from embedfit.utils.arrays import FloatArray
from embedfit.utils.errors import summarize_error
from embedfit.vector_stores.address import Address
from embedfit.vector_stores.base import DatabaseError, Record, build_database_error

Cursor = psycopg.Cursor[Any]

_PASSWORD_VARIABLE = "PGPASSWORD"
_MAX_READ_LOCK_SECONDS = 5
_MIN_EF_SEARCH = 200
_MAX_EF_SEARCH = 1000  # pgvector's limit

_CREATE_TABLE = """CREATE TABLE {} (
    key uuid PRIMARY KEY, id text NOT NULL, chunk integer NOT NULL, text text NOT NULL, metadata jsonb NOT NULL,
    embedding vector({}) NOT NULL, digest text NOT NULL)"""
_UPSERT = """INSERT INTO {} (key, id, chunk, text, metadata, embedding, digest) VALUES (%s, %s, %s, %s, %s, %s, %s)
    ON CONFLICT (key) DO UPDATE SET
    text = excluded.text, metadata = excluded.metadata, embedding = excluded.embedding, digest = excluded.digest"""
_SELECT_MARKER = "SELECT to_regclass(%(name)s), obj_description(to_regclass(%(name)s), 'pg_class')"
_SELECT_DIMENSION = "SELECT atttypmod FROM pg_attribute WHERE attrelid = to_regclass(%s) AND attname = 'embedding'"
_SELECT_CONTENT_DIGEST = """SELECT coalesce(sum(
    ('x' || left(encode(sha256(convert_to(key::text || digest, 'UTF8')), 'hex'), 15))::bit(60)::bigint), 0)::text
    FROM {}"""
_SELECT_NEAREST = "SELECT id, embedding <#> %s::vector AS distance FROM {} ORDER BY distance LIMIT %s"
# Settings are local to the transaction, so that they are safe under a connection pooler.
_SET_TIMEOUTS = "SELECT set_config('statement_timeout', %s, true), set_config('lock_timeout', %s, true)"
_SET_EF_SEARCH = """SELECT set_config('hnsw.ef_search',
    greatest(%s, nullif(current_setting('hnsw.ef_search', true), '')::int)::text, true)"""
_SET_ITERATIVE_SCAN = """SELECT set_config('hnsw.iterative_scan', 'relaxed_order', true) FROM pg_extension
    WHERE extname = 'vector' AND extversion !~ '^0[.][0-7][.]'"""


class PostgresTable:
    """The table is created without a vector index, so search is exact until the user adds one."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._identifier = Identifier(*address.name.split("."))
        self._connection: psycopg.Connection[Any] | None = None
        self._lock = threading.Lock()

    def read_marker(self) -> str | None:
        return self._read(self._select_marker)

    def write_marker(self, marker: str) -> None:
        with self._write() as cursor:
            self._set_comment(cursor, marker)

    def check_privileges(self) -> None:
        with self._write() as cursor:
            marker = self._select_marker(cursor)
            if marker is None:
                self._create_table(cursor, dimension=1)
            self._set_comment(cursor, marker or "")  # requires ownership of the table
            raise psycopg.Rollback

    def create_or_reuse(self, marker: str, dimension: int) -> None:
        with self._write() as cursor:
            if cursor.execute(_SELECT_DIMENSION, [self._identifier.as_string()]).fetchone() != (dimension,):
                cursor.execute(SQL("DROP TABLE IF EXISTS {}").format(self._identifier))
                self._create_table(cursor, dimension)
            self._set_comment(cursor, marker)

    def read_row_digests(self) -> dict[str, str]:
        query = SQL("SELECT key::text, digest FROM {}").format(self._identifier)
        return self._read(lambda cursor: dict(cursor.execute(query).fetchall()))

    def read_content_digest(self) -> str:
        query = SQL(_SELECT_CONTENT_DIGEST).format(self._identifier)
        return self._read(lambda cursor: str(cursor.execute(query).fetchall()[0][0]))

    def upsert(self, records: Sequence[Record]) -> None:
        with self._write() as cursor:
            cursor.executemany(SQL(_UPSERT).format(self._identifier), map(_convert_record, records))

    def delete(self, keys: Sequence[str]) -> None:
        with self._write() as cursor:
            cursor.execute(SQL("DELETE FROM {} WHERE key = ANY(%s::uuid[])").format(self._identifier), [list(keys)])

    def find_nearest(self, vector: FloatArray, limit: int) -> list[tuple[str, float]]:
        query = SQL(_SELECT_NEAREST).format(self._identifier)
        parameters = [Vector(vector).to_text(), limit]

        def select_nearest(cursor: Cursor) -> list[tuple[str, float]]:
            cursor.execute(_SET_EF_SEARCH, [min(max(2 * limit, _MIN_EF_SEARCH), _MAX_EF_SEARCH)])
            cursor.execute(_SET_ITERATIVE_SCAN)
            rows = cursor.execute(query, parameters).fetchall()
            if len(rows) < limit:  # IVFFlat, `hnsw.max_scan_tuples` and pgvector before 0.8 end a scan early
                cursor.execute("SET LOCAL enable_indexscan = off")
                rows = cursor.execute(query, parameters).fetchall()
            return [(document_id, -distance) for document_id, distance in sorted(rows, key=lambda row: row[1])]

        return self._read(select_nearest)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _select_marker(self, cursor: Cursor) -> str | None:
        [(table, comment)] = cursor.execute(_SELECT_MARKER, {"name": self._identifier.as_string()}).fetchall()
        return None if table is None else comment or ""

    def _set_comment(self, cursor: Cursor, comment: str) -> None:
        cursor.execute(SQL("COMMENT ON TABLE {} IS {}").format(self._identifier, Literal(comment)))

    def _create_table(self, cursor: Cursor, dimension: int) -> None:
        cursor.execute("CREATE EXTENSION IF NOT EXISTS vector")
        cursor.execute(SQL(_CREATE_TABLE).format(self._identifier, Literal(dimension)))

    def _read[T](self, operation: Callable[[Cursor], T]) -> T:
        """Run `operation` in a transaction. Retry it once if the connection was lost, as after a server restart."""
        lock_timeout = min(self.address.timeout_seconds, _MAX_READ_LOCK_SECONDS)
        with self._acquire_connection():
            connection = self._connect()
            try:
                with self._begin_transaction(connection, lock_timeout) as cursor:
                    return operation(cursor)
            except psycopg.Error:
                if not connection.closed:
                    raise
            with self._begin_transaction(self._connect(), lock_timeout) as cursor:
                return operation(cursor)

    @contextmanager
    def _write(self) -> Iterator[Cursor]:
        with (
            self._acquire_connection(),
            self._begin_transaction(self._connect(), self.address.timeout_seconds) as cursor,
        ):
            yield cursor

    @contextmanager
    def _acquire_connection(self) -> Iterator[None]:
        """Give one thread the connection, and convert psycopg's errors to `DatabaseError`."""
        if not self._lock.acquire(timeout=self.address.timeout_seconds):
            raise DatabaseError(f"{self.address}: earlier queries held the connection for longer than the timeout.")
        try:
            yield
        except psycopg.Error as error:
            raise build_database_error(self.address, error, _PASSWORD_VARIABLE, _get_advice(error)) from None
        finally:
            self._lock.release()

    @contextmanager
    def _begin_transaction(self, connection: psycopg.Connection[Any], lock_timeout: float) -> Iterator[Cursor]:
        timeouts = [f"{math.ceil(1000 * seconds)}ms" for seconds in (self.address.timeout_seconds, lock_timeout)]
        with connection.transaction(), connection.cursor() as cursor:
            cursor.execute(_SET_TIMEOUTS, timeouts)
            yield cursor

    def _connect(self) -> psycopg.Connection[Any]:
        if self._connection is None or self._connection.closed:
            # The TCP settings bound the wait for a host that has disappeared, which the server's timeouts cannot.
            defaults = {
                "connect_timeout": 10,
                "keepalives_idle": 10,
                "keepalives_interval": 10,
                "tcp_user_timeout": math.ceil(1000 * self.address.timeout_seconds),
            }
            keywords: dict[str, Any] = {
                **{name: value for name, value in defaults.items() if name not in self.address.parameters},
                **self.address.secrets,
            }
            # pgbouncer in transaction mode does not preserve prepared statements between transactions.
            self._connection = psycopg.connect(
                self.address.server_url, autocommit=True, prepare_threshold=None, **keywords
            )
        return self._connection


def _get_advice(error: psycopg.Error) -> str:
    message = summarize_error(error).lower()
    if isinstance(error, errors.InsufficientPrivilege) and "extension" in message:
        return "Ask an administrator to run CREATE EXTENSION vector in this database."
    if isinstance(error, errors.InsufficientPrivilege):
        return "To write, the role needs CREATE on the schema and must own the table. To search, it needs SELECT."
    if isinstance(error, errors.LockNotAvailable):
        return "Another session has locked the table."
    if isinstance(error, errors.QueryCanceled):
        return "The URL parameter timeout sets the limit in seconds."
    if error.sqlstate is None and ("password" in message or "authentication" in message):
        return f"Set the password in {_PASSWORD_VARIABLE}."
    return ""


def _convert_record(record: Record) -> tuple[object, ...]:
    metadata = {_replace_nul(name): _replace_nul(value) for name, value in record.metadata.items()}
    embedding = Vector(record.vector).to_text()
    return record.key, record.id, record.chunk, _replace_nul(record.text), Jsonb(metadata), embedding, record.digest


def _replace_nul(text: str) -> str:
    """Replace NUL, which PostgreSQL's text types cannot store."""
    return text.replace("\0", "\ufffd")
