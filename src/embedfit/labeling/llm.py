"""Run a batch of prompts against a language model. Replies are cached as they arrive, so a rerun is not billed."""

from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path
from typing import Any

from embedfit.config.options import LabelOptions
from embedfit.labeling.cache import ReplyCache
from embedfit.labeling.chat import DEFAULT_MAX_TOKENS, REASONING_MAX_TOKENS, ChatClient, Failure, FailureReason
from embedfit.labeling.endpoint import API_KEY_VARIABLE, Endpoint
from embedfit.labeling.prompts import Prompt, estimate_tokens
from embedfit.utils.console import format_count, logger, report_progress, truncate_text
from embedfit.utils.errors import ResourceError, require_extra, summarize_error

_MAX_CONSECUTIVE_FAILURES = 8
_MAX_TRUNCATED_PROBES = 3
_FATAL_STATUSES = (*range(300, 400), 401, 402, 403, 404, 405, 429)
_TRUNCATIONS = (FailureReason.TRUNCATED_PROMPT, FailureReason.TRUNCATED_REPLY)
_Outcome = tuple[Prompt[Any], Failure | None]


class LanguageModel:
    def __init__(self, options: LabelOptions, cache_path: Path) -> None:
        require_extra("openai", "llm")
        self.name = str(options.llm_model)
        self.cache = ReplyCache(cache_path, self.name, options.llm_tokens)
        self.call_count = 0
        self.token_count = 0
        self._options = options
        self._endpoint = Endpoint.from_url(str(options.llm))

    def log_estimate(self, prompts: Sequence[Prompt[Any]]) -> None:
        """Print the calls and tokens that `run_prompts` would use."""
        pending = self._find_pending(prompts)
        input_tokens = sum(estimate_tokens(prompt.text) for prompt in pending)
        output_tokens = len(pending) * (self._options.llm_tokens or DEFAULT_MAX_TOKENS)
        message = (
            f"{format_count(len(pending), 'call')} to {self.name} at {self._endpoint.host}: "
            f"about {input_tokens:,} tokens in, at most {output_tokens:,} out"
        )
        if pending and self._options.llm_tokens is None:
            message += f" ({len(pending) * REASONING_MAX_TOKENS:,} for a reasoning model)"
        cached_count = len({prompt.text for prompt in prompts}) - len(pending)
        logger.info(f"{message}. Cached replies: {cached_count:,}." if cached_count else f"{message}.")

    def run_prompts[T](self, prompts: Sequence[Prompt[T]]) -> list[T | Failure]:
        """Return each prompt's result, or its failure. Raise `ResourceError` if the endpoint is unusable."""
        failures: dict[str, Failure] = {}
        if pending := self._find_pending(prompts):
            self.cache.ensure_writable()
            has_results = len(pending) < len({prompt.text for prompt in prompts})
            with closing(ChatClient(self._endpoint, self._options)) as client:
                failures = self._request_all(client, pending, has_results=has_results)
            self.call_count += client.call_count
            self.token_count += client.token_count
        not_sent = Failure(FailureReason.NOT_SENT)
        results = ((prompt, self._get_cached_result(prompt)) for prompt in prompts)
        return [failures.get(prompt.text, not_sent) if result is None else result for prompt, result in results]

    def _get_cached_result[T](self, prompt: Prompt[T]) -> T | None:
        reply = self.cache.get_reply(prompt.text)
        return prompt.migrated_result if reply is None else prompt.parse_reply(reply)

    def _find_pending(self, prompts: Sequence[Prompt[Any]]) -> list[Prompt[Any]]:
        return list({prompt.text: prompt for prompt in prompts if self._get_cached_result(prompt) is None}.values())

    def _request_all(self, client: ChatClient, prompts: list[Prompt[Any]], *, has_results: bool) -> dict[str, Failure]:
        """Return the failures by prompt text.

        Once any prompt has a result, failures that depend on the prompt are never fatal. Otherwise the few prompts
        that a server always rejects would fail every rerun, in which they are the only ones sent.
        """
        failures: dict[str, Failure] = {}
        consecutive = Counter[FailureReason]()
        with closing(self._iter_outcomes(client, prompts)) as outcomes:
            for prompt, failure in outcomes:
                if failure is None:
                    has_results = True
                    consecutive.clear()
                    continue
                failures[prompt.text] = failure
                if failure.reason == FailureReason.CONTENT_FILTER:
                    continue
                consecutive[failure.reason] += 1
                is_fatal = _is_fatal(failure, is_probe=not client.is_probed, has_results=has_results)
                if is_fatal or consecutive[FailureReason.FAILED_CALL] >= _MAX_CONSECUTIVE_FAILURES:
                    raise ResourceError(self._describe_failure(failure, client))
                truncation_count = sum(consecutive[reason] for reason in _TRUNCATIONS)
                if not client.is_probed and truncation_count >= _MAX_TRUNCATED_PROBES:
                    break
                if not has_results and consecutive.total() >= _MAX_CONSECUTIVE_FAILURES:
                    break
        if not has_results:
            raise ResourceError(self._describe_failure(next(reversed(failures.values())), client))
        for failure in {failure.reason: failure for failure in failures.values()}.values():
            if failure.reason in (FailureReason.REJECTED, *_TRUNCATIONS):
                logger.warning("%s", self._describe_failure(failure, client))
        return failures

    def _iter_outcomes(self, client: ChatClient, prompts: list[Prompt[Any]]) -> Generator[_Outcome]:
        """Probe with one prompt at a time until a reply is usable, then send the others concurrently."""

        def request_and_cache(prompt: Prompt[Any]) -> _Outcome:
            reply = client.request_reply(prompt)
            if isinstance(reply, Failure):
                return prompt, reply
            self.cache.add_reply(prompt.text, reply)
            return prompt, None

        remaining = list(prompts)
        executor = ThreadPoolExecutor(self._options.llm_workers)
        try:
            with report_progress(f"Calling {self.name}", len(prompts)) as advance:
                while remaining and not client.is_probed:
                    # Prompts that failed in an earlier run precede those that were never sent, so start at the end.
                    yield executor.submit(request_and_cache, remaining.pop()).result()
                    advance(1)
                for future in as_completed([executor.submit(request_and_cache, prompt) for prompt in remaining]):
                    yield future.result()
                    advance(1)
        finally:
            client.cancelled.set()
            executor.shutdown(cancel_futures=True)  # In-flight requests finish, and their replies are cached.

    def _describe_failure(self, failure: Failure, client: ChatClient) -> str:
        import openai

        if failure.reason == FailureReason.TRUNCATED_REPLY:
            advice = f"Increase --llm-tokens above {client.max_tokens}: reasoning counts toward that limit"
        elif failure.reason == FailureReason.TRUNCATED_PROMPT:
            advice = "Increase the server's context length (OLLAMA_CONTEXT_LENGTH for Ollama)"
        elif failure.error is None or failure.reason == FailureReason.CONTENT_FILTER:
            advice = "Try another --llm-model"
        elif failure.reason == FailureReason.REJECTED:
            advice = "If the server rejects every prompt, check --llm-model and --llm-tokens"
        elif failure.status_code in (401, 403):
            advice = f"Set {API_KEY_VARIABLE} to the API key of that endpoint"
        elif failure.status_code in (402, 429):
            advice = "Check the account's quota, or reduce --llm-workers"
        elif isinstance(failure.error, openai.APITimeoutError):
            advice = "Increase --llm-timeout"
        else:
            advice = "Check --llm, which usually ends in /v1, and --llm-model"
        cause = (
            truncate_text(self._endpoint.redact_key(summarize_error(failure.error)), 300)
            if failure.error
            else failure.reason
        )
        return (
            f"{self._endpoint.host} returned no usable reply: {cause.rstrip('.')}. {advice}. "
            "Complete replies are cached."
        )


def _is_fatal(failure: Failure, *, is_probe: bool, has_results: bool) -> bool:
    """Return whether every other prompt would fail in the same way."""
    import openai

    if isinstance(failure.error, openai.APITimeoutError):
        return not has_results
    is_unreachable = is_probe and isinstance(failure.error, openai.APIConnectionError)
    return is_unreachable or failure.status_code in _FATAL_STATUSES
