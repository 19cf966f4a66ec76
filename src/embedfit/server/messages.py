"""The request and response bodies, from which the OpenAPI document is generated."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_INPUTS = 2048
MAX_RESULTS = 1000


class EmbeddingRequest(Struct):
    input: Annotated[str | list[Any], Meta(description="A text, or up to 2,048 of them.")]
    model: Annotated[str | None, Meta(description="Any name. The suffix query or document sets the role.")] = None
    input_type: Annotated[
        Literal["query", "search_query", "document", "search_document", "passage"] | None,
        Meta(description="The texts' role, which an asymmetric model requires. The default follows from model."),
    ] = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int | None, Meta(description="If set, it must equal the model's dimension.")] = None


class Embedding(Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: Annotated[
        list[float] | bytes, Meta(description="A unit vector. In base64, it is little-endian float32.")
    ]


class TokenUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: TokenUsage


class SearchRequest(Struct, forbid_unknown_fields=True):
    query: str
    top: Annotated[int, Meta(ge=1, le=MAX_RESULTS)] = 10


class SearchResult(Struct):
    id: Annotated[str, Meta(description="The document's id, or the class for a routing index.")]
    score: float
    text: Annotated[str, Meta(description="The passage that matched best, or the class's nearest example.")]
    metadata: dict[str, str]
    span: tuple[int, int]


class SearchResponse(Struct):
    results: Annotated[list[SearchResult], Meta(description="A routing index returns none for an out-of-scope query.")]
    no_answer: bool


class Health(Struct):
    status: Literal["ok"]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(Struct):
    error: ErrorDetail


class RequestError(Exception):
    """An error that is returned to the client, in OpenAI's error format."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        if status >= 500:
            error_type = "server_error"
        elif status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        self.status = status
        self.response = ErrorResponse(ErrorDetail(message, error_type, param, code))
