"""The request handlers, independent of the HTTP framework."""

import asyncio

from embedfit.config.arguments import Role
from embedfit.config.options import ServeOptions
from embedfit.encoding.encoder import Embeddings, Encoder
from embedfit.server.batching import Batcher
from embedfit.server.messages import (
    MAX_INPUTS,
    Embedding,
    EmbeddingRequest,
    EmbeddingResponse,
    RequestError,
    SearchRequest,
    SearchResponse,
    SearchResult,
    TokenUsage,
)
from embedfit.server.roles import resolve_role
from embedfit.server.source import ServedSource
from embedfit.text.tokens import BYTES_PER_TOKEN

_MAX_INLINE_CHARACTERS = 2000  # larger inputs are tokenized in a thread, so that they do not block the event loop


class Service:
    """Invalid input raises `RequestError`. Any other exception is a server failure."""

    def __init__(self, options: ServeOptions) -> None:
        self.batcher = Batcher()
        self.source = ServedSource(options)

    async def warm_up(self) -> None:
        """Run one request, so that the first client does not wait for lazy initialization."""
        if self.source.snapshot.index is None:
            await self.embed(EmbeddingRequest("a", input_type="query"))
        else:
            await self.search(SearchRequest("a", 1))

    async def list_model_names(self) -> list[str]:
        """Return names that `embed` accepts as `model`. An asymmetric model has one for each role."""
        snapshot = await self.source.refresh_snapshot()
        name = self.source.name
        return [f"{name}:{role}" for role in snapshot.encoders] if snapshot.is_asymmetric else [name]

    async def embed(self, request: EmbeddingRequest) -> EmbeddingResponse:
        texts = _validate_texts(request)
        snapshot = await self.source.refresh_snapshot()
        role = resolve_role(request, self.source.name, is_asymmetric=snapshot.is_asymmetric)
        encoder = snapshot.encoders[role]
        if request.dimensions not in (None, encoder.dimension):
            message = f"This model has {encoder.dimension} dimensions. embedfit export can make one with fewer."
            raise RequestError(400, message, param="dimensions")
        embeddings, token_count = await self._encode_texts(encoder, texts, role, "input")
        use_base64 = request.encoding_format == "base64"
        data = [
            Embedding(index, vector.astype("<f4").tobytes() if use_base64 else vector.tolist())
            for index, vector in enumerate(embeddings.vectors)
        ]
        return EmbeddingResponse(request.model or self.source.name, data, TokenUsage(token_count, token_count))

    async def search(self, request: SearchRequest) -> SearchResponse:
        index = (await self.source.refresh_snapshot()).index
        if index is None:
            raise RequestError(404, "This server has a model but no index. Run embedfit index, and serve its output.")
        if not request.query.strip():
            raise RequestError(400, "The query is empty.", param="query")
        embeddings, _ = await self._encode_texts(index.encoder, [request.query], "query", "query")
        hits = await asyncio.to_thread(index.search_encoded, request.query, embeddings, request.top)
        results = [SearchResult(hit.id, hit.score, hit.passage, hit.metadata, hit.span) for hit in hits]
        return SearchResponse(results, no_answer=not results)

    async def _encode_texts(self, encoder: Encoder, texts: list[str], role: Role, param: str) -> tuple[Embeddings, int]:
        """Return the embeddings and the number of tokens. `param` names the request field in errors."""
        if sum(map(len, texts)) + len(texts) <= _MAX_INLINE_CHARACTERS:
            layout, build_embeddings = encoder.prepare_spans(texts, role)
        else:
            layout, build_embeddings = await asyncio.to_thread(encoder.prepare_spans, texts, role)
        embeddings = build_embeddings(await self.batcher.pool(encoder.backend, layout.spans))
        if encoder.strategy.long == "truncate" and embeddings.exceeds_max_seq_length.any():
            message = (
                f"Text {embeddings.exceeds_max_seq_length.argmax()} exceeds the "
                f"{encoder.strategy.max_seq_length} tokens at which "
                "this model is set to truncate. Shorten it, or use --long mean, which encodes the whole text."
            )
            raise RequestError(400, message, param=param, code="context_length_exceeded")
        return embeddings, sum(len(span.sequence) for span in layout.spans) // BYTES_PER_TOKEN


def _validate_texts(request: EmbeddingRequest) -> list[str]:
    texts = [request.input] if isinstance(request.input, str) else request.input
    if any(isinstance(item, int | list) for item in texts):
        raise RequestError(
            400,
            "Token ids are not accepted: they come from another tokenizer than this model's. Send texts. "
            "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings.",
            param="input",
        )
    if not 0 < len(texts) <= MAX_INPUTS or not all(isinstance(text, str) for text in texts):
        raise RequestError(400, f"input must be a text, or a list of 1 to {MAX_INPUTS:,} texts.", param="input")
    return texts
