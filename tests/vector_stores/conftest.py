"""A real PostgreSQL with pgvector and a real pgbouncer, on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
import tiny

PASSWORD = "open-sesame"
UNPRIVILEGED_USER = {"user": "nobody"} if os.geteuid() == 0 else {}  # both servers refuse to run as root


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class PostgresServer:
    password = PASSWORD

    def __init__(self, binary_directory, directory):
        self.binary_directory = binary_directory
        self.directory = directory
        self.port = find_free_port()
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def run_program(self, program, *arguments):
        command = [self.binary_directory / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.DEVNULL, **UNPRIVILEGED_USER)

    def start(self, action="start"):
        options = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self.run_program("pg_ctl", action, "-w", "-l", "log", "-o", options)

    def execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def postgres():
    if not (initdb := shutil.which("initdb")):
        pytest.skip("needs PostgreSQL with pgvector on the PATH; `make tools` installs them")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o777)
        Path(directory, "password").write_text(PASSWORD)
        server = PostgresServer(Path(initdb).parent, Path(directory))
        server.run_program(
            "initdb", "-U", "tester", "-A", "scram-sha-256", "--pwfile", "password", "-E", "UTF8", "--no-sync"
        )
        server.start()
        try:
            if not server.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
                pytest.skip("this PostgreSQL lacks pgvector; `make tools` installs one that has it")
            yield server
        finally:
            server.run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def pgbouncer_url(postgres):
    """The URL of a pgbouncer in transaction mode, whose clients share one server connection."""
    if not (pgbouncer := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")):
        pytest.skip("needs pgbouncer on the PATH")
    port = find_free_port()
    (postgres.directory / "users.txt").write_text(f'"tester" "{PASSWORD}"\n')
    (postgres.directory / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users.txt\npool_mode = transaction\ndefault_pool_size = 1\n"
    )
    url = postgres.url.replace(f":{postgres.port}/", f":{port}/")
    command = [pgbouncer, "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=postgres.directory, stderr=subprocess.DEVNULL, **UNPRIVILEGED_USER) as process:
        try:
            wait_until_connected(url)
            yield url
        finally:
            process.kill()


def wait_until_connected(url, timeout=30):
    deadline = time.monotonic() + timeout
    while True:
        try:
            return psycopg.connect(url).close()
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    monkeypatch.delenv("EMBEDFIT_DATABASES", raising=False)
    monkeypatch.delenv("QDRANT_API_KEY", raising=False)


@pytest.fixture
def documents():
    return [{"id": f"d'{n}", "text": tiny.text(5 + n, n % 50), "shelf": f"{n}); DROP"} for n in range(60)]


@pytest.fixture
def queries():
    return {f"q{n}": tiny.text(4, 100 + n) for n in range(5)}
