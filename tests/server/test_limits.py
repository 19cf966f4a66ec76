"""Concurrency limits, the body timeout and cancellation."""

import json
import select
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import tiny

from embedfit.encoding.torch.backend import TorchBackend


@pytest.fixture(scope="module")
def server(run_server, bert):
    with run_server(bert, max_requests=2, max_megabytes=0.25, device="cpu") as running_server:
        yield running_server


@pytest.fixture
def blocked_model(server, monkeypatch):
    """Block every batch until `release` is set, and record the batch sizes."""
    state = SimpleNamespace(started=threading.Event(), release=threading.Event(), batch_sizes=[])
    original_pool = TorchBackend.pool

    def pool_after_release(backend, spans, advance):
        state.batch_sizes.append(len(spans))
        state.started.set()
        assert state.release.wait(30)
        return original_pool(backend, spans, advance)

    monkeypatch.setattr(TorchBackend, "pool", pool_after_release)
    yield state
    state.release.set()


def send_texts(server, texts):
    body = json.dumps({"input": texts}).encode()
    return server.start_upload(len(body), body)


def read_status(connection):
    return int(connection.recv(100).split()[1])


def test_stalled_uploads_do_not_block_other_clients(server):
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(server.start_upload(100))
        server.wait_for_open_requests(8)
        assert server.embed().status_code == 200
    server.wait_for_open_requests(0)


@pytest.mark.parametrize("is_trickling", [False, True])
def test_slow_upload_times_out(server, monkeypatch, is_trickling):
    monkeypatch.setattr("embedfit.server.limits.BODY_TIMEOUT_SECONDS", 0.2)
    with server.start_upload(1000) as connection:
        while is_trickling and not select.select([connection], [], [], 0.03)[0]:
            connection.sendall(b" ")
        assert read_status(connection) == 408
    server.wait_for_open_requests(0)


def test_upload_above_min_rate_may_outlast_timeout(server, monkeypatch):
    monkeypatch.setattr("embedfit.server.limits.BODY_TIMEOUT_SECONDS", 1)
    body = b'{"input": "a"}'
    with server.start_upload(12 * 16_384 + len(body), body) as connection:
        for _ in range(12):
            assert not select.select([connection], [], [], 0.1)[0]
            connection.sendall(b" " * 16_384)
        assert read_status(connection) == 200


def test_buffered_bytes_are_limited(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(server.start_upload(2**18, b" " * 250_000)) for _ in range(9)]
        assert read_status(select.select(connections, [], [], 30)[0][0]) == 429
    server.wait_for_open_requests(0)
    assert server.embed().status_code == 200


def test_max_requests_gives_429_until_requests_finish(server, blocked_model):
    with send_texts(server, "a") as first, send_texts(server, "b") as second:
        server.wait_for_open_requests(2)
        response = server.embed()
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        blocked_model.release.set()
        assert [read_status(first), read_status(second)] == [200, 200]
    assert server.embed().status_code == 200


def test_disconnect_cancels_remaining_batches(server, blocked_model):
    with send_texts(server, [tiny.text(20, seed) for seed in range(500)]):
        assert blocked_model.started.wait(30)
    server.wait_for_open_requests(0)
    blocked_model.release.set()
    assert server.embed().status_code == 200
    assert blocked_model.batch_sizes[0] < 500
    assert blocked_model.batch_sizes[1:] == [1]
