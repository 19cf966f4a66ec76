"""Locate, download and inspect model files, without importing torch."""
