"""The commands in an installation without extras, which is simulated by hiding the optional packages."""

import json
import re
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import tiny
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SCRIPT = """
import json, sys
hidden_modules, commands = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(hidden_modules))
import embedfit
from embedfit.cli.main import main
for name in embedfit.__all__:
    getattr(embedfit, name)
for command in commands:
    sys.argv = ["embedfit", *command.split()]
    try:
        main()
    except SystemExit as system_exit:
        print("status", system_exit.code or 0, file=sys.stderr)
"""


def add_with_dependencies(name, distributions):
    distributions.add(canonicalize_name(name))
    for requirement in map(Requirement, metadata.requires(name) or ()):
        is_required = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if is_required and canonicalize_name(requirement.name) not in distributions:
            add_with_dependencies(requirement.name, distributions)


def find_optional_modules():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    core_distributions = {"embedfit"}
    for dependency in project["dependencies"]:  # The metadata of an editable install can be out of date.
        add_with_dependencies(Requirement(dependency).name, core_distributions)
    return [
        module
        for module, distributions in metadata.packages_distributions().items()
        if core_distributions.isdisjoint(map(canonicalize_name, distributions))
    ]


def test_core_commands_run_and_others_name_the_missing_extra(bert, task, tmp_path):
    hidden_modules = find_optional_modules()
    assert {"openai", "pandas", "sklearn", "onnxruntime", "starlette", "pypdfium2", "docutils"} <= set(hidden_modules)
    tiny.write_csv(tmp_path / "docs.csv", [{"text": tiny.text(30, n)} for n in range(12)])
    (tmp_path / "log.txt").write_text("\n".join(tiny.text(5, n) for n in range(12)))
    for name in ("site/page.html", "site/guide.mdx", "manuals/manual.pdf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(tiny.text(5, 0))
    core_commands = [
        f"index site --model {bert} --out site-index",
        f"audit {task}",
        f"label docs.csv --queries log.txt --model {bert} --out pairs.csv",
        f"fit {task} --model {bert} --epochs 1 --out run",
        f"evaluate {task} --model {bert} --sizes",
        "verify run",
        "compare run run",
        "index docs.csv --model run --out index",
        "search index lari",
        "match docs.csv docs.csv --model run --out matches.csv",
    ]
    with socket.create_server(("127.0.0.1", 0)) as llm_socket:
        llm_url = f"http://127.0.0.1:{llm_socket.getsockname()[1]}/v1"
        commands_by_extra = {
            "documents": f"index manuals --model {bert} --out manuals-index",
            "llm": f"label docs.csv --llm {llm_url} --llm-model any --model {bert} --check --out synthetic.csv",
            "serve": "serve index",
            "onnx": "export run/model --out exported",
            "qdrant": "index docs.csv --model run --to qdrant:points --out remote",
        }
        script_input = json.dumps([hidden_modules, [*core_commands, *commands_by_extra.values()]])
        stderr = subprocess.run(
            [sys.executable, "-c", SCRIPT, script_input], cwd=tmp_path, capture_output=True, text=True
        ).stderr
    statuses = re.findall(r"^status (\d+)$", stderr, re.MULTILINE)
    assert statuses == ["0"] * len(core_commands) + ["2"] * len(commands_by_extra), stderr
    for extra in commands_by_extra:
        assert f"pip install '.[{extra}]'" in stderr
