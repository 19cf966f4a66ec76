"""A small corpus, and a mock chat completions server for the tests of `label`."""

import csv
import json
import re
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

import tiny

API_KEY = "secret-key-of-the-test"
DOCUMENTS = {
    f"-d{n}": ". ".join(tiny.text(6, f"{n} {part}").capitalize() for part in range(3)) + "." for n in range(40)
}
LOG = [" ".join(text.lower().replace(".", "").split()[start::5]) for text in DOCUMENTS.values() for start in range(3)]


class Request(NamedTuple):
    number: int
    path: str
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]


class Response(NamedTuple):
    status: int
    body: object


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def generate_questions(request):
    words = re.findall(r"\w+", request.prompt.split("</text>")[0])[1:]
    return json.dumps({"queries": [f"{' '.join(words[start::4])}?" for start in range(3)]})


def build_completion(content, finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return Response(200, {"choices": [choice], "usage": usage or {"total_tokens": 7}})


def build_error(status, message="Rejected", code=None):
    return Response(status, {"error": {"message": message, "code": code}})


class MockChatHandler(BaseHTTPRequestHandler):
    """Record each request, and reply with `server.build_reply(request)`: a `Response`, or the message content."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        with self.server.lock:
            request = Request(len(self.server.requests) + 1, self.path, headers, body)
            self.server.requests.append(request)
        response = self.server.build_reply(request)
        if not isinstance(response, Response):
            response = build_completion(response)
        content = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        self.send_header("retry-after-ms", 1)
        self.send_header("Location", f"{self.server.url}/redirected")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
