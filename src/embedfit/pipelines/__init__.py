"""The implementation of each command, which is also the public Python function of the same name."""
