"""The URL, credentials and HTTP client of an OpenAI-compatible endpoint."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from embedfit.utils.errors import InputError
from embedfit.utils.network import is_loopback

if TYPE_CHECKING:
    import openai

API_KEY_VARIABLE = "EMBEDFIT_LLM_API_KEY"
_OPENAI_DOMAINS = (".api.openai.com",)
_AZURE_DOMAINS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com", ".openai.azure.us")
_JWT_PREFIX = "eyJ"
_MAX_RETRIES = 5
_MIN_SECRET_LENGTH = 8  # A shorter key is a placeholder, and may be an ordinary word.


@dataclass(frozen=True)
class Endpoint:
    host: str
    is_openai: bool
    is_azure: bool
    base_url: str = field(repr=False)
    query_parameters: dict[str, str] = field(repr=False)
    api_key: str = field(repr=False)

    @classmethod
    def from_url(cls, url: str) -> "Endpoint":
        """Parse `--llm`. The error does not quote `url`, which may contain a secret."""
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc and parts.port != 0:
                is_openai = parts.scheme == "https" and f".{parts.hostname}".endswith(_OPENAI_DOMAINS)
                default_key = os.environ.get("OPENAI_API_KEY", "") if is_openai else ""
                path = parts.path.rstrip("/").removesuffix("/chat/completions")
                return cls(
                    host=parts.hostname,
                    is_openai=is_openai,
                    is_azure=parts.hostname.endswith(_AZURE_DOMAINS),
                    base_url=f"{parts.scheme}://{parts.netloc}{path}",
                    query_parameters=dict(parse_qsl(parts.query, keep_blank_values=True)),
                    api_key=os.environ.get(API_KEY_VARIABLE, default_key).strip(),
                )
        raise InputError(
            f"--llm must be an HTTP URL without credentials, such as http://localhost:11434/v1. "
            f"The API key is read from {API_KEY_VARIABLE}."
        )

    def redact_key(self, text: str) -> str:
        return text.replace(self.api_key, "***") if len(self.api_key) >= _MIN_SECRET_LENGTH else text

    def create_client(self, timeout: float) -> "openai.OpenAI":
        import openai

        headers = self._build_headers()

        class ThirdPartyClient(openai.OpenAI):
            """Omits the headers that the SDK takes from the environment, such as OPENAI_CUSTOM_HEADERS."""

            @property
            def default_headers(self) -> dict[str, Any]:
                return {"User-Agent": self.user_agent, **headers}

        # A redirect would send the documents to another host, and so would a proxy for a loopback address.
        http_client = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_loopback(self.host))
        client_class = openai.OpenAI if self.is_openai else ThirdPartyClient
        return client_class(
            base_url=self.base_url,
            default_query=self.query_parameters,
            api_key=self.api_key or "none",
            max_retries=_MAX_RETRIES,
            timeout=timeout,
            http_client=http_client,
        )

    def _build_headers(self) -> dict[str, str]:
        headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Authorization": f"Bearer {self.api_key or 'none'}",
        }
        # Azure's deployment URLs take a resource key in `api-key`, and only an Entra ID token as a bearer token.
        if self.is_azure and self.api_key and not self.api_key.startswith(_JWT_PREFIX):
            headers["api-key"] = self.api_key
        return headers
