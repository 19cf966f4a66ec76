"""How a request selects query or document embeddings, and the client code that does so."""

import re

from embedfit.config.arguments import Role
from embedfit.server.messages import EmbeddingRequest, RequestError

_ROLE_SUFFIX = re.compile(r"(?:^|[-:_/])(query|document|passage)$", re.IGNORECASE)

CLIENT_SNIPPETS = {
    "LangChain": """\
from langchain_openai import OpenAIEmbeddings


class EmbedfitEmbeddings(OpenAIEmbeddings):
    def embed_query(self, text):
        return super().embed_query(text, model="query")

    async def aembed_query(self, text):
        return await super().aembed_query(text, model="query")


embeddings = EmbedfitEmbeddings(model="document", base_url=base_url, api_key=api_key, check_embedding_ctx_length=False)
""",
    "LlamaIndex": """\
from llama_index.embeddings.openai import OpenAIEmbedding

query_model = OpenAIEmbedding(model_name="query", api_base=base_url, api_key=api_key)


class EmbedfitEmbedding(OpenAIEmbedding):
    def _get_query_embedding(self, query):
        return query_model.get_query_embedding(query)

    async def _aget_query_embedding(self, query):
        return await query_model.aget_query_embedding(query)


embed_model = EmbedfitEmbedding(model_name="document", api_base=base_url, api_key=api_key)
""",
}
"""Both libraries send the same model name for queries and documents unless they are subclassed."""


def resolve_role(request: EmbeddingRequest, served_name: str, *, is_asymmetric: bool) -> Role:
    """Return the role from `input_type`, else from the suffix of `model`. An asymmetric model requires one."""
    role_name: str | None = request.input_type
    match = _ROLE_SUFFIX.search(request.model or "")
    # A suffix that is merely the end of the served name, as in the directory `runs/query`, selects no role.
    if role_name is None and match and (request.model != served_name or match[1] == served_name):
        role_name = match[1].lower()
    if role_name is None and is_asymmetric:
        snippets = "".join(f"\n\n{client}:\n```python\n{code}```" for client, code in CLIENT_SNIPPETS.items())
        raise RequestError(
            400,
            'This model encodes queries and documents differently. Set input_type or model to "query" or "document". '
            f"Use the code below, which /docs also shows, with your base_url and api_key.{snippets}",
            param="input_type",
            code="role_required",
        )
    return "query" if role_name in ("query", "search_query") else "document"
