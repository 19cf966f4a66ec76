"""Experiment trackers in offline mode, and uploads to a mock Hugging Face Hub on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

import embedfit

TOKEN = "hf_" + "standin" * 5


class MockHubHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, body))
        status = 200
        reply = {}
        if "validate-yaml" in self.path:
            pass
        elif "owner/gated" in self.path:
            status = 403
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status = 401
            reply = {"error": "Invalid credentials"}
        elif "whoami" in self.path:
            reply = {"name": "owner", "orgs": []}
        elif self.path.endswith("/create"):
            reply = {"url": f"{self.server.url}/owner/fitted"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {
                "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            }
        elif "/commit/" in self.path:
            reply = {"commitUrl": f"{self.server.url}/owner/fitted/commit/{'0' * 40}", "commitOid": "0" * 40}
        elif self.path.startswith("/api/models/owner/open"):
            reply = {"id": "owner/open", "private": False}
        else:
            status = 404
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", {403: "GatedRepo", 404: "RepoNotFound"}.get(status, ""))
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_POST = handle_request

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(bert, task, tmp_path):
    """The mock server. Its `run_fit` runs `embedfit fit --push-to-hub` against it in a subprocess."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def run_fit(repository, token=TOKEN, *options):
            environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": token, "HF_HOME": str(tmp_path / "home")}
            environment |= {"HF_HUB_DISABLE_XET": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
            environment |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
            command = ["fit", task, "--out", tmp_path / "run", "--model", bert, "--trial", "--push-to-hub", repository]
            return subprocess.run(
                [sys.executable, "-m", "embedfit", *command, *options],
                env=os.environ | environment,
                capture_output=True,
                text=True,
            )

        server.run_fit = run_fit
        yield server
        server.shutdown()


def test_upload_contains_only_the_model_and_wandb_log_no_texts(hub, tmp_path):
    process = hub.run_fit("fitted", TOKEN, "--log-to", "wandb", "--json")
    run_path = tmp_path / "run"
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["format"] == 1
    [create_request] = [json.loads(body) for path, body in hub.requests if path.endswith("/create")]
    assert create_request.get("private") or create_request["visibility"] == "private"
    lines = [json.loads(line) for path, body in hub.requests if "/commit/" in path for line in body.splitlines()]
    uploaded = {line["value"]["path"] for line in lines if line["key"] == "file"}
    assert uploaded == {path.relative_to(run_path / "model").as_posix() for path in (run_path / "model").rglob("*.*")}
    assert TOKEN not in process.stdout + process.stderr
    assert not any(TOKEN.encode() in path.read_bytes() for path in run_path.rglob("*") if path.is_file())
    [log] = [path.read_bytes() for path in (run_path / "logs").rglob("*.wandb")]
    assert b"validation" in log
    assert not any(text.encode() in log for row in tiny.task_rows() for text in row.values())
    assert embedfit.verify(run_path).ok


@pytest.mark.parametrize(
    ("repository", "token", "message"),
    [
        ("fitted", "", "needs a login"),
        ("fitted", "hf_wrong", "log in again"),
        ("other/fitted", TOKEN, "cannot write to"),
        ("open", TOKEN, "is public"),
    ],
)
def test_hub_access_is_checked_before_training(hub, tmp_path, repository, token, message):
    process = hub.run_fit(repository, token)
    assert process.returncode == 2
    assert not (tmp_path / "run").exists()
    assert message in process.stderr


def test_gated_model_is_reported_as_gated(hub):
    process = hub.run_fit("fitted", TOKEN, "--model", "owner/gated")
    assert process.returncode == 2
    assert "owner/gated is gated" in process.stderr


def test_tensorboard_losses_match_the_history(bert, task, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    embedfit.fit(task, tmp_path, model=bert, trial=True, log_to="tensorboard")
    events = EventAccumulator(str(tmp_path / "logs" / "tensorboard")).Reload().Scalars("loss")
    expected = [json.loads(line)["loss"] for line in (tmp_path / "history.jsonl").open()]
    assert expected
    assert [event.value for event in events] == pytest.approx(expected)
