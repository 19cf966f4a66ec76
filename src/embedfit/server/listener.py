"""The server's socket: bound before the model loads, and listening only afterwards."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from embedfit.utils.errors import ResourceError


@contextmanager
def reserve_port(host: str, port: int) -> Iterator[socket.socket]:
    """Bind without listening. A port in use is reported at once, and connections are refused until it listens."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with _translate_socket_errors(host, port):
        listener = socket.socket(family)
    with listener:
        with _translate_socket_errors(host, port):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            try:
                # On Linux, SO_REUSEADDR would let a second server bind the same port while this one loads.
                listener.bind((host, port))
            except OSError:  # connections of a previous server may still be in TIME_WAIT
                _enable_address_reuse(listener)
                listener.bind((host, port))
        yield listener


def start_listening(listener: socket.socket) -> None:
    with _translate_socket_errors(*listener.getsockname()[:2]):
        _enable_address_reuse(listener)  # connections inherit it, which lets the next server bind during TIME_WAIT
        listener.listen()


def _enable_address_reuse(listener: socket.socket) -> None:
    if os.name == "posix":  # on Windows, the option would allow binding a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


@contextmanager
def _translate_socket_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        raise ResourceError(message) from None
