"""`embedfit serve` as a separate process on loopback."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import tiny

import embedfit


@contextmanager
def start_server_process(source):
    """Yield the process and an HTTP client for it."""
    command = [sys.executable, "-m", "embedfit", "serve", source, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://127\S+", line)))
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def wait_for_open_request(client):
    deadline = time.monotonic() + 30
    while "embedfit_requests_under_way 1.0" not in client.get("/metrics").text:
        assert time.monotonic() < deadline


def test_server_searches_reloads_index_and_shuts_down_gracefully(fitted, tmp_path):
    index_path = tmp_path / "index"
    query = tiny.text(6, 77)
    documents = [{"id": f"d{n}", "text": tiny.text(9, n), "shelf": str(n)} for n in range(30)]
    embedfit.index(documents, index_path, model=fitted, fuse=True, long="truncate")
    with start_server_process(index_path) as (process, client), ThreadPoolExecutor(1) as executor:

        def search(**fields):
            return client.post("/search", json={"query": query, **fields})

        expected_hits = [(hit.id, hit.passage, hit.metadata) for hit in embedfit.search(index_path, query, top=3)]
        assert [(hit["id"], hit["text"], hit["metadata"]) for hit in search(top=3).json()["results"]] == expected_hits
        assert [search(**fields).status_code for fields in ({"top": 0}, {"query": " "}, {"k": 1})] == [400] * 3
        assert search(query=tiny.text(99)).json()["error"]["code"] == "context_length_exceeded"
        assert client.get("/metrics", headers={"Host": "rebound.example"}).status_code == 403

        def update_index():
            for number in range(3):
                embedfit.index({f"new{number}": query}, index_path, add=True)

        update = executor.submit(update_index)
        while not update.done():
            assert search().status_code == 200
        update.result()
        assert {hit["id"] for hit in search(top=3).json()["results"]} == {"new0", "new1", "new2"}
        shutil.rmtree(index_path)
        assert search().status_code == 200

        # A request whose body arrives after SIGTERM is still answered.
        body = json.dumps({"query": query}).encode()
        head = f"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
            connection.sendall(head.encode())
            wait_for_open_request(client)
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            connection.sendall(body)
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
        assert process.wait(30) == 0
        assert query not in process.stderr.read()
