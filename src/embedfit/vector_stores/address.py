"""Parse database URLs, separate their credentials, and record which databases the user has approved.

An index may come from anyone. Connecting to the URL in it would send the user's credentials to that server, and
Qdrant's local mode would load the pickles in that directory. The approval is therefore stored outside the index.
"""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from embedfit.utils.console import logger
from embedfit.utils.errors import InputError

APPROVAL_VARIABLE = "EMBEDFIT_DATABASES"
POSTGRES_SCHEMES = ("postgresql", "postgres")
_QDRANT_SCHEMES = ("http", "https", "qdrant")
_DEFAULT_TIMEOUT_SECONDS = 30.0
_MAX_TIMEOUT_SECONDS = 86_400
_NAME = r"[A-Za-z_][\w-]{0,62}"
_NAME_PARAMETERS = ("table", "collection")
_CLIENT_PARAMETERS = ("timeout", "exact")
_POSTGRES_SECRETS = ("password", "sslpassword", "oauth_client_secret")
_QDRANT_SECRETS = ("api_key", "api-key", "apikey", "token", "password")
# Allowlists, because a parameter with any other name may be a secret. The first has libpq's keywords.
_POSTGRES_PARAMETERS = re.compile(
    r"timeout|host|hostaddr|port|dbname|user|passfile|service|options|require_auth|channel_binding|client_encoding"
    r"|connect_timeout|tcp_user_timeout|keepalives(_idle|_interval|_count)?|(fallback_)?application_name"
    r"|ssl(mode|negotiation|compression|cert|key|certmode|rootcert|crl|crldir|sni)|(ssl_)?m(in|ax)_protocol_version"
    r"|requiressl|requirepeer|gss(encmode|lib|delegation)|krbsrvname|target_session_attrs|load_balance_hosts"
    r"|oauth_(issuer|client_id|scope)"
)
_QDRANT_PARAMETERS = re.compile("timeout|exact")


@dataclass(frozen=True, kw_only=True)
class Address:
    """The location of a table or collection. `str` and `repr` omit all credentials."""

    scheme: str
    user: str
    host: str
    path: str
    parameters: Mapping[str, str]
    name: str
    secrets: Mapping[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str, default_name: str = "", *, strict: bool = True) -> Self:
        """Parse `url`. An unknown parameter is an error if `strict` is set, and is dropped otherwise."""
        components = _split_url(url)
        is_postgres = components.scheme in POSTGRES_SCHEMES
        secret_names = _POSTGRES_SECRETS if is_postgres else _QDRANT_SECRETS
        allowlist = _POSTGRES_PARAMETERS if is_postgres else _QDRANT_PARAMETERS
        name = default_name
        secrets = {}
        parameters = {}
        for key, value in parse_qsl(components.query):
            if key.lower() in secret_names:
                secrets[key.lower()] = value
            elif key in _NAME_PARAMETERS:
                name = value
            elif allowlist.fullmatch(key) and (key == "options" or "=" not in value):
                parameters[key] = value
            elif strict:
                # After a secret with an unescaped "&", `key` is a fragment of that secret.
                description = "a parameter" if secrets else f"the parameter {key!r}"
                raise InputError(
                    f"The database URL has {description}, which is unknown or malformed. "
                    f"Pass credentials in {'PGPASSWORD' if is_postgres else 'QDRANT_API_KEY'}."
                )
        if password := components.password or (None if is_postgres else components.username):
            secrets["password"] = unquote(password)
        if not re.fullmatch(rf"({_NAME}\.)?{_NAME}", name, re.ASCII):
            raise InputError(
                "Set ?table=NAME or ?table=SCHEMA.NAME in the database URL. A name has up to 63 letters, digits, "
                "underscores and hyphens, and starts with a letter or an underscore."
            )
        _validate_client_parameters(parameters)
        host = components.netloc.rpartition("@")[2]
        path = components.path
        if components.scheme == "qdrant" and not host:
            path = _make_absolute(path)
        user = (components.username or "") if is_postgres else ""
        return cls(
            scheme=components.scheme, user=user, host=host, path=path, parameters=parameters, name=name, secrets=secrets
        )

    @property
    def timeout_seconds(self) -> float:
        return float(self.parameters.get("timeout", _DEFAULT_TIMEOUT_SECONDS))

    @property
    def server_url(self) -> str:
        """The URL without the table name and without the parameters that embedfit itself interprets."""
        return self._format_url({key: value for key, value in self.parameters.items() if key not in _CLIENT_PARAMETERS})

    def __str__(self) -> str:
        name_parameter = "table" if self.scheme in POSTGRES_SCHEMES else "collection"
        return self._format_url({**self.parameters, name_parameter: self.name})

    def _format_url(self, parameters: Mapping[str, str]) -> str:
        user = f"{self.user}@" if self.user else ""
        query = f"?{urlencode(parameters, quote_via=quote)}" if parameters else ""
        return f"{self.scheme}://{user}{self.host}{self.path}{query}"


def _split_url(url: str) -> SplitResult:
    """Split `url`, and reject it if a password may have spilled into another component. No error quotes it."""
    try:
        components = urlsplit(url)
        _ = components.port  # raises ValueError unless the port is a number
    except ValueError:
        components = urlsplit("")
    location = components.netloc.rpartition("@")[2] + components.path
    is_local = components.scheme == "qdrant" and not components.netloc
    if (
        components.scheme not in (*POSTGRES_SCHEMES, *_QDRANT_SCHEMES)
        or "@" in components.path + components.fragment + components.query.partition("=")[0]
        or ("=" in location and not is_local)
        or (is_local and not components.path)
    ):
        raise InputError(
            "A database URL is postgresql://USER@HOST/DATABASE?table=NAME, http://HOST:6333?collection=NAME for "
            "Qdrant, or qdrant:///DIRECTORY for its local mode. Percent-encode the special characters of a password."
        )
    return components


def _make_absolute(url_path: str) -> str:
    """Resolve a local-mode directory, so that the stored URL does not depend on the working directory."""
    path = Path(unquote(url_path)).expanduser()
    return quote((path if path.is_absolute() else path.resolve()).as_posix())


def _validate_client_parameters(parameters: Mapping[str, str]) -> None:
    try:
        timeout = float(parameters.get("timeout", _DEFAULT_TIMEOUT_SECONDS))
    except ValueError:
        timeout = math.nan
    if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
        raise InputError(f"The URL parameter timeout must be in seconds, above 0 and up to {_MAX_TIMEOUT_SECONDS}.")
    if parameters.get("exact", "true") not in ("true", "false"):
        raise InputError("The URL parameter exact must be true or false.")


def approve_database(address: Address) -> None:
    """Record that the user passed this server in `--to`."""
    try:
        path = _get_approval_path(address)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(f"{address.server_url}\n", encoding="utf-8")
    except OSError as error:
        logger.warning("Cannot record the database's approval: %s. Add its URL to %s.", error, APPROVAL_VARIABLE)


def is_database_approved(address: Address) -> bool:
    urls = os.environ.get(APPROVAL_VARIABLE, "").split()
    if any(Address.parse(url, address.name).server_url == address.server_url for url in urls):
        return True
    return os.path.isfile(_get_approval_path(address))  # noqa: PTH113 (false for an unreadable home directory)


def _get_approval_path(address: Address) -> Path:
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state_directory / "embedfit" / "databases" / hashlib.sha256(address.server_url.encode()).hexdigest()
