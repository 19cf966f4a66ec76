"""Prompts that request JSON, and their token budget."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from embedfit.utils.serialization import Json

MAX_PROMPT_TOKENS = 3000  # With the reply, this fits Ollama's default context length of 4,096 tokens.
_LETTERS_PER_TOKEN = 3.5
_NON_ASCII_BYTES_PER_TOKEN = 3
_LETTERS_AND_SPACES = re.compile("[A-Za-z ]+")
_JSON_START = re.compile(r"[{\[]")


@dataclass(frozen=True)
class Prompt[T]:
    text: str
    properties: Mapping[str, Json]
    """The JSON schema of each field of the expected reply."""
    convert: Callable[[object], T]
    """Convert a decoded JSON value to the result, or raise `ValueError`."""
    migrated_result: T | None = None
    """The result of a format 1 reply to the equivalent prompt, if one is cached."""

    def build_response_format(self) -> Json:
        schema = {
            "type": "object",
            "properties": dict(self.properties),
            "required": list(self.properties),
            "additionalProperties": False,
        }
        return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}

    def parse_reply(self, reply: str) -> T | None:
        """Convert the last valid JSON value in `reply`, ignoring preambles, code fences and earlier drafts."""
        for value in reversed(list(_iter_json_values(reply))):
            try:
                return self.convert(value)
            except ValueError:
                continue
        return None


def _iter_json_values(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder()
    position = 0
    while match := _JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, match.end())  # Values nested in an incomplete one are not replies.
        except (RecursionError, ValueError):
            return
        else:
            yield value


def estimate_tokens(text: str) -> int:
    """Estimate conservatively, without the model's tokenizer. Each digit or punctuation mark counts as one token."""
    symbols = _LETTERS_AND_SPACES.sub("", text)
    ascii_count = len(symbols.encode("ascii", "ignore"))
    non_ascii_bytes = len(symbols.encode()) - ascii_count
    letter_count = len(text) - len(symbols)
    return math.ceil(letter_count / _LETTERS_PER_TOKEN + ascii_count + non_ascii_bytes / _NON_ASCII_BYTES_PER_TOKEN)


def truncate_to_tokens(text: str, max_tokens: int) -> str:
    """Return the longest prefix of `text` that has at most `max_tokens` estimated tokens."""
    if estimate_tokens(text) <= max_tokens:
        return text
    return text[: bisect_right(range(1, len(text)), max_tokens, key=lambda length: estimate_tokens(text[:length]))]
