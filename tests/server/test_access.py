"""Access control, directly and through nginx."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest


@pytest.fixture(scope="module")
def keyless_server(run_server, bert):
    with run_server(bert) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ("Host: localhost", 200),
        ("Host: LOCALHOST:8000", 200),
        ("Host: [::1]:8000", 200),
        ("Host: 127.0.0.1:8000\r\nOrigin: http://localhost:5173", 200),
        ("Host: rebound.example", 403),
        ("Host: a{b.example", 403),
        ("Host: localhost.example", 403),
        ("Host: rebound.example@localhost", 403),
        ("Host: localhost:80.example", 403),
        ("Host: ", 403),
        ("Host: localhost\r\nOrigin: https://site.example", 403),
        ("Host: localhost\r\nOrigin: null", 403),
        ("Host: localhost\r\nForwarded: for=127.0.0.1", 403),
        ("Host: localhost\r\nX-Forwarded-For: 127.0.0.1", 403),
        ("Host: localhost\r\nX-Forwarded-Proto: https", 403),
        ("Host: localhost\r\nX-Real-IP: 127.0.0.1", 403),
        ("Host: localhost\r\nVia: 1.1 proxy", 403),
    ],
)
def test_keyless_server_accepts_only_direct_local_requests(keyless_server, headers, expected_status):
    body = '{"input": "a"}'
    request = f"POST /v1/embeddings HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with keyless_server.send_raw_request(request.encode()) as connection:
        assert int(connection.recv(100).split()[1]) == expected_status


@pytest.fixture
def run_nginx(tmp_path, free_port):
    """A context manager that runs a `server` block on loopback in front of a server, and yields a TLS client."""
    nginx = shutil.which("nginx", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not (nginx and shutil.which("openssl")):
        pytest.skip("needs nginx and openssl")
    certificate_command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem "
        "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(certificate_command.split(), cwd=tmp_path, check=True, capture_output=True)

    @contextmanager
    def run_proxy(server_block, upstream_port):
        replacements = {
            "listen 443": f"listen 127.0.0.1:{free_port}",
            "/etc/ssl/embedfit": str(tmp_path),
            "127.0.0.1:8000": f"127.0.0.1:{upstream_port}",
        }
        for documented, local in replacements.items():
            assert documented in server_block
            server_block = server_block.replace(documented, local)
        modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp_paths = " ".join(f"{module}_temp_path {module};" for module in modules)
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
            f"http {{ access_log off; {temp_paths}\n{server_block} }}"
        )
        tls_context = ssl.create_default_context(cafile=tmp_path / "certificate.pem")
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                wait_for_port(free_port, process)
                with httpx.Client(
                    base_url=f"https://127.0.0.1:{free_port}", verify=tls_context, trust_env=False
                ) as client:
                    yield client
            finally:
                process.kill()

    return run_proxy


def wait_for_port(port, process):
    deadline = time.monotonic() + 30
    while True:
        assert process.poll() is None
        assert time.monotonic() < deadline
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)


@pytest.fixture
def server_block(serving_docs):
    return re.search(r"```nginx\n(.*?)```", serving_docs, re.DOTALL)[1]


def test_documented_proxy_requires_api_key(run_nginx, server_block, start_server, bert):
    large_body = b'{"input": "a"}' + b" " * 2**21  # nginx's default limit is 1 MiB
    with run_nginx(server_block, start_server(bert, api_key="secret").port) as client:
        assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 401
        response = client.post("/v1/embeddings", content=large_body, headers={"Authorization": "Bearer secret"})
    assert len(response.json()["data"][0]["embedding"]) == 32


@pytest.mark.parametrize("variant", ["documented", "http-1.1", "bare-http-1.0"])
def test_keyless_server_rejects_proxied_requests(run_nginx, server_block, keyless_server, variant):
    if variant == "http-1.1":
        server_block = server_block.replace("proxy_pass", "proxy_http_version 1.1; proxy_pass")
    elif variant == "bare-http-1.0":
        server_block = re.sub("proxy_set_header .*", "", server_block)
        server_block = server_block.replace("proxy_pass", "proxy_http_version 1.0; proxy_pass")
    with run_nginx(server_block, keyless_server.port) as client:
        response = client.post("/v1/embeddings", json={"input": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "api_key_required")
