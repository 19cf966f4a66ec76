"""One chat completion request: parameter negotiation, rate limits and validation of the response."""

import re
import threading
import time
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from embedfit.config.options import LabelOptions
from embedfit.labeling.completion import Completion, parse_completion
from embedfit.labeling.endpoint import Endpoint
from embedfit.labeling.prompts import Prompt
from embedfit.utils.console import logger

DEFAULT_MAX_TOKENS = 1024
REASONING_MAX_TOKENS = 8192
_RATE_LIMIT_TIMEOUT = 600.0
_RATE_LIMIT_DELAY = 20.0
_REJECTION_STATUSES = (400, 413, 422)
_CONTENT_FILTER_ERROR = re.compile("content.(filter|policy)|invalid_prompt|flagged|data_inspection", re.IGNORECASE)
_MIN_CONTEXT_LENGTH = 500
_COMMON_CONTEXT_LENGTHS = (512, 1024, 2048, 4096, 8192)
_CONTEXT_LENGTH_TOLERANCE = 4
_PADDING = "Read the following text and instructions.\n\n"


class FailureReason(StrEnum):
    """The values are keys of `LabelSummary.dropped`."""

    FAILED_CALL = "failed call"
    REJECTED = "rejected"
    CONTENT_FILTER = "content filter"
    REFUSAL = "refusal"
    TRUNCATED_PROMPT = "truncated prompt"
    TRUNCATED_REPLY = "truncated reply"
    EMPTY = "empty"
    MALFORMED = "malformed"
    NOT_SENT = "not sent"


@dataclass(frozen=True)
class Failure:
    reason: FailureReason
    error: Exception | None = None

    @property
    def status_code(self) -> int | None:
        return getattr(self.error, "status_code", None)


@dataclass(frozen=True)
class _RequestParameters:
    max_tokens: int
    uses_max_completion_tokens: bool
    uses_json_schema: bool = True


class ChatClient:
    """Calls are probes, and must be sequential, until `is_probed` is true. After that they are thread-safe."""

    def __init__(self, endpoint: Endpoint, options: LabelOptions) -> None:
        self.is_probed = False
        self.call_count = 0
        self.token_count = 0
        self.cancelled = threading.Event()
        self._endpoint = endpoint
        self._model_name = str(options.llm_model)
        self._has_explicit_limit = options.llm_tokens is not None
        self._parameters = _RequestParameters(
            max_tokens=options.llm_tokens or REASONING_MAX_TOKENS,
            uses_max_completion_tokens=endpoint.is_openai or endpoint.is_azure,
        )
        self._lock = threading.Lock()
        self._client = endpoint.create_client(options.llm_timeout)

    @property
    def max_tokens(self) -> int:
        return self._parameters.max_tokens

    def close(self) -> None:
        self._client.close()

    def request_reply(self, prompt: Prompt[Any]) -> str | Failure:
        """Return a complete reply that `prompt` can parse, or the reason why there is none."""
        import openai

        try:
            completion = self._send(prompt, self._parameters) if self.is_probed else self._send_probe(prompt)
            if self._is_prompt_truncated(prompt, completion):
                return Failure(FailureReason.TRUNCATED_PROMPT)
        except (openai.APIError, ValueError) as error:
            return Failure(_classify_error(error), error)
        if reason := _find_failure_reason(prompt, completion):
            return Failure(reason)
        if not self.is_probed:
            self._finish_probe(completion)
        return self._endpoint.redact_key(completion.answer)

    def _send_probe(self, prompt: Prompt[Any]) -> Completion:
        """Send `prompt` with each parameter set in turn, and keep the first that the server accepts."""
        import openai

        # A server with a short context length rejects a limit that exceeds it.
        limits = [self.max_tokens] if self._has_explicit_limit else [self.max_tokens, DEFAULT_MAX_TOKENS]
        queue = [
            replace(self._parameters, max_tokens=limit, uses_json_schema=uses_json_schema)
            for limit in dict.fromkeys(limits)
            for uses_json_schema in dict.fromkeys([self._parameters.uses_json_schema, False])
        ]
        while True:
            parameters = queue.pop(0)
            try:
                completion = self._send(prompt, parameters)
            except openai.APIStatusError as error:
                is_default_name = parameters.uses_max_completion_tokens == self._parameters.uses_max_completion_tokens
                if is_default_name and "max_completion_tokens" in error.message:
                    renamed = replace(parameters, uses_max_completion_tokens=not parameters.uses_max_completion_tokens)
                    queue.insert(0, renamed)
                if not queue or _classify_error(error) != FailureReason.REJECTED:
                    raise
            else:
                self._parameters = parameters
                return completion

    def _finish_probe(self, completion: Completion) -> None:
        self.is_probed = True
        is_short = not completion.has_reasoning and completion.completion_tokens <= DEFAULT_MAX_TOKENS // 4
        if is_short and not self._has_explicit_limit:
            self._parameters = replace(self._parameters, max_tokens=DEFAULT_MAX_TOKENS)

    def _is_prompt_truncated(self, prompt: Prompt[Any], completion: Completion) -> bool:
        """Detect a server that silently truncates prompts to its context length, as Ollama does.

        `usage.prompt_tokens` is suspect if it is below the word count or is a common context length. Truncation is
        confirmed if a longer prompt does not raise it.
        """
        token_count = completion.prompt_tokens
        is_suspect = token_count < len(prompt.text.split()) or any(
            abs(token_count - length) <= _CONTEXT_LENGTH_TOLERANCE for length in _COMMON_CONTEXT_LENGTHS
        )
        if token_count < _MIN_CONTEXT_LENGTH or not is_suspect:
            return False
        return self._send(replace(prompt, text=_PADDING + prompt.text), self._parameters).prompt_tokens <= token_count

    def _send(self, prompt: Prompt[Any], parameters: _RequestParameters) -> Completion:
        """Retry HTTP 429 for longer than the client library, whose retries end within a per-minute quota window."""
        import openai

        limit_name = "max_completion_tokens" if parameters.uses_max_completion_tokens else "max_tokens"
        arguments: dict[str, Any] = {limit_name: parameters.max_tokens}
        if parameters.uses_json_schema:
            arguments["response_format"] = prompt.build_response_format()
        deadline = time.monotonic() + _RATE_LIMIT_TIMEOUT
        while True:
            try:
                response = self._client.chat.completions.with_raw_response.create(
                    model=self._model_name, messages=[{"role": "user", "content": prompt.text}], **arguments
                )
                break
            except openai.RateLimitError as error:
                if error.code == "insufficient_quota" or time.monotonic() > deadline:
                    raise
                logger.info(f"{self._endpoint.host} returned HTTP 429. Retrying in {_RATE_LIMIT_DELAY:g} seconds.")
                if self.cancelled.wait(_RATE_LIMIT_DELAY):
                    raise
        completion = parse_completion(response.content)
        with self._lock:
            self.call_count += 1
            self.token_count += completion.total_tokens
        return completion


def _classify_error(error: Exception) -> FailureReason:
    status_code = getattr(error, "status_code", None)
    if status_code in (400, 403) and _CONTENT_FILTER_ERROR.search(f"{getattr(error, 'code', '')} {error}"):
        return FailureReason.CONTENT_FILTER
    return FailureReason.REJECTED if status_code in _REJECTION_STATUSES else FailureReason.FAILED_CALL


def _find_failure_reason(prompt: Prompt[Any], completion: Completion) -> FailureReason | None:
    if completion.finish_reason == "content_filter":
        return FailureReason.CONTENT_FILTER
    if completion.finish_reason == "length":
        return FailureReason.TRUNCATED_REPLY
    if completion.is_refusal:
        return FailureReason.REFUSAL
    if not completion.answer:
        return FailureReason.EMPTY
    return FailureReason.MALFORMED if prompt.parse_reply(completion.answer) is None else None
