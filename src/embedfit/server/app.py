"""The HTTP routes, and the mapping from exceptions to responses."""

import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from embedfit.config.options import ServeOptions
from embedfit.server.access import check_access
from embedfit.server.limits import RequestLimiter
from embedfit.server.messages import EmbeddingRequest, Health, RequestError, SearchRequest
from embedfit.server.metrics import Metrics
from embedfit.server.openapi import build_openapi_document, render_openapi_page
from embedfit.server.service import Service
from embedfit.utils.console import logger
from embedfit.utils.errors import EmbedfitError

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
Handler = Callable[[Request], Awaitable[Response]]


def create_app(service: Service, options: ServeOptions, api_key: str | None, on_ready: Callable[[], None]) -> Starlette:
    limiter = RequestLimiter(options.max_requests, int(options.max_megabytes * 2**20))
    metrics = Metrics(service.batcher, lambda: limiter.open_request_count)
    document = build_openapi_document(has_index=service.source.snapshot.index is not None)

    def create_route(path: str, method: str, handler: Handler, *, is_public: bool = False) -> Route:
        async def handle_request(request: Request) -> Response:
            start_time = time.perf_counter()
            try:
                if not is_public:
                    check_access(request, api_key)
                response = await handler(request)
            except Exception as error:  # every failure is returned in OpenAI's error format
                response = _create_error_response(error)
            metrics.record_request(path, response.status_code, time.perf_counter() - start_time)
            return response

        return Route(path, handle_request, methods=[method])

    def create_post_route[T](path: str, body_type: type[T], operation: Callable[[T], Awaitable[object]]) -> Route:
        async def handle_body(body: bytearray) -> Response:
            return _create_json_response(await operation(_decode_body(body, body_type)))

        return create_route(path, "POST", lambda request: limiter.process_request(request, handle_body))

    def create_public_route(path: str, response: Response) -> Route:
        async def get_response(request: Request) -> Response:
            return response

        return create_route(path, "GET", get_response, is_public=True)

    async def list_models(request: Request) -> Response:
        names = await service.list_model_names()
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "embedfit"} for name in names]
        return _create_json_response({"object": "list", "data": models})

    async def export_metrics(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def handle_routing_error(request: Request, error: Any) -> Response:
        return _create_error_response(RequestError(error.status_code, f"{error.detail}. /docs lists the routes."))

    @asynccontextmanager
    async def run_lifespan(app: Starlette) -> AsyncIterator[None]:
        on_ready()
        yield

    routes = [
        create_post_route("/v1/embeddings", EmbeddingRequest, service.embed),
        create_post_route("/search", SearchRequest, service.search),
        create_route("/v1/models", "GET", list_models),
        create_route("/metrics", "GET", export_metrics),
        create_public_route("/health", _create_json_response(Health("ok"))),
        create_public_route("/openapi.json", _create_json_response(document)),
        create_public_route("/docs", HTMLResponse(render_openapi_page(document))),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: handle_routing_error}, lifespan=run_lifespan)


def _decode_body[T](body: bytearray, body_type: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=body_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(400, f"The body is not the JSON that /docs describes: {str(error)[:200]}") from None


def _create_json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def _create_error_response(error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = RequestError(499, "The client closed the connection.")  # nginx's status; only the metrics see it
    elif not isinstance(error, RequestError):
        error = _log_server_failure(error)
    return _create_json_response(error.response, error.status, _ERROR_HEADERS.get(error.status))


def _log_server_failure(error: Exception) -> RequestError:
    """Log the failure, and return the 5xx error for the client, which reveals no details."""
    if isinstance(error, EmbedfitError):
        logger.error("A request failed: %s", error)
        if isinstance(error, OSError):
            return RequestError(503, "The index's database or storage is unavailable. The server log has the cause.")
    else:  # another library's message may quote the client's text, so only the type and traceback are logged
        logger.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return RequestError(500, "Internal server error. The server log has the cause.")
