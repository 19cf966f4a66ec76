"""Utilities for every layer: arrays, logging, errors, files, serialization, migrations, networking and processes."""
