"""The append-only JSON Lines file of a language model's replies."""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from embedfit.utils.files import translate_write_errors

_FORMAT = 2
_FORMAT1_DEFAULT_MAX_TOKENS = 256


class _Record(msgspec.Struct, kw_only=True):
    format: int
    request: str
    """A hash of the model name and the prompt. In format 1 it also covers the token limit."""
    text: str


class ReplyCache:
    def __init__(self, path: Path, model_name: str, max_tokens: int | None) -> None:
        self._path = path
        self._model_name = model_name
        self._format1_token_limits = (max_tokens or _FORMAT1_DEFAULT_MAX_TOKENS, _FORMAT1_DEFAULT_MAX_TOKENS)
        self._lock = threading.Lock()
        self._replies: dict[tuple[int, str], str] = {}
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(msgspec.DecodeError, UnicodeError):  # A crash can leave a partial line.
                record = msgspec.json.decode(line, type=_Record)
                self._replies[record.format, record.request] = record.text

    def get_reply(self, prompt: str) -> str | None:
        return self._replies.get((_FORMAT, _hash_request(self._model_name, prompt)))

    def get_format1_reply(self, prompt: str) -> str:
        """Return an empty string if there is none. Format 1 also cached incomplete replies."""
        requests = (_hash_request(self._model_name, limit, prompt) for limit in self._format1_token_limits)
        return next((self._replies[1, request] for request in requests if (1, request) in self._replies), "")

    def ensure_writable(self) -> None:
        with translate_write_errors(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("ab").close()

    def add_reply(self, prompt: str, reply: str) -> None:
        record = _Record(format=_FORMAT, request=_hash_request(self._model_name, prompt), text=reply)
        with self._lock, translate_write_errors(self._path), self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode(record))  # The leading newline terminates any partial line.
            self._replies[record.format, record.request] = reply


def _hash_request(*fields: object) -> str:
    return hashlib.sha256(msgspec.json.encode(fields)).hexdigest()[:32]
