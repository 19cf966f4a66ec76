"""The `embedfit` command: argument parsing, help text and output."""
