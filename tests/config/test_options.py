"""The declared options are visible to `help()`, editors and type checkers."""

import inspect
import re
import subprocess
import sys

import pytest

import embedfit


@pytest.mark.parametrize(
    "name", ["fit", "convert", "evaluate", "audit", "encode", "index", "match", "export", "verify"]
)
def test_docstring_describes_every_parameter(name):
    function = getattr(embedfit, name)
    assert re.findall(r"^    (\w+): ", function.__doc__, re.MULTILINE) == list(inspect.signature(function).parameters)


def test_signature_shows_types_and_defaults():
    signature = str(inspect.signature(embedfit.fit))
    assert "lr: float | None = None" in signature
    assert "warmup: float = 0.1" in signature


def test_mypy_checks_option_names_and_types(tmp_path):
    lines = [
        "import embedfit",
        'embedfit.fit("a.csv", out="run", lr=1e-4, measure="RR", blend=[0.5], method="lora")',
        'embedfit.Encoder("model", long="late").encode("a")',
        'embedfit.fit("a.csv", "run", lr="fast")',
        'embedfit.fit("a.csv", "run", learning_rate=1)',
        'embedfit.Encoder("model", long="longest")',
        'embedfit.evaluate("a.csv").system',
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert re.findall(r"program.py:(\d+): error", output) == ["4", "5", "6", "7"], output
