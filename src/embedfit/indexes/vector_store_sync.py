"""Write an index's embeddings to a vector database."""

import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from pathlib import Path

import msgspec

from embedfit.indexes.reader import MANIFEST_FILE, Destination, IndexReader, hash_path, read_index
from embedfit.utils.console import format_count, logger, report_progress
from embedfit.utils.errors import InputError, require_extra
from embedfit.utils.serialization import write_json
from embedfit.vector_stores.address import (
    APPROVAL_VARIABLE,
    POSTGRES_SCHEMES,
    Address,
    approve_database,
    is_database_approved,
)
from embedfit.vector_stores.base import MARKER_PREFIX, Record, VectorTable, compute_content_digest

_BATCH_SIZE = 500


def open_table(address: Address) -> VectorTable:
    """Return a client for the table. It connects on first use."""
    if address.scheme in POSTGRES_SCHEMES:
        require_extra("psycopg", "pgvector")
        require_extra("pgvector", "pgvector")
        from embedfit.vector_stores.postgres import PostgresTable

        return PostgresTable(address)
    require_extra("qdrant_client", "qdrant")
    from embedfit.vector_stores.qdrant import QdrantCollection

    return QdrantCollection(address)


class VectorStoreSync:
    """Synchronizes a table with an index. The constructor checks that it may, so that errors precede encoding."""

    def __init__(self, directory: Path, address: Address, stored: Destination | None, *, take_over: bool) -> None:
        """`stored` is the destination in the current manifest. With `take_over`, another index's table is accepted."""
        self._directory = directory
        self._address = address
        self._take_over = take_over
        self._table = open_table(address)
        owner = hash_path(directory)
        with closing(self._table):
            marker = self._table.read_marker()
            # A copy of an index inherits the marker, so only the directory distinguishes it from the original.
            if stored and stored.owner in (None, owner) and marker in (stored.index_marker, stored.content_marker):
                self.destination = msgspec.structs.replace(stored, url=str(address), owner=owner)
            else:
                self.destination = Destination(
                    url=str(address), index_marker=MARKER_PREFIX + uuid.uuid4().hex, owner=owner
                )
            self._check_ownership(marker)
            self._table.check_privileges()

    @classmethod
    def from_url(cls, directory: Path, url: str, stored: Destination | None, *, replace: bool) -> "VectorStoreSync":
        """Use the table in `--to`, which approves its server for later commands."""
        default_name = "embedfit_" + re.sub(r"[^a-z0-9]+", "_", directory.resolve().name.lower())[:50]
        address = Address.parse(url, default_name)
        database_sync = cls(directory, address, stored, take_over=replace)
        approve_database(address)
        if address.secrets:
            logger.info("The password is not stored. Later commands read it from PGPASSWORD or QDRANT_API_KEY.")
        return database_sync

    @classmethod
    def from_destination(cls, directory: Path, stored: Destination) -> "VectorStoreSync":
        """Use the table in the manifest, if this directory wrote it and the user has approved its server."""
        address = Address.parse(stored.url, strict=False)
        if stored.owner not in (None, hash_path(directory)):
            raise InputError(
                f"{directory} was copied or moved from the index that writes to {address}. Pass --to with another "
                "table, --detach to use no database, or --to with that URL and --replace to take the table over."
            )
        if stored.owner is None or not is_database_approved(address):
            alternative = "" if stored.owner is None else f" or add it to {APPROVAL_VARIABLE}"
            raise InputError(
                f"{directory} names the database {address}, which is not approved for this index. "
                f"Pass that URL once in --to{alternative}, or pass --detach to use no database."
            )
        return cls(directory, address, stored, take_over=False)

    def synchronize(self) -> None:
        """Write only the rows that differ, so that a repeated call resumes an interrupted one."""
        index = read_index(self._directory)
        with closing(self._table):
            self._check_ownership(self._table.read_marker())
            # The marker has no content digest while rows change, so no reader trusts the table meanwhile.
            self._table.create_or_reuse(self.destination.index_marker, index.manifest.dimension)
            content_digest = self._write_rows(index)
            # In this order, an interruption at any point leaves a marker that the manifest recognizes.
            self._update_destination(index, content_digest=content_digest)
            self._table.write_marker(self.destination.content_marker)
            self._update_destination(index, generation=index.manifest.generation)

    def _check_ownership(self, marker: str | None) -> None:
        if marker in (None, self.destination.index_marker, self.destination.content_marker):
            return
        if not str(marker).startswith(MARKER_PREFIX):
            raise InputError(f"{self._address} exists, and embedfit did not create it. Pass --to with another table.")
        if not self._take_over:
            raise InputError(
                f"{self._address} belongs to another index, or to another copy of this one. "
                "Pass --to with another table, or --to with this URL and --replace to take the table over."
            )

    def _write_rows(self, index: IndexReader) -> str:
        """Upsert and delete rows until the table equals the index, and return the content digest."""
        table_digests = self._table.read_row_digests()
        index_digests: dict[str, str] = {}
        written_count = 0
        with report_progress("Writing to the database", index.manifest.vectors) as advance:
            for batch in batched(iterate_records(index), _BATCH_SIZE):
                if changed := [record for record in batch if table_digests.pop(record.key, None) != record.digest]:
                    self._table.upsert(changed)
                index_digests.update((record.key, record.digest) for record in batch)
                written_count += len(changed)
                advance(len(batch))
        for obsolete_keys in batched(table_digests, _BATCH_SIZE):
            self._table.delete(obsolete_keys)
        logger.info(f"{self._address}: {format_count(written_count, 'row')} written, {len(table_digests):,} deleted.")
        return compute_content_digest(index_digests.items())

    def _update_destination(self, index: IndexReader, **changes: object) -> None:
        self.destination = msgspec.structs.replace(self.destination, **changes)
        write_json(self._directory / MANIFEST_FILE, msgspec.structs.replace(index.manifest, database=self.destination))


def iterate_records(index: IndexReader) -> Iterator[Record]:
    """Yield a table row for each embedding of the index."""
    embeddings = index.haystack
    for document, (document_id, text) in enumerate(zip(embeddings.ids, index.texts, strict=True)):
        rows = slice(*embeddings.bounds[document : document + 2])
        metadata = index.get_metadata(document)
        for chunk, ((start, end), vector) in enumerate(zip(index.spans[rows], embeddings.vectors[rows], strict=True)):
            key = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{chunk} {document_id}"))
            passage = text[start:end]
            digest = hashlib.blake2b(msgspec.json.encode([passage, metadata]) + vector.tobytes(), digest_size=12)
            yield Record(key, document_id, chunk, passage, metadata, vector, digest.hexdigest())
