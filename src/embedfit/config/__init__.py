"""The declarations of all options, and their parsing and validation."""
