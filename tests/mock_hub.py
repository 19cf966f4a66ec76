"""A mock of the Hugging Face Hub's download API on loopback."""

import json
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "0" * 40


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` under any model name, and fails the downloads of `server.failing_file`."""

    def send_reply(self):
        files = self.server.files
        path = self.path.partition("?")[0]
        self.server.request_count += 1
        status = 200
        if "/resolve/" in path:
            name = path.split("/", 5)[5]
            body = files[name]
            if name == self.server.failing_file and self.command == "GET":
                status = 400
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD = send_reply

    def log_message(self, *_):
        pass


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in Path(directory).rglob("*.*")}


@contextmanager
def serve_files(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files = files
        server.failing_file = None
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
