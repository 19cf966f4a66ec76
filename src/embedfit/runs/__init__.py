"""The run directory: its lock and checkpoints, the files of a finished run, and their verification."""
