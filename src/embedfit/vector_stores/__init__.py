"""Vector databases that hold a copy of an index's embeddings."""
