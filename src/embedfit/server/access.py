"""Access control: a bearer token, or without one, direct connections from this machine only."""

import hmac
import os

from starlette.requests import Request

from embedfit.server.messages import RequestError
from embedfit.utils.network import is_loopback_authority

API_KEY_VARIABLE = "EMBEDFIT_API_KEY"
_FORWARDING_HEADER_PREFIXES = ("forwarded", "x-forwarded-", "x-real-ip", "via")


def check_access(request: Request, api_key: str | None) -> None:
    """Raise a `RequestError` with status 401 or 403 unless the request is allowed."""
    if api_key is not None:
        _check_bearer_token(request, api_key)
    elif reason := _find_remote_client_evidence(request):
        raise RequestError(
            403,
            f"{reason} Without an API key, this server accepts only direct requests from its own machine. "
            f"Set {API_KEY_VARIABLE} and restart it.",
            code="api_key_required",
        )


def _check_bearer_token(request: Request, api_key: str) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode("latin-1"), os.fsencode(api_key)):
        raise RequestError(401, "Send the API key, as in Authorization: Bearer KEY.", code="invalid_api_key")


def _find_remote_client_evidence(request: Request) -> str | None:
    """Describe the sign that a web page or a reverse proxy relayed this request, if there is one."""
    headers = request.headers
    # The raw header detects DNS rebinding. `request.url` substitutes the server's address for a malformed Host.
    hosts = headers.getlist("host")
    if len(hosts) != 1 or not is_loopback_authority(hosts[0]):
        return "The Host header is not localhost or a loopback address."
    if not all(is_loopback_authority(origin.partition("://")[2]) for origin in headers.getlist("origin")):
        return "The Origin header names a web site that is not on this machine."
    if any(name.startswith(_FORWARDING_HEADER_PREFIXES) for name in headers):
        return "The request has a proxy's forwarding header."
    # A bare nginx `proxy_pass` rewrites Host and adds no header, so only the protocol version identifies it.
    if request.scope["http_version"] == "1.0":
        return "The request uses HTTP/1.0, as nginx's proxy_pass does."
    return None
