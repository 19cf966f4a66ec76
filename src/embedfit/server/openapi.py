"""The OpenAPI document, and an HTML rendering of it that loads no external resources."""

import jinja2
import msgspec

import embedfit
from embedfit.server.messages import (
    EmbeddingRequest,
    EmbeddingResponse,
    ErrorResponse,
    Health,
    SearchRequest,
    SearchResponse,
)
from embedfit.server.roles import CLIENT_SNIPPETS
from embedfit.utils.serialization import Json

_ERRORS = {
    "400": "The request is invalid",
    "401": "The API key is missing or wrong",
    "403": "The server has no API key, and the request is not a direct local one",
    "408": "The body timed out",
    "413": "The body is too large",
    "429": "Too many requests are in progress",
    "500": "The server failed, for example by running out of memory",
    "503": "The index's database is unavailable",
}


def build_openapi_document(*, has_index: bool) -> Json:
    body_types: list[type] = [EmbeddingRequest, EmbeddingResponse, SearchRequest, SearchResponse, Health, ErrorResponse]
    references, schemas = msgspec.json.schema_components(body_types, ref_template="#/components/schemas/{name}")
    content = {
        body_type: {"content": {"application/json": {"schema": reference}}}
        for body_type, reference in zip(body_types, references, strict=True)
    }

    def describe_post(summary: str, request_type: type, response_type: type) -> Json:
        request_body = {"required": True, **content[request_type]}
        responses = {"200": {"description": "Success", **content[response_type]}}
        responses |= {status: {"description": text, **content[ErrorResponse]} for status, text in _ERRORS.items()}
        return {"post": {"summary": summary, "requestBody": request_body, "responses": responses}}

    def describe_get(summary: str, **body: object) -> Json:
        return {"get": {"summary": summary, "responses": {"200": {"description": "Success", **body}}}}

    paths = {"/v1/embeddings": describe_post("Embed texts, as OpenAI's API does", EmbeddingRequest, EmbeddingResponse)}
    if has_index:
        paths["/search"] = describe_post("Search the index", SearchRequest, SearchResponse)
    paths["/v1/models"] = describe_get("List the model names")
    paths["/health"] = describe_get("Check that the server is running. No API key is required", **content[Health])
    paths["/metrics"] = describe_get("Get the Prometheus metrics")
    return {
        "openapi": "3.1.0",
        "info": {"title": "embedfit", "version": embedfit.__version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def render_openapi_page(document: Json) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("embedfit.server", "."), autoescape=True)
    return environment.get_template("openapi.html").render(document, client_snippets=CLIENT_SNIPPETS)
