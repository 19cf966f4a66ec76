"""The routes, called with OpenAI's client where it covers them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny

import embedfit

API_KEY = "test-key"
TEXTS = [tiny.text(word_count, word_count) for word_count in (1, 5, 12, 25)]


@pytest.fixture(scope="module")
def server(run_server, prompted):
    with run_server(prompted / "model", api_key=API_KEY, max_megabytes=1) as running_server:
        running_server.client.headers["Authorization"] = f"Bearer {API_KEY}"
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=API_KEY, max_retries=0) as openai_client:
        yield openai_client


@pytest.fixture(scope="module")
def expected_embeddings(prompted):
    return {role: tiny.stock_vectors(prompted / "model", TEXTS, role) for role in ("query", "document")}


@pytest.mark.parametrize(
    ("arguments", "role"),
    [
        ({"model": "document"}, "document"),
        ({"model": "mine-document", "encoding_format": "float", "dimensions": 32}, "document"),
        ({"model": "mine-query"}, "query"),
        ({"model": "any", "extra_body": {"input_type": "query"}}, "query"),
        ({"model": "mine:query", "extra_body": {"input_type": "passage"}}, "document"),
    ],
)
def test_embeddings_match_sentence_transformers_for_each_role(client, expected_embeddings, arguments, role):
    response = client.embeddings.create(input=TEXTS, **arguments)
    assert np.array([item.embedding for item in response.data]) == pytest.approx(expected_embeddings[role], abs=1e-5)
    assert [(item.object, item.index) for item in response.data] == [("embedding", index) for index in range(4)]
    assert (response.object, response.model) == ("list", arguments["model"])
    assert response.usage.total_tokens == response.usage.prompt_tokens > sum(len(text.split()) for text in TEXTS)


def test_long_text_is_not_truncated(client, prompted):
    text = tiny.text(500)
    [item] = client.embeddings.create(input=text, model="document").data
    assert item.embedding == pytest.approx(embedfit.Encoder(prompted / "model").encode(text), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"input": [[1, 2, 3]]}, "check_embedding_ctx_length=False"),
        ({"input": [1, 2, 3]}, "another tokenizer"),
        ({"input": []}, "1 to 2,048"),
        ({"input": ["a"] * 2049}, "1 to 2,048"),
        ({"input": ["a", None]}, "must be a text"),
        ({"input": "a", "dimensions": 8}, "has 32 dimensions"),
        ({"input": "a", "extra_body": {"input_type": "poem"}}, "input_type"),
    ],
)
def test_invalid_request_gets_error_in_openai_format(client, arguments, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as error:
        client.embeddings.create(model="document", **arguments)
    assert error.value.body.keys() == {"message", "type", "param", "code"}


def test_api_key_is_required_except_for_health_and_documentation(server, client):
    expected_statuses = {"/health": 200, "/docs": 200, "/metrics": 401, "/none": 404}
    headers = {"Authorization": "Bearer wrong-key"}
    statuses = {path: server.client.get(path, headers=headers).status_code for path in expected_statuses}
    assert statuses == expected_statuses
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong-key").embeddings.create(input="a", model="any")


def test_documentation_describes_bodies_and_links_to_no_other_host(server):
    assert "EmbeddingRequest" in server.client.get("/openapi.json").json()["components"]["schemas"]
    page = server.client.get("/docs").text
    assert 'href="#EmbeddingRequest"' in page
    assert "//" not in page


def test_non_loopback_host_requires_api_key(bert, monkeypatch):
    monkeypatch.delenv("EMBEDFIT_API_KEY", raising=False)
    monkeypatch.setattr("embedfit.server.listener.reserve_port", lambda *_: pytest.fail("the port was bound"))
    with pytest.raises(embedfit.InputError, match="EMBEDFIT_API_KEY") as error:
        embedfit.serve(bert, host="0.0.0.0")
    assert error.value.options == ("host",)


def test_oversized_body_is_rejected_by_declared_or_actual_length(server):
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {API_KEY}\r\n"
    with server.send_raw_request(f"{head}Content-Length: {2**20 + 1}\r\n\r\n".encode()) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert server.client.post("/v1/embeddings", content=iter([b" " * 2**19] * 3)).status_code == 413


def test_concurrent_requests_get_the_embeddings_of_their_texts(client, expected_embeddings):
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda text: client.embeddings.create(input=text, model="document"), TEXTS * 8))
    embeddings = np.array([response.data[0].embedding for response in responses])
    assert embeddings == pytest.approx(np.tile(expected_embeddings["document"], (8, 1)), abs=1e-5)


def test_routing_index_returns_class_or_no_answer(start_server, bert, tmp_path):
    embedfit.index([{"text": tiny.text(5, n), "intent": f"intent {n % 2}"} for n in range(6)], tmp_path, model=bert)
    http_client = start_server(tmp_path, threshold=0.9999).client
    in_scope = http_client.post("/search", json={"query": tiny.text(5, 3)}).json()
    out_of_scope = http_client.post("/search", json={"query": tiny.text(5, 99)}).json()
    assert (in_scope["results"][0]["id"], in_scope["no_answer"]) == ("intent 1", False)
    assert out_of_scope == {"results": [], "no_answer": True}
