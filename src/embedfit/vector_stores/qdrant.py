"""A collection in Qdrant: on a server, or in a directory under the client's local mode."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from urllib.parse import unquote

import httpx
import msgspec
from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from embedfit.utils.arrays import FloatArray
from embedfit.vector_stores.address import Address
from embedfit.vector_stores.base import (
    MARKER_PREFIX,
    DatabaseError,
    Record,
    build_database_error,
    compute_content_digest,
)

_API_KEY_VARIABLE = "QDRANT_API_KEY"
_MARKER_KEY = "made_by"
_ALIAS_PREFIX = MARKER_PREFIX.replace(" ", "_")
_PAYLOAD_FIELDS = ("id", "chunk", "text", "metadata", "digest")
_SCROLL_PAGE_SIZE = 10_000
_MAX_REQUEST_BYTES = 24 * 2**20  # a server accepts 32 MiB by default
_LOCAL_MODE_LOCK = threading.Lock()


class QdrantCollection:
    """The marker is stored in the collection's metadata or, on a server that has none, as an alias."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._name = address.name
        self._is_local = address.scheme == "qdrant" and not address.host
        self._server_client: QdrantClient | None = None

    def read_marker(self) -> str | None:
        def get_marker(client: QdrantClient) -> str | None:
            if not client.collection_exists(self._name):
                return None
            return self._get_metadata_marker(client) or next(iter(self._list_aliases(client)), "").replace("_", " ")

        return self._read(get_marker)

    def write_marker(self, marker: str) -> None:
        with self._open_client() as client:
            client.update_collection(self._name, metadata={_MARKER_KEY: marker})
            operations: list[models.AliasOperations] = [
                models.DeleteAliasOperation(delete_alias=models.DeleteAlias(alias_name=alias))
                for alias in self._list_aliases(client)
            ]
            if self._get_metadata_marker(client) != marker:  # servers before 1.15.4 ignore the field
                new_alias = models.CreateAlias(collection_name=self._name, alias_name=marker.replace(" ", "_"))
                operations.append(models.CreateAliasOperation(create_alias=new_alias))
            if operations:
                client.update_collection_aliases(operations)

    def check_privileges(self) -> None:
        """Do nothing: Qdrant has no transactions in which to try a write."""

    def create_or_reuse(self, marker: str, dimension: int) -> None:
        with self._open_client() as client:
            if client.collection_exists(self._name):
                vectors = client.get_collection(self._name).config.params.vectors
                if not isinstance(vectors, models.VectorParams) or vectors.size != dimension:
                    client.delete_collection(self._name)
            if not client.collection_exists(self._name):
                vectors = models.VectorParams(size=dimension, distance=models.Distance.DOT)
                client.create_collection(self._name, vectors, metadata={_MARKER_KEY: marker})
        self.write_marker(marker)

    def read_row_digests(self) -> dict[str, str]:
        return self._read(lambda client: dict(self._iter_digests(client)))

    def read_content_digest(self) -> str:
        return self._read(lambda client: compute_content_digest(self._iter_digests(client)))

    def upsert(self, records: Sequence[Record]) -> None:
        with self._open_client() as client:
            for points in _batch_points(records):
                client.upsert(self._name, points)

    def delete(self, keys: Sequence[str]) -> None:
        with self._open_client() as client:
            client.delete(self._name, models.PointIdsList(points=list(keys)))

    def find_nearest(self, vector: FloatArray, limit: int) -> list[tuple[str, float]]:
        def query_points(client: QdrantClient, *, exact: bool) -> list[models.ScoredPoint]:
            search_params = None if self._is_local else models.SearchParams(exact=exact)  # local mode is always exact
            return client.query_points(
                self._name, vector.tolist(), limit=limit, search_params=search_params, with_payload=["id"]
            ).points

        exact = self.address.parameters.get("exact") != "false"
        points = self._read(lambda client: query_points(client, exact=exact))
        if len(points) < limit and not exact:
            points = self._read(lambda client: query_points(client, exact=True))
        return [((point.payload or {}).get("id", ""), point.score) for point in points]

    def close(self) -> None:
        if self._server_client:
            self._server_client.close()
            self._server_client = None

    def _get_metadata_marker(self, client: QdrantClient) -> str:
        return str((client.get_collection(self._name).config.metadata or {}).get(_MARKER_KEY, ""))

    def _list_aliases(self, client: QdrantClient) -> list[str]:
        """List the aliases that are markers."""
        aliases = client.get_collection_aliases(self._name).aliases
        return [alias.alias_name for alias in aliases if alias.alias_name.startswith(_ALIAS_PREFIX)]

    def _iter_digests(self, client: QdrantClient) -> Iterator[tuple[str, str]]:
        offset = None
        while True:
            points, offset = client.scroll(self._name, limit=_SCROLL_PAGE_SIZE, offset=offset, with_payload=["digest"])
            yield from ((str(point.id), (point.payload or {}).get("digest", "")) for point in points)
            if offset is None:
                return

    def _read[T](self, operation: Callable[[QdrantClient], T]) -> T:
        """Run `operation`. Retry it once if the connection was lost, as after a server restart."""
        with self._open_client() as client:
            try:
                return operation(client)
            except ResponseHandlingException as error:
                if not isinstance(error.source, httpx.NetworkError | httpx.RemoteProtocolError):
                    raise
            return operation(client)

    @contextmanager
    def _open_client(self) -> Iterator[QdrantClient]:
        """Yield a client, and convert its errors. Local mode locks its directory, so it is opened for each call."""
        try:
            if self._is_local:
                with _LOCAL_MODE_LOCK, closing(QdrantClient(path=unquote(self.address.path))) as client:
                    yield client
            else:
                self._server_client = self._server_client or self._create_server_client()
                yield self._server_client
        except Exception as error:  # the client raises its own types, built-in types, and those of httpx and pydantic
            raise self._convert_error(error) from None

    def _create_server_client(self) -> QdrantClient:
        address = self.address
        return QdrantClient(
            url=f"{'https' if address.scheme == 'https' else 'http'}://{address.host}{address.path}",
            api_key=next(iter(address.secrets.values()), os.environ.get(_API_KEY_VARIABLE)),
            timeout=math.ceil(address.timeout_seconds),
            check_compatibility=False,
        )

    def _convert_error(self, error: Exception) -> DatabaseError:
        cause: Exception | str = error
        advice = ""
        if isinstance(error, UnexpectedResponse):
            cause = f"HTTP {error.status_code}: {' '.join(error.content.decode(errors='replace').split())}"
            if error.status_code in (401, 403):
                advice = f"Set an API key with access to the collection in {_API_KEY_VARIABLE}."
        elif isinstance(error, ResponseHandlingException) and isinstance(error.source, httpx.TimeoutException):
            advice = "The URL parameter timeout sets the limit in seconds."
        return build_database_error(self.address, cause, _API_KEY_VARIABLE, advice)


def _batch_points(records: Sequence[Record]) -> Iterator[list[models.PointStruct]]:
    """Convert records to points, in batches whose JSON fits in one request."""
    batch: list[models.PointStruct] = []
    batch_bytes = 0
    for record in records:
        payload = {name: getattr(record, name) for name in _PAYLOAD_FIELDS}
        vector = record.vector.tolist()
        point_bytes = len(msgspec.json.encode([record.key, vector, payload]))
        if batch and batch_bytes + point_bytes > _MAX_REQUEST_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(models.PointStruct(id=record.key, vector=vector, payload=payload))
        batch_bytes += point_bytes
    if batch:
        yield batch
