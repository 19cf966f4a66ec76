"""The real Qdrant client against a mock server on loopback, which delegates to the client's in-memory mode."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from qdrant_client import QdrantClient, models

import embedfit
from embedfit import EmbedfitError
from embedfit.vector_stores.address import Address
from embedfit.vector_stores.base import DatabaseError, Record
from embedfit.vector_stores.qdrant import QdrantCollection

pytestmark = pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
MAX_REQUEST_BYTES = 32 * 2**20


class QdrantHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content or "{}")
        server = self.server
        route = (self.command, self.path.partition("?")[0].removeprefix("/collections/").removeprefix("help"))
        server.requests.append((route, body.get("params"), self.headers.get("api-key")))
        if server.failures:
            failure = server.failures.pop()
            if failure == "stall":
                server.finished.wait()
            elif failure != "disconnect":
                self.send_json(failure, {"status": {"error": f"Rejected {self.headers.get('api-key')}"}})
        elif len(content) > MAX_REQUEST_BYTES:
            self.send_json(400, {"status": {"error": "Payload error: JSON payload is larger than allowed"}})
        else:
            self.send_json(200, {"status": "ok", "time": 0, "result": self.run_operation(route, body)})

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = handle_request

    def run_operation(self, route, body):
        backend = self.server.backend
        metadata = body.get("metadata") if self.server.supports_metadata else None
        match route:
            case "GET", "/exists":
                return {"exists": backend.collection_exists("help")}
            case "GET", "":
                return backend.get_collection("help")
            case "PUT", "":
                return backend.create_collection("help", models.VectorParams(**body["vectors"]), metadata=metadata)
            case "PATCH", "":
                return backend.update_collection("help", metadata=metadata)
            case "GET", "/aliases":
                return backend.get_collection_aliases("help")
            case "POST", "aliases":
                return backend.update_collection_aliases(models.ChangeAliasesOperation(**body).actions)
            case "PUT", "/points":
                return backend.upsert("help", models.PointsList(**body).points)
            case "POST", "/points/delete":
                return backend.delete("help", body["points"])
            case "POST", "/points/scroll":
                points, offset = backend.scroll(
                    "help", limit=body["limit"], offset=body.get("offset"), with_payload=body["with_payload"]
                )
                return {"points": points, "next_page_offset": offset}
            case "POST", "/points/query":
                return backend.query_points("help", body["query"]["nearest"], limit=body["limit"])
        raise NotImplementedError(route)

    def send_json(self, status, value):
        content = json.dumps(value, default=lambda model: model.model_dump(mode="json")).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), QdrantHandler) as mock:
        mock.backend = QdrantClient(":memory:")
        mock.supports_metadata = True
        mock.requests = []
        mock.failures = []
        mock.finished = threading.Event()
        mock.url = f"http://127.0.0.1:{mock.server_port}?collection=help"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.finished.set()
        mock.shutdown()


@pytest.mark.parametrize(("parameter", "exact"), [("", True), ("&exact=false", False)])
def test_search_is_exact_unless_url_disables_it(server, documents, bert, tmp_path, parameter, exact):
    embedfit.index(documents, tmp_path, bert, to=server.url + parameter)
    assert len(embedfit.search(tmp_path, "bala")) == 10
    assert {params["exact"] for route, params, _ in server.requests if route[1] == "/points/query"} == {exact}


def test_server_without_collection_metadata_stores_marker_as_alias(server, documents, bert, tmp_path):
    server.supports_metadata = False
    embedfit.index(documents, tmp_path / "index", bert, to=server.url)
    embedfit.index(documents[:40], tmp_path / "index")
    assert len(embedfit.search(tmp_path / "index", "bala", top=100)) == server.backend.count("help").count == 40
    assert len(server.backend.get_aliases().aliases) == 1
    with pytest.raises(EmbedfitError, match="belongs to another index"):
        embedfit.index(documents, tmp_path / "other", bert, to=server.url)
    server.supports_metadata = True  # the server is upgraded
    embedfit.index(documents, tmp_path / "index")
    assert len(embedfit.search(tmp_path / "index", "bala", top=100)) == 60
    assert server.backend.get_aliases().aliases == []


def test_upsert_splits_requests_at_size_limit(server):
    vector = np.ones(2, np.float32)
    records = [Record(f"{n:08}-0000-0000-0000-{n:012}", str(n), 0, "x" * 2**20, {}, vector, "") for n in range(34)]
    with closing(QdrantCollection(Address.parse(server.url))) as collection:
        collection.create_or_reuse("embedfit index test", 2)
        collection.upsert(records)
    assert server.backend.count("help").count == 34


def test_read_is_retried_once_after_disconnect_and_not_after_timeout(server):
    with closing(QdrantCollection(Address.parse(f"{server.url}&timeout=1"))) as collection:
        server.failures = ["disconnect"]
        assert collection.read_marker() is None
        for failures in (["disconnect", "disconnect"], ["stall"]):
            server.failures = failures
            with pytest.raises(ConnectionError):
                collection.read_marker()


@pytest.mark.parametrize(("status", "has_advice"), [(403, True), (500, False)])
def test_error_redacts_api_key_and_mentions_it_only_if_unauthorized(server, monkeypatch, status, has_advice):
    monkeypatch.setenv("QDRANT_API_KEY", "hunter2")
    server.failures = [status]
    with pytest.raises(DatabaseError, match=r"Rejected \*\*\*") as error:
        QdrantCollection(Address.parse(server.url)).read_marker()
    assert ("QDRANT_API_KEY" in str(error.value)) == has_advice


def test_api_key_is_sent_only_to_approved_server(server, documents, bert, tmp_path, monkeypatch):
    embedfit.index(documents, tmp_path / "index", bert, to=server.url)
    server.requests.clear()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    monkeypatch.setenv("QDRANT_API_KEY", "hunter2")
    local_hits = embedfit.search(tmp_path / "index", "bala")
    with pytest.raises(EmbedfitError, match="not approved"):
        embedfit.index(documents, tmp_path / "index")
    assert server.requests == []
    monkeypatch.setenv("EMBEDFIT_DATABASES", server.url.partition("?")[0])
    assert embedfit.search(tmp_path / "index", "bala") == local_hits
    assert {api_key for _, _, api_key in server.requests} == {"hunter2"}
