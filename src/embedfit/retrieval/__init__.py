"""Retrievers, rescorers and their fusion in a `SearchPipeline`."""
