"""The HTTP server, for search and OpenAI-compatible embeddings."""
