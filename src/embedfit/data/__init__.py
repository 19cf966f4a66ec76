"""Data loading in stages: source, table, column roles, and raw splits or a corpus. `loading` is the entry point."""
