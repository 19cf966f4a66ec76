"""The receipt is complete, repeats its run, and contains no private paths."""

import getpass
import json
import shutil
from pathlib import Path

import pytest
import tiny

import embedfit

USER_DIRECTORY = f"of-{getpass.getuser()}"
"""pytest creates its temporary directories under `pytest-of-USER`."""
RECIPE = "recipe.toml"
WEIGHTS = "model/model.safetensors"


def read_per_query_scores(run_path):
    return [system["per_query"] for system in json.loads(Path(run_path, "results.json").read_text())["systems"]]


def test_receipt_records_the_run_without_absolute_paths(fitted):
    text = (fitted / "receipt.json").read_text()
    receipt = json.loads(text)
    assert USER_DIRECTORY not in text
    assert '"/' not in text
    assert receipt["command"][:2] == ["embedfit", "fit"]
    assert {"base", "mining", "training", "fitted"} <= {phase["name"] for phase in receipt["phases"]}
    assert [Path(name).name for name in receipt["inputs"]] == ["task.csv"]
    assert len(receipt["models"]["base"]["files"]["model.safetensors"]) == 64
    assert len(receipt["models"]["fitted"]["token_ids_sha256"]) == 64
    assert {"python", "torch", "embedfit"} <= receipt["environment"]["versions"].keys()
    assert {"data", "model_labelled", "not_shown"} <= receipt.keys()


@pytest.mark.parametrize(
    ("create_run", "expected_files", "expected_system_count"),
    [
        pytest.param(
            lambda: embedfit.fit("task.csv", "run", model="bert", recipe="quick", lr=5e-3, credit="CC0"),
            [RECIPE, WEIGHTS],
            4,
            id="fit with an empty list",
        ),
        pytest.param(
            lambda: embedfit.fit("task.csv", "run", model="bert", symmetric=False, trial=True),
            [RECIPE, WEIGHTS],
            4,
            id="fit with a false flag",
        ),
        pytest.param(
            lambda: embedfit.evaluate("task.csv", ["bm25", "bert"], fuse=True, out="run", columns={"query": "query"}),
            [RECIPE],
            3,
            id="evaluate",
        ),
        pytest.param(
            lambda: embedfit.convert("llama", "text.txt", "run", mntp_steps=1, simcse_steps=1, anchor=False),
            [RECIPE, WEIGHTS],
            0,
            id="convert",
        ),
    ],
)
def test_receipt_command_repeats_the_run(
    cli, bert, models, task, tmp_path, monkeypatch, create_run, expected_files, expected_system_count
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(task, "task.csv")
    shutil.copytree(bert, "bert")
    shutil.copytree(models("llama"), "llama")
    Path("text.txt").write_text("\n".join(tiny.text(9, seed) for seed in range(40)))
    create_run()
    monkeypatch.chdir("run")
    arguments = json.loads(Path("receipt.json").read_text())["command"][1:]
    status, _, stderr = cli(*arguments)
    assert status == 0
    assert "is already finished" in stderr
    assert cli(*arguments[:-1], "../repeated")[0] == 0
    for name in expected_files:
        assert Path("../repeated", name).read_bytes() == Path(name).read_bytes()
    expected_scores = read_per_query_scores(".")
    assert len(expected_scores) == expected_system_count
    assert read_per_query_scores("../repeated") == expected_scores


def test_outputs_omit_user_directories_and_only_the_report_names_groups(bert, tmp_path):
    rows = [row | {"group": f"customer{index // 2}@example.org"} for index, row in enumerate(tiny.task_rows())]
    table = tiny.write_csv(tmp_path / "task.csv", rows)
    output_directory = tmp_path / "out"
    embedfit.fit(table, output_directory / "fit", model=bert, trial=True)
    embedfit.evaluate(table, [bert, output_directory / "fit/model"], fuse=True, out=output_directory / "evaluate")
    embedfit.index(["bala"], output_directory / "index", bert)
    paths = list(output_directory.rglob("*.*"))
    assert len(paths) > 40
    for path in paths:
        contents = path.read_bytes()
        assert USER_DIRECTORY.encode() not in contents, path
        assert bytes(tmp_path) not in contents, path
        assert path.name == "report.html" or b"@example.org" not in contents, path
