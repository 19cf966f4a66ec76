"""Persistent search indexes: building, updating and searching."""
