"""The entry point of `python -m embedfit`, which `torchrun` and `accelerate launch` also use."""

from embedfit.cli.main import run

run()
