"""The port's state while the model loads, and after a restart."""

import socket

import pytest

import embedfit
from embedfit.server.listener import reserve_port
from embedfit.server.service import Service


def test_connections_are_refused_until_model_is_ready(start_server, bert, free_port, monkeypatch):
    connect_errors = []

    async def probe_port(service):
        with socket.socket() as probe:
            connect_errors.append(probe.connect_ex(("127.0.0.1", free_port)))

    monkeypatch.setattr(Service, "warm_up", probe_port)
    server = start_server(bert, port=free_port)
    assert [bool(error) for error in connect_errors] == [True]
    assert server.embed().status_code == 200


@pytest.mark.parametrize("is_listening", [True, False])
def test_port_in_use_is_reported_before_model_loads(bert, monkeypatch, is_listening):
    monkeypatch.setattr(Service, "__init__", lambda *_: pytest.fail("the model was loaded"))
    with socket.create_server(("127.0.0.1", 0)) if is_listening else reserve_port("127.0.0.1", 0) as other_server:
        port = other_server.getsockname()[1]
        with pytest.raises(embedfit.ResourceError, match=f"port {port}"):
            embedfit.serve(bert, port=port)


def test_restart_reuses_port_in_time_wait(run_server, bert, free_port):
    for _ in range(2):
        with run_server(bert, port=free_port) as server:
            request = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
            with server.send_raw_request(request) as connection, connection.makefile("rb") as response:
                assert response.read().startswith(b"HTTP/1.1 200")
