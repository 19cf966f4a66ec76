"""Evaluation of retrievers: scoring on a dataset, contamination checks, vector compression and MTEB."""
