"""`fit` and `convert` in two CPU processes on the loopback interface."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny import text, weights_of

import embedfit

# With 90 queries in batches of 89, the last batch of each epoch has one example. Adam scales even pure rounding noise,
# such as the gradient of a key projection's bias, up to a full step. A large epsilon prevents that, and makes the
# update depend on the gradient's magnitude.
OPTIONS = {"lr": 1e-3, "epsilon": 1e-2, "clip": 0, "epochs": 2, "batch_size": 89, "select": "NLL", "negatives": 1}
DEEPSPEED_ENVIRONMENT = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}
WORKER_SCRIPT = """
import json, sys
import embedfit

for run, options in json.loads(sys.argv[1]).items():
    assert embedfit.fit(out=run, stop_after_epoch=1, **options) is None
    embedfit.fit(out=run, **options)
"""


def run_torchrun(*arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, *command.split(), *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert process.returncode == 0, process.stderr[-5000:]


def fit_distributed(directory, options_by_run, **environment):
    """Start each run, pause it after one epoch, and resume it."""
    (directory / "worker.py").write_text(WORKER_SCRIPT)
    run_torchrun(directory / "worker.py", json.dumps(options_by_run), **environment)


def read_environment(run):
    return json.loads((run / "receipt.json").read_text())["environment"]


def read_losses(run):
    return [json.loads(line)["loss"] for line in (run / "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("launch_type", "environment"),
    [("MULTI_CPU", {}), pytest.param("DEEPSPEED", DEEPSPEED_ENVIRONMENT, marks=pytest.mark.slow)],
)
def test_two_processes_match_one_process(bert, task, tmp_path, launch_type, environment):
    cases = {"full": {}, "grad-cache": {"memory_tokens": 60}, "lora": {"method": "lora", "clip": 0.1}}
    options_by_run = {
        str(tmp_path / name): {"data": task, "model": bert, "role_prompts": False, **OPTIONS, **case_options}
        for name, case_options in cases.items()
    }
    # embedfit's precision must override Accelerate's.
    fit_distributed(tmp_path, options_by_run, **environment, ACCELERATE_MIXED_PRECISION="bf16")
    for name, options in zip(cases, options_by_run.values(), strict=True):
        run = tmp_path / name
        reference_run = tmp_path / f"{name}-single-process"
        assert embedfit.fit(out=reference_run, **options).choice.step
        assert read_environment(run)["processes"] == 2
        assert read_environment(run)["launch"] == launch_type
        np.testing.assert_allclose(read_losses(run), read_losses(reference_run), atol=1e-5)
        weights = weights_of(run)
        for key, expected in weights_of(reference_run).items():
            np.testing.assert_allclose(weights[key], expected, atol=1e-6, rtol=0, err_msg=f"{name} {key}")
        assert embedfit.verify(run).ok


@pytest.mark.slow
def test_deepspeed_in_bfloat16_trains_dense_layer_and_affine_without_rounding_frozen_weights(models, task, tmp_path):
    model = models("modernbert", dense=True)
    options = {"data": task, "model": model, "precision": "bfloat16", "lr": 3e-3, "epochs": 2, "select": "NLL"}
    options_by_run = {str(tmp_path / method): options | {"method": method} for method in ("full", "affine")}
    fit_distributed(tmp_path, options_by_run, **DEEPSPEED_ENVIRONMENT)
    for run in map(Path, options_by_run):
        assert json.loads((run / "results.json").read_text())["choice"]["step"]
        assert embedfit.verify(run, rerun=True).differences == []
    base_weights = load_file(Path(model, "model.safetensors"))
    tuned_weights = weights_of(tmp_path / "affine")
    changed_names = [name for name in base_weights if not np.array_equal(base_weights[name], tuned_weights[name])]
    assert changed_names == ["embeddings.tok_embeddings.weight"]


def test_documented_torchrun_command_runs(bert, task, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "scaling-out.md").read_text()
    [command] = re.findall(r"^torchrun --nproc-per-node 4 (.*)", page, re.MULTILINE)
    placeholders = {"DATA": task, "RUN": tmp_path}
    run_torchrun(*(placeholders.get(word, word) for word in command.split()), "--model", bert, "--trial")
    assert read_environment(tmp_path)["processes"] == 2


@pytest.mark.slow
def test_convert_runs_in_two_processes(models, tmp_path):
    text_path = tmp_path / "text.txt"
    text_path.write_text("\n".join(text(9, seed) for seed in range(40)))
    step_options = ["--mntp-steps", "2", "--simcse-steps", "2"]
    run_torchrun("-m", "embedfit", "convert", models("llama"), text_path, "--out", tmp_path / "run", *step_options)
    assert read_environment(tmp_path / "run")["processes"] == 2
    assert embedfit.verify(tmp_path / "run").ok


def test_launch_that_falls_back_to_one_process_is_rejected(cli, bert, task, tmp_path, monkeypatch):
    command = ["fit", task, "--out", str(tmp_path / "run"), "--model", bert]
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", "2", "-m", "embedfit"]
    process = subprocess.run([sys.executable, *launcher, *command], capture_output=True, text=True, timeout=200)
    assert "2 processes, but only 1 joined" in process.stderr
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "only 1 joined" in cli(*command)[2]
    assert not (tmp_path / "run").exists()
