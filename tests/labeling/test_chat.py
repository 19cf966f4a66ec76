"""Single requests through the real openai client, against a mock server."""

import json

import pytest
from labeling.support import Response, build_completion, build_error, generate_questions

from embedfit import ResourceError

QUERIES = ["first query", "second query", "third query"]
REPLY = json.dumps({"queries": QUERIES})
DRAFT = '{"queries": ["a draft"]}'


@pytest.mark.parametrize(
    "response",
    [
        f"The user wants queries.\n{DRAFT}\n</think>\n\n{REPLY}",
        f"<think>{DRAFT}</think>{DRAFT}</think>{REPLY}",
        f"Sure! Here are [3] queries.\n```json\n{REPLY}\n```\nAnything else?",
        json.dumps(QUERIES),
        [{"type": "thinking", "thinking": [{"type": "text", "text": DRAFT}]}, {"type": "text", "text": REPLY}],
        [{"type": "text", "text": REPLY[:20]}, {"type": "text", "text": REPLY[20:]}],
        build_completion(REPLY, usage={"total_tokens": None, "prompt_tokens": None, "completion_tokens_details": None}),
    ],
)
def test_json_is_extracted_from_complete_reply(run_prompts, server, response):
    server.build_reply = lambda _: response
    assert run_prompts(1) == [QUERIES]


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (build_completion(f"Okay, let me think.\n{DRAFT}\nWait, that", "length"), "truncated reply"),
        (build_completion(None, "length"), "truncated reply"),
        (build_completion(REPLY, "content_filter"), "content filter"),
        (build_completion(None, refusal="I cannot help with that."), "refusal"),
        ("I'm sorry, but I cannot help with that.", "malformed"),
        (REPLY[:-1], "malformed"),
        ('{"queries": ["...", "...", "..."]}', "malformed"),
        (f"<think>{DRAFT}", "empty"),
        (f"{DRAFT}</think>", "empty"),
        (Response(200, {"choices": []}), "empty"),
        (Response(200, b"<html>"), "failed call"),
    ],
)
def test_incomplete_reply_is_dropped_and_not_cached(run_prompts, server, response, reason):
    server.build_reply = lambda request: response if request.number == 2 else REPLY
    failure, result = run_prompts(2)
    assert (failure.reason, result) == (reason, QUERIES)
    assert run_prompts(2) == [QUERIES, QUERIES]
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("response", "expected_limit"),
    [
        (REPLY, 1024),
        (f"Thinking.</think>{REPLY}", 8192),
        (build_completion(REPLY, reasoning_content="Thinking."), 8192),
        (build_completion(REPLY, usage={"completion_tokens_details": {"reasoning_tokens": 64}}), 8192),
        (build_completion(REPLY, usage={"completion_tokens": 900}), 8192),
    ],
)
def test_probe_selects_default_token_limit(run_prompts, server, response, expected_limit):
    server.build_reply = lambda _: response
    run_prompts(3)
    assert [request.body["max_tokens"] for request in server.requests] == [8192, expected_limit, expected_limit]


@pytest.mark.parametrize(
    ("is_rejected", "message", "expected"),
    [
        (lambda body: "response_format" in body, "response_format is unavailable", {"max_tokens"}),
        (lambda body: body.get("max_tokens", 0) > 2000, "Exceeds the context", {"max_tokens", "response_format"}),
        (lambda body: "max_tokens" in body, "Use max_completion_tokens", {"max_completion_tokens", "response_format"}),
    ],
)
def test_probe_negotiates_request_parameters(run_prompts, server, is_rejected, message, expected):
    server.build_reply = lambda request: build_error(400, message) if is_rejected(request.body) else REPLY
    assert run_prompts(4) == [QUERIES] * 4
    assert all(request.body.keys() - {"model", "messages"} == expected for request in server.requests[-4:])


@pytest.mark.parametrize("context_length", [600, 1024])
def test_silent_prompt_truncation_is_detected(run_prompts, server, context_length):
    server.build_reply = lambda _: build_completion(REPLY, usage={"prompt_tokens": context_length})
    with pytest.raises(ResourceError, match="OLLAMA_CONTEXT_LENGTH"):
        run_prompts(documents={str(n): f"{n} " + "word " * 800 for n in range(12)})
    assert len(server.requests) == 6


def test_prompt_of_exactly_a_common_context_length_is_accepted(run_prompts, server):
    def build_reply(request):
        extra_words = len(request.prompt.split()) - len(server.requests[0].prompt.split())
        return build_completion(REPLY, usage={"prompt_tokens": 2048 + extra_words})

    server.build_reply = build_reply
    assert run_prompts(1) == [QUERIES]


def test_rate_limit_is_retried_beyond_the_client_library_limit(run_prompts, server, monkeypatch):
    monkeypatch.setattr("embedfit.labeling.chat._RATE_LIMIT_DELAY", 0.001)
    server.build_reply = lambda request: build_error(429) if request.number <= 20 else generate_questions(request)
    assert [len(questions) for questions in run_prompts(2)] == [3, 3]


@pytest.mark.parametrize(("code", "timeout"), [("insufficient_quota", 600), ("rate_limit_exceeded", 0)])
def test_exhausted_quota_stops_the_run(run_prompts, server, monkeypatch, code, timeout):
    monkeypatch.setattr("embedfit.labeling.chat._RATE_LIMIT_TIMEOUT", timeout)
    server.build_reply = lambda _: build_error(429, code=code)
    with pytest.raises(ResourceError, match="quota"):
        run_prompts()
    assert len({request.prompt for request in server.requests}) == 1
