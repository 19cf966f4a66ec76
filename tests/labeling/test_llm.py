"""Batches of requests: caching, failure handling and recovery."""

import re
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import tiny
from labeling.support import (
    API_KEY,
    DOCUMENTS,
    Response,
    build_completion,
    build_error,
    generate_questions,
    read_rows,
)

from embedfit import ResourceError
from embedfit.labeling.chat import Failure


def count_failures(results):
    return Counter(result.reason for result in results if isinstance(result, Failure))


def test_cached_replies_are_not_requested_again(run_label, server, tmp_path, capsys):
    assert run_label(count=30, check=True) is None
    assert re.search(r"10 calls to small at 127.0.0.1: about [\d,]+ tokens in", capsys.readouterr().err)
    assert not server.requests
    examples = ["where is my card"]
    summary = run_label(count=30, examples=examples)
    assert (summary.queries, summary.calls, summary.tokens, summary.dropped) == (30, 10, 70, {})
    assert all("- where is my card" in request.prompt for request in server.requests)
    first_output = (tmp_path / "pairs.csv").read_bytes()
    assert run_label(count=30, examples=examples, llm_tokens=500).calls == 0
    assert (tmp_path / "pairs.csv").read_bytes() == first_output
    assert run_label(count=45, examples=examples).calls == 5
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {API_KEY}"}
    assert not [path for path in tmp_path.rglob("*") if API_KEY in path.read_text()]
    positives = [row for row in read_rows(tmp_path / "pairs.csv") if row["label"] == "1"]
    assert all(row["query"].split()[0] in row["document"] and row["group"] == row["document_id"] for row in positives)


def test_transient_failures_are_retried_or_counted(run_label, server):
    responses = {
        1: build_error(429),
        2: build_error(500),
        5: Response(200, b"<html>"),
        6: "",
        7: None,
        8: Response(200, {"choices": 3}),
    }

    def build_reply(request):
        if request.number == 3:
            time.sleep(1)
        return responses.get(request.number, generate_questions(request))

    server.build_reply = build_reply
    summary = run_label(count=30, llm_workers=1, llm_timeout=0.5)
    assert (summary.queries, summary.dropped) == (18, {"failed call": 2, "empty": 2})
    summary = run_label(count=30)
    assert (summary.queries, summary.calls) == (30, 4)


def test_token_total_falls_back_to_the_sum_of_its_parts(run_label, server):
    usage = {"total_tokens": None, "prompt_tokens": 100, "completion_tokens": 20}
    server.build_reply = lambda request: build_completion(generate_questions(request), usage=usage)
    assert run_label(count=6).tokens == 240


@pytest.mark.parametrize(("status", "prompt_count"), [(401, 1), (307, 1), (400, 8), (500, 8)])
def test_failing_endpoint_stops_the_run_and_redacts_the_key(run_prompts, server, status, prompt_count):
    server.build_reply = lambda request: build_error(status, request.headers["authorization"])
    with pytest.raises(ResourceError, match="no usable reply") as error:
        run_prompts(40)
    assert API_KEY not in str(error.value)
    assert len({request.prompt for request in server.requests}) == prompt_count
    assert {request.path for request in server.requests} == {"/v1/chat/completions"}


def test_too_small_token_limit_stops_after_the_probes(run_prompts, server):
    def build_reply(request):
        return build_completion("", "length") if request.body["max_tokens"] < 2000 else generate_questions(request)

    server.build_reply = build_reply
    with pytest.raises(ResourceError, match="--llm-tokens above 256"):
        run_prompts(llm_tokens=256)
    assert len(server.requests) == 3
    assert not count_failures(run_prompts(llm_tokens=2000))


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (build_error(400, "The response was filtered", "content_filter"), "content filter"),
        (build_error(403, "Your input was flagged by moderation"), "content filter"),
        (build_error(400, "Unacceptable input"), "rejected"),
        (build_completion(None, refusal="No."), "refusal"),
    ],
)
def test_permanently_rejected_prompts_do_not_fail_a_rerun(run_prompts, server, response, reason):
    rejected_texts = list(DOCUMENTS.values())[:10]

    def build_reply(request):
        return response if any(text in request.prompt for text in rejected_texts) else generate_questions(request)

    server.build_reply = build_reply
    for prompt_count in (12, 12, 14):
        assert count_failures(run_prompts(prompt_count)) == {reason: 10}


def test_sigkill_loses_only_the_in_flight_request(server, run_label, bert, tmp_path):
    documents = tiny.write_csv(tmp_path / "docs.csv", [{"id": name, "text": text} for name, text in DOCUMENTS.items()])
    arguments = ["label", documents, "--llm", server.url, "--llm-model", "small", "--llm-workers", "1", "--model", bert]

    def build_reply(request):
        if request.number == 6:
            process.kill()
        return generate_questions(request)

    server.build_reply = build_reply
    process = subprocess.Popen([sys.executable, "-m", "embedfit", *arguments, "--out", tmp_path / "pairs.csv"])
    assert process.wait(100) == -signal.SIGKILL
    with (tmp_path / ".pairs.csv.replies").open("a") as file:
        file.write('\n{"format": 2, "requ')
    assert run_label().calls == len(DOCUMENTS) - 5
    assert run_label().calls == 0
