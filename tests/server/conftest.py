"""Servers that run in a thread of the test process, which avoids importing torch again."""

import queue
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import uvicorn

import embedfit


class RunningServer:
    def __init__(self, port, client):
        self.port = port
        self.client = client

    def send_raw_request(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(data)
        return connection

    def start_upload(self, content_length, body=b""):
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
        return self.send_raw_request(head.encode() + body)

    def embed(self, text="a", **fields):
        return self.client.post("/v1/embeddings", json={"input": text, **fields})

    def wait_for_open_requests(self, request_count):
        deadline = time.monotonic() + 30
        while f"embedfit_requests_under_way {request_count}.0" not in self.client.get("/metrics").text:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextmanager
def _run_server(source, api_key="", **options):
    events = queue.Queue()

    class ObservedServer(uvicorn.Server):
        async def startup(self, sockets):
            await super().startup(sockets)
            events.put((self, sockets[0].getsockname()[1]))

    with ThreadPoolExecutor(1) as executor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EMBEDFIT_API_KEY", api_key)
            patch.setattr(uvicorn, "Server", ObservedServer)
            future = executor.submit(embedfit.serve, source, **{"port": 0, **options})
            future.add_done_callback(lambda _: events.put(None))
            server, port = events.get() or future.result()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                yield RunningServer(port, client)
        finally:
            server.should_exit = True
            future.result()


@pytest.fixture(scope="session")
def run_server():
    """A context manager that takes the arguments of `embedfit.serve`, and `api_key`."""
    return _run_server


@pytest.fixture
def start_server():
    """Like `run_server`, but the server stops when the test ends."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(_run_server(*args, **kwargs))


@pytest.fixture(scope="session")
def serving_docs():
    return (Path(__file__).parents[2] / "docs" / "serving.md").read_text()


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
