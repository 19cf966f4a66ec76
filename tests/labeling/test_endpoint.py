"""What is sent to each kind of host. Remote hosts are replaced by an in-process transport."""

import json
from functools import partial

import httpx2
import openai
import pytest
from labeling.support import API_KEY, build_completion

from embedfit import InputError
from embedfit.labeling.endpoint import Endpoint

AZURE_URL = "https://resource.openai.azure.com/openai/deployments/small"


@pytest.fixture(autouse=True)
def openai_environment(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"private-{name}")
    headers = ("X-Gateway-Token", "Authorization", "User-Agent")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: private-header" for name in headers))


@pytest.fixture
def requests(monkeypatch):
    recorded = []

    def handle_request(request):
        recorded.append(request)
        return httpx2.Response(200, json=build_completion('{"queries": ["a query"]}').body)

    def create_http_client(client_class, **_):
        return client_class(transport=httpx2.MockTransport(handle_request), trust_env=False)

    monkeypatch.setattr(openai, "DefaultHttpxClient", partial(create_http_client, openai.DefaultHttpxClient))
    return recorded


@pytest.mark.parametrize("has_key", [False, True])
def test_openai_variables_are_not_sent_to_loopback(run_prompts, server, monkeypatch, has_key):
    if not has_key:
        monkeypatch.delenv("EMBEDFIT_LLM_API_KEY")
    run_prompts(1)
    [request] = server.requests
    assert "private" not in str(request.headers)
    assert request.headers["authorization"] == f"Bearer {API_KEY if has_key else 'none'}"


@pytest.mark.parametrize(
    ("url", "is_openai", "limit_name"),
    [
        ("https://api.openai.com/v1", True, "max_completion_tokens"),
        ("https://eu.api.openai.com/v1", True, "max_completion_tokens"),
        ("http://api.openai.com/v1", False, "max_tokens"),
        ("https://api.openai.com.example/v1", False, "max_tokens"),
        ("https://llm.example/v1", False, "max_tokens"),
        (AZURE_URL, False, "max_completion_tokens"),
    ],
)
def test_credentials_and_limit_name_depend_on_host(run_prompts, requests, monkeypatch, url, is_openai, limit_name):
    monkeypatch.delenv("EMBEDFIT_LLM_API_KEY")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Token: private-header")
    assert run_prompts(1, llm=url) == [["a query"]]
    [request] = requests
    private_headers = {name for name, value in request.headers.items() if "private" in value}
    expected = {"authorization", "openai-organization", "openai-project", "x-gateway-token"} if is_openai else set()
    assert private_headers == expected
    assert [name for name in json.loads(request.content) if name.startswith("max_")] == [limit_name]


@pytest.mark.parametrize("suffix", ["", "/", "/chat/completions"])
def test_azure_url_keeps_api_version_and_sends_api_key_header(run_prompts, requests, suffix):
    run_prompts(1, llm=f"{AZURE_URL}{suffix}?api-version=2024-10-21")
    [request] = requests
    assert request.url == f"{AZURE_URL}/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == API_KEY


@pytest.mark.parametrize("url", ["localhost:11434", "https://user:secret@llm.example/v1", "http://llm.example:secret"])
def test_invalid_url_is_rejected_without_being_quoted(url):
    with pytest.raises(InputError, match="--llm") as error:
        Endpoint.from_url(url)
    assert "secret" not in str(error.value)
