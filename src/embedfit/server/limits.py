"""Resource limits for requests: concurrency, body size, the body timeout and cancellation on disconnect."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request

from embedfit.server.messages import RequestError

BODY_TIMEOUT_SECONDS = 10.0
MIN_UPLOAD_BYTES_PER_SECOND = 16_384
_MAX_BUFFERED_BODIES = 8  # in units of the maximum body size; a request's memory is proportional to its body


class RequestLimiter:
    """Limits the requests that are processed at once, and the total size of buffered bodies.

    A request counts against `max_requests` only once its body is complete, so stalled uploads block no other client.
    """

    def __init__(self, max_requests: int, max_body_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_body_bytes = max_body_bytes
        self.open_request_count = 0
        """Requests that are being uploaded or processed."""
        self._processing_count = 0
        self._buffered_bytes = 0

    async def process_request[T](self, request: Request, handler: Callable[[bytearray], Coroutine[Any, Any, T]]) -> T:
        """Read the body and return `handler(body)`. If the client disconnects, cancel the handler."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        self._check_concurrency()
        body = bytearray()
        self.open_request_count += 1
        try:
            await self._read_body(request, body)
            self._check_concurrency()
            self._processing_count += 1
            try:
                return await _cancel_on_disconnect(request, handler(body))
            finally:
                self._processing_count -= 1
        finally:
            self.open_request_count -= 1
            self._buffered_bytes -= len(body)

    async def _read_body(self, request: Request, body: bytearray) -> None:
        """Each chunk extends the deadline in proportion to its size, so a trickle times out as a stall does."""
        get_time = asyncio.get_running_loop().time
        deadline = get_time() + BODY_TIMEOUT_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for chunk in request.stream():
                    body.extend(chunk)
                    self._buffered_bytes += len(chunk)
                    self._check_body_size(len(body))
                    if self._buffered_bytes > _MAX_BUFFERED_BODIES * self.max_body_bytes:
                        raise _create_overload_error()
                    deadline += len(chunk) / MIN_UPLOAD_BYTES_PER_SECOND
                    deadline = min(deadline, get_time() + BODY_TIMEOUT_SECONDS)
                    timeout.reschedule(deadline)
        except TimeoutError:
            message = (
                f"The request body stalled for {BODY_TIMEOUT_SECONDS:g} seconds, "
                f"or arrived at under {MIN_UPLOAD_BYTES_PER_SECOND:,} bytes per second."
            )
            raise RequestError(408, message, code="request_timeout") from None

    def _check_concurrency(self) -> None:
        if self._processing_count >= self.max_requests:
            raise _create_overload_error()

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_body_bytes:
            raise RequestError(
                413, f"The body exceeds the limit of {self.max_body_bytes:,} bytes. Send fewer texts per request."
            )


def _create_overload_error() -> RequestError:
    return RequestError(429, "The server is at its request limit. Retry shortly.", code="rate_limit_exceeded")


async def _cancel_on_disconnect[T](request: Request, work: Awaitable[T]) -> T:
    """After the body has been read, the only ASGI message that can arrive is `http.disconnect`."""
    work_task = asyncio.ensure_future(work)
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if not work_task.done():
            raise ClientDisconnect
        return work_task.result()
    finally:
        work_task.cancel()
        disconnect_task.cancel()
