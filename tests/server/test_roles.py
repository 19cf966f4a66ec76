"""Query and document roles, with the real LangChain and LlamaIndex clients."""

import asyncio
import html
import re

import numpy as np
import openai
import pytest
import tiny

import embedfit
from embedfit.server.messages import EmbeddingRequest, RequestError
from embedfit.server.roles import resolve_role

TEXT = tiny.text(7, 3)


def extract_python_blocks(markdown):
    return re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)


@pytest.fixture(scope="module", params=["prompts", "query-encoder"])
def asymmetric_server(request, run_server, models, bert, task, tmp_path_factory):
    """A server with `expected`, the embeddings that sentence-transformers gives for each role."""
    if request.param == "prompts":
        source = query_model = document_model = models("bert", prompts={"query": "lari ", "document": "bala "})
    else:
        directory = tmp_path_factory.mktemp("query-encoder")
        embedfit.fit(task, directory / "run", model=bert, method="query", lr=5e-3, epochs=3)
        source = directory / "index"
        embedfit.index([TEXT], source, model=directory / "run")
        query_model = directory / "run" / "model"
        document_model = bert
    with run_server(source) as server:
        server.expected = {
            "query": tiny.stock_vectors(query_model, TEXT, "query"),
            "document": tiny.stock_vectors(document_model, TEXT, "document"),
        }
        assert np.abs(server.expected["query"] - server.expected["document"]).max() > 1e-3
        yield server


def test_stock_clients_are_rejected_and_code_in_error_selects_roles(asymmetric_server, serving_docs):
    from langchain_openai import OpenAIEmbeddings
    from llama_index.embeddings.openai import OpenAIEmbedding

    base_url = f"http://127.0.0.1:{asymmetric_server.port}/v1"
    with pytest.raises(openai.BadRequestError) as langchain_error:
        OpenAIEmbeddings(base_url=base_url, api_key="unused", check_embedding_ctx_length=False).embed_query(TEXT)
    with pytest.raises(openai.BadRequestError) as llama_index_error:
        OpenAIEmbedding(api_base=base_url, api_key="unused").get_query_embedding(TEXT)
    assert langchain_error.value.code == llama_index_error.value.code == "role_required"

    snippets = extract_python_blocks(langchain_error.value.body["message"])
    setup_code, *documented_snippets = extract_python_blocks(serving_docs)
    assert snippets == documented_snippets
    assert snippets == list(
        map(html.unescape, re.findall("(?s)<pre>(.*?)</pre>", asymmetric_server.client.get("/docs").text))
    )
    namespace = {"__name__": "client"}
    exec("\n".join([setup_code.replace(":8000", f":{asymmetric_server.port}"), *snippets]), namespace)
    langchain = namespace["embeddings"]
    llama_index = namespace["embed_model"]

    async def embed_with_all_methods():
        return {
            "query": [
                langchain.embed_query(TEXT),
                await langchain.aembed_query(TEXT),
                llama_index.get_query_embedding(TEXT),
                await llama_index.aget_query_embedding(TEXT),
            ],
            "document": [
                *langchain.embed_documents([TEXT]),
                *await langchain.aembed_documents([TEXT]),
                *llama_index.get_text_embedding_batch([TEXT]),
                await llama_index.aget_text_embedding(TEXT),
            ],
        }

    for role, embeddings in asyncio.run(embed_with_all_methods()).items():
        assert np.array(embeddings) == pytest.approx(np.tile(asymmetric_server.expected[role], (4, 1)), abs=1e-5)


def test_listed_model_names_select_roles(asymmetric_server):
    models = asymmetric_server.client.get("/v1/models").json()["data"]
    for role, model in zip(["query", "document"], models, strict=True):
        [item] = asymmetric_server.embed(TEXT, model=model["id"]).json()["data"]
        assert item["embedding"] == pytest.approx(asymmetric_server.expected[role], abs=1e-5)


def test_symmetric_model_needs_no_role(start_server, bert):
    from langchain_openai import OpenAIEmbeddings

    base_url = f"http://127.0.0.1:{start_server(bert).port}/v1"
    client = OpenAIEmbeddings(base_url=base_url, api_key="unused", check_embedding_ctx_length=False)
    assert client.embed_query(TEXT) == pytest.approx(tiny.stock_vectors(bert, TEXT, "query"), abs=1e-5)


@pytest.mark.parametrize("model", [None, "subquery", "query-model", "runs/query"])
def test_model_name_without_role_is_rejected(model):
    with pytest.raises(RequestError) as error:
        resolve_role(EmbeddingRequest("a", model), "runs/query", is_asymmetric=True)
    assert error.value.response.error.code == "role_required"


def test_bare_role_is_accepted_when_it_equals_served_name():
    assert resolve_role(EmbeddingRequest("a", "query"), "query", is_asymmetric=True) == "query"
