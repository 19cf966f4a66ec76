"""Loopback address checks, and the timeout of the Hugging Face Hub client."""

import ipaddress
import re

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[0-9A-Za-z.]+))(?::[0-9]{1,5})?")
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_authority(authority: str) -> bool:
    """Return whether `authority` is exactly `HOST[:PORT]` with a loopback host. A malformed value gives False."""
    match = _AUTHORITY.fullmatch(authority)
    return match is not None and is_loopback(match["ipv6"] or match["name"])


def clip_hub_timeout() -> None:
    """Limit HF_HUB_ETAG_TIMEOUT to one day. Call this before downloading a model or a dataset.

    Users set the variable to years to disable the timeout, but above 24 days every connection of the client fails.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
