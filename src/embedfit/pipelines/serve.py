"""`serve`: serve a model or an index over HTTP."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from embedfit.config.options import ServeOptions
from embedfit.config.parsing import bind_options
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, require_extra
from embedfit.utils.network import is_loopback

_SHUTDOWN_TIMEOUT_SECONDS = 300


@bind_options(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Handle requests until SIGTERM or Ctrl-C, and then finish those in progress."""
    for module in ("starlette", "uvicorn", "prometheus_client"):
        require_extra(module, "serve")
    import uvicorn

    from embedfit.server.access import API_KEY_VARIABLE
    from embedfit.server.app import create_app
    from embedfit.server.listener import reserve_port, start_listening
    from embedfit.server.service import Service

    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    if api_key is None and not is_loopback(options.host):
        raise InputError(
            f"--host {options.host!r} is not a loopback address, so it needs an API key. Set {API_KEY_VARIABLE}."
        )
    with reserve_port(options.host, options.port) as listener:
        service = Service(options)
        asyncio.run(service.warm_up())
        start_listening(listener)
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        ready_message = f"Serving {service.source.name} at {url} (/docs lists the routes)"
        app = create_app(service, options, api_key, lambda: logger.info(ready_message))
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        with _ignore_reraised_signals():
            uvicorn.Server(config).run([listener])
    logger.info("Stopped.")


@contextmanager
def _ignore_reraised_signals() -> Iterator[None]:
    """Ignore the signal that uvicorn raises again after its shutdown, which would exit with a failure status."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [signal.SIGINT, signal.SIGTERM] if is_main_thread else []
    previous_handlers = {number: signal.signal(number, signal.SIG_IGN) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
